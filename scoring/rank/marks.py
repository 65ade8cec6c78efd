"""Marks: what a result knows against itself, which goes wherever its figures go."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from algoray.runner.records.conditions import Standing
from algoray.runner.wording import counted
from algoray.scoring.rank import clocks, leaderboard
from algoray.scoring.rank.comparisons import Comparison
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.seeds import ran_its_length
from algoray.scoring.rank.times import Times, WorkloadTime, expected_studies
from algoray.scoring.read.trial import Trial
from algoray.scoring.versions import Measure, Method
from algoray.scoring.wording import some

SIGNS = {
    "?": "a result that is not final",
    "!": "a published result that is unsound",
    "*": "a result to which a mark applies",
}


@dataclass(frozen=True)
class Mark:
    """A few words to stand beside a name, and the reason, as a clause.

    `sign` follows the figures of `workload`. A mark that `warns` bears on the numbers, and any
    other explains them.
    """

    name: str
    reason: str
    workload: str | None = None
    sign: str = "*"
    warns: bool = True


def marks_of(
    group: Group, times: Times, method: Method, by: Measure, studies: int | None
) -> dict[str, list[Mark]]:
    """Return each submission's marks."""
    shared = {name: list(_of_comparison(c, by)) for name, c in group.comparisons.items()}
    marks: dict[str, list[Mark]] = {}
    for submission, results in times.items():
        marks[submission] = own = list(_of_coverage(group, results))
        for workload, result in results.items():
            if result.published:
                if why := leaderboard.unsound(result.trials, by):
                    own.append(Mark("unsound", why, workload, "!", warns=False))
                continue
            own += shared[workload]
            own += _of_standing(workload, result, by)
            own += _of_records(workload, result.trials, by)
            own += _of_counts(group, workload, result, method, studies)
    _mark_rivals(group, times, marks)
    return marks


def _of_coverage(group: Group, results: Mapping[str, WorkloadTime]) -> Iterator[Mark]:
    if next(iter(results.values())).published:
        return
    ruled = [*group.scored, *group.held_out]
    if not is_ranked(group, results):
        reason = f"it has no result that counts for {some(ruled, 3)}"
        if others := [name for name in results if name not in ruled]:
            reason += f"; it ran {some(others, 3)}"
        yield Mark("not ranked", reason, sign="")
    elif missing := [name for name in ruled if name not in results or results[name].void]:
        reason = f"it is missing {len(missing)} of {len(ruled)} workloads, which earn nothing"
        yield Mark("workloads missing", f"{reason}: {', '.join(missing)}")


def is_ranked(group: Group, results: Mapping[str, WorkloadTime]) -> bool:
    """Say whether a submission has anything that its score could rest on."""
    return any(name in results and not results[name].void for name in group.scored)


def _of_comparison(comparison: Comparison, by: Measure) -> Iterator[Mark]:
    name = comparison.name
    if comparison.mixed:
        reason = f"--allow-mixed let trials count that had {some(comparison.mixed)}"
        yield Mark("not comparable", reason, name)
    if by == "seconds" and (found := clocks.clash(comparison.trials)):
        yield Mark("not comparable", f"the trials ran on different clocks: {found}", name)
    if comparison.limits_differ:
        reason = "some trials had a lower --max-steps, and ended before it"
        yield Mark("limits differ", reason, name, sign="", warns=False)


def _states(trials: Iterable[Trial]) -> str:
    counts = Counter("cut short" if t.hit_its_limit or t.out_of_time else t.status for t in trials)
    return ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items()))


def _not_final(unsettled: Sequence[Trial], by: Measure) -> str:
    states = {trial.status for trial in unsettled}
    if "running" in states:
        way = "`algoray status` shows the progress"
    elif states == {"pruned"} and by != "seconds":
        way = "pruning keeps only the seconds, so run them with --resume --no-prune"
    elif states == {"pruned"}:
        way = "the reason for pruning no longer stands, so carry on with --resume"
    elif any(trial.out_of_time for trial in unsettled):
        way = "run them again with a higher --budget"
    elif any(trial.hit_its_limit for trial in unsettled):
        way = "give --resume and a higher --max-steps, or fit the run into a --step-hint"
    else:
        way = "carry on with --resume"
    # A pruned trial's reason may be only another that has yet to end.
    shown = [trial for trial in unsettled if trial.status != "pruned"] or unsettled
    return (
        "the result is not final, because trials that could improve it have not run to their end "
        f"({_states(shown)}); {way}"
    )


def _of_standing(workload: str, result: WorkloadTime, by: Measure) -> Iterator[Mark]:
    trials = result.trials
    if result.unsettled:
        yield Mark("not final", _not_final(result.unsettled, by), workload, "?")
    elif unfinished := [trial for trial in trials if trial.standing is Standing.UNFINISHED]:
        reason = f"some trials have no result ({_states(unfinished)}), though its time is settled"
        yield Mark("unfinished trials", reason, workload)
    elif cut := [trial for trial in trials if trial.hit_its_limit]:
        yield Mark("cut short", f"--max-steps stopped {counted(len(cut), 'trial')}", workload)
    if late := sum(trial.out_of_time for trial in trials):
        reason = f"the budget ended {counted(late, 'trial')} before the last step of the schedule"
        yield Mark("out of time", f"{reason}, so those metrics are left out", workload)
    if crashed := sum(trial.status == "failed" and trial.reached for trial in trials):
        reason = f"{counted(crashed, 'trial')} crashed after reaching the target; that time counts"
        yield Mark("crashed", reason, workload, sign="")
    for ending, count in Counter(t.ended_by for t in trials if t.stopped_early).items():
        how = "given up" if ending == "gave_up" else "stopped by a scheduler"
        reason = f"{counted(count, 'trial')} {how} for lagging behind might have reached the target"
        if ending == "gave_up":
            reason += "; --resume without --give-up runs them on"
        yield Mark("may be too low", reason, workload)
    if any(trial.status == "pruned" and not trial.stopped_early for trial in trials):
        reason = "trials that could not change the time by the written rules were stopped"
        yield Mark("pruned", reason, workload, sign="", warns=False)
    for why, count in Counter(t.void_reason for t in trials if t.void_reason).items():
        yield Mark("void", f"{counted(count, 'trial')} without a time, since {why}", workload)
    if any(trial.status == "diverged" for trial in trials) and result.seeds:
        setting = result.seeds.trials[0].setting
        lost = (t for t in trials if t.status == "diverged" and ran_its_length(t))
        if count := sum(trial.setting == setting for trial in lost):
            yield Mark(
                "diverged", f"{counted(count, 'seed')} of its best setting diverged", workload
            )


def _of_records(workload: str, trials: Sequence[Trial], by: Measure) -> Iterator[Mark]:
    records = [trial.record for trial in trials if trial.record]
    for text in dict.fromkeys(text for record in records for text in record.departures):
        if text.startswith("split:"):
            yield Mark("unverified split", text.removeprefix("split:").strip(), workload)
    warnings = list(dict.fromkeys(text for record in records for text in record.warnings))
    for text in warnings[:3]:
        yield Mark("warnings", text.rstrip("."), workload)
    if len(warnings) > 3:
        yield Mark("warnings", f"its results hold {len(warnings) - 3:,} more warnings", workload)
    if any(trial.reached and not trial.opened for trial in trials):
        reason = "an unfinished trial's records do not say on what data it ran"
        yield Mark("unverified data", reason, workload)
    if by == "examples" and any(trial.draws_assumed and trial.reached for trial in trials):
        reason = "its records do not count the batches drawn, so one a step was assumed"
        yield Mark("examples assumed", reason, workload)
    timed = [trial.conditions.clock for trial in trials if by == "seconds" and trial.curve]
    if any(clock.shared_card for clock in timed):
        reason = "seconds on a shared card depend on the other trials; --by steps needs no clock"
        yield Mark("shared card", reason, workload)
    if any(clock.kind == "calibrated" and not clock.checked for clock in timed):
        reason = "an earlier release did not check its calibration, nor time its first three steps"
        yield Mark("unchecked clock", reason, workload, warns=False)


def _of_counts(
    group: Group, workload: str, result: WorkloadTime, method: Method, studies: int | None
) -> Iterator[Mark]:
    expected, found = expected_studies(group, workload, studies), len(result.winners)
    if expected and found != expected and not result.void:
        effect = "the median is over those present"
        if result.absent:
            effect = "a missing one counts as a miss, and --studies sets the number expected"
        reason = f"it has {found} of {expected} studies; {effect}"
        yield Mark("number of studies", reason, workload, sign="*" if found < expected else "")
    ours = [trial for trial in result.counted if trial.record]
    if group.ruleset == "self" and len({trial.setting for trial in ours}) > 1:
        reason = "self-tuning has one setting, but its trials ran with different options"
        yield Mark("several settings", reason, workload)


def _mark_rivals(group: Group, times: Times, marks: dict[str, list[Mark]]) -> None:
    """Mark the scores that are relative to a result in doubt."""
    doubts = (
        "not final",
        "unfinished trials",
        "may be too low",
        "unverified split",
        "unverified data",
    )
    for workload in (*group.scored, *group.held_out):
        doubted = [
            name
            for name, own in marks.items()
            if any(mark.workload == workload and mark.name in doubts for mark in own)
        ]
        for name, results in times.items() if doubted else ():
            if name not in doubted and workload in results:
                reason = f"its score is relative to a marked result of {some(doubted, 3)}"
                marks[name].append(Mark("marked rival", reason, workload, sign="", warns=False))


def explained(marks: Mapping[str, Iterable[Mark]]) -> list[str]:
    """Return a sentence for each reason, with the submissions and workloads that it applies to."""
    places: dict[tuple[str, str], dict[str, dict[str, None]]] = defaultdict(dict)
    for submission, own in marks.items():
        for mark in own:
            workloads = places[mark.name, mark.reason].setdefault(submission, {})
            workloads.update({mark.workload: None} if mark.workload else {})
    sentences = []
    for (name, reason), owners in places.items():
        named = sorted({workload for workloads in owners.values() for workload in workloads})
        where = f" on {some(named, 4)}" if named else ""
        sentences.append(f"{some(owners, 4)}{where} [{name}]: {reason}.")
    return sentences
