"""The arrays of a checkpoint, stored by content, so that what ranks share is written once."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from algoray.runner.system.peers import Peers

# A digest's file, offset and length.
Index: TypeAlias = dict[str, tuple[str, int, int]]
Fetch: TypeAlias = Callable[[], NDArray[Any]]


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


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
        digest = hashlib.sha256(content.data).hexdigest()[:32]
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
