"""The arrays of a checkpoint, stored by content, so that what ranks share is written once."""

import hashlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from algoray.runner.system.machine import local_cpus
from algoray.runner.system.peers import Peers

# A digest's file, offset and length.
Index: TypeAlias = dict[str, tuple[str, int, int]]
Fetch: TypeAlias = Callable[[], NDArray[Any]]
_PIECE_BYTES = 1 << 24
_HASHING_THREADS = 8


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _digest(content: NDArray[np.uint8]) -> str:
    """Return the content's name. The devices wait for it, so many cores hash a large one."""
    if content.size <= _PIECE_BYTES:
        return hashlib.sha256(content.data).hexdigest()[:32]
    pieces = np.split(content, range(_PIECE_BYTES, content.size, _PIECE_BYTES))
    with ThreadPoolExecutor(min(local_cpus(), _HASHING_THREADS)) as threads:
        digests = threads.map(lambda piece: hashlib.sha256(piece.data).digest(), pieces)
        return hashlib.sha256(b"pieces" + b"".join(digests)).hexdigest()[:32]


class BlobWriter:
    """Holds one array on the host at a time. The leader writes at once, the others what is left."""

    def __init__(self, folder: Path, peers: Peers) -> None:
        self._peers = peers
        self._name = f"arrays_{peers.rank}.bin"
        self._file: BinaryIO = (folder / self._name).open("wb")
        self._index: Index = {}
        self._later: dict[str, Fetch] = {}

    def add(self, fetch: Fetch) -> str:
        content = raw_bytes(fetch())
        digest = _digest(content)
        if not self._peers.leads:
            self._later[digest] = fetch
        elif digest not in self._index:
            self._write(digest, content)
        return digest

    def _write(self, digest: str, content: NDArray[np.uint8]) -> None:
        self._index[digest] = self._name, self._file.tell(), content.size
        self._file.write(content.data)

    def finish(self) -> Index:
        """Write what the leader lacks, and return where every rank's arrays lie."""
        written = self._peers.broadcast(lambda: set(self._index))
        for digest, fetch in self._later.items():
            if digest not in written:
                self._write(digest, raw_bytes(fetch()))
        self._file.flush()
        os.fsync(self._file.fileno())
        return {k: v for index in self._peers.gather(self._index) for k, v in index.items()}

    def close(self) -> None:
        self._file.close()


def read_blob(folder: Path, index: Mapping[str, Any], digest: str) -> NDArray[np.uint8]:
    name, offset, length = index[digest]
    return np.fromfile(folder / name, np.uint8, length, offset=offset)
