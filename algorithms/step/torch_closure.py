"""Calling a PyTorch optimizer's `step` as it expects, with no more passes than it needs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from algoray.algorithms.step.refusal import RefusalError
from algoray.algorithms.step.torch_gradients import local_rows, rank_count, tensor_norms

# An optimizer that moves the weights before it calls its closure has mostly done so by then.
WATCHED_STEPS = 3

# An optimizer's habit is one of these.
# `step()` takes nothing, and the gradient is there.
NO_CLOSURE = "no closure"
# `step(loss=...)`, and the gradient is there.
TAKES_LOSS = "takes the loss"
# The gradient is there, and a first call of the closure at the same weights costs nothing.
MAY_REUSE = "may reuse the gradient"
# The gradient is there, and each call of the closure takes another, as SAM needs.
RECOMPUTES = "recomputes the gradient"
# Only the closure takes gradients, as in L-BFGS.
CLOSURE_ONLY = "closure only"


def changes_backward(optimizer: Any) -> bool:
    """Say whether it takes second derivatives by changing the backward pass, as HeavyBall can."""
    return bool(getattr(optimizer, "hessian_approx", False))


def first_habit(optimizer: Any) -> str:
    """Return the habit as far as the optimizer's signature shows it."""
    parameters = inspect.signature(optimizer.step).parameters
    if getattr(optimizer, "closure_only", False) or changes_backward(optimizer):
        return CLOSURE_ONLY
    if "closure" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        return MAY_REUSE
    return TAKES_LOSS if "loss" in parameters else NO_CLOSURE


def _requires_closure(optimizer: Any) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _change_marks(weights: list[torch.Tensor]) -> list[tuple[int, bool]]:
    return [(weight._version, weight.grad is None) for weight in weights]


@torch.no_grad()
def _on_any_rank(condition: torch.Tensor) -> bool:
    count = condition.float()
    if rank_count() > 1:
        dist.all_reduce(count)
    return bool(count)


def step_optimizer(
    optimizer: Any,
    habit: str,
    loss: Any,
    gradient_pass: Callable[[], Any],
    before: dict[Any, torch.Tensor] | None,
    step: int,
    is_alone: bool,
) -> str:
    """Take the optimizer's step, and return its habit, which the step may have shown better.

    Changes through `.data` leave no mark, so in some steps `before` has copies of the weights.
    """
    if habit == NO_CLOSURE:
        optimizer.step()
        return habit
    if habit == TAKES_LOSS:
        optimizer.step(loss=loss)
        return habit
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    marks = _change_marks(weights) if habit == MAY_REUSE else None
    calls = 0

    def has_moved() -> bool:
        known = [weight for weight in weights if weight in (before or ())]
        if before is None or not known:
            return False
        pairs = zip(local_rows(known), local_rows([before[w] for w in known]), strict=True)
        moved = torch.stack([(now != then).any() for now, then in pairs]).any()
        if step >= WATCHED_STEPS and _on_any_rank(moved):
            raise RefusalError(
                f"{type(optimizer).__name__} has begun to move the weights through .data before it "
                "calls its closure. That leaves no trace, so recent steps may have had a stale "
                "gradient. Move them under torch.no_grad() instead, and start again."
            )
        grads = [weight.grad for weight in known if weight.grad is not None]
        return _on_any_rank(moved | (tensor_norms(grads).sum() == 0) if grads else moved)

    def closure() -> Any:
        nonlocal calls, habit
        calls += 1
        if calls == 1 and habit == MAY_REUSE and _change_marks(weights) == marks:
            if not has_moved():
                if is_alone and not step and _requires_closure(optimizer):
                    habit = CLOSURE_ONLY
                return loss
            habit = RECOMPUTES
        return gradient_pass()

    was_closure_only = habit == CLOSURE_ONLY
    optimizer.step(closure=closure)
    if was_closure_only and not calls:
        raise RefusalError(
            f"{type(optimizer).__name__} requires a closure, and did not call it in this step, so "
            "it had no gradient. Write step(self, closure=None) to have the gradient taken first."
        )
    # Whatever makes it call the closure in a later step, nobody will be watching the weights then.
    return RECOMPUTES if habit == MAY_REUSE and not calls else habit
