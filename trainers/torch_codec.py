"""PyTorch tensors in a checkpoint: split ones go to `torch.distributed.checkpoint`."""

import json
import operator
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from algoray.runner.checkpoint.sharing import Span
from algoray.runner.checkpoint.snapshot import Op, Writer
from algoray.runner.checkpoint.unpickling import Reader
from algoray.runner.errors import TrialError
from algoray.runner.system.files import write_atomically
from algoray.runner.trainer import State
from algoray.trainers import torch_attributes, torch_mesh, torch_sharding
from algoray.trainers.torch_attributes import ModelAttributes


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_leaf(tensor: torch.Tensor) -> bool:
    """A weight's view from `no_grad` is none, and raises if asked once the weight has changed."""
    is_view_of_a_weight = tensor._base is not None and tensor._base.requires_grad
    return not is_view_of_a_weight and tensor.is_leaf


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _memory_view(base: Any, offset: int, length: int) -> torch.UntypedStorage:
    memory = base if isinstance(base, np.ndarray) else _host_bytes(base)
    window = memory.reshape(-1).view(np.uint8)[offset : offset + length]
    return torch.from_numpy(window).untyped_storage()


def _host_bytes(storage: torch.UntypedStorage) -> np.ndarray:
    return _as_bytes(storage).numpy()


# The steps that restore memory which NumPy arrays and tensors share.
SHARING_OPS: dict[str, Callable[..., Any]] = {
    "memory_view": _memory_view,
    "host_bytes": _host_bytes,
}


class TorchCodec:
    """Stores memory and the views of it apart, so that tensors that shared it still do."""

    def __init__(self, attributes: ModelAttributes) -> None:
        self._attributes = attributes
        self._sharded: list[torch.Tensor] = []

    def contents(self, state: State) -> tuple[Any, Any]:
        model = torch_sharding.bare(state.params)
        on_gpu = torch_mesh.device().type == "cuda"
        generators = torch.get_rng_state(), torch.cuda.get_rng_state() if on_gpu else None
        shared: Any = list(model.parameters()), state.optimizer, state.model
        if attributes := self._attributes.state(state.params):
            shared += (attributes,)
        # Each rank has batch statistics of its own.
        return shared, (list(model.buffers()), generators, torch_attributes.modes(state.params))

    def fixtures(self, state: State) -> Mapping[str, Any]:
        named = self._attributes.fixtures()
        inner = state.params._modules.get("_orig_mod", state.params)
        wrappers = {"wrapper": inner, "container": state.params}
        return {**named, **wrappers, "group": dist.group.WORLD, "mesh": torch_mesh.mesh()}

    def homes(self, state: State) -> Mapping[str, Any]:
        model = torch_sharding.bare(state.params)
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        tensors = {name: t for name, t in tensors.items() if name in self._attributes.tensors}
        memory = {
            f"memory:{name}": tensor.untyped_storage()
            for name, tensor in tensors.items()
            if not torch_sharding.is_split(tensor)
        }
        return {**tensors, **memory}

    def homes_in(self, name: str, value: Any) -> Mapping[str, Any]:
        if _is_dense(value) and not value.is_meta:
            return {name: value, f"memory:{name}": value.untyped_storage()}
        is_split = issubclass(type(value), torch.Tensor) and torch_sharding.is_split(value)
        return {name: value} if is_split else {}

    def fingerprint(self, value: Any) -> Any:
        if not _is_dense(value):
            return object()  # All ranks must store a split tensor, whoever's rows have changed.
        # Only its own elements, since many tensors may be views of one large storage.
        content = value.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy()
        grad = value.grad if _is_leaf(value) else None
        form = value.storage_offset(), tuple(value.shape), value.requires_grad
        extras = tuple(vars(value).items())
        return zlib.crc32(content.data), form, extras, grad is not None and self.fingerprint(grad)

    def pointer_of(self, value: Any) -> int:
        return int(value.data_ptr()) if _is_dense(value) else 0

    def span_of(self, value: Any) -> Span | None:
        if type(value) is not torch.UntypedStorage or value.device.type != "cpu":
            return None
        return Span(value.data_ptr(), value.data_ptr() + value.nbytes(), value)

    def note_fresh(self, state: State) -> None:
        self._attributes.note_fresh(state.params)

    def kept_on_model(self, state: State) -> Mapping[str, Any]:
        return self._attributes.built_with()

    def unsaved(self, state: State) -> list[str]:
        return self._attributes.lost(state.params)

    def emptied(self, fresh: State) -> State:
        return State(None, fresh.params, None)

    def adopt(self, fresh: State, shared: Any, own: Any) -> State:
        self._attributes.restore(fresh.params, shared[3] if len(shared) > 3 else ())
        torch_attributes.set_modes(fresh.params, own[2] if len(own) > 2 else {})
        on_cpu, on_gpu = own[1]
        torch.set_rng_state(on_cpu)
        if on_gpu is not None and torch_mesh.device().type == "cuda":
            torch.cuda.set_rng_state(on_gpu)
        return State(shared[1], fresh.params, shared[2])

    def reduce(self, value: Any, writer: Writer) -> Any:
        if isinstance(value, torch.device) and value == torch_mesh.device() and value.type != "cpu":
            return Op("device"), ()
        if isinstance(value, torch.UntypedStorage):
            if shared := writer.sharing.views.get(id(value)):
                return Op("memory_view"), (shared.base, shared.offset, value.nbytes())
            digest = writer.blob(lambda: _as_bytes(value).cpu().numpy())
            return Op("memory"), (writer.home(value), digest, value.device.type != "cpu")
        # A handle's own pickle leads to a copy of its table, and so would remove nothing. The
        # survey takes that one all the same, since stored checkpoints count on its numbering.
        is_handle = isinstance(value, RemovableHandle) and not writer.surveying
        if is_handle and (handle := self._attributes.handle_like(value)):
            return operator.getitem, ((handle,), 0)
        if not isinstance(value, torch.Tensor):
            return None
        if torch_sharding.is_split(value):
            if not all(placement.is_shard(0) for placement in value.placements):  # type: ignore[attr-defined]
                raise TrialError(
                    "Only DTensors that are split along their first axis can be checkpointed. "
                    "Keep the local tensors instead, or run with --keep-checkpoints 0."
                )
            self._sharded.append(value.detach())
            recipe: Any = Op("sharded"), (writer.home(value), len(self._sharded) - 1)
            extras = {name: v for name, v in vars(value).items() if not name.startswith("_")}
        elif _is_dense(value):
            view = value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
            kind = isinstance(value, torch.nn.Parameter), value.requires_grad and _is_leaf(value)
            recipe = Op("tensor"), (writer.home(value), value.untyped_storage(), view, kind)
            extras = dict(vars(value))
        else:
            return None
        # Gradients may be accumulated over steps.
        grad = value.grad if _is_leaf(value) else None
        return *recipe, (grad, extras), None, None, Op("set_extras")

    def ops(self, reader: Reader) -> Mapping[str, Callable[..., Any]]:
        def memory(home: Any, digest: str, on_gpu: bool) -> torch.UntypedStorage:
            content = torch.from_numpy(reader.blob(digest))
            if home and (fresh := reader.fresh(home)).nbytes() == len(content):
                return _as_bytes(fresh).copy_(content).untyped_storage()
            return content.to(torch_mesh.device() if on_gpu else "cpu", copy=True).untyped_storage()

        def tensor(home: Any, storage: Any, view: Any, kind: tuple[bool, bool]) -> Any:
            dtype, *where = view
            made = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *where)
            if home is None:
                return (
                    torch.nn.Parameter(made, kind[1]) if kind[0] else made.requires_grad_(kind[1])
                )
            fresh = reader.fresh(home)
            if not fresh.is_set_to(made):
                fresh.data = made.to(fresh.device)
            return fresh.requires_grad_(kind[1]) if _is_leaf(fresh) else fresh

        def sharded(home: Any, index: int) -> Any:
            if home is None:
                return self._sharded[index]
            fresh = reader.fresh(home)
            with torch.no_grad():
                torch_sharding.local(fresh).copy_(torch_sharding.local(self._sharded[index]))
            return fresh

        def set_extras(target: torch.Tensor, extras: Any) -> None:
            if _is_leaf(target):
                target.grad = extras[0]
            vars(target).update(extras[1])

        return {
            "device": torch_mesh.device,
            "memory": memory,
            "tensor": tensor,
            "sharded": sharded,
            "set_extras": set_extras,
            **SHARING_OPS,
        }

    def save_sharded(self, folder: Path) -> None:
        if not self._sharded:
            return
        import torch.distributed.checkpoint as dcp

        try:
            dcp.save(self._by_name(), checkpoint_id=folder)  # type: ignore[attr-defined]
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            cause, _ = next(iter(error.failures.values()))
            # PyTorch's writer hides a full disk behind a failed assertion; a plain write names it.
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(1 << 16))
            raise OSError(str(cause)) from None
        if dist.get_rank() == 0:
            outline = [(t.shape, str(t.dtype).removeprefix("torch.")) for t in self._sharded]
            write_atomically(folder.with_suffix(".json"), json.dumps(outline))

    def load_sharded(self, folder: Path) -> None:
        if not folder.exists():
            return
        import torch.distributed.checkpoint as dcp

        for shape, dtype in json.loads(folder.with_suffix(".json").read_bytes()):
            rows = torch_sharding.my_rows(torch.empty(shape, device="meta"))
            empty = torch.empty(rows.shape, dtype=getattr(torch, dtype), device=torch_mesh.device())
            self._sharded.append(torch_sharding.split(empty, shape))
        dcp.load(self._by_name(), checkpoint_id=folder)  # type: ignore[attr-defined]

    def _by_name(self) -> dict[str, torch.Tensor]:
        return {str(index): tensor for index, tensor in enumerate(self._sharded)}
