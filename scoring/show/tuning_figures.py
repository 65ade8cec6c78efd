"""The report's figures of each trial's result against its hyperparameters."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.rank.seeds import ran_its_length
from algoray.scoring.rank.times import cost
from algoray.scoring.read.trial import Trial
from algoray.scoring.show import figure_style as style
from algoray.scoring.show.figure_style import COLOURS
from algoray.scoring.show.tables import metric_name


@dataclass(frozen=True)
class _Dot:
    workload: str
    point: dict[str, Any]
    height: float


def tuning_figures(board: Scoreboard, row: Entrant) -> Iterator[tuple[str, Figure]]:
    """Yield a figure of the times, and one of the metric for each workload that is judged by it.

    Each comes with what to add to its file's name.
    """
    workloads = [w for w in board.workloads if w in row.results and w not in board.group.held_out]
    by_metric = [
        w
        for w in board.compared_by_metric
        if w in workloads and (board.group.comparisons[w].objective or not row.results[w].median)
    ]

    def ended(workload: str) -> list[tuple[Trial, dict[str, Any]]]:
        trials = filter(ran_its_length, row.results[workload].trials)
        return [(trial, point) for trial in trials if (point := trial.hyperparameters())]

    def share(trial: Trial) -> float:
        """Return the time over the budget, or steps or examples over the workload's fewest."""
        if trial.void_reason or (trial.hit_its_limit and not trial.reached):
            return math.nan  # It is no miss.
        spent, best = cost(trial, board.method, board.by), row.results[trial.workload].best
        if board.by == "seconds":
            return spent / (trial.budget_s or math.nan)
        return spent / (cost(best, board.method, board.by) or 1.0) if best else spent

    timed = [_Dot(w, p, share(t)) for w in workloads if w not in by_metric for t, p in ended(w)]
    label = "time over budget" if board.by == "seconds" else f"{board.by} over the fewest"
    if figure := _figure(board, timed, label, with_misses=True):
        yield "", figure
    for workload in by_metric:
        values = ((point, trial.value()) for trial, point in ended(workload))
        dots = [_Dot(workload, point, value) for point, value in values if value is not None]
        if figure := _figure(board, dots, metric_name(board, workload), with_misses=False):
            yield f"_{workload}", figure


def _figure(board: Scoreboard, dots: list[_Dot], label: str, *, with_misses: bool) -> Figure | None:
    dots = [dot for dot in dots if not math.isnan(dot.height)]
    names = [
        name
        for name in dict.fromkeys(name for dot in dots for name in dot.point)
        if len({repr(dot.point[name]) for dot in dots if name in dot.point}) > 1
    ]
    if not names:
        return None
    present = list(dict.fromkeys(dot.workload for dot in dots))
    colours = {w: COLOURS[board.workloads.index(w) % len(COLOURS)] for w in present}
    top = 1.08 * max((dot.height for dot in dots if 0 < dot.height < math.inf), default=1.0)
    miss = top * 1.13 if with_misses else math.inf
    columns = min(len(names), 3 if len(names) in (5, 6, 9) else 4)
    figure, panels = style.grid(len(names), columns, 2.1 if columns > 2 else 2.8, 0.4)
    for number, (axes, name) in enumerate(zip(panels, names, strict=True)):
        shown = [dot for dot in dots if name in dot.point]
        places = _place(axes, [dot.point[name] for dot in shown], name, board.group.log_scaled)
        marks = {
            (x, min(dot.height, miss), dot.workload) for x, dot in zip(places, shown, strict=True)
        }
        for index, workload in enumerate(present):
            points = np.array(sorted((x, y) for x, y, owner in marks if owner == workload))
            size, colour = 3.6 if len(dots) > 40 else 6, colours[workload]
            (line,) = axes.plot(
                *points.reshape(-1, 2).T, "o", ms=size, color=colour, alpha=0.8, mew=0
            )
            # Workloads share their points, so each is nudged sideways to stay in view.
            nudge = 1.8 * (index - (len(present) - 1) / 2)
            line.set_transform(offset_copy(axes.transData, figure, x=nudge, units="points"))
        if with_misses:
            axes.axhspan(top, top * 1.26, color="#f2f4f7", lw=0, zorder=0)
            ticks = [tick for tick in MaxNLocator(4).tick_values(0, top) if tick <= top]
            axes.set_yticks([*ticks, miss], [*(f"{100 * tick:g}%" for tick in ticks), "miss"])
            axes.set_ylim(0, top * 1.26)
        elif number:
            axes.sharey(panels[0])
        axes.set_title(style.shorten(name, 28))
        if number % columns:
            axes.tick_params(labelleft=False)
        else:
            axes.set_ylabel(style.shorten(label, 30))
    entries = [(w, Line2D([], [], ls="", marker="o", color=colours[w])) for w in present]
    style.legend(figure, entries, "lower center", min(len(entries), 5))
    return figure


def is_log_spaced(values: Collection[float]) -> bool:
    """Say whether positive values span a wide range, or lie more evenly in their logarithm.

    >>> is_log_spaced([1e-3, 3e-3, 1e-2]), is_log_spaced([0.1, 0.2, 0.3, 0.4])
    (True, False)
    """
    distinct = np.unique(np.array(list(values), float))
    if distinct[-1] < 4 * distinct[0]:
        return False
    even = np.linspace(0, 1, len(distinct))
    linear, log = (abs((x - x[0]) / np.ptp(x) - even).sum() for x in (distinct, np.log(distinct)))
    return bool(log < linear or (len(distinct) < 6 and distinct[-1] >= 15 * distinct[0]))


def _place(axes: Axes, values: list[Any], name: str, log_scaled: Collection[str]) -> list[float]:
    """Give the axis the scale that suits the values, and return where each one lies on it."""
    if all(type(value) in (int, float) and abs(value) < 1e300 for value in values):
        if min(values) > 0 and (name in log_scaled or is_log_spaced(values)):
            axes.set_xscale("log")
            if (decades := math.log10(max(values) / min(values))) > 0.5:
                style.plain_log_ticks(axes.xaxis, decades)
            else:
                axes.set_xticks(ends := [min(values), max(values)], [f"{end:.4g}" for end in ends])
                axes.minorticks_off()
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.margins(x=0.1)
        return values
    labels = sorted({str(value) for value in values})
    axes.set_xticks(range(len(labels)), [style.shorten(label, 12) for label in labels])
    axes.set_xlim(-0.5, len(labels) - 0.5)
    return [labels.index(str(value)) for value in values]
