"""Downloads that resume and are checked."""

import gzip
import hashlib
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

from algoray.runner.errors import UsageError
from algoray.runner.system.meter import meter

# A server that holds the same files by name, for machines that cannot reach the publisher.
MIRROR_VARIABLE = "ALGORAY_MIRROR"
ATTEMPTS = 4


@dataclass(frozen=True)
class Download:
    """A publisher's file."""

    url: str
    # As "sha256:<hex>" or "md5:<hex>"; without one only the announced length is checked.
    digest: str | None = None
    # The digest is of the unpacked content, which stays the same when a file is gzipped anew.
    gunzip_first: bool = False

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


def fetch(download: Download, folder: Path) -> Path:
    """Return the file in `folder`, downloading what is still missing of it."""
    import requests

    path = folder / download.name
    if path.exists():
        return path
    mirror = os.environ.get(MIRROR_VARIABLE)
    url = f"{mirror.rstrip('/')}/{download.name}" if mirror else download.url
    partial = path.with_name(path.name + ".part")
    folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    while True:
        before = _size(partial)
        try:
            _continue(url, partial)
            break
        except requests.RequestException as error:
            failures = 0 if _size(partial) > before else failures + 1
            if failures == ATTEMPTS or isinstance(error, requests.HTTPError):
                raise UsageError(
                    f"Could not download {url}: {error}. Run the command again to carry on, or "
                    "fetch the files yourself and give their folder as --source."
                ) from None
    if download.digest and (found := _digest(download, partial)) != download.digest:
        partial.unlink()
        raise UsageError(
            f"The download {url} has the checksum {found}, not {download.digest}, and was "
            "deleted. Run the command again, or give a good copy as --source."
        )
    return partial.replace(path)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _continue(url: str, partial: Path) -> None:
    import requests

    have = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if have and response.status_code == 416:
            return  # Nothing lies past what we have.
        response.raise_for_status()
        if response.status_code != 206:
            have = 0
        length = response.headers.get("Content-Length")
        total = have + int(length) if length else None
        with (
            partial.open("ab" if have else "wb") as file,
            meter(f"Downloading {partial.stem}", total, have, in_bytes=True) as advance,
        ):
            for block in response.iter_content(1 << 16):
                advance(file.write(block))


def _digest(download: Download, path: Path) -> str:
    algorithm = str(download.digest).partition(":")[0]
    try:
        with gzip.open(path) if download.gunzip_first else path.open("rb") as file:
            return f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return "of a broken archive"
