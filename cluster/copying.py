"""Copying a trial's data to nodes before the trial takes their GPUs."""

from collections.abc import Callable, Collection

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from algoray.datasets.local_cache import CopyInProgressError
from algoray.trials.driver.monitor import TICK_S
from algoray.trials.sources import NodeCopy

# Another trial holds a copy's lock for a moment even when it only checks the files.
_BUSY_AFTER_S = 10.0


def _copy_here(copy: NodeCopy) -> bool:
    try:
        copy.make(wait_s=_BUSY_AFTER_S)
    except CopyInProgressError:
        return False
    return True


def copy_to(node_ids: Collection[str], copy: NodeCopy, tick: Callable[[], None]) -> set[str]:
    """Copy the data with tasks that hold nothing; return the nodes that are busy with that."""
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_copy_here)
    tasks = {
        node_id: task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
        ).remote(copy)
        for node_id in node_ids
    }
    try:
        while ray.wait([*tasks.values()], num_returns=len(tasks), timeout=5 * TICK_S)[1]:
            tick()
    except BaseException:
        for reference in tasks.values():
            ray.cancel(reference, force=True)
        raise
    return {node_id for node_id, reference in tasks.items() if _was_busy(reference)}


def _was_busy(reference: "ray.ObjectRef[bool]") -> bool:
    try:
        return not ray.get(reference)
    except ray.exceptions.RayError:
        # The node's worker copies whatever is still missing, and reports what hinders that.
        return False
