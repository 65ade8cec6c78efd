"""Making the learning rates of PyTorch optimizers follow the step's schedule."""

from typing import Any

import torch

from algoray.algorithms.step.arguments import OptimizerCall
from algoray.algorithms.step.refusal import RefusalError
from algoray.algorithms.step.torch_optimizers import (
    groups_of,
    other_rate_holders,
    reads_rate_of_groups,
)


class TorchRates:
    """Where the optimizers keep their rates, and the share of their peaks that they have now."""

    def __init__(self, call: OptimizerCall, optimizers: list[Any]) -> None:
        self.name, self.optimizers = call.name, optimizers
        groups = groups_of(optimizers)
        self.key = "learning_rate" if "learning_rate" in groups[0] else "lr"
        if call.peak is not None and any(self.key not in group for group in groups):
            raise RefusalError(
                f"The optimizer {call.name} has no lr in its param_groups, where the schedule sets "
                'it. Call super().__init__(params, {"lr": lr}), and read group["lr"] in step().'
            )
        self.kept_elsewhere = [
            made for made in optimizers if not reads_rate_of_groups(made, self.key)
        ]
        rates = [group.get(self.key) for group in self._holders()]
        # An optimizer may give its groups rates of their own; all follow the schedule.
        self.peaks = [None if rate is None else float(rate) for rate in rates]
        self.share = 1.0

    def _holders(self) -> list[dict[str, Any]]:
        groups = groups_of(self.optimizers)
        for optimizer in self.kept_elsewhere:
            groups += other_rate_holders(optimizer, self.key)
        return groups

    def scale_to(self, share: float) -> Any:
        """Give each group this share of its peak, and return the first group's rate."""
        groups, key = self._holders(), self.key
        if share != self.share:
            for group, peak in zip(groups, self.peaks, strict=False):
                if peak is None:
                    continue
                if isinstance(group[key], torch.Tensor):
                    group[key].fill_(peak * share)
                elif group[key] == peak * self.share:
                    group[key] = peak * share
                else:
                    raise RefusalError(
                        f"{self.name} changes its own learning rate, which the step's schedule "
                        "would overwrite. Leave the rate to it with --set schedule=constant --set "
                        "warmup_factor=0."
                    )
            self.share = share
        return groups[0].get(key)
