"""The training step in PyTorch."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from algoray.algorithms.step.arguments import (
    ADAMW_DEFAULTS,
    OptimizerCall,
    report_setup,
    trials_point,
    values_in_effect,
)
from algoray.algorithms.step.passes import end_at_step_hint, report_step, training_losses
from algoray.algorithms.step.recipe import (
    share_of_newest,
    share_of_peak,
    without_schedule,
)
from algoray.algorithms.step.refusal import RefusalError, failure_text
from algoray.algorithms.step.roles import weight_roles
from algoray.algorithms.step.torch_averaging import (
    generators_kept,
    refresh_statistics,
    running_statistics,
)
from algoray.algorithms.step.torch_closure import (
    CLOSURE_ONLY,
    WATCHED_STEPS,
    changes_backward,
    first_habit,
    step_optimizer,
)
from algoray.algorithms.step.torch_failures import arose_in_optimizer, first_step_refusal
from algoray.algorithms.step.torch_gradients import (
    backward_pass,
    local_rows,
    micro_batch,
    tensor_norms,
    twice_differentiable,
)
from algoray.algorithms.step.torch_optimizers import (
    OptimizerMaker,
    is_schedule_free,
    refuse_unknown_habits,
    split_groups,
    takes_second_derivatives,
)
from algoray.algorithms.step.torch_rates import find_rates, scale_rates


def unwrapped(container: torch.nn.Module) -> torch.nn.Module:
    """Return the module inside the compile and DDP wrappers."""
    model = container._modules.get("_orig_mod") or container
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


class TorchStep:
    """One trial's optimizers, and all that happens around them in a step.

    A checkpoint stores its attributes, so they are plain values, tensors and optimizers.
    """

    def __init__(
        self, make: Any, point: Mapping[str, Any], workload: Any, container: torch.nn.Module
    ) -> None:
        self.workload = workload
        model = unwrapped(container)
        trainable = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.names, self.weights = list(trainable), list(trainable.values())
        sharding = getattr(workload, "sharding", None)
        self.shard = sharding.mode() if sharding else "none"
        # What this rank's optimizers update: the weights themselves, or its rows of them.
        self.owned = [sharding.owned(w) for w in self.weights] if sharding else self.weights
        shapes = {name: tuple(w.shape) for name, w in model.named_parameters()}
        kinds = {name: kind.name for name, kind in workload.model_params_types.items()}
        roles = weight_roles(workload, shapes, kinds)
        call = OptimizerCall(make, point, takes_parameters=True)
        owned = dict(zip(self.names, self.owned, strict=True))
        maker = OptimizerMaker(make, call, workload, model, owned, roles)
        self._adopt(call, maker, *maker.for_all_weights())

        def take_matrices_only(reason: str) -> None:
            self._adopt(call, maker, *maker.for_matrices(reason))

        # Some optimizers show only in their first step that they take nothing but matrices.
        may_retry = maker.may_split and self.note is None and len(self.optimizers) == 1
        self.take_matrices_only = take_matrices_only if may_retry else None
        self.name, self.example = call.name, call.example()
        self.has_statistics = bool(running_statistics(model))
        averages = self.recipe["weight_ema_decay"] > 0
        self.average = [w.detach().clone() for w in self.owned] if averages else []
        self.recent_batches: list[Any] = []
        # While the model holds weights for evaluation, these are what training goes on with.
        self.training_weights: list[torch.Tensor] = []
        self.training_buffers: list[torch.Tensor] = []
        self.is_training = False

    def _adopt(
        self, call: OptimizerCall, maker: OptimizerMaker, made: list[Any], note: str | None
    ) -> None:
        self.optimizers, self.schedulers = maker.sorted_out(made)
        self.note = note
        recipe = call.recipe(any(map(is_schedule_free, self.optimizers)))
        if recipe["no_decay"]:
            if self.schedulers:
                raise RefusalError(
                    "no_decay would add groups that the optimizer's own scheduler does not know. "
                    "Leave it out, and make the groups yourself from `roles`."
                )
            maker.exempt_from_decay(self.optimizers, recipe["no_decay"])
        for optimizer in self.optimizers:
            refuse_unknown_habits(optimizer)
            if self.shard != "none":
                # Fused kernels refuse a mixture of split and plain tensors.
                split_groups(optimizer, lambda weight: weight.ndim == 0)
        self.rates = find_rates(call, self.optimizers)
        if self.schedulers:
            without_schedule(recipe, call.for_step, f"{call.name} has a scheduler of its own")
        elif all(peak is None for peak in self.rates["peaks"]):
            without_schedule(recipe, call.for_step, f"{call.name} has no rate")
        self.habits = [first_habit(optimizer) for optimizer in self.optimizers]
        if recipe["create_graph"] is None:
            recipe["create_graph"] = any(map(takes_second_derivatives, self.optimizers))
        self.second_order = recipe["create_graph"] or any(map(changes_backward, self.optimizers))
        if self.second_order and (self.shard != "none" or self._parts > 1):
            raise RefusalError(
                f"{call.name} takes second derivatives, which need the whole graph of a batch. "
                "Leave --shard and --micro-batches out."
            )
        self.recipe = recipe
        own = call.in_effect(self.workload, self.optimizers)
        if own["learning_rate"] is None and self.rates["peaks"]:
            own["learning_rate"] = self.rates["peaks"][0]
        inner = {
            f"{type(optimizer).__name__}.{name}": value
            for optimizer in self.optimizers
            if type(optimizer).__name__ != call.name
            for name, value in getattr(optimizer, "defaults", {}).items()
        }
        adamw = ADAMW_DEFAULTS | call.for_adamw if note else {}
        self.in_effect = values_in_effect(self.workload, recipe, own, adamw, inner)
        if self.schedulers:
            self.in_effect["schedule"] = type(self.schedulers[0]).__name__

    @property
    def _parts(self) -> int:
        return getattr(self.workload, "micro_batches", 1)

    def as_state(self) -> dict[str, Any]:
        """Return the `optimizer_state`, each of whose entries the official runner can save."""
        state = {"optimizer": self.optimizers[0]}
        state |= {f"optimizer_{n}": made for n, made in enumerate(self.optimizers) if n}
        state |= {f"scheduler_{n}": made for n, made in enumerate(self.schedulers)}
        return {**state, "step": self}

    def state_dict(self) -> dict[str, Any]:
        kept = ("average", "recent_batches", "training_weights", "training_buffers")
        state = {name: getattr(self, name) for name in (*kept, "is_training", "habits")}
        return {**state, "share": self.rates["share"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        attributes = dict(state)
        self.rates["share"] = attributes.pop("share")
        vars(self).update(attributes)

    def update(self, container: torch.nn.Module, batch: Any, rng: Any, step: int) -> None:
        recipe = self.recipe
        end_at_step_hint(self.workload, recipe, step)
        if not self.is_training:
            self._leave_evaluation(container)
        if not container.training:
            container.train()  # As the official baselines do; `wmt` would go on without dropout.
        if self.has_statistics and recipe["refresh_every"] and step % recipe["refresh_every"] == 0:
            self._forward_only(container, batch, rng)
        is_logged = step % recipe["log_every"] == 0
        before = None
        if is_logged or step < WATCHED_STEPS:
            before = {weight: weight.detach().clone() for weight in self.owned}
        if step == 0:
            loss, rate, grad_norms = self._first_update(container, batch, rng, before or {})
        else:
            loss, rate, grad_norms = self._update(container, batch, rng, step, before)
        if self.average:
            with torch.no_grad():
                newest = share_of_newest(recipe, step)
                torch._foreach_lerp_(local_rows(self.average), local_rows(self.owned), newest)
        if self.has_statistics and self._evaluates_elsewhere() and recipe["refresh_batches"]:
            self.recent_batches = [*self.recent_batches, batch][-recipe["refresh_batches"] :]
        norms = None
        if is_logged and before is not None:
            with torch.no_grad():
                moves = tensor_norms([old.sub_(weight) for weight, old in before.items()])
            norms = grad_norms.norm(), moves.norm(), torch.stack([grad_norms, moves])
        report_step(self.workload, step, loss, rate, self.names, norms)

    def _first_update(
        self, container: torch.nn.Module, batch: Any, rng: Any, before: dict[Any, torch.Tensor]
    ) -> tuple[Any, Any, Any]:
        """Take step 0, in which it shows whether the optimizer can be called in this way."""
        take_matrices_only, self.take_matrices_only = self.take_matrices_only, None
        buffers = [buffer.clone() for buffer in container.buffers()]
        try:
            found = self._update(container, batch, rng, 0, before)
        except Exception as error:
            if not arose_in_optimizer(error):
                raise
            refusal = first_step_refusal(self.name, error)
            if take_matrices_only is None:
                raise refusal from None
            with torch.no_grad():
                torch._foreach_copy_(local_rows(self.owned), local_rows(list(before.values())))
                for buffer, earlier in zip(container.buffers(), buffers, strict=True):
                    buffer.copy_(earlier)
            try:
                take_matrices_only(f"it failed on them with {failure_text(error)}")
                self._leave_evaluation(container)
                found = self._update(container, batch, rng, 0, before)
            except Exception:
                raise refusal from None
        report_setup(self.workload, self.in_effect, self.note)
        return found

    def _update(
        self,
        container: torch.nn.Module,
        batch: Any,
        rng: Any,
        step: int,
        before: dict[Any, torch.Tensor] | None,
    ) -> tuple[Any, Any, Any]:
        """Return the loss, the rate and, in a logged step, each gradient's norm."""
        share = float(share_of_peak(self.recipe, step, self.workload.step_hint))
        rate = scale_rates(self.rates, self.optimizers, share, self.name)
        first_pass: list[Any] = []

        def gradient_pass() -> torch.Tensor:
            if first_pass or self.habits == [CLOSURE_ONLY]:
                self._publish()  # The optimizer may have moved this rank's rows.
            # Later passes are made at weights that the model does not keep.
            update_batch_norm = not first_pass and not self.recipe["refresh_every"]
            wants_norms = not first_pass and step % self.recipe["log_every"] == 0
            loss, norms = self._gradients(container, batch, rng, update_batch_norm, wants_norms)
            if not first_pass:
                first_pass.extend([loss.detach(), norms])
            return loss

        is_alone = len(self.optimizers) == 1
        epochs = [getattr(scheduler, "last_epoch", None) for scheduler in self.schedulers]
        with contextlib.ExitStack() as stack:
            if self.second_order:
                stack.enter_context(twice_differentiable(container, self.weights))
            loss = None if self.habits == [CLOSURE_ONLY] else gradient_pass()
            for index, optimizer in enumerate(self.optimizers):
                self.habits[index] = step_optimizer(
                    optimizer,
                    self.habits[index],
                    loss,
                    gradient_pass,
                    before,
                    step,
                    is_alone,
                )
        for scheduler, epoch in zip(self.schedulers, epochs, strict=True):
            # The optimizer may step its scheduler itself.
            if getattr(scheduler, "last_epoch", None) == epoch:
                scheduler.step()
        self._clear_gradients()
        self._publish()
        return first_pass[0], rate, first_pass[1]

    @torch.enable_grad()
    def _gradients(
        self, container: Any, batch: Any, rng: Any, update_batch_norm: bool, wants_norms: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Leave the clipped gradients; return the loss and, if wanted, their norms before that."""
        recipe = self.recipe

        def losses(rows: Any, may_update: bool) -> Any:
            moves = update_batch_norm and may_update
            return training_losses(self.workload, recipe, container, rows, None, rng, moves)[0]

        self._clear_gradients()
        loss = backward_pass(container, batch, losses, self._parts, recipe["create_graph"])
        norms, limit = None, recipe["grad_clip"]
        if wants_norms or limit is not None:
            grads = [w.new_zeros(()) if w.grad is None else w.grad for w in self.weights]
            norms = tensor_norms(grads)
            if limit is not None:
                with torch.no_grad():
                    scale = (limit / (norms.norm() + 1e-6)).clamp(max=1.0)
                    torch._foreach_mul_(local_rows(grads), scale)
        if self.shard == "optimizer":
            self.workload.sharding.hand_over(self.weights, self.owned)
        return loss, norms

    def _clear_gradients(self) -> None:
        for weight in self.weights if self.shard != "optimizer" else (*self.weights, *self.owned):
            weight.grad = None

    def _publish(self) -> None:
        if self.shard == "optimizer":
            self.workload.sharding.publish(self.weights)

    @torch.no_grad()
    def _forward_only(self, container: torch.nn.Module, batch: Any, rng: Any) -> None:
        rows = micro_batch(batch, 0, self._parts)
        training_losses(self.workload, self.recipe, container, rows, None, rng, True)

    def _evaluates_elsewhere(self) -> bool:
        return bool(self.average) or any(hasattr(made, "eval") for made in self.optimizers)

    @torch.no_grad()
    def enter_evaluation(self, container: torch.nn.Module, rng: Any) -> None:
        """Put the weights that are to be evaluated into the model."""
        report_setup(self.workload, self.in_effect, self.note)
        if not self.is_training or not self._evaluates_elsewhere():
            return
        self.is_training = False
        if self.average:
            self.training_weights = [weight.detach().clone() for weight in self.owned]
            torch._foreach_copy_(local_rows(self.owned), local_rows(self.average))
        else:
            for optimizer in self.optimizers:
                if hasattr(optimizer, "eval"):
                    optimizer.eval()
        self._publish()
        if self.recent_batches:
            self.training_buffers = [buffer.clone() for buffer in container.buffers()]
            with generators_kept(self.weights[0].device):
                refresh_statistics(
                    container,
                    self.recent_batches,
                    lambda batch: self._forward_only(container, batch, rng),
                )

    @torch.no_grad()
    def _leave_evaluation(self, container: torch.nn.Module) -> None:
        if self.training_weights:
            torch._foreach_copy_(local_rows(self.owned), local_rows(self.training_weights))
        for buffer, kept in zip(container.buffers(), self.training_buffers, strict=False):
            buffer.copy_(kept)
        self.training_weights, self.training_buffers = [], []
        for optimizer in self.optimizers:
            if hasattr(optimizer, "train"):
                optimizer.train()
        self._publish()
        self.is_training = True


def initial_state(
    make: Any,
    defaults: Mapping[str, Any],
    workload: Any,
    model_params: torch.nn.Module,
    model_state: Any,
    hyperparameters: Any,
) -> dict[str, Any]:
    """Return the `optimizer_state` of a new trial."""
    step = TorchStep(
        make, trials_point(workload, make, defaults, hyperparameters), workload, model_params
    )
    report_setup(workload, step.in_effect, step.note)
    return step.as_state()


def update_params(
    workload: Any,
    current_param_container: torch.nn.Module,
    current_params_types: Any,
    model_state: Any,
    hyperparameters: Any,
    batch: Any,
    loss_type: Any,
    optimizer_state: dict[str, Any],
    eval_results: Any,
    global_step: int,
    rng: Any,
) -> tuple[Any, Any, Any]:
    step: TorchStep = optimizer_state["step"]
    try:
        step.update(current_param_container, batch, rng, global_step)
    except RuntimeError as error:
        if "does not require grad" not in str(error) or not arose_in_optimizer(error):
            raise
        raise RefusalError(
            f"{step.name} differentiates its gradients: {failure_text(error)}. Start again with "
            "--set create_graph=true."
        ) from None
    return optimizer_state if global_step else step.as_state(), current_param_container, None


def prepare_for_eval(
    workload: Any,
    current_param_container: torch.nn.Module,
    current_params_types: Any,
    model_state: Any,
    hyperparameters: Any,
    loss_type: Any,
    optimizer_state: dict[str, Any],
    eval_results: Any,
    global_step: int,
    rng: Any,
) -> tuple[Any, Any, Any]:
    optimizer_state["step"].enter_evaluation(current_param_container, rng)
    return optimizer_state, current_param_container, None
