"""JAX arrays in a checkpoint: sharded ones go to Orbax, the rest are stored as they are."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from algoray.runner.checkpoint.snapshot import Op, Writer
from algoray.runner.checkpoint.unpickling import Reader
from algoray.runner.errors import UsageError
from algoray.runner.system.files import write_atomically
from algoray.runner.trainer import State
from algoray.trainers import jax_mesh
from algoray.trainers.jax_sharding import split_layout


def _axes(array: jax.Array) -> list[Any]:
    """Return the mesh axis of each of the array's axes, as JSON can hold it."""
    return list(getattr(array.sharding, "spec", ()))


def _layout(axes: list[Any], shape: list[int]) -> NamedSharding:
    """Return the saved layout, or ours for this shape if the devices no longer divide it."""
    devices = jax.device_count()
    pairs = zip(axes, shape, strict=False)
    if all(name is None or (name == jax_mesh.AXIS and n % devices == 0) for name, n in pairs):
        return NamedSharding(jax_mesh.mesh(), PartitionSpec(*axes))
    return split_layout(shape)


class _Stored:
    """Stands for a host array in a pickle, whose memo would keep the array itself to the end."""

    def __init__(self, host: np.ndarray, writer: Writer) -> None:
        self.where = writer.blob(lambda: host), host.dtype, host.shape


def fetched(stored: Any) -> Any:
    """Return the host array; version 1 of the format gives it at once."""
    return stored() if callable(stored) else stored


class JaxCodec:
    def __init__(self, pmap: bool) -> None:
        self._pmap = pmap
        self._sharded: list[jax.Array] = []

    def contents(self, state: State) -> tuple[Any, Any]:
        # Under pmap each device has batch statistics of its own.
        return (state.optimizer, state.params), state.model

    def fixtures(self, state: State) -> Mapping[str, Any]:
        return {"mesh": jax_mesh.mesh()}

    def homes(self, state: State) -> Mapping[str, Any]:
        return {}

    def homes_in(self, name: str, value: Any) -> Mapping[str, Any]:
        return {}  # JAX's arrays never change.

    def fingerprint(self, value: Any) -> Any:
        return None

    def pointer_of(self, value: Any) -> int:
        return 0

    def span_of(self, value: Any) -> None:
        return None

    def note_fresh(self, state: State) -> None:
        pass

    def kept_on_model(self, state: State) -> Mapping[str, Any]:
        return {}

    def unsaved(self, state: State) -> list[str]:
        return []

    def emptied(self, fresh: State) -> State:
        return State(None, None, None)

    def adopt(self, fresh: State, shared: Any, own: Any) -> State:
        return State(shared[0], shared[1], own)

    def reduce(self, value: Any, writer: Writer) -> Any:
        if isinstance(value, _Stored):
            return Op("stored"), value.where
        if isinstance(value, jax.Device):
            return Op("device"), (jax.devices(value.platform).index(value), value.platform)
        if not isinstance(value, jax.Array):
            return None
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return Op("key"), (jax.random.key_data(value), str(jax.random.key_impl(value)))
        if value.is_deleted():
            return Op("donated"), ()
        shape, axes = value.shape, _axes(value)
        per_device = self._pmap and shape[:1] == (jax.local_device_count(),) and any(axes[:1])
        if writer.surveying:
            return Op("array"), (value.dtype.name, shape[per_device:])
        if per_device:
            copies = np.asarray(value)
            alike = all(copy.tobytes() == copies[0].tobytes() for copy in copies[1:])
            return Op("per_device"), (_Stored(copies[:1] if alike else copies, writer),)
        if not value.is_fully_replicated:
            self._sharded.append(value)
            return Op("sharded"), (len(self._sharded) - 1,)
        on_mesh = isinstance(value.sharding, NamedSharding) and not self._pmap
        return Op("array"), (
            _Stored(np.asarray(value), writer),
            axes if on_mesh else None,
            value.weak_type,
        )

    def ops(self, reader: Reader) -> Mapping[str, Callable[..., Any]]:
        return {
            "device": lambda index, platform: jax.devices(platform)[index],
            "key": lambda data, kind: jax.random.wrap_key_data(data, impl=kind),
            "donated": lambda: None,
            "stored": lambda *where: functools.partial(reader.array, *where),
            "per_device": lambda stored: _per_device(fetched(stored)),
            "sharded": lambda index: self._sharded[index],
            "array": lambda stored, *how: _array(fetched(stored), *how),
        }

    def save_sharded(self, folder: Path) -> None:
        if not self._sharded:
            return
        import orbax.checkpoint as orbax

        arrays = {str(i): array for i, array in enumerate(self._sharded)}
        # Orbax would wait for rank 0 to make the inner folder, which a bucket's ranks never see.
        (folder / "array_metadatas").mkdir(parents=True, exist_ok=True)
        try:
            handler().save(orbax_path(folder), args=orbax.args.PyTreeSave(arrays))
        except ValueError as error:  # How Orbax's storage layer reports a failed write.
            raise OSError(str(error).split(" [source locations")[0]) from None
        if jax.process_index() == 0:
            outline = [(a.shape, a.dtype.name, _axes(a)) for a in self._sharded]
            write_atomically(folder.with_suffix(".json"), json.dumps(outline))

    def load_sharded(self, folder: Path) -> None:
        if not folder.exists():
            return
        import orbax.checkpoint as orbax

        outline = json.loads(folder.with_suffix(".json").read_bytes())
        wanted = {
            str(i): jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=_layout(axes, shape))
            for i, (shape, dtype, axes) in enumerate(outline)
        }
        how = orbax.checkpoint_utils.construct_restore_args(wanted)
        restored = handler().restore(
            orbax_path(folder), args=orbax.args.PyTreeRestore(wanted, restore_args=how)
        )
        self._sharded = [restored[name] for name in wanted]


def handler() -> Any:
    """Return Orbax without its own commit, and with a file per shard.

    Then the ranks need not see each other's files while they write, as in a bucket.
    """
    import orbax.checkpoint as orbax

    return orbax.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)


def orbax_path(folder: Path) -> Any:
    from etils import epath

    return epath.Path(folder)


def _per_device(copies: np.ndarray) -> jax.Array:
    devices = jax.local_device_count()
    if len(copies) not in (1, devices):
        raise UsageError(
            f"Cannot resume with {devices} devices a worker: the state differs from device to "
            f"device. Use --devices-per-worker {len(copies)}, as before."
        )
    spread = np.broadcast_to(copies, (devices, *copies.shape[1:]))
    return jax_mesh.from_host(spread, jax_mesh.by_local_device())


def _array(host: np.ndarray, axes: list[Any] | None, weak: bool) -> jax.Array:
    # A scalar that came from Python gives way in type promotion, and must go on doing so.
    value = jnp.asarray(host.item()) if weak and host.ndim == 0 else host
    if axes is None:
        # Placing is asynchronous, so without the wait all host arrays could pile up.
        return jnp.asarray(value).block_until_ready()
    if value is not host:
        placed: jax.Array = jax.jit(lambda same: same, out_shardings=jax_mesh.replicated())(value)
        return placed
    return jax_mesh.from_host(host, _layout(axes, list(host.shape))).block_until_ready()
