"""The built-in step around an optimizer of `torch.optim`'s kind."""

import inspect
from typing import Any

from torch import Tensor, nn

from algoray.algorithms.optimizer import ALGORITHM, checked_arguments
from algoray.algorithms.torch_step import BaseStep
from algoray.runner import spec
from algoray.runner.errors import UsageError
from algoray.trainers import sharding, torch_sharding


class Step(BaseStep):
    def __init__(self, make: Any) -> None:
        super().__init__(ALGORITHM)
        self._make = make

    def init_optimizer_state(
        self, workload: Any, container: nn.Module, model_state: Any, hyperparameters: Any, rng: Any
    ) -> Any:
        self._begin(workload, container, hyperparameters)
        name, peak, arguments = checked_arguments(self._make, hyperparameters, [])
        optimizer = sharding.optimizer(self._make, container, **arguments, **{name: peak})
        # An optimizer may give its groups rates of their own; all follow the schedule.
        self._rate_key = "lr" if "lr" in optimizer.param_groups[0] else name
        if any(self._rate_key not in group for group in optimizer.param_groups):
            raise UsageError(
                f"The optimizer {type(optimizer).__name__} has no lr in its param_groups, where "
                'the schedule sets it. Call super().__init__(params, {"lr": lr}), and read '
                'group["lr"] in step().'
            )
        self._peaks = [group[self._rate_key] for group in optimizer.param_groups]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        # Whether the weights may be those for evaluation, as in a checkpoint.
        self._swapped = True
        return {"optimizer": optimizer}

    def update_params(
        self,
        *,
        current_param_container: nn.Module,
        optimizer_state: Any,
        batch: Any,
        global_step: int,
        **_: Any,
    ) -> spec.UpdateReturn:
        container, optimizer = current_param_container, optimizer_state["optimizer"]
        share = self._start(container, global_step)["share"]
        for group, peak in zip(optimizer.param_groups, self._peaks, strict=True):
            group[self._rate_key] = peak * share
        if hasattr(optimizer, "train"):
            optimizer.train()
            if self._swapped:
                torch_sharding.publish(list(self._parameters.values()))
                self._swapped = False

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = self._backward(container, batch, update_batch_norm=True)
            if self._settings["grad_clip"] is not None:
                self._clip(self._parts({name: {} for name in self._parameters}))
            return loss

        if self._needs_closure:
            loss = optimizer.step(closure)
        else:
            loss = closure()
            optimizer.step()
        optimizer.zero_grad()
        self._log(loss, global_step)
        return optimizer_state, container, None

    def prepare_for_eval(
        self, *, current_param_container: nn.Module, optimizer_state: Any, **_: Any
    ) -> spec.UpdateReturn:
        # Optimizers that average, as the schedule-free ones do, swap the weights here.
        if hasattr(optimizer := optimizer_state["optimizer"], "eval"):
            optimizer.eval()
            torch_sharding.publish(list(self._parameters.values()))
            self._swapped = True
        return optimizer_state, current_param_container, None
