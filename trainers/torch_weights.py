"""A PyTorch checkpoint as whole tensors on the CPU, and its weights put into a new model."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch

from algoray.runner.checkpoint.reading import PlainReader
from algoray.runner.checkpoint.state import SHARDED
from algoray.runner.errors import UsageError
from algoray.runner.trainer import State
from algoray.trainers import torch_sharding
from algoray.trainers.torch_codec import SHARING_OPS


def _sharded(folder: Path) -> dict[str, torch.Tensor]:
    if not folder.exists():
        return {}
    import torch.distributed.checkpoint as dcp

    outline = json.loads(folder.with_suffix(".json").read_bytes())
    tensors = {
        str(index): torch.empty(shape, dtype=getattr(torch, dtype))
        for index, (shape, dtype) in enumerate(outline)
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*single process")
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
    return tensors


def read(reader: PlainReader) -> State:
    """Return rank 0's state, with the parameters and the buffers by name."""
    sharded, names = _sharded(reader.folder / SHARDED), {}

    def at_home(home: Any, tensor: torch.Tensor) -> torch.Tensor:
        names[id(tensor)] = home and home[0]
        return tensor

    def tensor(home: Any, storage: Any, view: Any, kind: Any) -> torch.Tensor:
        return at_home(home, torch.empty(0, dtype=view[0]).set_(storage, *view[1:]))

    def by_name(tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {names[id(one)]: one for one in tensors if isinstance(names[id(one)], str)}

    ops: dict[str, Any] = {
        "device": lambda: torch.device("cpu"),
        "memory": lambda home, digest, _: torch.from_numpy(reader.blob(digest)).untyped_storage(),
        "tensor": tensor,
        "sharded": lambda home, index: at_home(home, sharded[str(index)]),
        "set_extras": lambda target, extras: target.__dict__.update(extras[1]),
        **SHARING_OPS,
    }
    shared = reader.load(reader.ranks[0]["shared"], ops)
    own = reader.load(reader.ranks[0]["own"], ops)[0]
    return State(shared[1], by_name(shared[0]), by_name(own[0]))


@torch.no_grad()
def put(fresh: tuple[Any, Any], saved: tuple[Any, Any], pmap: bool) -> tuple[Any, Any]:
    """Copy the saved parameters and buffers into the fresh model, and return that."""
    model, found = torch_sharding.bare(fresh[0]), {**saved[0], **saved[1]}
    for name, target in (*model.named_parameters(), *model.named_buffers()):
        if (there := tuple(found[name].shape) if name in found else "absent") != target.shape:
            raise UsageError(f"{name} is {there} there, and {tuple(target.shape)} here")
        split = torch_sharding.is_split(target)
        torch_sharding.local(target).copy_(
            torch_sharding.my_rows(found[name]) if split else found[name]
        )
    return fresh
