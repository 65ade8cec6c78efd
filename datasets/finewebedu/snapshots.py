"""Reading the folders that `tf.data.Dataset.save` wrote, without TensorFlow and in pieces."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.finewebedu.text import VOCABULARY
from algoray.runner.errors import UsageError
from algoray.runner.records.events import masked_crc

METADATA = "snapshot.metadata"
_HEADER_BYTES = 12
# How every payload begins: the type int64, then the tag of the shape.
_INT64_TENSOR = b"\x08\x09\x12"


def _fields(message: bytes) -> dict[int, Any]:
    """Return a protobuf message's numbers and bytes by field; the schemas are TensorFlow's."""
    from google.protobuf import empty_pb2, unknown_fields
    from google.protobuf.message import DecodeError

    try:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    except DecodeError:
        return {}
    return {field.field_number: field.data for field in found}


@dataclass(frozen=True)
class Snapshot:
    """A saved split: its files in order, and the number of documents that it promises."""

    folder: Path
    files: list[Path]
    documents: int

    @classmethod
    def read(cls, folder: Path) -> "Snapshot":
        fields = _fields((folder / METADATA).read_bytes())
        if not (isinstance(fields.get(2), bytes) and fields.get(4) == 2 and fields.get(1000)):
            raise UsageError(
                f"{folder / METADATA} describes no finished snapshot of format 2. Let the official "
                "preparation finish, or copy the folder again."
            )
        # Folders of earlier attempts may lie beside the live one.
        run = folder / fields[2].decode(errors="replace")
        files = sorted(run.glob("[0-9]*.shard/[0-9]*.snapshot"))
        if len({path.parent for path in files}) != 1:
            raise UsageError(
                f"{run} must hold one .shard folder with a .snapshot file, as the official "
                "preparation leaves it. Copy the folder again."
            )
        return cls(folder, files, fields.get(6, 0))


def _payload(file: BinaryIO) -> bytes | None:
    """Read one record, if a sound one is next."""
    header = file.read(_HEADER_BYTES)
    if header[8:] != masked_crc(header[:8]):
        return None
    payload = file.read(int.from_bytes(header[:8], "little"))
    return payload if file.read(4) == masked_crc(payload) else None


def _next_record(file: BinaryIO, start: int) -> int:
    """Return where the first record from `start` on begins; two checksums rule out chance."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        found = start + _HEADER_BYTES - 1
        while (found := content.find(_INT64_TENSOR, found + 1)) >= 0:
            file.seek(found - _HEADER_BYTES)
            if _payload(file) is not None:
                return found - _HEADER_BYTES
        return len(content)


def _tokens(payload: bytes) -> NDArray[np.uint16] | None:
    content = _fields(payload).get(4, b"")
    if not (payload.startswith(_INT64_TENSOR) and isinstance(content, bytes)) or len(content) % 8:
        return None
    tokens = np.frombuffer(content, "<u8")
    return tokens.astype(np.uint16) if tokens.max(initial=0) < VOCABULARY else None


def documents(path: Path, start: int, stop: int) -> Iterator[NDArray[np.uint16]]:
    """Yield the documents whose records begin within these bytes of the file."""
    size, number = path.stat().st_size, 0
    with path.open("rb") as file:
        file.seek(start and _next_record(file, start))
        while (offset := file.tell()) < size:
            number += 1
            # The next piece's first record is checked too, or its search would skip a bad one.
            payload = _payload(file)
            tokens = None if payload is None else _tokens(payload)
            if tokens is None:
                where = f"byte {offset:,}" + ("" if start else f" (record {number:,})")
                what = "is cut off or damaged" if payload is None else "holds no GPT-2 token ids"
                raise UsageError(f"{path} {what} at {where}. Copy it again.")
            if offset >= stop:
                return
            yield tokens
