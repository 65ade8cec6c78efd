"""Finding the files of a corpus in a folder as people really keep it."""

import os
from collections.abc import Iterator
from pathlib import Path


def walk(source: Path, depth: int = 4) -> Iterator[Path]:
    """Yield the files down to `depth` folders below, shallowest first, without hidden ones."""
    if not source.is_dir():
        yield source
        return
    level = [source]
    for _ in range(depth + 1):
        below = []
        for folder in level:
            with os.scandir(folder) as listing:
                for entry in sorted(listing, key=lambda entry: entry.name):
                    if entry.name.startswith(".") or entry.name == "__MACOSX":
                        continue
                    if entry.is_dir():
                        below.append(Path(entry.path))
                    else:
                        yield Path(entry.path)
        level = below
