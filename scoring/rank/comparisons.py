"""The one function that groups trials by their conditions; unlike trials never meet after it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from algoray.runner.facts import budget_s
from algoray.runner.records.conditions import Conditions, Standing
from algoray.runner.wording import counted
from algoray.scoring.objective import Objective
from algoray.scoring.read.trial import Trial
from algoray.scoring.versions import built_in_facts, target_of

# A condition's name, to the words for how it differs from the workload's own.
_Labels = dict[str, str]
# What `--allow-mixed` lets meet: the same thing is learnt, though not on equal terms.
_MIXABLE = ("faults", "budget", "step_hint", "max_steps")


@dataclass(eq=False)
class Comparison:
    """The trials of one workload that share their conditions, but perhaps for the clock.

    Each workload has one `main` comparison, and only that is scored. `labels` say how the
    conditions differ from the workload's own, and from those of its other comparisons.
    """

    workload: str
    labels: _Labels
    trials: list[Trial]
    name: str = ""
    main: bool = False
    # What its sweeps rank by; the trials are judged by it if there is exactly one.
    objectives: list[Objective] = field(default_factory=list)
    # The labels in which its trials differ after all.
    mixed: list[str] = field(default_factory=list)
    # Whether it holds trials that had a lower `--max-steps`, and ended before it.
    limits_differ: bool = False

    @property
    def begun(self) -> bool:
        return any(trial.opened for trial in self.trials)

    @property
    def own(self) -> bool:
        """Whether these are the conditions on which the workload is defined."""
        return not self.labels

    @property
    def objective(self) -> Objective | None:
        return self.objectives[0] if len(self.objectives) == 1 else None

    @property
    def conditions(self) -> str:
        return ", ".join(self.labels.values())

    @property
    def varied(self) -> str:
        """Those conditions that a search space has set."""
        return ", ".join(self.labels[n] for n in ("model_sizes", "batch_size") if n in self.labels)


def group_by_conditions(
    trials: Iterable[Trial], *, allow_mixed: bool = False, benchmark: bool = False
) -> list[Comparison]:
    """Return the comparisons, and give each trial its comparison's name and objective.

    Beside a scored workload under its own conditions, or if `benchmark` says so, only those
    conditions bear a benchmark workload's name.
    """
    by_workload = defaultdict(list)
    for trial in trials:
        by_workload[trial.conditions.task.workload].append(trial)
    found = {name: _divide(name, members, allow_mixed) for name, members in by_workload.items()}
    everything = [comparison for comparisons in found.values() for comparison in comparisons]
    benchmark |= any(c.own and c.begun and _kind(c.workload) == "scored" for c in everything)
    for workload, comparisons in found.items():
        _name(comparisons, strict=benchmark and _kind(workload) != "development")
    for comparison in everything:
        objectives = {trial.objective for trial in comparison.trials if trial.objective}
        comparison.objectives = sorted(objectives, key=str)
        for trial in comparison.trials:
            trial.workload, trial.objective = comparison.name, comparison.objective
    return everything


def _kind(workload: str) -> str:
    facts = built_in_facts(workload)
    return facts.kind if facts else "development"


def _deviations(conditions: Conditions) -> _Labels:
    """Return the ways in which conditions are not their workload's own."""
    task, length = conditions.task, conditions.length
    facts, labels = built_in_facts(task.workload), {}
    if task.size != "full":
        labels["size"] = task.size
    if task.model_sizes:
        labels["model_sizes"] = task.model_sizes
    if task.data != "own":
        labels["data"] = "synthetic" if task.data == "synthetic" else "other data"
    # A smaller size has a target of its own.
    if facts and not labels and task.target and task.target != target_of(task.workload):
        labels["target"] = f"target {task.target.value:.10g}"
    mendable = facts and any(difference.only_fixed for difference in facts.differences or ())
    if task.faults != "keep" and mendable:
        labels["faults"] = "faults fixed"
    own_budget_s = facts and budget_s(
        facts.budget_s, "self" if length.ruleset == "self" else "external"
    )
    if length.budget_s not in (None, own_budget_s):
        labels["budget"] = f"budget {length.budget_s:,.10g} s"
    if length.batch_size:
        labels["batch_size"] = f"batch_size {length.batch_size}"
    if length.step_hint:
        labels["step_hint"] = counted(length.step_hint, "step")
    if length.max_steps:
        labels["max_steps"] = f"{counted(length.max_steps, 'step')} at most"
    if conditions.first_weights:
        labels["first_weights"] = f"warm start {conditions.first_weights[:8]}"
    return labels


def _target(conditions: Conditions) -> str:
    target = conditions.task.target
    if target is None:
        return ""
    return f"{target.metric} {'>=' if target.higher_is_better else '<='} {target.value:.10g}"


def _data_sizes(conditions: Conditions) -> str:
    sizes = conditions.task.data_digest.rpartition(":")[0]
    return sizes and f"data {sizes[:8]}"


def _data(conditions: Conditions) -> str:
    fingerprint = conditions.task.data_digest.rpartition(":")[2]
    return fingerprint and f"data {fingerprint[:8]}"


# Conditions of which the workload's own value is not known. Each is empty where it was not
# recorded, and tells trials apart only where they have several values of it.
_RELATIVE: dict[str, Callable[[Conditions], str]] = {
    "ruleset": lambda c: f"{c.length.ruleset} tuning" if c.length.ruleset else "",
    "code": lambda c: c.task.code and f"code {c.task.code[:8]}",
    "data_sizes": _data_sizes,
    "fingerprint": _data,
    "target": _target,
}


def _divide(workload: str, trials: list[Trial], allow_mixed: bool) -> list[Comparison]:
    """Return the comparisons among one workload's trials."""
    members = defaultdict(list)
    for trial in trials:
        members[trial.conditions].append(trial)
    labels = {conditions: _deviations(conditions) for conditions in members}
    for name, label_of in _RELATIVE.items():
        for alike in _alike(labels, ignoring=("max_steps",)):
            if len({label_of(conditions) for conditions in alike} - {""}) > 1:
                for conditions in alike:
                    labels[conditions][name] = label_of(conditions) or f"{name} unknown"
    raised = _raise_idle_limits(labels, members)
    ignored = _MIXABLE if allow_mixed else ()
    comparisons = []
    for alike in _alike(labels, ignoring=ignored):
        every = [labels[conditions] for conditions in alike]
        shared = {name: label for name, label in every[0].items() if name not in ignored}
        mixed = {label for own in every for name, label in own.items() if name in ignored}
        chosen = {trial for conditions in alike for trial in members[conditions]}
        comparisons.append(
            Comparison(
                workload,
                shared,
                [trial for trial in trials if trial in chosen],
                mixed=sorted(mixed),
                limits_differ=not raised.isdisjoint(alike),
            )
        )
    return comparisons


def _alike(labels: dict[Conditions, _Labels], ignoring: Sequence[str]) -> list[list[Conditions]]:
    groups = defaultdict(list)
    for conditions, own in labels.items():
        groups[frozenset(item for item in own.items() if item[0] not in ignoring)].append(
            conditions
        )
    return list(groups.values())


def _raise_idle_limits(
    labels: dict[Conditions, _Labels], members: dict[Conditions, list[Trial]]
) -> set[Conditions]:
    """Treat a limit that stopped nobody as the highest one; return the conditions so changed.

    When a sweep is given more steps, its quickest seeds have finished and keep their old limit.
    """
    raised = set()
    for family in _alike(labels, ignoring=("max_steps",)):
        by_limit = defaultdict(list)
        for conditions in (conditions for conditions in family if conditions.length.max_steps):
            by_limit[conditions.length.max_steps or 0].append(conditions)
        for limit, lower in by_limit.items():
            trials = [trial for conditions in lower for trial in members[conditions]]
            idle = all(
                t.standing is Standing.COMPLETE and t.ended_by != "max_steps" for t in trials
            )
            if idle and limit < max(by_limit):
                for conditions in lower:
                    labels[conditions] = labels[by_limit[max(by_limit)][0]]
                raised.update(lower)
    return raised


def _claim(comparison: Comparison) -> tuple[object, ...]:
    """Return what is least for the comparison with the best claim to its workload's name."""
    labels, trials = comparison.labels, comparison.trials
    return (
        not comparison.begun,
        all(trial.purpose == "longer" for trial in trials),
        not comparison.own,
        "first_weights" in labels,
        not any(trial.reached or trial.standing is Standing.COMPLETE for trial in trials),
        len(labels.keys() & {"size", "data"}),
        "max_steps" in labels,
        len(labels),
        -len(trials),
        -min(trial.conditions.length.step_hint or math.inf for trial in trials),
        comparison.conditions,
    )


def _name(comparisons: list[Comparison], strict: bool) -> None:
    first = min(comparisons, key=_claim)
    if strict:
        first = next((comparison for comparison in comparisons if comparison.own), first)
    first.main = first.own or not strict
    for comparison in comparisons:
        workload, labels = comparison.workload, comparison.labels
        # A reader would take these for the benchmark's own, as nobody would a tiny run.
        misleads = "first_weights" in labels or labels.get("data") == "other data"
        misleads = (misleads and _kind(workload) != "development") or bool(comparison.varied)
        if comparison.main and not misleads:
            comparison.name = workload
        else:
            comparison.name = f"{workload} ({comparison.conditions or 'not begun'})"
