"""The sentences that go with a ranking: what is missing, odd, or different under the rules."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from algoray.runner.wording import counted
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.profiles import ranks
from algoray.scoring.rank.times import Times, WorkloadTime
from algoray.scoring.versions import TRIALS_PER_STUDY, Measure, base_of
from algoray.scoring.wording import some


def about_files(group: Group) -> list[str]:
    """Return warnings on results that were left out, or look damaged."""
    left_out = defaultdict(list)
    for entry in group.skipped:
        if entry.suspect:
            left_out[entry.reason].append(str(entry.path))
    warnings = [f"Left out {some(paths, 2)}: {reason}." for reason, paths in left_out.items()]
    warnings += [f"{t.folder}: {oddity}." for t in group.trials for oddity in t.oddities]
    warnings += [
        f"The sweeps of {name} had different objectives ({some(map(str, comparison.objectives))}), "
        "so the target's metric is shown. --submissions chooses those of one objective."
        for name, comparison in group.comparisons.items()
        if len(comparison.objectives) > 1
    ]
    return list(dict.fromkeys(warnings))


def about_left_out(names: Sequence[str], by: Measure) -> str:
    """Return the sentence on submissions whose cost is unknown in a measure."""
    lacking = (
        "batch size or a count of the batches drawn" if by == "examples" else "global_step column"
    )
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


def _is_published(results: dict[str, WorkloadTime]) -> bool:
    return next(iter(results.values())).published


def about_counts(group: Group, times: Times) -> list[str]:
    """Return warnings on studies that have another number of trials than the rules give."""
    warnings, expected = [], TRIALS_PER_STUDY[group.ruleset]
    for name, results in times.items():
        odd = [
            workload
            for workload, result in results.items()
            if group.is_ruled(workload)
            and not result.published
            and set(Counter(result.counted.values()).values()) - {expected}
        ]
        if odd:
            warnings.append(
                f"{name} has studies without exactly {counted(expected, 'trial')}: {some(odd, 4)}."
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
            return "a miss" if result.missed else "no time"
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


def about_conditions(group: Group) -> list[str]:
    """Return what the comparisons' names leave unsaid of their conditions."""
    notes = []
    for name, comparison in group.comparisons.items():
        if comparison.main and not comparison.own and name == comparison.workload:
            notes.append(f"Conditions of {name}: {comparison.conditions}.")
    if apart := sorted(name for name, each in group.comparisons.items() if not each.main):
        notes.append(f"Run under other conditions, so ranked apart and not scored: {some(apart)}.")
    return notes


def about_group(group: Group, times: Times, by: Measure) -> list[str]:
    """Return notes on what the score means for this group."""
    notes = []
    present = {name for name, comparison in group.comparisons.items() if comparison.main}
    if group.development:
        notes.append(f"The score is over {some(group.scored)}. It is not an AlgoPerf score.")
        return notes
    if len(group.scored) < len(group.version.workloads):
        notes.append(f"The score is over {some(group.scored)} only, so it is not AlgoPerf's.")
    if unscored := sorted(present - {*group.scored, *group.held_out}):
        notes.append(f"Not scored in version {group.version.name}: {some(unscored)}.")
    variants = [name for name in group.version.held_out if base_of(name) in group.scored]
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
        notes.append(
            "A score is relative, and a lone submission gets the share of workloads it reached. "
            "To rank it, put other submissions in the same folder, or use --against leaderboard."
        )
    return notes


def departures_of(group: Group, times: Times) -> tuple[list[str], dict[str, list[str]]]:
    """Return the departures worth a word that all submissions share, and each one's others."""
    # The comparisons' names, the marks and the notes on the clock say these already.
    said = ["budget", "max_steps", "step_hint", "target", "size", "init_from", "workload"]
    said += ["time_scale", "split", "shared_gpu"]
    if group.development:
        said += ["hardware", "training", "validation", "pace"]  # There is no official run of it.
    found = {
        name: {
            text
            for result in results.values()
            for trial in result.trials
            for text in trial.departures
            if text.partition(":")[0] not in said
        }
        for name, results in times.items()
        if not _is_published(results)
    }
    shared = set.intersection(*found.values()) if found else set()
    return sorted(shared), {
        name: sorted(own - shared) for name, own in found.items() if own - shared
    }
