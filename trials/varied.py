"""The names in a point that change a trial's conditions, and not its optimizer."""

from typing import Any

from algoray.runner.errors import UsageError
from algoray.runner.facts import Facts
from algoray.runner.options.config import RunConfig, TrialConfig
from algoray.trials.plan import Plan
from algoray.workloads.registry import find_facts

BATCH_SIZE = "batch_size"


def condition_names(facts: Facts[Any]) -> tuple[str, ...]:
    return BATCH_SIZE, *facts.sizes


def group_name(name: str, plan: Plan) -> str:
    """Return the name with the point's conditions, since only trials that share those compete."""
    names, point = condition_names(plan.facts), plan.config.hparams or {}
    held = ", ".join(f"{each} {value}" for each, value in point.items() if each in names)
    return f"{name} ({held})" if held and has_conditions(plan.config) else name


def has_conditions(config: TrialConfig) -> bool:
    """Say whether the options follow the point; stored trials may have left that to their code."""
    point, sizes = config.hparams or {}, config.model_sizes or {}
    followed = {BATCH_SIZE: config.batch_size, **sizes}
    names = condition_names(find_facts(config.workload, config.size))
    return all(followed.get(name) == point[name] for name in names if name in point)


def with_conditions(config: RunConfig) -> RunConfig:
    """Return the options that the point's batch size and model sizes stand for.

    Another batch size keeps the number of examples, so all that counts steps changes with it.
    """
    point = config.hparams or {}
    facts = find_facts(config.workload, config.size)
    given: dict[str, Any] = {name: point[name] for name in condition_names(facts) if name in point}
    for name, value in given.items():
        if type(value) is not int or value < 1:
            raise UsageError(
                f"{name} cannot be {value!r}. Give a positive whole number; in a search space, "
                "list the values under feasible_points."
            )
    changes: dict[str, Any] = {}
    if batch_size := given.pop(BATCH_SIZE, None):
        usual = config.batch_size or facts.batch_size
        counts = {
            "step_hint": config.step_hint or facts.step_hint,
            "max_steps": config.max_steps,
            "eval_every_steps": config.eval_every_steps,
        }
        changes = {k: max(round(n * usual / batch_size), 1) for k, n in counts.items() if n}
        changes[BATCH_SIZE] = batch_size
    if given:
        changes["model_sizes"] = given
    return config.changed(**changes) if changes else config
