"""Reading Arrow files in place, with only as much fetched from the disk as is used."""

import ctypes
import mmap
from pathlib import Path

import pyarrow as pa

# Python offers it only for its own maps, each of which holds a file descriptor.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _advise(address: int, size: int, advice: int) -> None:
    slack = address % mmap.PAGESIZE
    _madvise(address - slack, slack + size, advice)


def read_ahead(address: int, size: int) -> None:
    """Ask the system to fetch these mapped bytes, without waiting for them."""
    _advise(address, size, mmap.MADV_WILLNEED)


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
