"""An experiment's two figures, each as wide as a column of a paper."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from algoray.scoring.rank.experiments import Experiment
from algoray.scoring.rank.rows import Row
from algoray.scoring.show import figure_style as style

COLUMN_IN = 3.25
_MARKERS = "osD^v<>P*"


def _look(experiment: Experiment, row: Row) -> dict[str, object]:
    """The baseline is grey and dashed, so that the two stay apart in print."""
    if row is experiment.baseline:
        return {"color": style.MUTED, "ls": (0, (4, 1.6)), "lw": 1.3, "marker": "o"}
    names = sorted(other.name for other in experiment.rows if other is not experiment.baseline)
    index = names.index(row.name)
    colour, marker = style.COLOURS[index % len(style.COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "ls": "-", "lw": 1.3, "marker": marker}


def _figure(experiment: Experiment, rows: list[Row]) -> tuple[Figure, Axes]:
    columns = 2 if max(len(row.name) for row in rows) <= 18 else 1
    figure = Figure((COLUMN_IN, 2.25 + 0.18 * math.ceil(len(rows) / columns)), layout="constrained")
    entries = [
        (row.name, Line2D([], [], **_look(experiment, row) | {"marker": ""}))  # type: ignore[arg-type]
        for row in rows
    ]
    style.legend(figure, entries, "lower center", columns)
    axes = figure.add_subplot()
    axes.set_ylabel(style.shorten(experiment.objective.column.replace("/", " ").replace("_", " ")))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return figure, axes


def _crop(axes: Axes, experiment: Experiment, best: float, worst: float) -> None:
    """Show the values between these two badnesses."""
    if worst > best:
        margin, sign = 0.08 * (worst - best), _sign(experiment)
        axes.set_ylim(*sorted((sign * (best - margin), sign * (worst + margin))))


def _sign(experiment: Experiment) -> int:
    return 1 if experiment.objective.mode == "min" else -1


def rates_figure(experiment: Experiment) -> Figure | None:
    """Draw the tuning trials' objective against the rate, with a ring around each chosen one."""
    lines = []
    for row in experiment.rows:
        curve = row.sample.tuning
        chosen = row.sample.chosen or curve.best or {}
        pairs = [(x, y) for x, y in curve.along("learning_rate", chosen) if x > 0 and y < math.inf]
        if len(pairs) > 1:
            lines.append((row, np.array(pairs), chosen.get("learning_rate")))
    if not lines:
        return None
    figure, axes = _figure(experiment, [row for row, _, _ in lines])
    near = []
    for row, line, chosen_rate in lines:
        rates, badness, look = line[:, 0], line[:, 1], _look(experiment, row)
        axes.plot(rates, _sign(experiment) * badness, ms=3, **look)  # type: ignore[arg-type]
        ring = rates == chosen_rate
        look |= {"ls": "", "marker": "o", "ms": 8, "mfc": "none"}
        axes.plot(rates[ring], _sign(experiment) * badness[ring], **look)  # type: ignore[arg-type]
        near.append(np.sort(badness)[:4])
    axes.set_xscale("log")
    every = np.concatenate([line[:, 0] for _, line, _ in lines])
    style.plain_log_ticks(axes.xaxis, math.log10(every.max() / every.min()))
    axes.set_xlabel("peak learning rate")
    # Rates that are far off would flatten the valleys.
    best, worst = min(each[0] for each in near), max(each[-1] for each in near)
    _crop(
        axes,
        experiment,
        best,
        min(best + 1.5 * (worst - best), max(line[:, 1].max() for _, line, _ in lines)),
    )
    return figure


def curves_figure(experiment: Experiment) -> Figure | None:
    """Draw each entrant's mean over its seeds, in a band from the worst seed to the best."""
    bands = []
    for row in experiment.rows:
        curves = [t.curve for t in row.finals if t.curve and t.status != "diverged"]
        series = [(curve.steps, curve.column(experiment.objective.column)) for curve in curves]
        series = [(x[np.isfinite(y)], y[np.isfinite(y)]) for x, y in series]
        if series := [(x, y) for x, y in series if len(x) > 1]:
            steps = series[0][0]
            bands.append((row, steps, np.array([np.interp(steps, x, y) for x, y in series])))
    if not bands:
        return None
    figure, axes = _figure(experiment, [row for row, _, _ in bands])
    later = []
    for row, steps, values_SE in bands:
        look = _look(experiment, row) | {"marker": ""}
        low, high = values_SE.min(0), values_SE.max(0)
        axes.fill_between(steps, low, high, color=look["color"], alpha=0.2, lw=0)
        axes.plot(steps, values_SE.mean(0), **look)  # type: ignore[arg-type]
        later.append(_sign(experiment) * values_SE[:, steps >= 0.2 * steps[-1]].ravel())
    # The first evaluations would flatten the rest.
    _crop(axes, experiment, min(map(np.min, later)), max(map(np.max, later)))
    axes.set_xlim(0, max(steps[-1] for _, steps, _ in bands))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("steps")
    return figure


def figures_of(experiment: Experiment) -> dict[str, Figure]:
    """Return the figures that can be drawn, by the names of their files."""
    drawn = {"rates": rates_figure(experiment), "curves": curves_figure(experiment)}
    return {f"{experiment.name}_{kind}": figure for kind, figure in drawn.items() if figure}
