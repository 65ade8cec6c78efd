"""Loader workers as Ray Data tasks on their trainer's node."""

import logging
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def on_ray_data(loader: Callable[[], int], count: int) -> None:
    """Run so many copies of the loader until they return; Ray starts one again if it is killed."""
    node = ray.get_runtime_context().get_node_id()
    here: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    # Ray Data's scheduler polls, which in the trainer would hold Python's lock 4% of the time.
    scheduler = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=here)(_schedule_loaders)
    ray.get(scheduler.remote(loader, count, node))


def _schedule_loaders(loader: Callable[[], int], count: int, node: str) -> None:
    """Run one task for each loader, for as long as the trial lasts.

    Their batches go straight to the trainer: as blocks they would cost more to plan and to move
    than a cached image costs to crop.
    """
    from ray import data

    def load(_: Any) -> dict[str, list[int]]:
        return {"batches": [loader()]}

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    seats = data.from_items(list(range(count)), override_num_blocks=count)
    seats.context.enable_progress_bars = False
    seats.context.print_on_execution_start = False
    # A loader reports only at its end, and after 30 minutes Ray Data would take that for a hang.
    seats.context.execution_no_progress_timeout_s = -1
    seats.map_batches(
        load,
        batch_size=None,
        compute=data.TaskPoolStrategy(size=count),
        # Trainers may hold every CPU that Ray counts, and a task that asked for one would starve.
        num_cpus=0,
        label_selector={"ray.io/node-id": node},
    ).take_all()
