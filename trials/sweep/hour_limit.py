"""A real sweep under `--max-gpu-hours`: what its trials cost, and which of them are left out."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import pydantic

from algoray.runner.records.result import Result
from algoray.runner.wording import counted
from algoray.scoring.rank import leaderboard
from algoray.scoring.rank.forecast import Attempt, Forecast
from algoray.scoring.rank.outlook import published_prior
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.plan import Plan, has_official_pace
from algoray.trials.sweep import costs
from algoray.trials.sweep.capped import CappedChooser, Hours, Subject
from algoray.trials.sweep.choosing import take_result
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.needed_data import NeededData
from algoray.trials.sweep.trial import SweepTrial

# In a shorter trial, the first evaluation is out of all proportion.
_TELLING_SHARE_OF_BUDGET = 0.1


class LeftOut(pydantic.BaseModel, frozen=True):
    """A workload whose trials did not all run, and what running them would add."""

    workload: str
    trials: int
    cause: Literal["hours", "data"]
    # What its next trial is likely to take, and its share of the variance of the estimate.
    next_gpu_hours: float | None
    share_of_doubt: float | None
    data: NeededData | None = None

    def __str__(self) -> str:
        text = f"{self.workload}, {counted(self.trials, 'trial')}: "
        text += "its data is not prepared." if self.data else "the hours left are too few."
        if self.share_of_doubt is not None:
            text += f" It would settle {self.share_of_doubt:.0%} of the doubt about the score."
        if self.next_gpu_hours:
            text += f" Its next trial takes up to about {self.next_gpu_hours:.3g} GPU hours."
        return f"{text} It needs {self.data}" if self.data else text


class HourLimit:
    """Sets up a `CappedChooser` for a sweep's trials, and keeps its hours up to date."""

    def __init__(
        self,
        config: SweepConfig,
        trials: Sequence[SweepTrial],
        devices: float,
        unprepared: Mapping[str, NeededData] = {},
    ) -> None:
        self._limit_s = 3600 * (config.max_gpu_hours or math.inf)
        self._trials, self._devices = trials, devices
        self._unprepared = {
            t.group: unprepared[t.workload] for t in trials if t.workload in unprepared
        }
        rates = costs.rates(config, [trial.plan for trial in trials], devices)
        hours = Hours(self._limit_s, {t.group: rates[t.workload].device_s for t in trials})
        self.chooser = CappedChooser(
            (trial.planned for trial in trials),
            _subjects(config, trials),
            hours,
            prunes=config.prunes,
            barred=self._unprepared.keys(),
        )
        # Each workload's sums of device time and of time on the clock.
        self._measured_s: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for trial in (trial for trial in trials if trial.begun and not trial.result):
            with TrialFolder.opened(trial.plan.folder) as folder:
                self.chooser.has_run(trial.planned, folder.progress().submission_s)

    def with_results(self) -> "HourLimit":
        """Take the results that the trials have, where no scheduler will pass them on."""
        for trial in self._trials:
            if trial.result:
                self.measure(trial, trial.result)
                take_result(self.chooser, trial.planned, trial.result)
        return self

    def hold(self, held_s: float) -> None:
        """Note the device time of all commands so far."""
        self.chooser.hours.left_s = self._limit_s - held_s

    def measure(self, trial: SweepTrial, result: Result) -> None:
        """Learn from a trial that has ended what its workload costs here."""
        clock_s, wall_s = result.submission_time_s, result.raw_submission_time_s
        self.chooser.has_run(trial.planned, clock_s)
        if not (clock_s and wall_s):
            return
        if result.status == "reached" or clock_s > _TELLING_SHARE_OF_BUDGET * result.budget_s:
            wall_s += result.eval_time_s + result.logging_time_s
        devices = len(result.hardware.get("devices", ())) * (trial.plan.config.gpus_per_trial or 1)
        device_s, all_clock_s = self._measured_s[trial.group]
        device_s, all_clock_s = (
            device_s + wall_s * (devices or self._devices),
            all_clock_s + clock_s,
        )
        self._measured_s[trial.group] = device_s, all_clock_s
        self.chooser.hours.rates[trial.group] = device_s / all_clock_s

    def left_out(self) -> list[LeftOut]:
        """Return the workloads that have trials to run, those that would tell most first."""
        counts = Counter(trial.group for trial in self._trials if not trial.result)
        return left_out_of(self.chooser, counts, self._unprepared)


def left_out_of(
    chooser: CappedChooser, counts: Mapping[str, int], unprepared: Mapping[str, NeededData]
) -> list[LeftOut]:
    doubts, heads = chooser.doubts(), {trial.workload: trial for trial in chooser.heads()}
    found = []
    for name, count in counts.items():
        subject = chooser.subjects.get(name)
        found.append(
            LeftOut(
                workload=name,
                trials=count,
                cause="data" if name in unprepared else "hours",
                next_gpu_hours=chooser.likely_s(heads[name]) / 3600 or None
                if name in heads
                else None,
                share_of_doubt=doubts[name] if subject and subject.timed else None,
                data=unprepared.get(name),
            )
        )
    return sorted(found, key=lambda each: -(each.share_of_doubt or 0.0))


def _subjects(config: SweepConfig, trials: Sequence[SweepTrial]) -> dict[str, Subject]:
    """Return what the published results say something of; a rehearsal at another size counts."""
    firsts = {trial.group: trial for trial in reversed(trials)}
    scored = [
        trial
        for trial in firsts.values()
        if trial.plan.facts.kind == "scored" and trial.group.rpartition("/")[2] == trial.workload
    ]
    if not (scored and config.stop_at_target) or config.repeats or config.objective:
        return {}
    prior = published_prior(config.ruleset)
    studies = {trial.planned.study for trial in trials}
    absent = sorted(set(range(leaderboard.published_group().version.studies)) - studies)
    untried = [Attempt(study) for study in (*sorted(studies), *absent)]
    names = {trial.plan.name for trial in scored}
    forecasts = {name: Forecast(prior, untried, name) for name in names}
    return {
        trial.group: Subject(
            forecasts[trial.plan.name],
            trial.workload,
            scale=prior.workloads[trial.workload].limit / trial.planned.budget_s,
            timed=_is_like_the_published(trial.plan),
            absent=absent,
        )
        for trial in scored
    }


def _is_like_the_published(plan: Plan) -> bool:
    config = plan.config
    changes = (
        config.synthetic,
        config.budget,
        config.step_hint,
        config.max_steps,
        config.init_from,
    )
    is_on_their_clock = has_official_pace(config, plan.facts) and config.time_scale == "auto"
    return is_on_their_clock and config.target is None and not any(changes)
