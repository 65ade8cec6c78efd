"""Running a preparation's jobs on Ray Data."""

from collections.abc import Iterator, Sequence
from typing import Any

from algoray.cluster.connection import connected
from algoray.datasets.preparation import Task, side_by_side
from algoray.runner.errors import WorkerLostError


def on_ray_data(address: str | None, tasks: Sequence[Task]) -> Iterator[str | None]:
    """Run the tasks side by side, on any nodes."""
    with connected(address):
        import ray
        import ray.data

        if not ray.cluster_resources().get("CPU"):
            # An autoscaler would answer with GPU nodes, which need not see this machine's folders.
            yield from side_by_side(tasks)
            return
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        context.execution_no_progress_timeout_s = -1  # One task may take hours.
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
