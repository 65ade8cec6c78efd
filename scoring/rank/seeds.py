"""A submission's tuned trials on a workload, one for each seed, and their best metric."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from algoray.scoring.read.trial import Trial

# Runs that differ in one of these options are no repeats, whatever their hyperparameters.
_SHAPE_TRAINING = ("batch_size", "step_hint", "budget", "precision", "init_from")


@dataclass(frozen=True)
class Seeds:
    """Repeats of one setting, best first, with the mean of their best validation values.

    `deviation` is the sample standard deviation, which one trial lacks.
    """

    trials: tuple[Trial, ...]
    mean: float
    deviation: float | None


def shortfall(trial: Trial) -> float:
    """Return how far a trial's best value is from its target; it is negative past the target."""
    if trial.target is None or math.isnan(best := trial.best_value()):
        return math.inf
    return trial.target.value - best if trial.target.higher_is_better else best - trial.target.value


def _settings(trials: Iterable[Trial]) -> dict[Trial, str]:
    """Return a text for each trial that is the same for repeats."""
    points, limits = {}, {}
    longest: dict[str, float] = defaultdict(float)
    for trial in trials:
        setting = trial.hyperparameters(), *map(trial.config.get, _SHAPE_TRAINING)
        points[trial] = point = json.dumps(setting, sort_keys=True)
        limits[trial] = float(trial.config.get("max_steps") or math.inf)
        longest[point] = max(longest[point], limits[trial])
    for trial, point in points.items():
        if trial.ended_by in ("target", "diverged"):
            limits[trial] = longest[point]  # More steps would have changed nothing.
    return {trial: f"{point} {limits[trial]}" for trial, point in points.items()}


def over_seeds(trials: Sequence[Trial]) -> Seeds | None:
    """Return the repeats of the point with the best mean, or else the best trial of each study.

    The second applies where studies tried different points, or pruning cut some of them short.
    """
    gaps = {trial: gap for trial in trials if math.isfinite(gap := shortfall(trial))}
    if not gaps:
        return None
    firsts: dict[tuple[str, str], Trial] = {}
    for trial, setting in _settings(gaps).items():
        # A seed that was run again is no further sample.
        key = setting, str(trial.config.get("seed", trial.folder))
        firsts.setdefault(key, trial)
    points, studies = defaultdict(list), defaultdict(list)
    for (point, _), trial in sorted(firsts.items(), key=lambda item: gaps[item[1]]):
        points[point].append(trial)
        studies[trial.study].append(trial)
    repeats = max(map(len, points.values()))
    if repeats >= len(studies) and not any(trial.status == "pruned" for trial in trials):
        whole = (members for members in points.values() if len(members) == repeats)
        chosen = min(whole, key=lambda members: sum(gaps[trial] for trial in members))
    else:
        chosen = [members[0] for members in studies.values()]
    values = [trial.best_value() for trial in chosen]
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Seeds(tuple(chosen), statistics.fmean(values), deviation)
