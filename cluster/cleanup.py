"""Clearing up after a private Ray whose driver was killed.

Its agents would go on trying to reach their dead head for a minute, and its folder would stay.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def watching(folder: Path, processes: Iterable[psutil.Process]) -> Iterator[None]:
    """Have the processes killed and the folder removed if this process dies within the block."""
    command = [sys.executable, "-P", __file__, str(folder), *(str(p.pid) for p in processes)]
    # In its own group, so that what kills the driver's group spares it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as cleaner:
        try:
            yield
        finally:
            cleaner.kill()


def _main(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # It will not kill a pid's next owner.
    sys.stdin.buffer.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
