"""Reading Arrow files in place, with only as much fetched from the disk as is used."""

import ctypes
import mmap
from pathlib import Path
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

# Python offers it only for its own maps, each of which holds a file descriptor.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _advise(address: int, size: int, advice: int) -> None:
    slack = address % mmap.PAGESIZE
    _madvise(address - slack, slack + size, advice)


def read_ahead(values: NDArray[Any]) -> NDArray[Any]:
    """Ask the system to fetch this mapped array, and return it without waiting.

    A page that is touched unannounced brings the disk's whole read-ahead window with it, which may
    be megabytes.
    """
    _advise(values.ctypes.data, values.nbytes, mmap.MADV_WILLNEED)
    return values


def map_table(path: Path) -> pa.Table:
    """Return the file's table, having read only its record batches' headers and list offsets.

    Arrow's own memory-mapped reader has the system read ahead into every record batch, which comes
    to gigabytes for a shard that has thousands.
    """
    # The mapping outlives the file, so a corpus of many shards holds no descriptors.
    with pa.memory_map(str(path)) as file:
        first_byte = file.read_buffer(1)
        whole = pa.foreign_buffer(first_byte.address, file.size(), base=first_byte)
    # Else each header would bring a whole read-ahead window with it.
    _advise(whole.address, whole.size, mmap.MADV_RANDOM)
    table = pa.ipc.open_file(whole).read_all()
    table.validate(full=True)  # This reads the offsets.
    _advise(whole.address, whole.size, mmap.MADV_NORMAL)
    return table
