"""Running a preparation's jobs on Ray Data."""

from collections.abc import Iterator, Sequence
from typing import Any

from algoray.cluster.connection import connected
from algoray.datasets.preparation import Task
from algoray.runner.errors import WorkerLostError


def on_ray_data(address: str | None, tasks: Sequence[Task]) -> Iterator[str | None]:
    """Run the tasks side by side, on any nodes."""
    with connected(address):
        import ray
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        # By reference, or the descriptions of all tasks would travel with each one.
        stored = [ray.put(task) for task in tasks]

        def run(row: dict[str, Any]) -> dict[str, Any]:
            return {"complaint": ray.get(stored[row["id"]])() or ""}

        jobs = ray.data.range(len(tasks), override_num_blocks=len(tasks)).map(run)
        try:
            for batch in jobs.iter_batches(batch_size=None, prefetch_batches=0):
                yield from (str(text) or None for text in batch["complaint"])
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
            raise WorkerLostError(
                f"A preparing worker died ({type(error).__name__}). Run the command again; "
                "it carries on."
            ) from None
