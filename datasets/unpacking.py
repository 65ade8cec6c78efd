"""Taking the wanted files out of a tar archive, since jobs cannot share a compressed stream."""

import gzip
import hashlib
import lzma
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from algoray.datasets.corpus import Request
from algoray.runner.errors import UsageError
from algoray.runner.system.meter import meter

SUFFIXES = (".tar.gz", ".tgz", ".tar.xz", ".tar")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def stamp(paths: Iterable[Path]) -> str:
    """Return a name that changes with these files, for what is made from them in scratch."""
    stats = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr(stats).encode()).hexdigest()[:12]


def unpack_all(
    archives: Sequence[Path], request: Request, wanted: Callable[[str], Any], levels: int = 0
) -> list[Path]:
    """Unpack the archives side by side, if the disk has room for all that will come of them."""
    request.require_room_for(archives)
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda a: unpack(a, request.scratch, wanted, levels), archives))


def unpack(archive: Path, scratch: Path, wanted: Callable[[str], Any], levels: int = 0) -> Path:
    """Return a folder with the files whose names are wanted, each under `levels` of its folders.

    A second call goes on where an interrupted one stopped.
    """
    folder = scratch / f"{archive.name}-{stamp([archive])}"
    if (done := folder / ".done").exists():
        return folder
    folder.mkdir(exist_ok=True)
    try:
        with tarfile.open(archive) as tar, meter(f"Unpacking {archive.name}", None) as advance:
            for member in iter(tar.next, None):
                parts = [p for p in PurePosixPath(member.name).parts if p not in ("/", "..")]
                if member.isfile() and parts and wanted(parts[-1]):
                    _extract(tar, member, folder.joinpath(*parts[-1 - levels :]))
                    advance(1)
            _check_end(tar)
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        # A damaged stream may have given files of the right size and the wrong content.
        shutil.rmtree(folder)
        reason = str(error).splitlines()[0].rstrip(":")
        raise UsageError(f"{archive} is cut off or damaged ({reason}). Get it again.") from None
    except OSError as error:
        raise UsageError(
            f"Could not unpack {archive} into {scratch}: {error}. Mend that and run the command "
            "again."
        ) from None
    done.touch()
    return folder


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if not path.exists() or path.stat().st_size != member.size:
        path.parent.mkdir(parents=True, exist_ok=True)
        content: Any = tar.extractfile(member)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, 1 << 20)


def _check_end(tar: tarfile.TarFile) -> None:
    """Read what follows the last member: `tarfile` takes a cut between members for the end."""
    stream: Any = tar.fileobj
    ended = False
    while block := stream.read(1 << 20):
        if any(block):
            raise tarfile.ReadError("a member's header is unreadable")
        ended = True
    if not ended:
        raise tarfile.ReadError("its end is missing")
