"""The trials of `algoray compare`: equal tuning, then fresh seeds, then longer schedules."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from algoray.runner.options.hyperparameters import Point
from algoray.runner.records.result import Result
from algoray.scoring.rank.differences import Sample, difference
from algoray.scoring.rank.tuned import Outcome, TuningCurve, point_key
from algoray.trials.sweep.compared_folders import TUNING_STUDY, ComparedFolders
from algoray.trials.sweep.coordinate_search import CoordinateSearch, trials_to_add
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.trial import SweepTrial

# The baseline's longer schedules: the first, then one of the other two, as it falls short or not.
FIRST_LENGTH, SHORTER_LENGTH, LONGEST_LENGTH = 2.0, 1.4, 4.0


@dataclass(eq=False)
class Lane:
    """One entrant on one workload, with the values that its tuning may not change."""

    folders: ComparedFolders
    search: CoordinateSearch
    objective: Objective
    # The conditions that it shares with the lanes that it is compared with.
    conditions: Point

    def __post_init__(self) -> None:
        self._badness: dict[SweepTrial, float] = {}

    @property
    def tuning(self) -> list[SweepTrial]:
        return [
            trial
            for trial in self.folders.trials
            if trial.planned.study == TUNING_STUDY
            and self.search.holds(trial.plan.config.hparams or {})
        ]

    def badness(self, trial: SweepTrial) -> float:
        """Return the objective at the end of the schedule; without one, a trial is the worst."""
        if trial not in self._badness:
            value = None
            if _ran_to_its_end(trial.result):
                value = self.objective.value(trial.read_evaluations())
            self._badness[trial] = self.objective.badness(value)
        return self._badness[trial]

    def outcomes(self) -> list[Outcome]:
        return [
            Outcome(trial.plan.config.hparams or {}, trial.plan.seed, self.badness(trial))
            for trial in self.tuning
        ]

    def sample(self, trials: Sequence[SweepTrial]) -> Sample:
        by_seed: dict[Hashable, float] = {trial.plan.seed: self.badness(trial) for trial in trials}
        return Sample(by_seed, trials[0].plan.config.hparams or {}, TuningCurve(self.outcomes()))


def _ran_to_its_end(result: Result | None) -> bool:
    return result is not None and result.ended_by in ("max_steps", "submission")


class ComparisonPlanner:
    """Adds trials to the folders as far as the results so far allow; it keeps nothing itself."""

    def __init__(self, lanes: Sequence[Lane], baseline: str, seeds: int, most_trials: int) -> None:
        self._baseline, self._seeds, self._most_trials = baseline, seeds, most_trials
        self._lanes = lanes
        self._folders = list(dict.fromkeys(lane.folders for lane in lanes))
        self._experiments: dict[tuple[str, str], list[Lane]] = defaultdict(list)
        for lane in lanes:
            self._experiments[lane.folders.workload, point_key(lane.conditions)].append(lane)

    def plan(self) -> None:
        counted: dict[SweepTrial, str] = {}
        for lanes in self._experiments.values():
            if self._is_tuned(lanes):
                counted |= self._judge(lanes)
        for folders in self._folders:
            own = [lane for lane in self._lanes if lane.folders is folders]
            tuning = dict.fromkeys((trial for lane in own for trial in lane.tuning), "tuning")
            folders.note_purposes(counted | tuning, own[0].search.numbers_to_search)

    def _is_tuned(self, lanes: list[Lane]) -> bool:
        if any(trial.result is None for lane in lanes for trial in lane.tuning):
            return False
        if any(_all_failed(lane.tuning) for lane in lanes):
            return False
        histories = [(lane.search, lane.outcomes()) for lane in lanes]
        added = trials_to_add(histories, self._most_trials)
        for lane, trials in zip(lanes, added, strict=True):
            for point, repeat in trials:
                lane.folders.tuning_trial(point, repeat)
        return not any(added)

    def _on_fresh_seeds(self, lane: Lane, length: float = 1.0) -> list[SweepTrial]:
        point = lane.search.best(lane.outcomes())
        return [lane.folders.fresh_trial(point, n, length) for n in range(1, self._seeds + 1)]

    def _judge(self, lanes: list[Lane]) -> dict[SweepTrial, str]:
        """Return the trials that give the figures, each with its purpose."""
        finals = {lane: self._on_fresh_seeds(lane) for lane in lanes}
        counted = dict.fromkeys(itertools.chain(*finals.values()), "final")
        if any(trial.result is None for trial in counted):
            return counted
        baseline = next(lane for lane in lanes if lane.folders.name == self._baseline)
        samples = {lane: lane.sample(trials) for lane, trials in finals.items()}
        others = [samples[lane] for lane in lanes if lane is not baseline]
        found = ((other, difference(other, samples[baseline], len(others))) for other in others)
        better = [other.mean for other, gap in found if gap and gap.is_shown and gap.mean < 0]
        by_length = {1.0: samples[baseline].mean}
        while lengths := _next_lengths(better, by_length):
            longer = {length: self._on_fresh_seeds(baseline, length) for length in lengths}
            counted |= dict.fromkeys(itertools.chain(*longer.values()), "longer")
            if any(trial.result is None for trial in counted):
                break
            for length, trials in longer.items():
                by_length[length] = statistics.fmean(map(baseline.badness, trials))
        return counted


def _all_failed(trials: Sequence[SweepTrial]) -> bool:
    return bool(trials) and all(t.result and t.result.status == "failed" for t in trials)


def _next_lengths(wanted: Sequence[float], by_length: Mapping[float, float]) -> list[float]:
    """Return the lengths at which the baseline has yet to run, to match these badnesses."""
    if not wanted:
        return []
    if FIRST_LENGTH not in by_length:
        return [FIRST_LENGTH]
    is_matched = (by_length[FIRST_LENGTH] <= badness for badness in wanted)
    lengths = {SHORTER_LENGTH if matched else LONGEST_LENGTH for matched in is_matched}
    return sorted(lengths - by_length.keys())
