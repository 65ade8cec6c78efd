"""How a step's time divides into forward pass, backward pass and optimizer."""

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

from algoray.algorithms.step.recipe import RECIPE_DEFAULTS
from algoray.runner.frameworks import family
from algoray.trials.plan import Plan
from algoray.trials.worker.components import WorkerComponents
from algoray.trials.worker.context import WorkerContext

_LEAST_S = 0.2


def _passes(plan: Plan) -> Any:
    return importlib.import_module(f"algoray.trials.worker.{family(plan.framework)}_passes")


def state_bytes(plan: Plan, state: Any) -> int:
    """Return the bytes of the arrays in the optimizer's state, over all devices that split them."""
    return int(_passes(plan).state_bytes(state))


def split_step_s(
    plan: Plan,
    context: WorkerContext,
    components: WorkerComponents,
    state: Any,
    batch: Any,
    step_s: float,
) -> dict[str, float]:
    """Time the two passes by themselves; the optimizer's part is all else that a step does.

    A compiled step cannot be timed in pieces. Every rank must call it.
    """
    if plan.pmap or not (isinstance(batch, dict) and "targets" in batch):
        return {}
    workload, wait = components.workload, components.trainer.wait
    in_effect = workload.observer.hyperparameters if workload.observer else {}
    recipe = {name: in_effect.get(name, value) for name, value in RECIPE_DEFAULTS.items()}

    def timed(work: Callable[[], Any]) -> float:
        wait()
        start = time.perf_counter()
        result = work()  # JAX waits only for arrays that are still held.
        wait()
        del result
        return time.perf_counter() - start

    context.enter("compiling")
    measure = _passes(plan).pass_timer(workload, recipe, state, batch, timed)
    measure()  # It may compile.
    found = [measure()]
    rounds = max(context.peers.gather(min(int(_LEAST_S / sum(found[0])), 50)))
    found += [measure() for _ in range(max(rounds, 2))]
    forward_s, backward_s = (
        max(statistics.median(times), 0.0) for times in zip(*found, strict=True)
    )
    optimizer_s = max(step_s - forward_s - backward_s, 0.0)
    return {"forward": forward_s, "backward": backward_s, "optimizer": optimizer_s}
