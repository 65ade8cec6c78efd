"""A folder on a disk or in a bucket; for a bucket, files are worked on in a local copy."""

import functools
import io
import os
import re
import shutil
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from algoray.runner.errors import UsageError, WorkerLostError
from algoray.runner.system.files import write_atomically

SCHEMES = ("s3", "gs")
# How long a call waits for a bucket that is out of service.
OUTAGE_S = 600.0
# Four of the parts in which pyarrow uploads to S3, which go side by side.
_BLOCK_BYTES = 40 << 20
# Google's client would retry for 15 minutes by itself, whatever our own limits.
_GOOGLE_RETRY_S = 3
_REREADS = 20
# pyarrow raises a plain OSError for all of these, so only the text tells them from a refusal.
_BUSY = re.compile(
    r"SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|"
    r"HTTP status (429|5\d\d)|Status\(RESOURCE_EXHAUSTED|Status\(INTERNAL"
)
_SILENT = re.compile(r"NETWORK_CONNECTION|network error|Status\((UNAVAILABLE|DEADLINE_EXCEEDED)")
# The object was deleted, or became shorter, between two requests of one read.
_GONE = re.compile(r"NO_SUCH_KEY|RESOURCE_NOT_FOUND|InvalidRange|HTTP status 416|Status\(NOT_FOUND")
P = ParamSpec("P")
R = TypeVar("R")


def is_remote(location: str) -> bool:
    return "://" in location


def resolve(location: str, flag: str) -> str:
    """Return a path that means the same in any working folder, or the checked URI."""
    url = urllib.parse.urlsplit(location)
    if is_remote(location) and url.scheme != "file":
        if url.scheme not in SCHEMES or not url.netloc:
            raise UsageError(
                f"{flag} cannot be a {url.scheme}:// URI like that. Give a folder, "
                "s3://bucket/path or gs://bucket/path."
            )
        if url.password:
            raise UsageError(
                f"{flag} holds a secret, which would be recorded with the results. Give "
                "credentials in the environment instead."
            )
        return location
    path = urllib.parse.unquote(url.path) if is_remote(location) else location
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (links keep their names)


def lasting(location: str) -> str:
    """Move a settled path out of a Ray job's working folder, which goes when the job ends.

    >>> lasting("/tmp/ray/session/runtime_resources/working_dir_files/_ray_pkg_1/results") == str(
    ...     Path.home() / "results"
    ... )
    True
    """
    inside = re.search(r"/runtime_resources/working_dir_files/[^/]+/?(.*)", location)
    return str(Path.home() / inside[1]) if inside else location


def as_prepared(location: str) -> str:
    """Return a folder that was sent with a Ray job, or else where an earlier job would put it."""
    return location if os.path.isdir(location) else lasting(location)  # noqa: PTH112


def join(location: str, *parts: str) -> str:
    """Return the location of something inside.

    >>> join("s3://bucket/runs?region=eu-west-1", "a b")
    's3://bucket/runs/a%20b?region=eu-west-1'
    """
    if not is_remote(location):
        return str(Path(location, *parts))
    base, mark, query = location.partition("?")
    return "/".join([base.rstrip("/"), *map(urllib.parse.quote, parts)]) + mark + query


class Store:
    """A folder on a disk. `path` is where this process reads and writes its files."""

    remote = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = str(path)

    def read(self, name: str) -> bytes | None:
        """Return the stored content of a small file, or None if there is no such file."""
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, text: str | bytes) -> None:
        """Replace a small file in one move."""
        if "/" in name:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / name, text)

    def names(self, inside: str = "") -> list[str]:
        """Return the stored files and folders."""
        folder = self.path / inside
        return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []

    def remove(self, name: str) -> None:
        """Delete a file or folder, if it exists."""
        if (path := self.path / name).is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def push(self, name: str) -> None:
        """Store the file or folder that this process has written under `path`."""

    def pull(self, name: str, only: Collection[str] = ()) -> None:
        """Make the stored file or folder readable under `path`; `only` names the files wanted."""

    def forget(self, name: str) -> None:
        """Drop a local copy, and keep what is stored."""


_no_retry: ContextVar[bool] = ContextVar("no_retry", default=False)
# The buckets that have answered this process.
_reached: set[str] = set()


@contextmanager
def no_retry() -> Iterator[None]:
    """Have this thread's calls to a bucket raise `OSError` at once, not wait out an outage."""
    token = _no_retry.set(True)
    try:
        yield
    finally:
        _no_retry.reset(token)


def _through_outages(
    call: Callable[Concatenate["Bucket", P], R],
) -> Callable[Concatenate["Bucket", P], R]:
    """Repeat a call, which must be safe to repeat, while the bucket is out of service."""

    @functools.wraps(call)
    def patient(bucket: "Bucket", /, *args: P.args, **kwargs: P.kwargs) -> R:
        start, pause_s = time.monotonic(), 0.25
        while True:
            try:
                result = call(bucket, *args, **kwargs)
            except OSError as error:
                # An address that has never answered is more likely to be mistyped than down.
                silent = _SILENT.search(str(error)) and bucket.server in _reached
                if _no_retry.get() or not (silent or _BUSY.search(str(error))):
                    raise
                if time.monotonic() - start > OUTAGE_S:
                    raise WorkerLostError(
                        f"{bucket.location} has been out of service for {OUTAGE_S:g} s: {error}."
                    ) from None
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, 2)
            else:
                if call.__name__ != "_connect":
                    _reached.add(bucket.server)
                return result

    return patient


class StoredFile(NamedTuple):
    name: str
    bytes: int
    mtime_ns: int


class Bucket(Store):
    """A folder behind one of pyarrow's file systems.

    A write replaces a whole object once its stream is closed, and is then seen by all. A read from
    S3 is not one request: pyarrow asks for the size and then for ranges, perhaps of a newer object.
    """

    remote = True

    def __init__(self, uri: str, path: Path, *, known: bool = False) -> None:
        from pyarrow import fs

        super().__init__(path)
        self.location = uri
        self.server = urllib.parse.urlsplit(uri)._replace(path="").geturl()
        self._fs = fs
        self._is_google = uri.lower().startswith("gs:")
        if known:
            _reached.add(self.server)
        try:
            self._files, self._root = self._connect()
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot open {uri}: {error}. Check the bucket's name.") from None

    @_through_outages
    def _connect(self) -> Any:
        url = urllib.parse.urlsplit(self.location)
        if self._is_google and "retry_limit_seconds" not in url.query:
            options = filter(None, [url.query, f"retry_limit_seconds={_GOOGLE_RETRY_S}"])
            url = url._replace(query="&".join(options))
        return self._fs.FileSystem.from_uri(url.geturl())  # It may ask for the bucket's region.

    def _key(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}".rstrip("/")

    def _listing(self, name: str, recursive: bool) -> list[Any]:
        selector = self._fs.FileSelector(self._key(name), allow_not_found=True, recursive=recursive)
        return list(self._files.get_file_info(selector))

    @_through_outages
    def files(self, name: str) -> list[StoredFile]:
        """Return the file of that name, or all files in the folder of that name."""
        itself = self._files.get_file_info(self._key(name))
        entries = [itself] if itself.is_file else self._listing(name, recursive=True)
        files = [
            StoredFile(entry.path.removeprefix(self._key("") + "/"), entry.size, entry.mtime_ns)
            for entry in entries
            if entry.is_file
        ]
        # An object may have a name that, as a path, would lead out of the local copy.
        return [file for file in files if not {"", ".."} & {*file.name.split("/")}]

    @_through_outages
    def _download(self, key: str, file: IO[bytes]) -> bool:
        """Fill the file with one version of the object, and say whether there is one."""
        for _ in range(_REREADS):
            file.seek(0)
            file.truncate()
            try:
                stream = self._open(key)
            except FileNotFoundError:
                return False
            try:
                with stream:
                    shutil.copyfileobj(stream, file, _BLOCK_BYTES)
                    if self._is_google or self._is_unchanged(key, stream, file.tell()):
                        return True
            except OSError as error:
                if not _GONE.search(str(error)):
                    raise
        raise OSError(f"{key} was replaced each of the {_REREADS} times that it was read")

    def _open(self, key: str) -> Any:
        if self._is_google:
            # One request, for one version. A seekable file would hide its errors as "closed".
            return self._files.open_input_stream(key, compression=None)
        return self._files.open_input_file(key)

    def _is_unchanged(self, key: str, stream: Any, bytes_read: int) -> bool:
        return bool(self._files.get_file_info(key).size == stream.size() == bytes_read)

    def read(self, name: str) -> bytes | None:
        content = io.BytesIO()
        return content.getvalue() if self._download(self._key(name), content) else None

    @_through_outages
    def _upload(self, name: str, file: IO[bytes]) -> None:
        file.seek(0)
        with self._files.open_output_stream(self._key(name), compression=None) as stream:
            while block := file.read(_BLOCK_BYTES):
                stream.write(block)
                if len(block) == _BLOCK_BYTES:
                    stream.flush()  # Else pyarrow would queue the whole file in memory for S3.

    def write(self, name: str, text: str | bytes) -> None:
        self._upload(name, io.BytesIO(text.encode() if isinstance(text, str) else text))

    @_through_outages
    def names(self, inside: str = "") -> list[str]:
        # On Google Cloud Storage, a plain listing leaves out the folders that have no marker
        # object, and uploads make none (apache/arrow issue 35993).
        entries = self._listing(inside, recursive=self._is_google)
        below = (entry.path.removeprefix(self._key(inside)).strip("/") for entry in entries)
        return sorted({path.partition("/")[0] for path in below if path})

    def remove(self, name: str) -> None:
        super().remove(name)
        self._delete(name)

    @_through_outages
    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            found = self._files.get_file_info(self._key(name))
            if found.type != self._fs.FileType.NotFound:
                (self._files.delete_file if found.is_file else self._files.delete_dir)(found.path)

    def push(self, name: str) -> None:
        top = self.path / name
        for path in [top] if top.is_file() else filter(Path.is_file, top.rglob("*")):
            with path.open("rb") as file:
                self._upload(path.relative_to(self.path).as_posix(), file)

    def pull(self, name: str, only: Collection[str] = ()) -> None:
        for stored in self.files(name):
            path = self.path / stored.name
            if only and path.name not in only:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                found = self._download(self._key(stored.name), file)
            if not found:
                path.unlink()

    def forget(self, name: str) -> None:
        super().remove(name)


@contextmanager
def opened(location: str, *, known: bool = False) -> Iterator[Store]:
    """Yield the store at a path or URI; nothing is created there yet.

    `known` says that another process has reached it, so that no answer means an outage.
    """
    if not is_remote(location):
        yield Store(Path(location))
        return
    with tempfile.TemporaryDirectory(prefix="algoray-", ignore_cleanup_errors=True) as copy:
        yield Bucket(location, Path(copy), known=known)
