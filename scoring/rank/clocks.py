"""The last of the conditions: seconds are compared only where they mean the same."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from algoray.runner.errors import UsageError
from algoray.runner.records.conditions import ClockKind
from algoray.scoring.rank.group import Group
from algoray.scoring.read.layout import printable
from algoray.scoring.read.trial import Trial
from algoray.scoring.wording import some

BENCHMARK = "benchmark seconds"
# Two calibrations of a machine whose pace has not moved differ by less than this.
_CALIBRATION_SPREAD = 1.15


def seconds_of(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    """Return one comparison's trials that have a figure, under what their seconds are."""
    by_clock = defaultdict(list)
    for trial in trials:
        if trial.status != "published" and (trial.curve or trial.reached) and not trial.void_reason:
            by_clock[trial.conditions.clock].append(trial)
    found: dict[str, list[Trial]] = defaultdict(list)
    for clock, members in by_clock.items():
        found[_unit(clock, by_clock.keys())] += members
    return found


def _unit(clock: ClockKind, others: Collection[ClockKind]) -> str:
    if clock.kind in ("official", "calibrated"):
        here = [c for c in others if c.kind == clock.kind and c.hardware == clock.hardware]
        scales = [other.scale for other in here if other.scale]
        moved = bool(scales) and max(scales) > _CALIBRATION_SPREAD * min(scales)
        unit = BENCHMARK
        if clock.scale and moved and not clock.checked:
            unit = f"seconds by an unchecked calibration of {clock.scale:.4g}"
    else:
        unit = "raw seconds"
        if clock.kind == "given":
            unit = f"seconds scaled by a --time-scale of {clock.scale:.4g}"
        # Older records do not name everything, and what is unknown tells nothing apart.
        unscaled = [other for other in others if other.kind == clock.kind]
        if len({other.devices for other in unscaled} - {""}) > 1:
            unit += f" on {clock.devices or 'unknown devices'}"
        elif len({other.processor for other in unscaled} - {""}) > 1:
            unit += f" on {clock.processor or 'an unknown processor'}"
    return f"{unit} on a shared card" if clock.shared_card else unit


def clash(trials: Iterable[Trial]) -> str | None:
    """Return each kind of seconds with its submissions, if the trials have several."""
    found = seconds_of(trials)
    if len(found) < 2:
        return None
    return "; ".join(
        f"{unit} for {some(sorted({trial.submission for trial in members}), 3)}"
        for unit, members in sorted(found.items())
    )


def require_one_clock(group: Group) -> None:
    """Refuse to rank by seconds where a scored comparison has several kinds of them."""
    for name in (name for name in (*group.scored, *group.held_out) if name in group.comparisons):
        if found := clash(group.comparisons[name].trials):
            raise UsageError(
                printable(
                    f"The trials of {name} ran on different clocks: {found}. --by steps and --by "
                    "examples compare them without a clock; --submissions and --workloads choose "
                    "a part, and --allow-mixed ranks them all the same."
                )
            )


def unlike_published(group: Group) -> list[str]:
    """Return the submissions whose seconds cannot stand beside the published ones."""
    return sorted(
        {
            trial.submission
            for name, comparison in group.comparisons.items()
            for unit, trials in seconds_of(comparison.trials).items()
            if name in group.scored and unit != BENCHMARK
            for trial in trials
        }
    )


def about_clocks(group: Group) -> list[str]:
    """Return notes on what the seconds are, where that is not plain."""
    kinds, machines = defaultdict(set), defaultdict(set)
    for name, comparison in group.comparisons.items():
        for trial in (trial for trial in comparison.trials if trial.curve or trial.reached):
            clock = trial.conditions.clock
            kinds[clock.kind].add(name)
            if clock.devices:
                machines[clock.hardware].add(name)
    meanings = {
        "calibrated": "benchmark seconds, in which the baseline has the official pace",
        "given": "scaled by a --time-scale that was given by hand",
        "raw": "raw seconds",
        "official": "the official runner's, whose logs do not name their hardware",
    }
    notes = []
    if len(kinds) > 1 or kinds.keys() & {"calibrated", "given"}:
        notes += [f"Times of {some(sorted(kinds[kind]))} are {meanings[kind]}." for kind in kinds]
    if len(machines) > 1:
        found = "; ".join(f"{name} for {some(sorted(w))}" for name, w in sorted(machines.items()))
        notes.append(f"The trials ran on different hardware: {found}.")
    return notes
