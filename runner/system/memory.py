"""The memory that this process may use, which a Slurm job or a container limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

# For cgroups of version 2 and 1: the folder, the files of the limit and the use, and what stands
# before the names of the figures in `memory.stat` that cover all groups below.
_VERSION_2 = "", "memory.max", "memory.current", ""
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


class Memory(NamedTuple):
    total_bytes: int
    available_bytes: int


def usable_memory(root: Path = Path("/")) -> Memory:
    """Return the tightest of the machine's memory and the limits of this process's cgroups."""
    host = psutil.virtual_memory()
    limits = [Memory(host.total, host.available), *_cgroup_limits(root)]
    return Memory(
        min(limit.total_bytes for limit in limits), min(limit.available_bytes for limit in limits)
    )


def _cgroup_limits(root: Path) -> Iterator[Memory]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, *names = _VERSION_1 if controllers else _VERSION_2
        # Slurm limits the job, which lies some levels above the task.
        group = PurePosixPath(own).relative_to("/")
        for level in (group, *group.parents):
            # A level may be out of a container's sight, or have "max" for its limit.
            with suppress(OSError, ValueError):
                yield _limit_of(root / "sys/fs/cgroup" / mount / level, *names)


def _limit_of(group: Path, limit_name: str, use_name: str, prefix: str) -> Memory:
    limit, used = (int((group / name).read_text()) for name in (limit_name, use_name))
    figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # Cached files count as used, but give way when the memory is needed.
    cached = sum(int(figures.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return Memory(limit, limit - used + cached)
