"""The one global mesh, and the layouts of arrays on it."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "batch"


@functools.cache
def mesh() -> Mesh:
    """Return the mesh over all devices of all workers."""
    # Some submissions build this very mesh themselves; `jax.make_mesh` would differ from theirs
    # in its axis types, and may reorder the devices.
    return Mesh(np.array(jax.devices()), (AXIS,))


@functools.cache
def replicated() -> NamedSharding:
    """Return the layout with a whole copy on every device."""
    return NamedSharding(mesh(), PartitionSpec())


@functools.cache
def by_batch() -> NamedSharding:
    """Return the layout that splits the first axis over all devices."""
    return NamedSharding(mesh(), PartitionSpec(AXIS))


@functools.cache
def by_local_device() -> NamedSharding:
    """Return the layout of pmap-era submissions: a leading axis over this worker's devices."""
    return NamedSharding(Mesh(np.array(jax.local_devices()), (AXIS,)), PartitionSpec(AXIS))


def forget() -> None:
    """Drop the mesh, for a process whose devices are about to change."""
    for cached in (mesh, replicated, by_batch, by_local_device):
        cached.cache_clear()


def from_host(value: Any, layout: NamedSharding) -> jax.Array:
    """Place a value that every worker holds; `device_put` would check that with a collective."""
    host = np.asarray(value)
    return jax.make_array_from_callback(host.shape, layout, lambda index: host[index])


def on_mesh(leaf: Any) -> Any:
    """Return the leaf as it is if it lies on a mesh, else with a copy on every device."""
    if isinstance(getattr(leaf, "sharding", None), NamedSharding):
        return leaf
    return from_host(leaf, replicated())


def to_host(array: Any) -> np.ndarray:
    """Return the whole array; for a sharded one, every worker must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = jax.jit(_same, out_shardings=replicated())(array)
    return np.asarray(array)


def _same(array: jax.Array) -> jax.Array:
    return array


def copy_per_device(tree: Any) -> Any:
    """Give every leaf a leading axis with one copy for each of this worker's devices."""

    def copied(leaf: Any) -> jax.Array:
        copies = np.broadcast_to(leaf, (jax.local_device_count(), *np.shape(leaf)))
        return from_host(copies, by_local_device())

    return jax.tree.map(copied, tree)
