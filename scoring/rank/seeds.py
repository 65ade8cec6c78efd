"""Repeats are seeds: which of a submission's trials on a workload make up its figures."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from algoray.runner.records.conditions import Standing
from algoray.scoring.read.trial import Trial


@dataclass(frozen=True)
class Seeds:
    """Repeats of one setting, best first, with the mean of the values that they are judged by.

    `deviation` is the sample standard deviation, which one trial lacks.
    """

    trials: tuple[Trial, ...]
    mean: float
    deviation: float | None


def as_studies(trials: Sequence[Trial], cost: Callable[[Trial], float]) -> dict[Trial, str]:
    """Return the trials that make up a time, each with the study that it counts for.

    A study's best trial sets its time, so a study must not hold several tries of one setting.
    Where all trials have one setting, each repeat becomes a study. Otherwise a setting's median
    repeat stands for it.
    """
    by_study = defaultdict(list)
    figures = [trial for trial in trials if not trial.void_reason and trial.gives_figures]
    # The same run in another study is no further evidence; a sweep's own seeds always differ.
    by_hand = [trial for trial in figures if trial.record and not trial.swept]
    again = set(by_hand) - set(_distinct_seeds(by_hand))
    for trial in (trial for trial in figures if trial not in again):
        by_study[trial.study].append(trial)
    timed = {trial: study for study, members in by_study.items() for trial in members}
    if len(timed) == len(by_study) or _are_official_tries(timed):
        return timed
    one_setting = len({trial.setting for trial in timed}) == 1
    if any(trial.status == "pruned" for trial in timed):
        return timed  # Pruning rests on the rule that each of a study's draws is a try.
    counted: dict[Trial, str] = {}
    for study, members in by_study.items():
        by_setting = defaultdict(list)
        for trial in _distinct_seeds(members):
            # By the rules, each point that a sweep draws is a try, even if it is drawn twice.
            by_setting[trial if trial.swept and not one_setting else trial.setting].append(trial)
        for repeats in by_setting.values():
            if one_setting:
                names = [study, *(f"{study}_repeat_{n}" for n in range(1, len(repeats)))]
                counted |= dict(zip(repeats, names, strict=True))
            else:
                counted[sorted(repeats, key=cost)[len(repeats) // 2]] = study
                open_ended = (t for t in repeats if t.standing is not Standing.COMPLETE)
                counted |= {trial: study for trial in open_ended if not trial.reached}
    return counted


def _are_official_tries(trials: dict[Trial, str]) -> bool:
    """Say whether these are an official sweep's logs, which need not record their points."""
    return all(trial.record is None and trial.ruleset != "self" for trial in trials)


def _distinct_seeds(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials without those that ran a setting and seed again."""
    firsts: dict[tuple[str, object], Trial] = {}
    for trial in sorted(trials, key=lambda trial: trial.standing is not Standing.COMPLETE):
        firsts.setdefault((trial.setting, trial.seed), trial)
    kept = set(firsts.values())
    return [trial for trial in trials if trial in kept]


def ran_its_length(trial: Trial) -> bool:
    """Say whether a trial's metrics stand beside the others' of its comparison.

    A limit on the steps is a condition, so trials that it stopped have run equally long.
    """
    return trial.standing is Standing.COMPLETE or trial.hit_its_limit


def over_seeds(trials: Sequence[Trial]) -> Seeds | None:
    """Return the repeats of the setting with the best mean, or else the best trial of each study.

    The second applies where no setting ran to its end in every study.
    """
    whole = _distinct_seeds([t for t in trials if ran_its_length(t) and t.gives_figures])
    values = {trial: value for trial in whole if (value := trial.value()) is not None}
    objective = next((trial.judged_by for trial in values), None)
    if objective is None:
        return None
    settings, studies = defaultdict(list), defaultdict(list)
    for trial in sorted(values, key=lambda trial: objective.badness(values[trial])):
        settings[trial.setting].append(trial)
        studies[trial.study].append(trial)

    def mean(members: list[Trial]) -> float:
        return statistics.fmean(values[trial] for trial in members)

    repeats = max(map(len, settings.values()))
    if repeats >= len(studies) and not any(trial.status == "pruned" for trial in trials):
        best_tried = (members for members in settings.values() if len(members) == repeats)
        chosen = min(best_tried, key=lambda members: objective.badness(mean(members)))
    else:
        chosen = [members[0] for members in studies.values()]
    deviation = statistics.stdev(values[t] for t in chosen) if len(chosen) > 1 else None
    return Seeds(tuple(chosen), mean(chosen), deviation) if math.isfinite(mean(chosen)) else None
