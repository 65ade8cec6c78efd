"""Training batches through Ray Data: a dataset of batch numbers, mapped by a pool of actors."""

import contextlib
import itertools
import pickle
import struct
import sys
import threading
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from algoray.cluster.mailbox import on_node
from algoray.runner.data import Batch
from algoray.runner.errors import AlgorayError, UsageError, WorkerLostError
from algoray.trials.worker.loaders import TRIES_PER_BATCH, BatchMaker, Fetch, died_making, run_ahead

_START_S = 600.0
_STOP_S = 10.0
# Ray Data looks at its tasks every 0.1 s. By default each block then waits for a second look.
_PROMPTLY = {"RAY_DATA_METADATA_PREFETCH_ON_THREAD": "0"}


def _as_block(made: Batch | AlgorayError) -> pa.Table:
    """Return one row, whose cells are the batch's outline and, without a copy, its arrays."""
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(made, protocol=5, buffer_callback=buffers.append)
    cells = {}
    for number, content in enumerate([outline, *(buffer.raw() for buffer in buffers)]):
        ends = pa.array([0, len(content)], pa.int64()).buffers()[1]
        cell = pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, pa.py_buffer(content)])
        cells[str(number)] = cell
    return pa.table(cells)


def _content(cell: pa.Array) -> memoryview:
    # Arrow copies a cell that is read as a scalar.
    _, ends, content = cell.buffers()
    start, end = struct.unpack_from("=2q", ends, 8 * cell.offset)
    return memoryview(content or b"")[start:end].toreadonly()


def _from_block(block: pa.Table) -> Batch | AlgorayError:
    """Return the batch as read-only views of the object store; placing it makes the one copy."""
    cells = (column.chunk(0) for column in block.columns if not column.null_count)
    outline, *buffers = map(_content, cells)
    made: Batch | AlgorayError = pickle.loads(outline, buffers=buffers)
    return made


class BatchNumbers(ray.data.Datasource):
    """One endless read task, so that a long trial costs no planning.

    It gives a number only once the trainer has asked for that batch. Ray's own backpressure goes
    by bytes, and would let loaders work far ahead while the clock is stopped.
    """

    def __init__(self, stream: Any, first: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stream, self._first = stream, first

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        stream, first = self._stream, self._first

        def read() -> Iterator[pa.Table]:
            index = first
            while (limit := ray.get(stream.wanted_from.remote(index))) is not None:
                yield from (pa.table({"index": [number]}) for number in range(index, limit))
                index = limit

        return [ray.data.ReadTask(read, BlockMetadata(None, None, None, None))]


class MakeBatch:
    def __init__(self, maker: BatchMaker, stream: Any) -> None:
        self._maker = maker
        stream.launched.remote()
        stream.arrive.remote(maker.warm_up())

    def __call__(self, number: pa.Table) -> pa.Table:
        return _as_block(self._maker(number["index"][0].as_py()))


class _Stream:
    """Executes the dataset. In the trainer's process, that would hold Python's lock."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._blocks: dict[int, Any] = {}
        self._arrivals, self._limit, self._reading = 0, 0, False
        self._launches = 0
        self._failure: AlgorayError | None = None
        self._statistics = ""

    def start(self, maker: BatchMaker, count: int, where: dict[str, Any]) -> AlgorayError | None:
        threading.Thread(
            target=self._execute,
            args=(maker, count, where, ray.get_runtime_context().current_actor),
            daemon=True,
        ).start()

        def ready() -> object:
            return self._failure or (self._arrivals >= count and self._reading)

        with self._changed:
            # On another node a loader may be copying the data, which the driver's limit covers.
            if self._changed.wait_for(ready, _START_S) or (
                maker.anywhere and self._launches >= count and self._changed.wait_for(ready)
            ):
                return self._failure
        return UsageError(
            f"Only {self._arrivals} of {count} loader workers started in {_START_S:.0f} s. "
            "Give a smaller --loader-workers."
        )

    def _execute(self, maker: BatchMaker, count: int, where: dict[str, Any], me: Any) -> None:
        context, indices = ray.data.DataContext.get_current(), itertools.count(maker.position)
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1  # So that no two numbers share a block.
        context.execution_no_progress_timeout_s = -1  # An evaluation may outlast any limit.
        try:
            numbers = BatchNumbers(me, maker.position)
            dataset = ray.data.read_datasource(
                numbers, override_num_blocks=1, ray_remote_args=on_node()
            )
            dataset = dataset.map_batches(
                MakeBatch,
                fn_constructor_args=(maker, me),
                batch_size=None,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=count, max_tasks_in_flight_per_actor=2),
                max_task_retries=TRIES_PER_BATCH - 1,
                **where,
            )
            for bundle in dataset.iter_internal_ref_bundles():
                with self._changed:
                    self._blocks |= {next(indices): block for block in bundle.block_refs}
                    self._changed.notify_all()
            statistics = dataset.stats()
        except Exception as error:
            statistics = f"The dataset failed: {error}"
        with self._changed:
            self._failure, self._statistics = (
                self._failure or died_making(next(indices)),
                statistics,
            )
            self._changed.notify_all()

    def launched(self) -> None:
        with self._changed:
            self._launches += 1

    def arrive(self, failure: AlgorayError | None) -> None:
        with self._changed:
            self._arrivals, self._failure = self._arrivals + 1, self._failure or failure
            self._changed.notify_all()

    def wanted_from(self, index: int) -> int | None:
        """Wait until that batch is wanted, and return the first that is not; None at the end."""
        with self._changed:
            self._reading = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._failure or self._limit > index)
            return None if self._failure else self._limit

    def block(self, index: int) -> list[Any] | AlgorayError:
        with self._changed:
            self._limit = max(self._limit, index + 1)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._failure or index in self._blocks)
            return [self._blocks.pop(index)] if index in self._blocks else self._failure or []

    def close(self) -> str:
        self.arrive(WorkerLostError("The loader workers were stopped."))
        with self._changed:
            self._changed.wait_for(lambda: self._statistics, _STOP_S)
            return self._statistics


def spare_cpus() -> int:
    return int(ray.available_resources().get("CPU", 0))


@contextlib.contextmanager
def on_ray_data(maker: BatchMaker, count: int) -> Iterator[Fetch]:
    """The pool of runs on Ray. The dataset's statistics go to the worker's log at the end."""
    # Trainers may hold every CPU that Ray counts, and a loader that asked for one would starve.
    spare = spare_cpus() >= count * maker.shard.workers
    where = (
        {"num_cpus": 1, "scheduling_strategy": "SPREAD"} if maker.anywhere and spare else on_node()
    )
    calls = run_ahead(count) + count + 2
    options = {**on_node(), "max_concurrency": calls, "runtime_env": {"env_vars": _PROMPTLY}}
    stream: Any = ray.remote(_Stream).options(**options).remote()

    def fetch(index: int) -> Batch | AlgorayError:
        try:
            found = ray.get(stream.block.remote(index))
            return found if isinstance(found, AlgorayError) else _from_block(ray.get(found[0]))
        except ray.exceptions.RayError as error:
            return WorkerLostError(f"Batch {index} was lost ({type(error).__name__}).")

    try:
        try:
            failure = ray.get(stream.start.remote(maker, count, where))
        except ray.exceptions.RayError:
            failure = WorkerLostError("The loader workers were lost as they started.")
        if failure:
            raise failure
        yield fetch
    finally:
        with contextlib.suppress(ray.exceptions.RayError):
            print(ray.get(stream.close.remote(), timeout=2 * _STOP_S), file=sys.stderr, flush=True)
        ray.kill(stream)
