"""What submissions import as `jax_sharding_utils`."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from algoray.trainers import jax_mesh

get_replicate_sharding = jax_mesh.replicated
get_batch_dim_sharding = jax_mesh.by_batch


def _place(tree: Any, layout: NamedSharding) -> Any:
    def place(leaf: Any) -> Any:
        if jax.process_count() == 1 or isinstance(leaf, jax.core.Tracer):
            return jax.device_put(leaf, layout)
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return jax.device_put(leaf, layout)
        return jax_mesh.from_host(leaf, layout)

    return jax.tree.map(place, tree)


def replicate(x: Any) -> Any:
    """Return the tree with a whole copy of each leaf on every device."""
    return _place(x, jax_mesh.replicated())


def shard_along_batch_dim(x: Any) -> Any:
    """Return the tree with each leaf's first axis split over all devices."""
    return _place(x, jax_mesh.by_batch())
