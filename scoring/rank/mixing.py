"""Keeping trials whose figures do not mean the same from being ranked together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from algoray.runner.errors import UsageError
from algoray.scoring.rank.caveats import some
from algoray.scoring.rank.group import Group
from algoray.scoring.read.layout import printable
from algoray.scoring.read.trial import Trial
from algoray.scoring.versions import Measure

# Two calibrations of one machine differ by less than this.
_CALIBRATION_SPREAD = 1.15
_BY_STEPS = "--by steps and --by examples compare them without a clock"
_CHOOSE = "--submissions and --workloads choose a part, and --allow-mixed ranks them all the same"


def check_alike(group: Group, by: Measure, allow_mixed: bool) -> None:
    """Refuse a group in which one workload's trials are unlike; note the harmless differences."""
    by_workload = _by_workload(group)
    for workload, trials in by_workload.items():
        official = not group.development and workload in (*group.scored, *group.held_out)
        ranked = official or group.development
        clashes = dict.fromkeys(_clashes(trials, official) if by == "seconds" else (), _BY_STEPS)
        if faults := _kinds(trials, _faults):
            clash = f"trained with and without the official runner's faults: {faults}"
            if official:
                clashes[clash] = "Run them with one value of --official-faults"
            else:
                group.warnings.append(f"The trials of {workload} {clash}.")
        for clash, way in clashes.items():
            if ranked and not allow_mixed:
                raise UsageError(printable(f"The trials of {workload} {clash}. {way}; {_CHOOSE}."))
            group.warnings.append(f"Not comparable: the trials of {workload} {clash}.")
        if by == "seconds" and not clashes:
            group.warnings += [f"The trials of {workload} {doubt}." for doubt in _doubts(trials)]
    if by == "seconds":
        group.notes += _across(by_workload)


def unlike_published(group: Group) -> list[str]:
    """Return the submissions whose seconds cannot stand beside the published ones."""
    return sorted(
        {
            trial.submission
            for trial in group.trials
            if trial.workload in group.scored
            and (trial.conditions.clock == "raw" or trial.conditions.shared_card)
        }
    )


def scaled_by_hand(group: Group) -> list[str]:
    """Return the submissions whose benchmark seconds rest on a figure of the user's own."""
    return sorted({trial.submission for trial in group.trials if trial.conditions.scale_by_hand})


def clashing(group: Group, left_out: Sequence[str]) -> set[str]:
    """Return the submissions that `check_alike` would refuse by seconds, even without these."""
    return {
        trial.submission
        for trials in _by_workload(group).values()
        if any(_clashes([t for t in trials if t.submission not in left_out], official=True))
        for trial in trials
    }


def _by_workload(group: Group) -> dict[str, list[Trial]]:
    by_workload = defaultdict(list)
    for trial in group.trials:
        # A trial that never took a step has no figure to mix.
        if trial.status != "published" and (trial.curve or trial.reached):
            by_workload[trial.workload].append(trial)
    return by_workload


def _kinds(trials: Sequence[Trial], kind: Callable[[Trial], str]) -> str:
    """Return each kind with its submissions, if there are several; an empty kind is unknown."""
    owners = defaultdict(set)
    for trial in trials:
        if label := kind(trial):
            owners[label].add(trial.submission)
    found = [f"{label} for {some(sorted(names), 3)}" for label, names in sorted(owners.items())]
    return "; ".join(found) if len(found) > 1 else ""


def _clock(trial: Trial) -> str:
    return trial.conditions.clock and f"{trial.conditions.clock} seconds"


def _faults(trial: Trial) -> str:
    return trial.conditions.faults and f"--official-faults {trial.conditions.faults}"


def _card(trial: Trial) -> str:
    return "a shared card" if trial.conditions.shared_card else "whole devices"


def _runner(trial: Trial) -> str:
    return "algoray" if trial.status else "the official runner"


def _hardware(trials: Sequence[Trial]) -> str:
    return _kinds(trials, lambda trial: trial.conditions.devices) or _kinds(
        trials, lambda trial: trial.conditions.processor
    )


def _scales(trials: Sequence[Trial]) -> Iterator[tuple[list[Trial], float, str]]:
    """Yield the trials of each machine that had several time scales, their spread and owners."""
    machines = defaultdict(list)
    for trial in trials:
        if trial.conditions.time_scale:
            machines[trial.conditions.hardware].append(trial)
    for members in machines.values():
        scales = [trial.conditions.time_scale or 1.0 for trial in members]
        if found := _kinds(members, lambda trial: f"{trial.conditions.time_scale:.4g}"):
            yield members, max(scales) / min(scales), found


def _clashes(trials: Sequence[Trial], official: bool) -> Iterator[str]:
    raw = [trial for trial in trials if trial.conditions.clock == "raw"]
    if found := _kinds(trials, _clock):
        yield f"ran on different clocks: {found}"
    if found := _hardware(raw):
        yield f"ran in raw seconds on different hardware: {found}"
    if found := _kinds(trials, _card):
        yield f"did not all have their devices to themselves: {found}"
    if official and raw and (found := _kinds(trials, _runner)):
        yield f"ran in raw seconds under runners whose steps take different times: {found}"
    for members, spread, found in _scales(trials):
        if spread > 1.01 and any(trial.conditions.scale_by_hand for trial in members):
            yield f"ran on the same hardware with different values of --time-scale: {found}"


def _doubts(trials: Sequence[Trial]) -> Iterator[str]:
    if any(trial.conditions.shared_card for trial in trials):
        yield f"shared cards, so their seconds are not comparable; {_BY_STEPS}"
    if found := _kinds(trials, _runner):
        yield (
            f"come from two runners ({found}). The official runner's logs do not name their "
            "hardware, so it could not be checked that the seconds mean the same"
        )
    for _, spread, found in _scales(trials):
        if spread > _CALIBRATION_SPREAD:
            yield f"were calibrated to different time scales on the same hardware: {found}"


def _across(by_workload: dict[str, list[Trial]]) -> list[str]:
    """Return notes on the clocks and the hardware, where each workload's trials are alike."""
    notes = []
    clocks, machines = defaultdict(set), defaultdict(set)
    for workload, trials in by_workload.items():
        for trial in (trial for trial in trials if trial.conditions.clock):
            clocks[trial.conditions.clock].add(workload)
            if trial.conditions.devices:
                machines[trial.conditions.hardware].add(workload)
    if "benchmark" in clocks:
        by_hand = any(t.conditions.scale_by_hand for ts in by_workload.values() for t in ts)
        how = "so that the baseline takes its steps at the official pace"
        notes.append(
            f"The times of {some(sorted(clocks['benchmark']))} are benchmark seconds: the clock "
            f"was scaled {'by a --time-scale that was given by hand' if by_hand else how}."
        )
    if len(clocks) > 1:
        notes.append(f"The times of {some(sorted(clocks['raw']))} are raw seconds.")
    if len(machines) > 1:
        found = "; ".join(f"{name} for {some(sorted(w))}" for name, w in sorted(machines.items()))
        notes.append(f"The trials ran on different hardware: {found}.")
    return notes
