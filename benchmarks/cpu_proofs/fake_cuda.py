"""Runs PyTorch workloads' real steps on fake tensors, which have shapes and devices but no values.

On `cuda` it finds any tensor that lies on the wrong device. Autograd needs a real card for that
device, so `cpu` adds the backward pass, and gives the peak memory.
"""

import argparse
import contextlib
import json
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from algoray.algorithms.registry import built_in
from algoray.algorithms.splitting import micro_batch_count
from algoray.runner.data import BatchShard, each_array, for_device
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.system.patches import patched
from algoray.trainers import torch_mesh
from algoray.workloads.registry import build_workload, find_facts
from algoray.workloads.wmt import torch_model as wmt

_UNUSED = (
    "current_params_types",
    "model_state",
    "hyperparameters",
    "loss_type",
    "eval_results",
    "rng",
)


class Peak(TorchDispatchMode):
    """Counts the bytes of the tensors that are alive on the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._alive: dict[int, int] = {}
        self.now = self.most = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == self._device.type:
                self._note(tensor.untyped_storage())
        return result

    def _note(self, storage: Any) -> None:
        if (key := id(storage)) not in self._alive:
            self._alive[key] = storage.nbytes()
            self.now += storage.nbytes()
            self.most = max(self.most, self.now)
            weakref.finalize(storage, self._free, key)

    def _free(self, key: int) -> None:
        self.now -= self._alive.pop(key)


def attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """Choose the kernel as a card would for float32; without one, PyTorch cannot."""
    if mask is not None:
        assert mask.device == query.device, "the attention mask is on another device"
        mask = torch.zeros_like(mask, dtype=query.dtype) if mask.dtype == torch.bool else mask
    inputs, operations = (query, key, value), torch.ops.aten
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        plain = operations._scaled_dot_product_attention_math
        return plain(*inputs, mask, dropout_p, is_causal, scale=scale)[0]
    assert all(part.stride(-1) == 1 for part in inputs), "the fused kernel refuses these strides"
    mask = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
    fused = operations._scaled_dot_product_efficient_attention
    return fused(*inputs, mask, True, dropout_p, is_causal, scale=scale)[0]


def ctc_loss(log_probs, ids, frames, tokens, **_):
    return log_probs.sum((0, 2)) + 0 * (ids.sum(1) + frames + tokens)


@contextlib.contextmanager
def without_values(device: torch.device) -> Iterator[None]:
    """Stand in for the few calls that read a tensor's values, or need a card."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (functional, "scaled_dot_product_attention", attention),
            (functional, "ctc_loss", ctc_loss),
            (wmt, "_trimmed", lambda ids: ids),
            # The beam search then ends after its first step.
            (FakeTensor, "__bool__", lambda _: True),
            (torch.nn.init, "trunc_normal_", lambda tensor, *_, **__: tensor),
            (torch_mesh, "device", lambda: device),
            *[(torch.Tensor, "backward", lambda *_, **__: None)] * (device.type == "cuda"),
        ):
            stack.enter_context(patched(owner, name, value))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def move(model: torch.nn.Module, device: torch.device) -> None:
    """Do what `Module.to` would; it cannot swap fake tensors."""
    new = {w: torch.nn.Parameter(torch.empty(w.shape, device=device)) for w in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, new[weight])
        for name, old in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype, device=device))


def measure(name: str, device: torch.device, cards: int) -> dict[str, float]:
    """Return the peaks of a step and an evaluation, at one card's share of the official batch."""
    workload = build_workload(find_facts(name), "pytorch")
    facts, source = workload.facts, workload.facts.dataset.synthetic()
    rows, eval_rows = facts.batch_size // cards, facts.eval_batch_size // OFFICIAL_GPUS
    workload.micro_batches = micro_batch_count("auto", facts, rows, print)
    # A few rows give the shapes, except where the batch is one packed graph.
    few = BatchShard(OFFICIAL_GPUS)
    shares = (
        (few, few) if facts.divisible else (BatchShard(rows), replace(few, batch_size=eval_rows))
    )
    samples = (
        source.train_batch(0, 0, shares[0]),
        next(source.eval_batches("validation", 0, shares[1])),
    )
    samples = [each_array(torch.tensor, for_device(sample)) for sample in samples]

    def placed(sample: Any, times: int) -> Any:
        def grown(array: torch.Tensor, times: int) -> torch.Tensor:
            shape = len(array) * times, *array.shape[1:]
            return torch.empty(shape, dtype=array.dtype, device=device)

        return workload.finish_batch(
            {
                key: each_array(
                    lambda array, key=key: grown(array, times ** (key != "before")), value
                )
                for key, value in sample.items()
            }
        )

    with without_values(device), Peak(device) as peak:
        move(model := workload.build(), device)
        functions = built_in("nadamw", "pytorch")
        state = functions.init_optimizer_state(workload, model, None, None, None)
        batch = placed(samples[0], rows // shares[0].size)
        functions.update_params(
            workload=workload,
            current_param_container=model,
            optimizer_state=state,
            batch=batch,
            global_step=0,
            **dict.fromkeys(_UNUSED),
        )
        del batch
        step_bytes, peak.most = peak.most, peak.now
        with torch.no_grad():
            workload.predict(model.eval(), None, placed(samples[1], eval_rows // shares[1].size))
    peaks = {"step_gib": step_bytes / 2**30, "evaluation_gib": peak.most / 2**30}
    return {"micro_batches": workload.micro_batches, **{k: round(v, 1) for k, v in peaks.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--cards", type=int, default=OFFICIAL_GPUS, help="that share the batch")
    given = parser.parse_args()
    for name in given.workloads:
        figures = measure(name, torch.device(given.device), given.cards)
        print(json.dumps({"workload": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
