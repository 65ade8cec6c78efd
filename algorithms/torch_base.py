"""What the built-in PyTorch optimizers share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from algoray.algorithms.step.torch_gradients import local_rows


class BuiltInOptimizer:
    """It looks like a `torch.optim.Optimizer`, whose first use takes seconds of imports."""

    def __init__(
        self,
        params: Iterable[Tensor],
        defaults: dict[str, Any],
        slots: Callable[[Tensor], dict[str, Tensor]],
    ) -> None:
        """`slots` makes a weight's state with `zeros_like` or `clone`, so that both split alike."""
        weights = list(params)
        self.param_groups: list[dict[str, Any]] = [{"params": weights, **defaults}]
        self.state = {weight: slots(weight.detach()) for weight in weights}
        self.steps = 0

    def columns(self, group: Mapping[str, Any], *slots: str) -> list[list[Tensor]]:
        """Return the lists that `torch._foreach_*` takes: weights, gradients, then these slots."""
        weights = group["params"]
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        states = [[self.state[weight][slot] for weight in weights] for slot in slots]
        return [local_rows(column) for column in (weights, grads, *states)]

    def update(self, group: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def step(self) -> None:
        self.steps += 1
        with torch.no_grad():
            for group in self.param_groups:
                if group["params"]:
                    self.update(group)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "state": list(self.state.values())}


def rate_of_first_group(make: Callable[..., Any], keywords: Mapping[str, Any]) -> float | None:
    """Return the rate that an optimizer takes by itself, if it can be made for a lone matrix."""
    try:
        made = make([torch.nn.Parameter(torch.zeros(2, 2))], **keywords)
        return float(made.param_groups[0]["lr"])
    except Exception:
        return None
