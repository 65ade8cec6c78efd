"""The training step of every built-in algorithm in PyTorch."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from algoray.algorithms.algorithm import LOG_EVERY, Algorithm, Coefficients
from algoray.algorithms.torch_gradients import backward, micro_batch
from algoray.runner import spec
from algoray.trainers import sharding, torch_mesh, torch_sharding


@dataclass
class Part:
    """This rank's rows of one parameter, of its gradient and of its state."""

    name: str
    # The whole parameter's shape, if other ranks hold some of it.
    split_shape: Sequence[int] | None
    w: Tensor
    state: dict[str, Tensor]
    g: Tensor


class BaseRule(abc.ABC):
    """An update rule, on all parameters at once and in place."""

    # Whether gradients are taken elsewhere than at the parameters that are evaluated.
    probes = False

    @abc.abstractmethod
    def init(self, name: str, w: Tensor) -> dict[str, Tensor]:
        """Return the parameter's state, made with `zeros_like` or `clone` to be split alike."""

    @abc.abstractmethod
    def update(self, c: Coefficients, parts: Sequence[Part]) -> None: ...

    def probe(self, c: Coefficients, parts: Sequence[Part]) -> None:
        """Move the parameters to where the gradient is taken; `update` follows."""
        raise NotImplementedError


def columns(parts: Sequence[Part], *slots: str) -> list[list[Tensor]]:
    """Return the lists that `torch._foreach_*` takes: parameters, gradients, then these slots."""
    states = [[part.state[slot] for part in parts] for slot in slots]
    return [[part.w for part in parts], [part.g for part in parts], *states]


class BaseStep:
    """The forward and backward passes, clipping and logging; a subclass updates."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def _begin(self, workload: Any, container: nn.Module, hyperparameters: Any) -> None:
        self._workload = workload
        self._settings = self._algorithm.settings(hyperparameters)
        self._model = torch_sharding.bare(container)
        self._parameters = dict(self._model.named_parameters())

    def _start(self, container: nn.Module, step: int) -> Coefficients:
        if not self._model.training:
            container.train()  # As the official baselines do; `wmt` would go on without dropout.
        return self._algorithm.coefficients(self._settings, step, self._workload.step_hint)

    def _log(self, loss: Tensor, step: int) -> None:
        if step % LOG_EVERY == 0 and self._workload.metrics_logger is not None:
            self._workload.metrics_logger.append_scalar_metrics({"loss": loss}, step)

    def _forward(self, container: nn.Module, batch: Any, update_batch_norm: bool) -> Any:
        mode, rate = spec.ForwardPassMode.TRAIN, self._settings["dropout_rate"]
        how = None, mode, None, update_batch_norm, rate
        return self._workload.model_fn(container, batch, *how)[0]

    def _backward(self, container: nn.Module, batch: Any, update_batch_norm: bool) -> Tensor:
        def losses(rows: Any, may_update: bool) -> Any:
            logits = self._forward(container, rows, update_batch_norm and may_update)
            return self._workload.loss_fn(
                rows["targets"], logits, rows.get("weights"), self._settings["label_smoothing"]
            )

        return backward(container, batch, losses, self._workload.micro_batches)

    def _parts(self, optimizer_state: Any) -> list[Part]:
        parts, mode = [], sharding.mode()
        for name, w in self._parameters.items():
            state, g = optimizer_state[name], torch.zeros_like(w) if w.grad is None else w.grad
            if mode == "none" or w.ndim == 0:
                parts.append(Part(name, None, w, state, g))
                continue
            mine = torch_sharding.local if mode == "full" else torch_sharding.my_rows
            state = {slot: torch_sharding.local(value) for slot, value in state.items()}
            parts.append(Part(name, w.shape, mine(w), state, mine(g)))
        return parts

    @torch.no_grad()
    def _clip(self, parts: Sequence[Part]) -> None:
        grads, limit = [part.g for part in parts], self._settings["grad_clip"]
        squares = torch.stack(torch._foreach_norm(grads)).square()
        if sharding.mode() != "none":
            whole = [index for index, part in enumerate(parts) if part.split_shape is None]
            for index in whole:
                squares[index] /= torch_mesh.workers()  # Every rank is about to add its copy.
            dist.all_reduce(squares)
        torch._foreach_mul_(grads, (limit / (squares.sum().sqrt() + 1e-6)).clamp(max=1.0))


class Step(BaseStep):
    def __init__(self, algorithm: Algorithm, rule: BaseRule) -> None:
        super().__init__(algorithm)
        self._rule = rule

    def init_optimizer_state(
        self, workload: Any, container: nn.Module, model_state: Any, hyperparameters: Any, rng: Any
    ) -> Any:
        self._begin(workload, container, hyperparameters)
        self._has_statistics = any(hasattr(m, "running_mean") for m in self._model.modules())
        return {
            name: self._rule.init(name, torch_sharding.owned(parameter).detach())
            for name, parameter in self._parameters.items()
        }

    def update_params(
        self,
        *,
        current_param_container: nn.Module,
        optimizer_state: Any,
        batch: Any,
        global_step: int,
        **_: Any,
    ) -> spec.UpdateReturn:
        container, rule = current_param_container, self._rule
        c = self._start(container, global_step)
        parameters = list(self._parameters.values())
        if rule.probes:
            with torch.no_grad():
                # Running averages belong to the parameters that are evaluated.
                if self._has_statistics and c["refresh_statistics"]:
                    first = micro_batch(batch, 0, self._workload.micro_batches)
                    self._forward(container, first, update_batch_norm=True)
                rule.probe(c, self._parts(optimizer_state))
            torch_sharding.publish(parameters)
        loss = self._backward(container, batch, update_batch_norm=not rule.probes)
        with torch.no_grad():
            parts = self._parts(optimizer_state)
            if self._settings["grad_clip"] is not None:
                self._clip(parts)
            rule.update(c, parts)
        torch_sharding.publish(parameters)
        for parameter in parameters:
            parameter.grad = None
        self._log(loss, global_step)
        return optimizer_state, container, None
