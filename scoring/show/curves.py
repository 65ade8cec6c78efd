"""The report's curves: the validation metric, and what the submissions logged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from algoray.scoring.objective import Objective
from algoray.scoring.rank import leaderboard
from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.read.csv_files import (
    RUNNER_COLUMN,
    Floats,
    UnreadableError,
    column_name,
    read_table,
)
from algoray.scoring.read.layout import EVERYTHING
from algoray.scoring.read.trial import Trial
from algoray.scoring.show import figure_style as style
from algoray.scoring.show.figure_style import INK, MUTED, Pen
from algoray.scoring.versions import Measure, Target

MOST_LOGGED = 24
_MOST_POINTS = 400
_BAND_POINTS = 100
_MOST_FAINT = 30
_TARGET_LINE: dict[str, Any] = {"color": INK, "lw": 0.8, "ls": (0, (6, 2)), "zorder": 2.5}
_BUDGET_LINE: dict[str, Any] = {"color": INK, "lw": 1.0, "ls": ":", "zorder": 2.5}

_Series = tuple[Floats, Floats]


@dataclass(frozen=True)
class _Lines:
    """One submission's part of a panel; `hit` is where its main line reached the target."""

    pen: Pen
    main: _Series
    seeds: list[_Series]
    faint: list[_Series]
    hit: tuple[float, float] | None = None


def _shown(row: Entrant, workload: str) -> tuple[Trial | None, Sequence[Trial]]:
    """Return the trial that set the time or else the median seed, and the trials of the band."""
    seeds = row.seeds[workload].trials if workload in row.seeds else ()
    result = row.results.get(workload)
    if result and result.median and result.median.curve and not result.median.objective:
        return result.median, seeds if result.median in seeds else result.winners
    return seeds[len(seeds) // 2] if seeds else None, seeds


def _series(x: Floats, y: Floats) -> _Series | None:
    """Return the finite points, and few enough of them to draw."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(rows) > _MOST_POINTS:
        rows = rows[np.linspace(0, len(rows) - 1, _MOST_POINTS).round().astype(int)]
    return (x[rows], y[rows]) if len(rows) else None


def _metric(trial: Trial, by: Measure) -> _Series | None:
    if (curve := trial.curve) is None:
        return None
    examples = curve.batches * (trial.batch_size or math.nan)
    x = {"seconds": curve.clock_s, "steps": curve.steps, "examples": examples}[by]
    return _series(x, curve.column(trial.objective.column) if trial.objective else curve.values)


def _shows_target(trial: Trial) -> bool:
    """Say whether the trial's curve is of its target's metric."""
    objective, target = trial.objective, trial.target
    return bool(target and (not objective or objective.column == f"validation/{target.metric}"))


def _metric_lines(board: Scoreboard, workload: str, by: Measure) -> list[_Lines]:
    pens, found = style.pens(board), []
    for row in board.own:
        main, seeds = _shown(row, workload)
        if main is None and workload in row.results:
            # While no trial has ended, the one that has got furthest shows how things stand.
            main = max(row.results[workload].trials, key=lambda trial: trial.ran)
        if main is None or main.curve is None or (line := _metric(main, by)) is None:
            continue
        others = [t for t in row.results[workload].trials if t is not main and t not in seeds]
        others = others[:: len(others) // _MOST_FAINT + 1] if len(board.own) <= 2 else []
        hit = None
        if main.reached and _shows_target(main):
            value = float(main.curve.values[int(main.evaluations) - 1])
            hit = main.measured(main.hit, by), value
        band, faint = ([s for t in some if (s := _metric(t, by))] for some in (seeds, others))
        found.append(_Lines(pens[row.name], line, band, faint, hit))
    return found


def _published_lines(board: Scoreboard, workload: str, by: Measure) -> list[_Lines]:
    pens, found = style.pens(board), []
    for row in (row for row in board.entrants if row.published and workload in row.results):
        curve = leaderboard.curve(row.name, workload, by)
        if curve and (line := _series(*curve)):
            reached = row.results[workload].median and not board.own
            hit = (float(line[0][-1]), float(line[1][-1])) if reached else None
            found.append(_Lines(pens[row.name], line, [], [], hit))
    return found


def _grid(panels: int, entries: list[tuple[str, Artist]]) -> tuple[Figure, list[Axes]]:
    columns = 2 if panels == 4 else min(panels, 3)
    across = 4 if max(len(name) for name, _ in entries) < 32 else 3
    legend_in = 0.2 * (len(entries) // across + 1)
    figure, axes = style.grid(panels, columns, 2.45 if columns == 3 else 3.2, legend_in)
    style.legend(figure, entries, "lower center", min(len(entries), across))
    return figure, axes


def _draw(axes: Axes, drawn: list[_Lines], key: str, unit: float = 1.0) -> None:
    look: dict[str, Any]
    for lines in drawn:
        pen, gid = lines.pen, f"{lines.pen.key}-{key}"
        for number, (x, y) in enumerate(lines.faint):
            look = pen.line() | {"lw": 0.6, "alpha": 0.25, "zorder": 2}
            axes.plot(x / unit, y, gid=f"{gid}-{number}", **look)
        if len(lines.seeds) > 1:
            x = np.unique(np.concatenate([x for x, _ in lines.seeds]))
            x = np.linspace(x[0], x[-1], _BAND_POINTS) if len(x) > _BAND_POINTS else x
            each = [np.interp(x, *seed, left=np.nan, right=np.nan) for seed in lines.seeds]
            low, high = np.fmin.reduce(each), np.fmax.reduce(each)
            alpha = 0.18 if len(drawn) <= 4 else 0.09
            axes.fill_between(
                x / unit, low, high, color=pen.colour, alpha=alpha, lw=0, gid=f"{gid}-band"
            )
        x, y = lines.main
        look = pen.line() | {"lw": pen.width * 0.85, "marker": "." if len(x) < 4 else "", "ms": 4}
        axes.plot(x / unit, y, gid=f"{gid}-main", **look)
        if lines.hit:
            look |= {"marker": "o", "ms": 5, "mec": "white", "mew": 0.7, "zorder": 5}
            axes.plot(lines.hit[0] / unit, lines.hit[1], gid=f"{gid}-hit", **look)


def _label_counts(axes: Axes, by: Measure) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.set_xlabel(by)


def curves_figure(board: Scoreboard, by: Measure) -> Figure | None:
    """Draw the validation metric against one measure, a panel per workload."""
    own = {workload: _metric_lines(board, workload, by) for workload in board.workloads}
    panels = [
        (workload, target, lines)
        for workload in board.workloads
        if (target := board.group.target(workload))
        and (lines := [*own[workload], *_published_lines(board, workload, by)])
    ]
    panels.sort(key=lambda panel: not own[panel[0]])
    if not panels:
        return None
    longest = {
        name: max(x.max() for ls in drawn for x, _ in (ls.main, *ls.seeds))
        for name, _, drawn in panels
    }
    # Beside a short run, the budget would squeeze the curves into a corner.
    budgets_s = {
        name: budget_s
        for name in longest
        if by == "seconds" and 0 < (budget_s := board.group.budget_s(name)) < 4 * longest[name]
    }
    entries, comparisons = style.legend_entries(board, by), board.group.comparisons
    if any(
        name not in comparisons or _shows_target(comparisons[name].trials[0]) for name in longest
    ):
        entries.append(("target", Line2D([], [], **_TARGET_LINE)))
    entries += [("budget", Line2D([], [], **_BUDGET_LINE))] * bool(budgets_s)
    figure, grid = _grid(len(panels), entries)
    for number, (axes, (workload, target, drawn)) in enumerate(zip(grid, panels, strict=True)):
        end = max(longest[workload], budgets_s.get(workload, 1e-3))
        unit, name = style.time_unit(end) if by == "seconds" else (1.0, "")
        _draw(axes, drawn, f"{by}-{number}", unit)
        mains, objective = [lines.main[1] for lines in drawn], board.group.objective(workload)
        if objective and objective.column != f"validation/{target.metric}":
            _show_objective(axes, mains, objective)
        else:
            _show_target(axes, mains, target)
            if len(drawn) > len(own[workload]):
                _include(axes, own[workload], target)
        axes.set_xlim(0, 1.03 * end / unit)
        if by == "seconds":
            axes.set_xlabel(f"submission time ({name})")
        else:
            _label_counts(axes, by)
        if workload in budgets_s:
            axes.axvline(budgets_s[workload] / unit, **_BUDGET_LINE)
        axes.set_title(style.shorten(workload, 32), fontsize=9.5 if len(workload) < 21 else 8)
    return figure


def _show_objective(axes: Axes, curves: list[Floats], objective: Objective) -> None:
    best = min(np.concatenate(curves).tolist(), key=objective.badness)
    _crop(axes, curves, Target(objective.column, best, objective.mode == "max"))
    axes.set_ylabel(style.shorten(objective.column.replace("/", " ").replace("_", " ")))


def _show_target(axes: Axes, curves: list[Floats], target: Target) -> None:
    _crop(axes, curves, target)
    axes.axhline(target.value, **_TARGET_LINE)
    goal = f"{'≥' if target.higher_is_better else '≤'} {target.value:g}"
    axes.set_title(goal, loc="right", fontsize=8, fontweight="normal", color=MUTED)
    axes.set_ylabel(style.shorten(target.metric.replace("_", " ")))


def _include(axes: Axes, drawn: list[_Lines], target: Target) -> None:
    """Widen a crop that the published curves have set, so that a young trial is not out of it."""
    best = max if target.higher_is_better else min
    low, high = axes.get_ylim()
    for value in (float(best(lines.main[1])) for lines in drawn):
        margin = 0.1 * max(high - value, value - low)
        low, high = min(low, value - margin), max(high, value + margin)
    axes.set_ylim(low, high)


def _crop(axes: Axes, curves: list[Floats], target: Target) -> None:
    """Crop to the last stretch before the target, which early or diverged values flatten."""
    sign = -1 if target.higher_is_better else 1
    gaps = sorted((sign * (values - target.value) for values in curves), key=np.min)
    nearest = gaps[: len(gaps) * 2 // 3 + 1]
    best = float(nearest[0].min())
    worst = max(float(gap.max()) for gap in gaps)
    if max(map(len, gaps)) > 4:
        later = (gap[1:] if len(gap) > 1 else gap for gap in nearest)
        typical = float(np.median([np.quantile(gap, 0.9) for gap in later]))
        worst = min(worst, best + 1.4 * (max(typical, float(nearest[-1].min())) - best))
    if best < 0.5 * (worst - best):  # A target that is far off would flatten the curves too.
        best, worst = min(best, 0.0), max(worst, 0.0)
    if worst > best:
        margin = 0.1 * (worst - best)
        low, high = sorted(target.value + sign * gap for gap in (best - margin, worst + margin))
        axes.set_ylim(max(low, 0.0) if min(map(np.min, curves)) >= 0 else low, high)
    axes.yaxis.set_major_locator(MaxNLocator(5))


def _logged(trial: Trial) -> dict[str, _Series]:
    """Return by step what a submission logged, and the validation metrics besides the target's."""
    try:
        columns = read_table(trial.folder / EVERYTHING).columns
    except UnreadableError:
        return {}
    plotted = column_name(trial.judged_by.column) if trial.judged_by else ""
    return {
        name: series
        for name, values in columns.items()
        if name not in (plotted, "validation/num_examples")
        and (name.startswith("validation/") or not RUNNER_COLUMN.fullmatch(name))
        and "global_step" in columns
        and (series := _series(columns["global_step"], values))
    }


def logged_figure(board: Scoreboard) -> Figure | None:
    """Draw what was logged, a panel per workload and name, up to `MOST_LOGGED` panels."""
    pens = style.pens(board)
    panels: dict[tuple[str, str], list[_Lines]] = {}
    for workload in board.workloads:
        for row in board.own:
            main, seeds = _shown(row, workload)
            logs = {trial: _logged(trial) for trial in {main, *seeds} if trial}
            for name, line in logs[main].items() if main else ():
                band = [logs[trial][name] for trial in seeds if name in logs[trial]]
                panels.setdefault((workload, name), []).append(
                    _Lines(pens[row.name], line, band, [])
                )
    if not panels:
        return None
    entries = [(row.name, pens[row.name].sample("logged")) for row in board.own]
    figure, grid = _grid(min(len(panels), MOST_LOGGED), entries)
    for number, (axes, ((workload, name), drawn)) in enumerate(
        zip(grid, panels.items(), strict=False)
    ):
        _draw(axes, drawn, f"logged-{number}")
        values = np.concatenate([lines.main[1] for lines in drawn])
        if (
            values.min() > 0
            and (decades := math.log10(values.max()) - math.log10(values.min())) > 1.3
        ):
            axes.set_yscale("log")
            style.plain_log_ticks(axes.yaxis, decades)
        _label_counts(axes, "steps")
        axes.set(title=style.shorten(workload, 32), ylabel=style.shorten(name, 30))
    return figure
