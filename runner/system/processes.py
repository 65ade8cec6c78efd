"""Looking at a process from outside. This imports little, so that a task can start quickly."""

import time
from contextlib import suppress

import psutil

_GLANCES = 20
_AT_WORK = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def computes(pid: int) -> bool:
    """Say whether one of the process's threads is at work, or waiting for a core or a disk."""
    at_work = 0
    for _ in range(_GLANCES):
        with suppress(psutil.NoSuchProcess):
            threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
            at_work += any(thread.status() in _AT_WORK for thread in threads)
        time.sleep(0.05)
    return at_work > _GLANCES // 2


def kill(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()
