"""An entrant's trials under one set of conditions: those that tuned it, and those that count."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from algoray.runner.errors import unknown
from algoray.runner.records.conditions import ROLES, Standing
from algoray.scoring.objective import Objective
from algoray.scoring.rank.differences import Sample
from algoray.scoring.rank.tuned import Outcome, TuningCurve, point_key
from algoray.scoring.read.trial import Trial

_ABSENT = object()
_OPTIONS = [name for name in ROLES["setting"] if name not in ("hparams", "set", "stop_at_target")]


@dataclass(frozen=True)
class Row:
    name: str
    submission: str
    # Under `--group-by`, its value, as in "momentum=0.9".
    group: str | None
    trials: tuple[Trial, ...]
    tuning: tuple[Trial, ...]
    # The trials that give its figures.
    finals: tuple[Trial, ...]
    sample: Sample
    # Whether the choice of its point has seen the seeds of those trials.
    reuses_seeds: bool

    @property
    def is_complete(self) -> bool:
        """Whether its figures are final. Outside `compare`, trials that exist are all there is."""
        planned = [trial for trial in self.trials if trial.purpose]
        if any(
            trial.standing is Standing.UNFINISHED and trial.purpose == "final" for trial in planned
        ):
            return False
        return not planned or any(trial.purpose == "final" for trial in planned)

    @property
    def mean_badness(self) -> float:
        return self.sample.mean if self.finals else math.inf

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The chosen point, with the rate also where it is the optimizer's own."""
        if not self.finals:
            return {}
        point, record = self.finals[0].hyperparameters(), self.finals[0].record
        rate = record.hyperparameters.get("learning_rate") if record else None
        has_rate = {"lr", "learning_rate"} & point.keys()
        return point if has_rate or rate is None else {"learning_rate": rate, **point}

    @property
    def edges(self) -> list[str]:
        """The names whose best value has no worse one beside it on some side."""
        curve, chosen = self.sample.tuning, self.sample.chosen
        recorded = self.finals[0].comparison if self.finals else None
        searched = recorded.searched if recorded else []
        return [*curve.edges(chosen), *(n for n in searched if len(curve.along(n, chosen)) < 2)]

    @property
    def diverged(self) -> int:
        return sum(not math.isfinite(value) for value in self.sample.by_seed.values())


def ran_to_its_end(trial: Trial) -> bool:
    """Say whether its last value is that of the whole length; one that diverged is the worst."""
    if trial.status == "diverged":
        return True
    if trial.curve is None or trial.standing in (Standing.UNFINISHED, Standing.VOID):
        return False
    length = trial.conditions.length
    endings = ("max_steps", "submission") + (
        () if length.step_hint or length.max_steps else ("budget",)
    )
    return trial.ended_by in endings or (trial.record is None and not trial.reached)


def badness(trial: Trial, objective: Objective) -> float:
    if trial.status in ("diverged", "failed"):
        return math.inf
    return objective.badness(trial.value(objective))


def step_cost_s(trials: Sequence[Trial]) -> float | None:
    """Return the median cost of a step, between evaluations that leave the compiling out."""
    costs_s = []
    for curve in (trial.curve for trial in trials if trial.curve and len(trial.curve.steps) > 1):
        first = 1 if len(curve.steps) > 2 else 0
        steps = curve.steps[-1] - curve.steps[first]
        costs_s.append(float((curve.clock_s[-1] - curve.clock_s[first]) / steps))
    known = [cost_s for cost_s in costs_s if math.isfinite(cost_s) and cost_s > 0]
    return statistics.median(known) if known else None


def _point(trial: Trial) -> dict[str, Any]:
    """Return all that sets the trial apart from its repeats, under one name for each thing."""
    given = {"learning_rate" if n == "lr" else n: v for n, v in trial.hyperparameters().items()}
    return given | {f"--{name}": str(trial.config.get(name)) for name in _OPTIONS}


def _value_of(trial: Trial, name: str) -> Any:
    in_effect = trial.record.hyperparameters if trial.record else {}
    values = {**trial.config, **in_effect, **_point(trial)}
    return values.get("learning_rate" if name == "lr" else name.replace("-", "_"), _ABSENT)


def rows_of(trials: Sequence[Trial], objective: Objective, group_by: str | None) -> list[Row]:
    """Return a row for each submission and, where it has several, for each value of that name."""
    values = {trial: _value_of(trial, group_by) if group_by else _ABSENT for trial in trials}
    if group_by and all(value is _ABSENT for value in values.values()):
        raise unknown("hyperparameter", group_by, {n for t in trials for n in t.hyperparameters()})
    members: dict[str, dict[str | None, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        group = None if values[trial] is _ABSENT else f"{group_by}={values[trial]}"
        if trial.record or not group_by:
            members[trial.submission][group].append(trial)
    return [
        _row(name, group if len(groups) > 1 else None, own, objective)
        for name, groups in members.items()
        for group, own in groups.items()
    ]


def _row(submission: str, group: str | None, trials: list[Trial], objective: Objective) -> Row:
    ended = list(filter(ran_to_its_end, trials))
    reuses_seeds = False
    if any(trial.purpose for trial in trials):
        tuning = [
            t for t in trials if t.purpose == "tuning" and (t in ended or t.status == "failed")
        ]
        finals = [trial for trial in ended if trial.purpose == "final"]
        # Another `--group-by` may have joined the rows of several points.
        chose_among, finals = _divided(finals, objective)
        reuses_seeds = bool(chose_among)
    else:
        tuning, finals = _divided(ended, objective)
        reuses_seeds = bool(set(tuning) & set(finals))
    outcomes = [Outcome(_point(t), t.seed, badness(t, objective)) for t in tuning]
    by_seed: dict[Hashable, float] = {trial.seed: badness(trial, objective) for trial in finals}
    sample = Sample(by_seed, _point(finals[0]) if finals else {}, TuningCurve(outcomes))
    name = f"{submission} {group}" if group else submission
    return Row(
        name, submission, group, tuple(trials), tuple(tuning), tuple(finals), sample, reuses_seeds
    )


def _divided(trials: list[Trial], objective: Objective) -> tuple[list[Trial], list[Trial]]:
    """Return the trials that chose a point, and those that judge it, where nobody has said."""
    by_point: dict[str, dict[Any, Trial]] = defaultdict(dict)
    for trial in trials:
        by_point[point_key(_point(trial))].setdefault(trial.seed, trial)
    if len(by_point) < 2:
        return [], [trial for repeats in by_point.values() for trial in repeats.values()]
    most = max(map(len, by_point.values()))
    best = min(
        (repeats for repeats in by_point.values() if len(repeats) == most),
        key=lambda repeats: statistics.fmean(badness(t, objective) for t in repeats.values()),
    )
    seen = {seed for repeats in by_point.values() if repeats is not best for seed in repeats}
    fresh = [trial for seed, trial in best.items() if seed not in seen]
    # A point that got more seeds than any other was chosen before they ran.
    is_confirmed = sum(len(repeats) == most for repeats in by_point.values()) == 1
    distinct = [trial for repeats in by_point.values() for trial in repeats.values()]
    if is_confirmed and len(fresh) > 1:
        return [trial for trial in distinct if trial not in fresh], fresh
    return distinct, list(best.values())
