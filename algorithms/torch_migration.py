"""The PyTorch state of releases before 0.3: a built-in's slots by name, or one optimizer."""

from typing import Any

import torch

from algoray.algorithms.step.torch_gradients import local_rows
from algoray.algorithms.step.torch_step import TorchStep, unwrapped
from algoray.trainers import torch_sharding

# What `torch_sharding.optimizer` adds to an optimizer; the step now does that work itself.
_OF_SHARDING = ("zero_grad", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def optimizer_as_stored(make: Any, container: torch.nn.Module, keywords: dict[str, Any]) -> Any:
    return {"optimizer": torch_sharding.optimizer(make, container, **keywords)}


def _slots_by_name(step: TorchStep) -> dict[str, dict[str, torch.Tensor]]:
    slots = {w: state for optimizer in step.optimizers for w, state in optimizer.state.items()}
    return {name: slots[weight] for name, weight in zip(step.names, step.owned, strict=True)}


def as_stored(fresh: Any, container: torch.nn.Module, is_built_in: bool) -> Any:
    """Return a built-in's state, in which frozen weights had slots too."""
    trained = _slots_by_name(fresh["step"])
    kinds = sorted({tuple(slots) for slots in trained.values()}, key=len)

    def frozen(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        is_matrix = weight.ndim >= 2 and "embed" not in name.lower()
        rows = torch_sharding.owned(weight).detach()
        return {slot: torch.zeros_like(rows) for slot in kinds[0 if is_matrix else -1]}

    named = unwrapped(container).named_parameters()
    return {name: trained.get(name) or frozen(name, weight) for name, weight in named}


@torch.no_grad()
def carry_over(
    fresh: Any, stored: Any, container: torch.nn.Module, steps: int, is_built_in: bool
) -> Any:
    step: TorchStep = fresh["step"]
    step.take_matrices_only = None
    if not is_built_in:
        _take_over(step, stored["optimizer"], container)
        return fresh
    for name, slots in _slots_by_name(step).items():
        earlier = [stored[name][slot] for slot in slots]
        torch._foreach_copy_(local_rows(list(slots.values())), local_rows(earlier))
    for optimizer in step.optimizers:
        optimizer.steps = steps
    return fresh


def _take_over(step: TorchStep, stored: Any, container: torch.nn.Module) -> None:
    (optimizer,) = step.optimizers
    attributes = dict(vars(stored))
    if step.shard == "optimizer":
        attributes = {name: v for name, v in attributes.items() if name not in _OF_SHARDING}
        # The stored optimizer has views of its own of this rank's rows, and the scalars last.
        weights = sorted(container.parameters(), key=lambda weight: weight.ndim == 0)
        ours = dict(zip(step.weights, step.owned, strict=True))
        theirs = [rows for group in stored.param_groups for rows in group["params"]]
        same = {rows: ours.get(weight, rows) for rows, weight in zip(theirs, weights, strict=True)}
        for group in stored.param_groups:
            group["params"][:] = [same[rows] for rows in group["params"]]
        for rows in list(stored.state):
            if rows in same:
                stored.state[same[rows]] = stored.state.pop(rows)
    vars(optimizer).update(attributes)
    # The step takes each group's rate for its peak until it has set one itself.
    for group, peak in zip(optimizer.param_groups, step.rates["peaks"], strict=False):
        group[step.rates["key"]] = peak
