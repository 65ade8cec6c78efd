"""Writing files so that a crash leaves the old content or the new, never a part."""

import json
import math
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from algoray.runner.errors import NewerFormatError, StorageError, UsageError


def write_atomically(path: Path, text: str | bytes, *, durable: bool = True) -> None:
    """Replace the file's content in one move; `durable` also waits for the disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def strict_json(value: Any) -> str:
    """Return JSON that any parser reads: NaN and infinities become null.

    >>> strict_json([float("nan")]).split()
    ['[', 'null', ']']
    """

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2) + "\n"


def require_writable(folder: Path, flag: str) -> None:
    """Make the folder, and prove that a file can be written in it."""
    probe = folder / f".probe.{uuid.uuid4().hex[:8]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"probe")
        probe.unlink()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}. Give {flag} a folder you can write to."
        ) from None


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Turn a failed write into an error that says how to carry on."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not write {what}: {error.strerror or error}. What was saved before is whole. "
            "Free some disk space or mend the storage, then run again with --resume."
        ) from None


def require_version(found: object, newest: int, path: object) -> None:
    """Refuse a stored format that this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise NewerFormatError(
            f"{path} has format version {found}, and this algoray reads up to {newest}. "
            "Upgrade algoray."
        )


def checksum(path: Path) -> int:
    """Return the CRC-32 of the file's content."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


@contextmanager
def exclusive(folder: Path, holder: str) -> Iterator[None]:
    """Keep other algoray commands away from a folder; the lock ends with the process."""
    import filelock

    path = folder.with_name(f".{folder.name}.lock")
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"Another {holder} is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)  # While it is held, so that nobody locks a file that is gone.
        lock.release()
