"""The sentences that go with a ranking: what is missing, odd, or different under the rules."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from algoray.runner.wording import counted
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.profiles import ranks
from algoray.scoring.rank.times import Times, WorkloadTime, expected_studies
from algoray.scoring.read.trial import PENDING
from algoray.scoring.versions import BASE_OF, TRIALS_PER_STUDY, Measure, Method


def some(names: Iterable[str], limit: int = 9) -> str:
    """Return the first few names and a count of the rest.

    >>> some("abcde", limit=3)
    'a, b, c and 2 more'
    """
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def about_files(group: Group) -> list[str]:
    """Return warnings on results that were left out, are unfinished, or look damaged."""
    left_out = defaultdict(list)
    for entry in group.skipped:
        if entry.suspect:
            left_out[entry.reason].append(str(entry.path))
    warnings = [f"Left out {some(paths, 2)}: {reason}." for reason, paths in left_out.items()]
    warnings += [f"{t.folder}: {oddity}." for t in group.trials for oddity in t.oddities]
    failed = Counter((t.submission, t.reached) for t in group.trials if t.status == "failed")
    warnings += [
        f"{name}: {counted(count, 'trial')} crashed after reaching the target; that time counts."
        if reached
        else f"{name}: {counted(count, 'failed trial')}, counted as a miss until run again."
        for (name, reached), count in failed.items()
    ]
    early = Counter((t.submission, t.ended_by) for t in group.trials if t.stopped_early)
    warnings += [
        f"{name}: {counted(count, 'trial')} "
        f"{'given up' if ended_by == 'gave_up' else 'stopped by a scheduler'} for lagging behind. "
        "Such a trial might have reached the target, so the score may be too low."
        for (name, ended_by), count in early.items()
    ]
    return list(dict.fromkeys(warnings))


def about_finality(times: Times, by: Measure) -> list[str]:
    """Return warnings on the results that trials still to be run may improve."""
    warnings = []
    for name, results in times.items():
        for workload, result in results.items():
            counts = Counter(trial.status for trial in result.unsettled)
            way = "Carry on with --resume."
            if "running" in counts:
                way = "`algoray status` shows the progress."
            elif set(counts) == {"pruned"} and by != "seconds":
                way = "Pruning keeps only the seconds; run them with --resume --no-prune."
            elif set(counts) == {"pruned"}:
                way = "The reason for pruning no longer stands; carry on with --resume."
            if set(counts) != {"pruned"}:
                counts.pop("pruned", None)  # Their reason may be only a trial that has yet to end.
            if counts:
                states = ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items()))
                warnings.append(
                    f"The result of {name} on {workload} is not final, because trials that could "
                    f"improve it have not run to their end ({states}). {way}"
                )
            elif pending := Counter(t.status for t in result.trials if t.status in PENDING):
                states = ", ".join(f"{count:,} {state}" for state, count in sorted(pending.items()))
                warnings.append(
                    f"{name} has trials of {workload} without a result ({states}), though none "
                    "of them can change its time."
                )
    return warnings


def about_left_out(names: Sequence[str], by: Measure) -> str:
    """Return the sentence on submissions whose cost is unknown in a measure."""
    lacking = "batch size" if by == "examples" else "global_step column"
    return f"Not ranked by {by}, for want of a {lacking}: {', '.join(names)}."


def about_ties(
    times: Times, peers: dict[str, list[str]], overlaps: dict[str, list[tuple[str, str]]]
) -> list[str]:
    """Return notes on the submissions from the folder that cannot be told from others."""
    own = [name for name, results in times.items() if not _is_published(results)]
    notes, told = [], set()
    for name in own:
        if others := [other for other in peers[name] if other not in told]:
            notes.append(f"{name} cannot be told apart from {some(others)}.")
        told.add(name)
    for workload, pairs in overlaps.items() if len(own) <= 4 else ():
        rest = [f"{a} and {b}" for a, b in pairs if {a, b} & {*own} and b not in peers[a]]
        if rest:
            notes.append(f"On {workload} these cannot be told apart: {some(rest, 4)}.")
    why = (
        "A target is seen only at an evaluation, so it was crossed somewhere after the one before "
        "(the lower bound). More frequent evaluations may settle an order that this leaves open."
    )
    return [*notes, why] if notes else []


def about_unsound(reasons: Iterable[str]) -> list[str]:
    """Return a note for each reason to distrust published results."""
    return [
        f"Unsound, and marked with ! ({counted(count, 'published result')}): {why}."
        for why, count in Counter(reasons).items()
    ]


def _is_published(results: dict[str, WorkloadTime]) -> bool:
    return next(iter(results.values())).trials[0].status == "published"


def about_counts(group: Group, times: Times, method: Method, studies: int | None) -> list[str]:
    """Return warnings on workloads, studies and trials that are short of the official counts."""
    warnings = []
    ruled = [*group.scored, *group.held_out]
    trials = TRIALS_PER_STUDY[group.ruleset]
    for name, results in times.items():
        if _is_published(results):
            continue
        if missing := [workload for workload in ruled if workload not in results]:
            warnings.append(
                f"{name} is missing {len(missing)} of {len(ruled)} workloads, which count as "
                f"misses: {', '.join(missing)}."
            )
        odd_studies, odd_trials = [], []
        for workload in (workload for workload in ruled if workload in results):
            sizes = Counter(trial.study for trial in results[workload].trials)
            expected = expected_studies(group, workload, studies)
            if expected and len(sizes) != expected:
                odd_studies.append(f"{workload} ({len(sizes)} of {expected})")
            if not group.development and set(sizes.values()) != {trials}:
                odd_trials.append(workload)
        if odd_studies:
            effect = (
                "A missing study counts as a miss; --studies sets the number expected."
                if method == "rules"
                else "The median is over those present."
            )
            warnings.append(f"{name} has another number of studies: {some(odd_studies)}. {effect}")
        if odd_trials:
            warnings.append(
                f"{name} has studies without exactly {trials} trial{'s' * (trials > 1)}: "
                f"{some(odd_trials, 4)}."
            )
    return warnings


def about_methods(
    published: Times,
    by_rules: Times,
    scores: dict[str, float],
    rule_scores: dict[str, float],
    by: Measure,
) -> list[str]:
    """Return warnings on where the written rules give another time or another order."""

    def spell(result: WorkloadTime) -> str:
        if result.cost == math.inf:
            return "pending" if result.pending else "a miss"
        return f"{result.cost:,.1f} s" if by == "seconds" else f"{result.cost:,.0f} {by}"

    warnings = []
    for name, results in published.items():
        changes = [
            f"{workload} {spell(by_rules[name][workload])} instead of {spell(result)}"
            for workload, result in results.items()
            if by_rules[name][workload].cost != result.cost
        ]
        if changes:
            warnings.append(
                f"By the written rules (--method rules) {name} scores {rule_scores[name]:.4f}, "
                f"against {scores[name]:.4f} here: {'; '.join(changes)}."
            )
    before, after = ranks(scores), ranks(rule_scores)
    if moved := [name for name in scores if before[name] != after[name]]:
        warnings.append(
            f"By the written rules (--method rules) the rank changes for {some(moved)}."
        )
    return warnings


def about_group(group: Group, times: Times, by: Measure) -> list[str]:
    """Return notes on what the score means for this group."""
    notes = []
    present = {trial.workload for trial in group.trials}
    if group.development:
        notes.append(
            f"No benchmark workload was run in full, so the score is over {some(group.scored)}. "
            "It is not an AlgoPerf score."
        )
    else:
        if len(group.scored) < len(group.version.limits):
            notes.append(f"The score is over {some(group.scored)} only, so it is not AlgoPerf's.")
        if unscored := sorted(present - {*group.scored, *group.held_out}):
            notes.append(f"Not scored in version {group.version.name}: {some(unscored)}.")
        variants = [name for name in group.version.held_out if BASE_OF[name] in group.scored]
        if absent := [name for name in variants if name not in present]:
            notes.append(f"Nobody ran these held-out variants, so they bar nobody: {some(absent)}.")
        if "finewebedu_lm" in set(group.scored) - present and len(present & {*group.scored}) == 8:
            notes.append("Nobody ran finewebedu_lm. If these are 0.6 logs, give --benchmark 0.6.")
    if by != "seconds":
        notes.append(
            f"The benchmark ranks by seconds. {by.capitalize()} leave out what a step costs, and a "
            "trial that ran out of seconds is still a miss."
        )
    if len(times) == 1:
        advice = "" if group.development else ", or use --against leaderboard"
        notes.append(
            "A score is relative, and a lone submission gets the share of workloads it reached. "
            f"To rank it, put other submissions in the same folder{advice}."
        )
    for name, results in times.items():
        pruned = [
            workload
            for workload, result in results.items()
            if any(t.status == "pruned" and not t.stopped_early for t in result.trials)
        ]
        if pruned:
            notes.append(
                f"{name} was pruned on {some(pruned)}, so it has no interval. Pruning keeps the "
                "times of --method rules; the published method can differ in rare cases."
            )
        found = {d for result in results.values() for t in result.trials for d in t.departures}
        if found:
            notes.append(f"{name} departs from the rules: {'; '.join(sorted(found))}.")
    return notes
