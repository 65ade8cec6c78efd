"""Making the learning rates of PyTorch optimizers follow the step's schedule."""

from typing import Any, TypedDict

import torch

from algoray.algorithms.step.arguments import OptimizerCall
from algoray.algorithms.step.refusal import RefusalError
from algoray.algorithms.step.torch_optimizers import (
    groups_of,
    other_rate_holders,
    reads_rate_of_groups,
)


class Rates(TypedDict):
    """Where some optimizers keep their rates; a plain dict, since checkpoints store it."""

    key: str
    # The optimizers that do not read the rate of their own groups.
    kept_elsewhere: list[Any]
    # An optimizer may give its groups rates of their own; all follow the schedule.
    peaks: list[float | None]
    # The share of their peaks that the rates have now.
    share: float


def find_rates(call: OptimizerCall, optimizers: list[Any]) -> Rates:
    groups = groups_of(optimizers)
    key = "learning_rate" if "learning_rate" in groups[0] else "lr"
    if call.peak is not None and any(key not in group for group in groups):
        raise RefusalError(
            f"The optimizer {call.name} has no lr in its param_groups, where the schedule sets "
            'it. Call super().__init__(params, {"lr": lr}), and read group["lr"] in step().'
        )
    kept_elsewhere = [made for made in optimizers if not reads_rate_of_groups(made, key)]
    found = [group.get(key) for group in _rate_holders(optimizers, kept_elsewhere, key)]
    peaks = [None if rate is None else float(rate) for rate in found]
    return Rates(key=key, kept_elsewhere=kept_elsewhere, peaks=peaks, share=1.0)


def _rate_holders(optimizers: list[Any], kept_elsewhere: list[Any], key: str) -> list[Any]:
    groups = groups_of(optimizers)
    for optimizer in kept_elsewhere:
        groups += other_rate_holders(optimizer, key)
    return groups


def scale_rates(rates: Rates, optimizers: list[Any], share: float, name: str) -> Any:
    """Give each group this share of its peak, and return the first group's rate."""
    key = rates["key"]
    groups = _rate_holders(optimizers, rates["kept_elsewhere"], key)
    if share != rates["share"]:
        for group, peak in zip(groups, rates["peaks"], strict=False):
            if peak is None:
                continue
            if isinstance(group[key], torch.Tensor):
                group[key].fill_(peak * share)
            elif group[key] == peak * rates["share"]:
                group[key] = peak * share
            else:
                raise RefusalError(
                    f"{name} changes its own learning rate, which the step's schedule "
                    "would overwrite. Leave the rate to it with --set schedule=constant --set "
                    "warmup_factor=0."
                )
        rates["share"] = share
    return groups[0].get(key)
