"""The runner's view of JAX."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from algoray.runner.checkpoint.snapshot import Codec
from algoray.runner.compilation import CompilationTimer
from algoray.runner.data import Batch, for_device
from algoray.runner.facts import Ruleset
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import SPLIT_METRIC, Hardware, Keys, Predictor, State
from algoray.trainers import jax_compilation, jax_mesh, jax_startup
from algoray.trainers.jax_codec import JaxCodec
from algoray.trainers.jax_keys import JaxKeys


class Trainer:
    def __init__(self, hardware: Hardware, peers: Peers) -> None:
        with contextlib.ExitStack() as cleanup:
            self.missed_settings = jax_startup.start(hardware, peers, cleanup)
            self._cleanup = cleanup.pop_all()
        self._peers = peers
        self._pmap = hardware.setup.pmap
        # Its result is ready once its argument is. Unlike the argument, it is never donated.
        self._after = jax.jit(lambda _: jnp.zeros((), bool), keep_unused=True)

    def attach(self, workload: Any) -> None:
        def finish_per_device(batch: Batch) -> Any:
            devices = jax.local_device_count()
            batch = jax.tree.map(
                lambda leaf: leaf.reshape(devices, -1, *leaf.shape[1:]),
                workload.finish_batch(batch),
            )
            return getattr(workload, "finish_per_device", lambda same: same)(batch)

        def predict(params: Any, model_state: Any, batch: Batch) -> Any:
            return workload.predict(params, model_state, workload.finish_batch(batch))

        self._layout = jax_mesh.by_local_device() if self._pmap else jax_mesh.by_batch()
        finish = finish_per_device if self._pmap else workload.finish_batch
        self._finish_each = lambda batches: list(map(finish, batches))
        self._finish: Any = None
        self._predict = jax.jit(predict, out_shardings=jax_mesh.by_batch())

    def note_model(self, params: Any) -> None:
        pass  # JAX's parameters are values, on which nothing else can be kept.

    def device_names(self) -> list[str]:
        return [device.device_kind for device in jax.local_devices()]

    def keys(self, seed: int, ruleset: Ruleset) -> Keys:
        return JaxKeys(seed, ruleset, self._pmap)

    def place(self, batches: list[Batch]) -> list[Batch]:
        batches = list(map(for_device, batches))
        # Host arrays may go straight into a computation only if there is one process.
        if self._peers.workers > 1:
            batches = (
                jax.device_put(batches, self._layout)
                if self._pmap
                else jax.tree.map(_join_rows, batches)
            )
        self._finish = self._finish or self._compile_finish(batches)
        placed: list[Batch] = self._finish(batches)
        return placed

    def _compile_finish(self, batches: list[Batch]) -> Any:
        # A batch that keeps its form needs no second copy; JAX warns of other donations.
        before, after = (jax.eval_shape(change, batches) for change in (list, self._finish_each))
        return jax.jit(
            self._finish_each,
            in_shardings=self._layout,
            out_shardings=self._layout,
            donate_argnums=(0,) * (before == after),
        )

    def mark(self, state: State) -> Callable[[], Any] | None:
        leaf = state.params
        while isinstance(leaf, dict) and leaf:
            leaf = next(iter(leaf.values()))
        if not isinstance(leaf, jax.Array):
            leaf = next(iter(jax.tree.leaves(state.params)), None)
        wait: Callable[[], Any] = self._after(leaf).block_until_ready
        return wait

    def wait(self) -> None:
        # A submission may keep arrays where no tree shows them.
        for array in jax.live_arrays():
            if not array.is_deleted():
                array.block_until_ready()

    def hold(self, scalar: Any) -> Any:
        if not isinstance(scalar, jax.Array):
            return np.array(scalar)
        # Only rank 0 logs, so the copy must not be a computation over all processes.
        if scalar.is_fully_replicated or scalar.size == 1:
            return jnp.copy(scalar.addressable_data(0))
        if not scalar.is_fully_addressable:
            raise TypeError(SPLIT_METRIC)
        return jnp.copy(scalar)

    @contextlib.contextmanager
    def evaluating(self, state: State) -> Iterator[Predictor]:
        params, model_state = state.params, state.model
        if self._pmap:
            params, model_state = self._merge_copies(params, model_state)
        params, model_state = jax.tree.map(jax_mesh.on_mesh, (params, model_state))

        def start(batch: Batch) -> Callable[[], Any]:
            rows = jax.tree.map(_join_rows, for_device(batch))
            predictions = self._predict(params, model_state, rows)
            return lambda: jax.tree.map(_my_rows, predictions)

        yield start

    def _merge_copies(self, params: Any, model_state: Any) -> tuple[Any, Any]:
        """Return the first device's parameters, and batch statistics averaged over all."""
        first = jax.tree.map(lambda leaf: np.asarray(leaf)[0], params)
        means = jax.tree.map(lambda leaf: np.asarray(leaf).mean(0).astype(leaf.dtype), model_state)
        everyones = self._peers.gather(means)
        return self._peers.broadcast(lambda: first), jax.tree.map(
            lambda *leaves: np.mean(leaves, 0).astype(leaves[0].dtype), *everyones
        )

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        for path, leaf in jax.tree.leaves_with_path(state.params):
            array = jax_mesh.to_host(leaf)
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            yield name, array[0] if self._pmap else array

    def codec(self) -> Codec:
        return JaxCodec(self._pmap)

    def peak_device_bytes(self) -> int | None:
        statistics = [device.memory_stats() or {} for device in jax.local_devices()]
        return max(entry.get("peak_bytes_in_use", 0) for entry in statistics) or None

    def timed_compilation(self) -> contextlib.AbstractContextManager[CompilationTimer]:
        return jax_compilation.timed()

    def trace(self, folder: Path) -> contextlib.AbstractContextManager[Any]:
        return jax.profiler.trace(folder)

    def add_up(self, numbers: int) -> float:
        rows = _join_rows(np.ones((jax.local_device_count(), numbers), np.float32))
        sums = jax.jit(_sum_of_rows, out_shardings=jax_mesh.replicated())(rows)
        return float(np.asarray(sums)[-1])

    def close(self) -> None:
        self._cleanup.close()


def _join_rows(rows: np.ndarray) -> jax.Array:
    """Return the global array of which these are this worker's rows."""
    devices = jax.local_devices()
    size = len(rows) // len(devices)
    parts = [rows[i * size : (i + 1) * size] for i in range(len(devices))]
    shape = (len(rows) * jax.process_count(), *rows.shape[1:])
    return jax.make_array_from_single_device_arrays(
        shape, jax_mesh.by_batch(), jax.device_put(parts, devices)
    )


def _sum_of_rows(rows: jax.Array) -> jax.Array:
    return rows.sum(0)


def _my_rows(array: jax.Array) -> np.ndarray:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])
