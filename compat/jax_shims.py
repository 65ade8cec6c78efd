"""Names that JAX has removed since published submissions were written."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from algoray.runner.system.patches import patched

_clip = jnp.clip
_OLD_CLIP_NAMES = {"a_min": "min", "a_max": "max"}


def _clip_with_old_names(*args: Any, **kwargs: Any) -> Any:
    if "a" in kwargs:
        args = (kwargs.pop("a"), *args)
    return _clip(*args, **{_OLD_CLIP_NAMES.get(name, name): v for name, v in kwargs.items()})


@contextmanager
def applied() -> Iterator[None]:
    with (
        patched(jax, "tree_map", jax.tree.map),
        patched(jax, "tree_leaves", jax.tree.leaves),
        patched(jax, "tree_flatten", jax.tree.flatten),
        patched(jax, "tree_unflatten", jax.tree.unflatten),
        patched(jnp, "clip", _clip_with_old_names),
    ):
        yield
