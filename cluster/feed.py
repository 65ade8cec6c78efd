"""Loader workers as Ray Data tasks on their trainer's node."""

import logging
from collections.abc import Callable
from typing import Any

import ray

from algoray.trials.loaders import RESTARTS


def on_ray_data(loader: Callable[[], int], count: int) -> None:
    """Run so many copies of the loader until they return; Ray starts one again if it is killed.

    A task lasts as long as the trial, and its batches go straight to the trainer: a block for
    each would cost more to plan and to move than a cached image costs to crop.
    """

    def load(_: Any) -> dict[str, list[int]]:
        return {"batches": [loader()]}

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    seats = ray.data.from_items(list(range(count)), override_num_blocks=count)
    seats.context.enable_progress_bars = False
    seats.context.print_on_execution_start = False
    # A loader reports only at its end, which Ray Data would take for a hang.
    seats.context.execution_no_progress_timeout_s = -1
    seats.map_batches(
        load,
        batch_size=None,
        compute=ray.data.TaskPoolStrategy(size=count),
        # Trainers may hold every CPU that Ray counts, and a task that asked for one would starve.
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        max_retries=RESTARTS,
    ).take_all()
