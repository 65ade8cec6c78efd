"""Splitting parameters and optimizer state over the mesh, and keeping them so."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from algoray.trainers import jax_mesh
from algoray.trainers.shard_mode import mode


def split_layout(shape: Sequence[int]) -> NamedSharding:
    """Return the layout that splits the longest axis that divides evenly, if there is one."""
    mesh = jax_mesh.mesh()
    even = [axis for axis, length in enumerate(shape) if length and length % mesh.size == 0]
    if not even:
        return jax_mesh.replicated()
    axis = max(even, key=lambda axis: shape[axis])
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, jax_mesh.AXIS))


def _layout(outline: Any, split: bool) -> Any:
    if not split:
        return jax_mesh.replicated()
    return jax.tree.map(lambda leaf: split_layout(leaf.shape), outline)


def parameter_layout(outline: Any) -> Any:
    """Return the layout of parameters with these shapes."""
    return _layout(outline, mode() == "full")


def init(make_state: Callable[..., Any], *args: Any) -> Any:
    """Return `make_state(*args)`; no device ever holds more than its own part."""
    layout = _layout(jax.eval_shape(make_state, *args), mode() != "none")
    return jax.jit(make_state, out_shardings=layout)(*args)


class PinnedStep:
    """A compiled step whose state leaves in the layout in which it first came.

    Left alone, the compiler picks the outputs' layout: state could drift to whole copies, and
    the second step would compile again.
    """

    def __init__(self, step: Callable[..., Any], static_argnums: Sequence[int]) -> None:
        self._step = step
        self._static = tuple(static_argnums)
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def __call__(self, state: Any, *args: Any) -> Any:
        structure = jax.tree.structure(state)
        if (compiled := self._compiled.get(structure)) is None:
            state = jax.tree.map(jax_mesh.on_mesh, state)
            # What holds no array may change its form, as an empty model state does.
            layout = jax.tree.map(
                lambda leaf: getattr(leaf, "sharding", None),
                state,
                is_leaf=lambda node: not jax.tree.leaves(node),
            )
            compiled = self._compiled[structure] = jax.jit(
                self._step,
                static_argnums=self._static,
                donate_argnums=0,
                out_shardings=(layout, jax_mesh.replicated()),
            )
        return compiled(state, *args)
