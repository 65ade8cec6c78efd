"""A `--source` that lies in a bucket, and is copied to the disk while it is prepared."""

import os
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.runner.system.meter import meter

_STREAMS = 8


class BucketSource:
    """The file or folder at a URI. Its copy keeps its name, from which a corpus learns much."""

    def __init__(self, uri: str, copies: Path) -> None:
        url = urllib.parse.urlsplit(uri)
        parent, _, name = url.path.rstrip("/").rpartition("/")
        self._uri, self._name = uri, urllib.parse.unquote(name)
        self._bucket = storage.Bucket(url._replace(path=parent).geturl(), copies)
        try:
            self._files = self._bucket.files(self._name)
        except OSError as error:
            raise self._unreadable(error) from None
        if not self._files:
            raise UsageError(f"--source {uri} does not exist. Check the URI.")

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self._files)

    def copy(self) -> Path:
        """Return the copy, fetching the files that an interrupted preparation has not."""
        copies = self._bucket.path
        wanted = {copies / file.name for file in self._files}
        for path in [path for path in copies.rglob("*") if path.is_file() and path not in wanted]:
            path.unlink()
        threads = ThreadPoolExecutor(_STREAMS)
        try:
            with meter("Copying the source", self.bytes, in_bytes=True) as advance:
                for size in threads.map(self._bring, self._files):
                    advance(size)
        except OSError as error:
            raise self._unreadable(error) from None
        finally:
            threads.shutdown(cancel_futures=True)
        return copies / self._name

    def _bring(self, file: storage.StoredFile) -> int:
        path = self._bucket.path / file.name
        # A copy is given its original's time once it is whole.
        if not path.exists() or path.stat().st_mtime_ns != file.mtime_ns:
            self._bucket.pull(file.name)
            os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
        return file.bytes

    def _unreadable(self, error: OSError) -> UsageError:
        return UsageError(f"Cannot copy --source {self._uri}: {error}. Mend that, and run again.")
