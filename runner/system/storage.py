"""A folder on a disk or in a bucket; for a bucket, files are worked on in a local copy."""

import os
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError
from algoray.runner.system.files import write_atomically

SCHEMES = ("s3", "gs")


def is_remote(location: str) -> bool:
    return "://" in location


def settle(location: str, flag: str) -> str:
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


class Bucket(Store):
    """A folder behind one of pyarrow's file systems."""

    remote = True

    def __init__(self, uri: str, path: Path) -> None:
        from pyarrow import fs

        super().__init__(path)
        self.location = uri
        self._fs = fs
        try:
            self._files, self._root = fs.FileSystem.from_uri(uri)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot open {uri}: {error}. Check the bucket's name.") from None

    def _key(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}".rstrip("/")

    def _listing(self, name: str, recursive: bool) -> list[Any]:
        selector = self._fs.FileSelector(self._key(name), allow_not_found=True, recursive=recursive)
        return list(self._files.get_file_info(selector))

    def _keys(self, name: str) -> list[str]:
        """Return the file of that name, or all files in the folder of that name."""
        if self._files.get_file_info(self._key(name)).is_file:
            return [self._key(name)]
        return [entry.path for entry in self._listing(name, recursive=True) if entry.is_file]

    def read(self, name: str) -> bytes | None:
        try:
            with self._files.open_input_stream(self._key(name), compression=None) as stream:
                return bytes(stream.read())
        except FileNotFoundError:
            return None

    def write(self, name: str, text: str | bytes) -> None:
        with self._files.open_output_stream(self._key(name), compression=None) as stream:
            stream.write(text.encode() if isinstance(text, str) else text)

    def names(self, inside: str = "") -> list[str]:
        return sorted(entry.base_name for entry in self._listing(inside, recursive=False))

    def remove(self, name: str) -> None:
        super().remove(name)
        with suppress(FileNotFoundError):
            found = self._files.get_file_info(self._key(name))
            if found.type != self._fs.FileType.NotFound:
                (self._files.delete_file if found.is_file else self._files.delete_dir)(found.path)

    def push(self, name: str) -> None:
        top = self.path / name
        for path in [top] if top.is_file() else filter(Path.is_file, top.rglob("*")):
            key = self._key(path.relative_to(self.path).as_posix())
            with path.open("rb") as file, self._files.open_output_stream(key, None) as stream:
                shutil.copyfileobj(file, stream, 1 << 24)

    def pull(self, name: str, only: Collection[str] = ()) -> None:
        for key in self._keys(name):
            if only and key.rpartition("/")[2] not in only:
                continue
            path = self.path / key.removeprefix(self._key("")).lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._files.open_input_stream(key, None) as stream, path.open("wb") as file:
                shutil.copyfileobj(stream, file, 1 << 24)

    def forget(self, name: str) -> None:
        super().remove(name)


@contextmanager
def opened(location: str) -> Iterator[Store]:
    """Yield the store at a path or URI; nothing is created there yet."""
    if not is_remote(location):
        yield Store(Path(location))
        return
    with tempfile.TemporaryDirectory(prefix="algoray-", ignore_cleanup_errors=True) as copy:
        yield Bucket(location, Path(copy))
