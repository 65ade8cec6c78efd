"""The job that asks an entrant for its default rate, and so tries its hyperparameters early."""

from contextlib import ExitStack

from algoray.runner.progress import Progress
from algoray.runner.queue import InputQueue
from algoray.runner.submission import SubmissionRunner
from algoray.trials.plan import Plan
from algoray.trials.sources import open_source
from algoray.trials.worker import preflight
from algoray.trials.worker.components import assemble
from algoray.trials.worker.context import WorkerContext


def own_rate(plan: Plan, context: WorkerContext) -> float | None:
    """Return the rate in effect once the optimizer is made, if it has one and tells it."""
    context.enter("opening the data")
    source = preflight.everywhere(context, lambda: open_source(plan.facts, plan.config))
    with ExitStack() as stack:
        components = assemble(plan, context, source, stack)
        trainer, workload = components.trainer, components.workload
        keys, queue = (
            trainer.keys(plan.seed, plan.key_ruleset),
            InputQueue(Progress(), trainer.place),
        )
        SubmissionRunner(components.submission, workload, components.hyperparameters, keys, queue)
        assert workload.observer, "every trial's workload has one"
        rate: float | None = workload.observer.hyperparameters.get("learning_rate")
        return rate if workload.observer.takes_rate else None
