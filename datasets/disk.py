"""How much room data takes, and refusing work for which a disk has too little."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from algoray.runner.errors import UsageError


@dataclass(frozen=True)
class Sizes:
    """The rough sizes of a whole official corpus."""

    source_gb: float
    cache_gb: float
    # What the publisher's archives are unpacked to, until the cache is whole.
    unpacked_gb: float = 0.0


def gigabytes(count: float) -> str:
    """Return a number of bytes as people read it.

    >>> gigabytes(494e9), gigabytes(1.94e9), gigabytes(55e6)
    ('494 GB', '1.9 GB', '0.055 GB')
    """
    return f"{count / 1e9:,.0f} GB" if count >= 10e9 else f"{count / 1e9:.2g} GB"


def bytes_in(*folders: Path) -> int:
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files)


def require_room(folder: Path, needed_bytes: float, work: str, flag: str = "--data-dir") -> None:
    """Refuse the work if the folder's disk has less room than it needs."""
    if needed_bytes > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{work} needs about {gigabytes(needed_bytes)}, and {folder} has {gigabytes(free)} "
            f"free. Free some space, or choose another {flag}."
        )
