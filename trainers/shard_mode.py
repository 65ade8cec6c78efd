"""What this process's trial splits over the mesh."""

from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["none", "optimizer", "full"]
_mode: Mode = "none"


def mode() -> Mode:
    """Return the trial's `--shard`."""
    return _mode


def choose(chosen: Mode) -> None:
    global _mode
    _mode = chosen
