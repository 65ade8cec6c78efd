"""What all workers check together before they train."""

import importlib.metadata
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from algoray import __version__
from algoray.runner.errors import TrialError, UsageError
from algoray.runner.facts import Framework
from algoray.runner.storage import Store
from algoray.runner.trainer import Trainer
from algoray.trials import claims
from algoray.trials.station import Station

Value = TypeVar("Value")
_LIBRARIES = {"jax": ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint"), "pytorch": ("torch",)}


def versions(framework: Framework) -> dict[str, str]:
    found = {"algoray": __version__, "python": platform.python_version()}
    for name in ("numpy", "pyarrow", "ray", *_LIBRARIES[framework]):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def everywhere(station: Station, check: Callable[[], Value]) -> Value:
    """Return the check's result here; if it fails on any node, raise that on all of them."""
    try:
        result, complaint = check(), None
    except UsageError as error:
        if station.peers.workers == 1 and not station.own_process:
            raise
        complaint = str(error)
    complaints = dict(station.peers.gather((station.node, complaint)))
    if failed := {node: text for node, text in complaints.items() if text}:
        raise UsageError(f"On the node {', '.join(failed)}: {next(iter(failed.values()))}")
    return result


def require_alike(station: Station, values: Mapping[str, Any], remedy: str) -> None:
    """Refuse to go on if any value differs between the workers."""
    (first, theirs), *others = station.peers.gather((station.node, values))
    for node, mine in others:
        for name in sorted({*mine, *theirs}):
            if mine.get(name) != theirs.get(name):
                raise UsageError(
                    f"The nodes differ in {name}: {node} has {mine.get(name)}, and {first} has "
                    f"{theirs.get(name)}. {remedy}"
                )


def check_storage(station: Station, store: Store) -> None:
    """Prove that this node sees what the driver has just written, and can write there too."""
    remedy = "Give --out a folder that all nodes share, or an s3:// or gs:// URI."
    probe = f".probe.{station.attempt}.{station.peers.rank}"
    try:
        if claims.owner(store).get("attempt") != station.attempt:
            raise UsageError(f"{store.location} is not shared with the driver's node. {remedy}")
        store.write(probe, "probe")
        store.remove(probe)
    except OSError as error:
        raise UsageError(f"Cannot write to {store.location}: {error}. {remedy}") from None


def check_collective(station: Station, trainer: Trainer) -> None:
    if station.peers.workers > 1 and (total := trainer.add_up(8)) != station.layout.devices:
        raise TrialError(
            f"A sum of ones over {station.layout.devices} devices gave {total} on {station.node}. "
            "Run `algoray doctor`."
        )
