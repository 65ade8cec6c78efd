"""Telling a PyTorch optimizer's own failures from the model's, and explaining them."""

import torch

from algoray.algorithms.step.refusal import RefusalError, failure_text


def arose_in_optimizer(error: BaseException) -> bool:
    """Say whether the optimizer raised it, and not the model, the memory or another rank."""
    if isinstance(error, RefusalError | MemoryError | torch.OutOfMemoryError):
        return False
    if isinstance(error, torch.distributed.DistError) or "allocate memory" in str(error):
        return False
    frame, functions = error.__traceback__, []
    while frame:
        functions.append(frame.tb_frame.f_code.co_name)
        frame = frame.tb_next
    return "step_optimizer" in functions and "gradient_pass" not in functions


def first_step_refusal(name: str, error: BaseException) -> RefusalError:
    return RefusalError(
        f"The optimizer {name} failed in its first step: {failure_text(error)}. It is "
        "called after the backward pass, as step(), or as step(closure=...) if it takes "
        "that. If it expects something else, wrap it:\n\n"
        f"    class Mine({name}):\n        def step(self, closure):\n"
        "            loss = closure()  # The forward and the backward pass.\n"
        "            ...  # Call it as its authors do."
    )
