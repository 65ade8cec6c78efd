from typing import Any, NamedTuple

import jax
import optax


class Velocity(NamedTuple):
    tree: Any


def heavy(learning_rate=0.1, beta=0.9):
    def init(params):
        return Velocity(jax.tree.map(jax.numpy.zeros_like, params))

    def update(grads, state, params=None):
        tree = jax.tree.map(lambda old, grad: beta * old + grad, state.tree, grads)
        return jax.tree.map(lambda new: -learning_rate * new, tree), Velocity(tree)

    return optax.GradientTransformation(init, update)
