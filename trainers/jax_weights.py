"""A JAX checkpoint as NumPy arrays, and its weights put into a new model."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from algoray.runner.checkpoint.reading import PlainReader
from algoray.runner.checkpoint.state import SHARDED
from algoray.runner.errors import UsageError
from algoray.runner.trainer import State
from algoray.trainers import jax_codec, jax_mesh


def _sharded(folder: Path) -> dict[str, np.ndarray]:
    if not folder.exists():
        return {}
    import orbax.checkpoint as orbax

    names = map(str, range(len(json.loads(folder.with_suffix(".json").read_bytes()))))
    how = dict.fromkeys(names, orbax.RestoreArgs(restore_type=np.ndarray))
    asked = orbax.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how)
    return dict(jax_codec.handler().restore(jax_codec.orbax_path(folder), args=asked))


def read(reader: PlainReader) -> State:
    """Return the state. Of pmap's copies it has the first, but the mean of batch statistics."""
    sharded, per_device = _sharded(reader.folder / SHARDED), []

    def mean(stored: Any) -> Any:
        per_device.append(copies := jax_codec.fetched(stored))
        return copies.mean(0).astype(copies.dtype)

    ops: dict[str, Any] = {
        "device": lambda index, platform: f"{platform}:{index}",
        "key": lambda data, kind: data,
        "donated": lambda: None,
        "stored": lambda *where: functools.partial(reader.array, *where),
        "per_device": lambda stored: jax_codec.fetched(stored)[0],
        "sharded": lambda index: sharded[str(index)],
        "array": lambda stored, *_: jax_codec.fetched(stored),
    }
    optimizer, params = reader.load(reader.ranks[0]["shared"], ops)
    own = [reader.load(rank["own"], ops | {"per_device": mean})[0] for rank in reader.ranks]
    if per_device:
        own[0] = jax.tree.map(lambda *all: np.mean(all, 0).astype(all[0].dtype), *own)
    return State(optimizer, params, own[0])


def put(fresh: tuple[Any, Any], saved: tuple[Any, Any], pmap: bool) -> tuple[Any, Any]:
    """Return the saved parameters and model state, laid out as the fresh ones are."""

    def named(tree: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(p, simple=True, separator="/"): leaf for p, leaf in leaves}

    wanted, found = named(fresh), named(saved)
    for name in sorted({*wanted, *found}):
        here = wanted[name].shape[pmap:] if name in wanted else "absent"
        if here != (there := np.shape(found[name]) if name in found else "absent"):
            raise UsageError(f"{name[2:]} is {there} there, and {here} here")
    placed = [
        jax_mesh.from_host(
            np.broadcast_to(found[name], like.shape).astype(like.dtype), like.sharding
        )
        for name, like in wanted.items()
    ]
    params, model_state = jax.tree.unflatten(jax.tree.structure(fresh), placed)
    return params, model_state
