"""The report's figures. Each function returns None where the results have nothing to show."""

import math
from collections import Counter
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from matplotlib.transforms import offset_copy

from algoray.scoring import figure_style as style
from algoray.scoring.figure_style import COLOURS, INK, MUTED, WIDTH_IN, Pen
from algoray.scoring.measurements import Curve, Floats
from algoray.scoring.profiles import MAX_RATIO
from algoray.scoring.records import Trial
from algoray.scoring.scoreboard import Scoreboard, Standing
from algoray.scoring.times import WorkloadTime, counted_s
from algoray.scoring.versions import Target

_PARTS = {
    "training": "#1f5fbf",
    "waiting for data": "#e8710a",
    "evaluation": "#a9c3ec",
    "logging": "#475467",
}
_MAX_POINTS = 400
_TARGET_LINE: dict[str, Any] = {"color": INK, "lw": 0.8, "ls": (0, (6, 2)), "zorder": 2.5}
_BUDGET_LINE: dict[str, Any] = {"color": INK, "lw": 1.0, "ls": ":", "zorder": 2.5}


def _unit(longest_s: float) -> tuple[float, str]:
    if longest_s >= 7200:
        return 3600.0, "hours"
    return (60.0, "minutes") if longest_s >= 600 else (1.0, "seconds")


def _own(board: Scoreboard) -> list[Standing]:
    return [row for row in board.standings if "published" not in row.marks]


def _key(pen: Pen, figure: str) -> Artist:
    return Line2D([], [], gid=f"{pen.key}-{figure}-key", **pen.line())


def profile_figure(board: Scoreboard) -> Figure:
    """Draw each submission's share of workloads within a factor of the fastest."""
    pens, own = style.pens(board), _own(board)
    height_in = max(4.2 if len(pens) > 1 else 2.6, 0.2 * len(own) + 0.5)
    figure = Figure((WIDTH_IN, height_in), layout="constrained")
    axes = figure.add_subplot()
    count = len(board.group.scored)
    # Profiles run along the same few levels; a slight offset keeps one from hiding the others.
    spread = min(0.6 / count, 0.005 * len(pens))
    for index, row in enumerate(board.standings):
        ratios = np.sort([ratio for ratio in row.ratios.values() if ratio <= MAX_RATIO])
        taus = np.array([1.0, *ratios, MAX_RATIO])
        shares = np.searchsorted(ratios, taus, side="right") / count
        offset = spread * ((len(pens) - 1) / 2 - index) / len(pens)
        offset *= "published" not in row.marks and len(own) > 1
        pen = pens[row.name]
        axes.step(taus, shares + offset, where="post", gid=f"{pen.key}-profile", **pen.line())
    axes.set_xlabel("τ: time to target over the fastest submission's")
    axes.set_ylabel("workloads reached within τ")
    if count <= 12:
        axes.set_yticks(np.arange(count + 1) / count, [f"{k}/{count}" for k in range(count + 1)])
    most = max(sum(r <= MAX_RATIO for r in row.ratios.values()) for row in board.standings)
    axes.set(xlim=(0.99, MAX_RATIO), ylim=(-0.045, min((most + 1) / count, 1) + 0.045))
    entries = [(row.name, _key(pens[row.name], "profile")) for row in own]
    others = [row for row in board.standings if "published" in row.marks]
    entries += [
        ("published submissions", Line2D([], [], **pens[row.name].line())) for row in others[:1]
    ]
    style.legend(figure, entries, "right upper", 1)
    return figure


def _shortfall(values: Floats, target: Target) -> Floats:
    finite = values[np.isfinite(values)]
    return target.value - finite if target.higher_is_better else finite - target.value


def _typical(result: WorkloadTime, target: Target) -> Trial | None:
    """Return the trial that set the time or, for a miss, the median study's nearest trial."""
    if result.median:
        return result.median

    def rank(trial: Trial) -> tuple[float, float]:
        values = trial.curve.values if trial.curve else np.empty(0)
        return trial.time_s, _shortfall(values, target).min(initial=math.inf)

    ordered = sorted((trial for trial in result.trials if trial.curve), key=rank)
    winners = sorted({trial.study: trial for trial in reversed(ordered)}.values(), key=rank)
    return winners[len(winners) // 2] if winners else None


def curves_figure(board: Scoreboard) -> Figure | None:
    """Draw the validation metric against the clock, a panel per workload."""
    pens, own = style.pens(board), _own(board)
    shown = [
        (workload, target)
        for workload in board.workloads
        if (target := board.group.target(workload))
        and any(trial.curve for trial in board.group.trials if trial.workload == workload)
    ]
    if not shown:
        return None
    entries = [(row.name, _key(pens[row.name], "curves")) for row in own]
    entries += [("target", Line2D([], [], **_TARGET_LINE))]
    entries += [("budget", Line2D([], [], **_BUDGET_LINE))]
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    panel_in = 2.45 if columns == 3 else 3.2
    across = 4 if max(len(name) for name, _ in entries) < 32 else 3
    figure, panels = style.grid(len(shown), columns, panel_in, 0.2 * (len(entries) // across + 1))
    for number, (axes, (workload, target)) in enumerate(zip(panels, shown, strict=True)):
        lines: list[tuple[Trial, Curve, dict[str, Any]]] = []
        for row in (row for row in own if workload in row.results):
            pen, result = pens[row.name], row.results[workload]
            typical = _typical(result, target)
            for trial in result.trials:
                if trial.curve and trial is typical:
                    look = pen.line() | {"lw": pen.width * 0.85}
                elif trial.curve and len(own) <= 2:
                    look = pen.line() | {"lw": 0.7, "alpha": 0.3, "zorder": 2}
                else:
                    continue
                lines.append(
                    (trial, trial.curve, look | {"gid": f"{pen.key}-{number}-{len(lines)}"})
                )
        _draw_curves(axes, lines, target, board.group.budget_s(workload))
        axes.set_title(style.shorten(workload, 32), fontsize=9.5 if len(workload) < 27 else 8)
    style.legend(figure, entries, "lower center", min(len(entries), across))
    return figure


def _draw_curves(
    axes: Axes, lines: list[tuple[Trial, Curve, dict[str, Any]]], target: Target, budget_s: float
) -> None:
    longest_s = max(float(curve.clock_s.max()) for _, curve, _ in lines)
    early = longest_s < budget_s / 8
    unit_s, unit = _unit(longest_s if early else max(budget_s, longest_s))
    for trial, curve, look in lines:
        last = len(curve.values) - 1
        rows = np.unique(np.linspace(0, last, min(last + 1, _MAX_POINTS)).round().astype(int))
        dots: dict[str, Any] = {"marker": ".", "ms": 3} if last < 3 else {}
        axes.plot(curve.clock_s[rows] / unit_s, curve.values[rows], **look, **dots)
        if trial.time_s < math.inf and "alpha" not in look:
            value = curve.values[int(trial.evaluations) - 1]
            ring: dict[str, Any] = look | {"ls": "", "zorder": 5, "gid": f"{look['gid']}-hit"}
            axes.plot(trial.time_s / unit_s, value, marker="o", ms=5, mec="white", mew=0.7, **ring)

    # The first evaluations, and runs that diverged, would flatten what matters: the last stretch.
    gaps = [gap for _, curve, _ in lines if len(gap := _shortfall(curve.values, target))]
    if gaps and max(map(len, gaps)) > 8:
        nearest = sorted(gaps, key=np.min)[: len(gaps) * 2 // 3 + 1]
        worst = 1.3 * max(float(np.median([np.quantile(gap, 0.85) for gap in nearest])), 0.0)
        worst = max(worst, 1.5 * float(nearest[len(nearest) // 2].min()))
        if worst > 0:
            best = min(float(nearest[0].min()), 0.0) - 0.15 * worst
            sign = -1 if target.higher_is_better else 1
            ends = sorted(target.value + sign * gap for gap in (best, worst))
            axes.set_ylim(max(ends[0], 0.0) if target.value > 0 else ends[0], ends[1])

    axes.axhline(target.value, **_TARGET_LINE)
    goal = f"{'≥' if target.higher_is_better else '≤'} {target.value:g}"
    axes.set_title(goal, loc="right", fontsize=8, fontweight="normal", color=MUTED)
    if budget_s:
        axes.axvline(budget_s / unit_s, **_BUDGET_LINE)
    first_s = min(float(curve.clock_s.min()) for _, curve, _ in lines)
    if first_s > 0 and early:
        axes.set_xscale("log")
        style.plain_log_ticks(axes.xaxis, math.log10(budget_s / first_s))
        unit += ", log scale"
    else:
        axes.set_xlim(0, 1.03 * max(budget_s, longest_s, 1e-3) / unit_s)
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.set(xlabel=f"submission time ({unit})", ylabel=target.metric.replace("_", " "))


def hyperparameter_figure(board: Scoreboard, row: Standing) -> Figure | None:
    """Draw each trial's time against each hyperparameter that was varied."""
    workloads = [name for name in board.workloads if name not in board.group.held_out]
    tried = [
        (workloads.index(name), point, counted_s(trial, board.method) / trial.budget_s)
        for name in workloads
        for trial in (row.results[name].trials if name in row.results else ())
        if trial.budget_s
        and trial.status not in ("pruned", "unfinished")
        and (point := trial.hyperparameters())
    ]
    names = [
        name
        for name in dict.fromkeys(name for _, point, _ in tried for name in point)
        if len({repr(point[name]) for _, point, _ in tried if name in point}) > 1
    ]
    if not names:
        return None
    present = sorted({workload for workload, _, _ in tried})
    top = 1.08 * max((share for _, _, share in tried if 0 < share < math.inf), default=1.0)
    columns = min(len(names), 3 if len(names) in (5, 6, 9) else 4)
    figure, panels = style.grid(len(names), columns, 2.1 if columns > 2 else 2.8, 0.4)
    for number, (axes, name) in enumerate(zip(panels, names, strict=True)):
        trials = [entry for entry in tried if name in entry[1]]
        places = _place(axes, [point[name] for _, point, _ in trials])
        heights = [min(share, top * 1.13) for _, _, share in trials]  # Misses lie in a band.
        marks = dict.fromkeys(zip(places, heights, (entry[0] for entry in trials), strict=True))
        for workload in present:
            points = np.array([(x, y) for x, y, owner in marks if owner == workload]).reshape(-1, 2)
            colour = COLOURS[workload % len(COLOURS)]
            # Workloads share their points, so each is nudged sideways to stay in view.
            nudge = 1.8 * (present.index(workload) - (len(present) - 1) / 2)
            nudged = offset_copy(axes.transData, figure, x=nudge, units="points")
            size = 3.6 if len(tried) > 40 else 6
            (dots,) = axes.plot(*points.T, "o", ms=size, color=colour, alpha=0.8, mew=0)
            dots.set_transform(nudged)
        axes.axhspan(top, top * 1.26, color="#f2f4f7", lw=0, zorder=0)
        ticks = [tick for tick in MaxNLocator(4).tick_values(0, top) if tick <= top]
        labels = [f"{100 * tick:.3g}%" for tick in ticks]
        axes.set_yticks([*ticks, top * 1.13], [*labels, "miss"])
        axes.set(ylim=(0, top * 1.26), title=style.shorten(name, 28))
        if number % columns:
            axes.tick_params(labelleft=False)
        else:
            axes.set_ylabel("time over budget")
    entries = [
        (workloads[index], Line2D([], [], ls="", marker="o", color=COLOURS[index % len(COLOURS)]))
        for index in present
    ]
    style.legend(figure, entries, "lower center", min(len(entries), 5))
    return figure


def _place(axes: Axes, values: list[Any]) -> list[float]:
    """Give the axis the scale that suits the values, and return where each one lies on it."""
    if all(type(value) in (int, float) and math.isfinite(value) for value in values):
        if min(values) > 0 and max(values) >= 15 * min(values):
            axes.set_xscale("log")
            style.plain_log_ticks(axes.xaxis, math.log10(max(values) / min(values)))
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.margins(x=0.1)
        return values
    labels = sorted({str(value) for value in values})
    axes.set_xticks(range(len(labels)), [style.shorten(label, 12) for label in labels])
    axes.set_xlim(-0.5, len(labels) - 0.5)
    return [labels.index(str(value)) for value in values]


def time_figure(board: Scoreboard) -> Figure | None:
    """Draw how the wall time divides: per submission, or per workload if there is only one."""
    own = _own(board)
    bars: dict[str, Counter[str]] = {}
    for row in own:
        for workload in (name for name in board.workloads if name in row.results):
            bar = bars.setdefault(row.name if len(own) > 1 else workload, Counter())
            for trial in row.results[workload].trials:
                bar.update(trial.spent_s)
    totals_s = {name: total for name, bar in bars.items() if (total := sum(bar.values())) > 0}
    if not totals_s:
        return None
    unit_s, unit = _unit(max(totals_s.values()))
    figure = Figure((WIDTH_IN, 0.26 * len(totals_s) + 0.95), layout="constrained")
    axes = figure.add_subplot()
    left, entries = np.zeros(len(totals_s)), []
    for part, colour in _PARTS.items():
        shares = np.array([bars[name][part] / total for name, total in totals_s.items()])
        if shares.any():
            drawn = axes.barh(range(len(shares)), shares, 0.72, left=left, color=colour)
            labels = [f"{share:.0%}" if share >= 0.04 else "" for share in shares]
            ink = INK if part == "evaluation" else "white"
            axes.bar_label(drawn, labels, label_type="center", color=ink, fontsize=7.5)
            entries.append((part, Patch(color=colour)))
            left += shares
    for index, total_s in enumerate(totals_s.values()):
        amount = total_s / unit_s
        text = f"{amount:,.{0 if amount >= 100 else 1}f} {unit}"
        axes.text(1.01, index, text, va="center", fontsize=8, color=MUTED)
    axes.set_yticks(range(len(totals_s)), map(style.shorten, totals_s), color=INK, fontsize=8.5)
    axes.set(xlim=(0, 1), ylim=(len(totals_s) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(False)
    style.legend(figure, entries, "lower center", len(entries))
    return figure
