"""Scoring a results folder: reading it, ranking it, and gathering what a reader must be told."""

from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError, unknown
from algoray.scoring.options import ScoreOptions
from algoray.scoring.rank import caveats, clocks, leaderboard, profiles, ties
from algoray.scoring.rank.group import Group, read_group
from algoray.scoring.rank.marks import Mark, explained, is_ranked, marks_of
from algoray.scoring.rank.outlook import Outlooks
from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.rank.speedups import speedups
from algoray.scoring.rank.times import Times, group_times
from algoray.scoring.read.layout import REPORT_NAME, list_results, printable
from algoray.scoring.versions import Measure, Method
from algoray.scoring.wording import some

_UNLIKE_PUBLISHED = (
    "raw seconds, a --time-scale given by hand and a shared card give seconds that do not mean "
    "what the published ones do; run with --time-scale auto to compare seconds"
)


def score_folder(root: Path | str | None, **given: Any) -> Scoreboard:
    """Score every submission in a folder against the others, with the `ScoreOptions` given.

    Against the leaderboard, there need be no folder.
    """
    options = ScoreOptions.of(given)
    method, studies, reference = options.method, options.studies, options.reference
    group = _read(None if root is None else Path(root), options)
    named = leaderboard.fill_batch_sizes(group)
    by, unlike = _choose_measure(group, options)
    if by == "seconds" and not options.allow_mixed:
        clocks.require_one_clock(group)
    times = group_times(group, method, studies, by)
    left_out = sorted({trial.submission for trial in group.trials} - times.keys())
    if not times:
        raise UsageError(f"{caveats.about_left_out(left_out, by)} Score by another measure.")
    if reference is not None and reference not in times:
        raise unknown("reference submission", reference, times)
    ratios, scores = _rate(group, times, method)
    intervals = profiles.intervals(times, group.scored, group.held_out, method)
    faster = speedups(group, times, reference, by) if reference else {}
    ranks = {by: profiles.ranks(scores)}
    peers = ties.by_score(group, times, method)
    ahead = Outlooks(group, times, method, by, studies) if options.against else None
    outlooks = ahead.of_all() if ahead else {}
    # What they have yet to run would count as missed.
    partial = {name for name, outlook in outlooks.items() if outlook.is_partial}
    intervals |= dict.fromkeys(partial)
    peers = {n: [p for p in own if not {n, p} & partial] for n, own in peers.items()}
    unplaced = {name for name, outlook in outlooks.items() if len(set(outlook.possible.place)) > 1}
    open_ranks = {by: partial | unplaced}
    marks = marks_of(group, times, method, by, studies)
    shared_departures, departures = caveats.departures_of(group, times)
    for name, own in departures.items():
        marks[name].append(Mark("departures", "; ".join(own), sign="", warns=False))
    for name in unlike if by == "seconds" else ():
        marks[name].append(Mark("not comparable", _UNLIKE_PUBLISHED))
    entrants = [
        Entrant(
            name=name,
            rank=ranks[by][name],
            score=scores[name],
            ranked=is_ranked(group, results),
            interval=intervals[name],
            results=results,
            ratios=ratios[name],
            speedup=faster.get(name),
            peers=peers[name],
            marks=marks[name],
            aside=frozenset(w for w in results if w not in (*group.scored, *group.held_out)),
        )
        for name, results in times.items()
    ]
    entrants.sort(key=lambda row: (row.rank, not row.ranked))

    def of_marks(warns: bool) -> list[str]:
        return explained({name: [m for m in marks[name] if m.warns == warns] for name in marks})

    warnings = [*group.warnings, *caveats.about_files(group), *of_marks(warns=True)]
    if left_out:
        warnings.append(caveats.about_left_out(left_out, by))
    warnings += caveats.about_counts(group, times)
    if method == "published":
        by_rules = group_times(group, "rules", studies, by)
        rule_scores = _rate(group, by_rules, "rules")[1]
        warnings += caveats.about_methods(times, by_rules, scores, rule_scores, by)
    notes = [*group.notes, *caveats.about_conditions(group), *caveats.about_group(group, times, by)]
    if by == "seconds":
        notes += clocks.about_clocks(group)
    if options.against:
        for measure, other in _other_times(group, options, by, unlike, notes).items():
            ranks[measure] = profiles.ranks(_rate(group, other, method)[1]) if other else {}
            open_ranks[measure] = open_ranks[by] | _with_open_results(group, other)
        ranks = {m: ranks[m] for m in ("seconds", "steps", "examples") if m in ranks}
    if named and "examples" in ranks:
        notes.append(
            f"The logs of {some(named, 3)} have no batch sizes, so they were given those "
            "of the published submissions with the same names."
        )
    overlaps = ties.by_workload(times, group.scored)
    if not any(comparison.objective for comparison in group.comparisons.values()):
        notes += caveats.about_ties(times, peers, overlaps)
    notes += of_marks(warns=False)
    if shared_departures:
        notes.append(f"Every submission departs from the rules: {'; '.join(shared_departures)}.")
    return Scoreboard(
        group=group,
        method=method,
        by=by,
        reference=reference,
        entrants=entrants,
        ranks=ranks,
        overlaps=overlaps,
        left_out=left_out,
        shared_departures=shared_departures,
        warnings=list(map(printable, warnings)),
        notes=list(map(printable, notes)),
        ahead=ahead,
        outlooks=outlooks,
        open_ranks=open_ranks,
    )


def _read(root: Path | None, options: ScoreOptions) -> Group:
    if not options.against:
        if root is None:
            raise UsageError(
                "No results folder is given. Name one, or see the published results with "
                "--against leaderboard."
            )
        return read_group(root, options)
    # A sweep may not have written anything yet.
    if root and not (root.is_dir() and all(map(_is_no_result, root.iterdir()))):
        return _read_against(root, options)
    if (options.benchmark or "1.0", options.ruleset or "self") != ("1.0", "self"):
        raise UsageError(
            "The published results are self-tuning, in version 1.0. Leave out --benchmark and "
            "--ruleset."
        )
    return leaderboard.published_group(options.workloads or (), options.submissions or ())


def _is_no_result(path: Path) -> bool:
    return path.name.startswith(".") or path.name == REPORT_NAME


def _read_against(root: Path, options: ScoreOptions) -> Group:
    """Read the folder and add the leaderboard; `--submissions` may name published ones too."""
    asked = options.submissions or ()
    own = {place.submission for place in list_results(root).trials} if asked else set()
    published = [
        name for name in asked if name not in own and name in leaderboard.published_names()
    ]
    rest = tuple(name for name in asked if name not in published)
    group = read_group(root, options.model_copy(update={"submissions": rest}))
    leaderboard.add_published(group, published)
    return group


def _choose_measure(group: Group, options: ScoreOptions) -> tuple[Measure, list[str]]:
    """Return the measure to rank by, and who cannot be ranked by seconds among the published."""
    unlike = clocks.unlike_published(group) if options.against else []
    if not unlike or options.allow_mixed:
        return options.by or "seconds", unlike
    why = f"{some(unlike)} did not run in benchmark seconds: {_UNLIKE_PUBLISHED}"
    if options.by == "seconds":
        raise UsageError(f"{why}, or give --by examples; --allow-mixed ranks them all the same.")
    group.warnings.append(f"Ranked by {options.by or 'examples'}, and not by seconds, since {why}.")
    return options.by or "examples", unlike


def _other_times(
    group: Group, options: ScoreOptions, by: Measure, unlike: list[str], notes: list[str]
) -> dict[Measure, Times]:
    """Return the results in seconds and in examples, each of those whose figures allow it."""
    found = {}
    measures: tuple[Measure, ...] = ("seconds", "examples")
    for measure in (measure for measure in measures if measure != by):
        times = group_times(group, options.method, options.studies, measure)
        if left_out := sorted({trial.submission for trial in group.trials} - times.keys()):
            notes.append(caveats.about_left_out(left_out, measure))
        if measure == "seconds" and not options.allow_mixed:
            times = {name: got for name, got in times.items() if name not in unlike}
        found[measure] = times
    return found


def _with_open_results(group: Group, times: Times) -> set[str]:
    """Return those with a result that is a bound; pruning settles only the seconds."""
    scored = (
        (name, got) for name, own in times.items() for w, got in own.items() if w in group.scored
    )
    return {name for name, got in scored if got.least is not None and not got.published}


def _rate(
    group: Group, times: Times, method: Method
) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    costs_SW = profiles.cost_matrix(times, [*group.scored, *group.held_out])
    ratios_SW = profiles.ratios(costs_SW, group.scored, group.held_out)
    ratios = [dict(zip(group.scored, row, strict=True)) for row in ratios_SW.tolist()]
    scores = profiles.scores(ratios_SW, method).tolist()
    return dict(zip(times, ratios, strict=True)), dict(zip(times, scores, strict=True))
