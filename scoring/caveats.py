"""The sentences that go with a ranking: what is missing, odd, or different under the rules."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from algoray.scoring.group import Group
from algoray.scoring.profiles import ranks
from algoray.scoring.times import Times, expected_studies
from algoray.scoring.versions import TRIALS_PER_STUDY, Method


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
    if unfinished := [str(t.folder) for t in group.trials if t.status == "unfinished"]:
        warnings.append(
            f"Unfinished, and counted as a miss until resumed with --resume: {some(unfinished, 3)}."
        )
    failed = Counter(trial.submission for trial in group.trials if trial.status == "failed")
    warnings += [
        f"{name}: {count} failed trial{'s' * (count > 1)}, counted as a miss."
        for name, count in failed.items()
    ]
    return list(dict.fromkeys(warnings))


def about_counts(group: Group, times: Times, method: Method, studies: int | None) -> list[str]:
    """Return warnings on workloads, studies and trials that are short of the official counts."""
    warnings = []
    counted = [*group.scored, *group.held_out]
    trials = TRIALS_PER_STUDY[group.ruleset]
    for name, results in times.items():
        if all(t.status == "published" for result in results.values() for t in result.trials):
            continue
        if missing := [workload for workload in counted if workload not in results]:
            warnings.append(
                f"{name} is missing {len(missing)} of {len(counted)} workloads, which count as "
                f"misses: {', '.join(missing)}."
            )
        odd_studies, odd_trials = [], []
        for workload in (workload for workload in counted if workload in results):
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
    published: Times, by_rules: Times, scores: dict[str, float], rule_scores: dict[str, float]
) -> list[str]:
    """Return warnings on where the written rules give another time or another order."""

    def spell(time_s: float) -> str:
        return f"{time_s:,.1f} s" if time_s < math.inf else "a miss"

    warnings = []
    for name, results in published.items():
        changes = [
            f"{workload} {spell(by_rules[name][workload].time_s)} instead of {spell(result.time_s)}"
            for workload, result in results.items()
            if by_rules[name][workload].time_s != result.time_s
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


def about_group(group: Group, times: Times) -> list[str]:
    """Return notes on what the score means for this group."""
    notes = []
    present = {trial.workload for trial in group.trials}
    if group.development:
        notes.append(
            f"No benchmark workload was run in full, so the score is over {some(group.scored)}. "
            "It is not an AlgoPerf score."
        )
    else:
        if unscored := sorted(present - {*group.scored, *group.held_out}):
            notes.append(f"Not scored in version {group.version.name}: {some(unscored)}.")
        if absent := [name for name in group.version.held_out if name not in present]:
            notes.append(f"Nobody ran these held-out variants, so they bar nobody: {some(absent)}.")
        if "finewebedu_lm" in set(group.scored) - present and len(present & {*group.scored}) == 8:
            notes.append("Nobody ran finewebedu_lm. If these are 0.6 logs, give --benchmark 0.6.")
    if len(times) == 1:
        advice = "" if group.development else ", or use --against leaderboard"
        notes.append(
            "A score is relative, and a lone submission gets the share of workloads it reached. "
            f"To rank it, put other submissions in the same folder{advice}."
        )
    for name, results in times.items():
        if pruned := [workload for workload, result in results.items() if result.pruned]:
            notes.append(
                f"{name} was pruned on {some(pruned)}, so it has no interval. Pruning keeps the "
                "times of --method rules; the published method can differ in rare cases."
            )
        found = {d for result in results.values() for t in result.trials for d in t.departures}
        if found:
            notes.append(f"{name} departs from the rules: {'; '.join(sorted(found))}.")
    return notes
