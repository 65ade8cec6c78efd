"""The report's figures of the whole group: profiles, estimates, and where the time went."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from algoray.scoring.rank.profiles import MAX_RATIO
from algoray.scoring.rank.scoreboard import Scoreboard
from algoray.scoring.show import figure_style as style
from algoray.scoring.show.figure_style import INK, MUTED, WIDTH_IN

_MOST_ESTIMATES = 4
_PARTS = {
    "training": "#1f5fbf",
    "waiting for data": "#e8710a",
    "evaluation": "#a9c3ec",
    "logging": "#475467",
}


def profile_figure(board: Scoreboard) -> Figure:
    """Draw each submission's share of workloads within a factor of the fastest."""
    pens, own = style.pens(board), style.named(board)
    height_in = max(4.2 if len(pens) > 1 else 2.6, 0.2 * len(own) + 0.5)
    figure = Figure((WIDTH_IN, height_in), layout="constrained")
    axes = figure.add_subplot()
    count = len(board.group.scored)
    # Profiles run along the same few levels; a slight offset keeps one from hiding the others.
    spread = min(0.6 / count, 0.005 * len(pens))
    for index, row in enumerate(board.entrants):
        ratios = np.sort([ratio for ratio in row.ratios.values() if ratio <= MAX_RATIO])
        taus = np.array([1.0, *ratios, MAX_RATIO])
        shares = np.searchsorted(ratios, taus, side="right") / count
        offset = spread * ((len(pens) - 1) / 2 - index) / len(pens)
        offset *= row in own and len(own) > 1
        pen = pens[row.name]
        axes.step(taus, shares + offset, where="post", gid=f"{pen.key}-profile", **pen.line())
    axes.set_xlabel(f"τ: {board.by} to target over the best submission's")
    axes.set_ylabel("workloads reached within τ")
    if count <= 12:
        axes.set_yticks(np.arange(count + 1) / count, [f"{k}/{count}" for k in range(count + 1)])
    most = max(sum(r <= MAX_RATIO for r in row.ratios.values()) for row in board.entrants)
    axes.set(xlim=(0.99, MAX_RATIO), ylim=(-0.045, min((most + 1) / count, 1) + 0.045))
    style.legend(figure, style.legend_entries(board, "profile"), "right upper", 1)
    return figure


def estimate_figure(board: Scoreboard) -> Figure | None:
    """Draw how the estimates of the score and of the place have moved with the hours spent."""
    if not (board.ahead and board.outlooks):
        return None
    pens, entries = style.pens(board), []
    figure, (by_score, by_place) = style.grid(2, 2, 3.0, 0.3)
    for name, outlook in list(board.outlooks.items())[:_MOST_ESTIMATES]:
        pen, moments = pens[name], board.ahead.history(name, outlook.estimate)
        hours = [spent for spent, _ in moments]
        scores = [(each.score, *each.score_interval) for _, each in moments]
        places = [(each.place, *each.place_interval) for _, each in moments]
        for key, axes, figures in (("score", by_score, scores), ("place", by_place, places)):
            middle, low, high = np.array(figures).T
            gid = f"{pen.key}-estimate-{key}"
            band: dict[str, Any] = {"color": pen.colour, "alpha": 0.16, "lw": 0, "step": "post"}
            axes.fill_between(hours, low, high, gid=f"{gid}-band", **band)
            axes.step(hours, middle, where="post", marker="o", ms=3.5, gid=gid, **pen.line())
            # The band ends where the last interval would begin.
            axes.vlines(hours[-1], low[-1], high[-1], color=pen.colour, lw=3, alpha=0.4)
        entries.append((name, pen.sample("estimate")))
    by_score.set(title="estimate of the score", xlabel="GPU hours", ylim=(0, 1))
    by_place.set(title="estimate of the place", xlabel="GPU hours")
    by_place.set_ylim(sum(row.ranked for row in board.entrants) + 0.5, 0.5)
    by_place.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    style.legend(figure, entries, "lower center", len(entries))
    return figure


def time_figure(board: Scoreboard) -> Figure | None:
    """Draw how the wall time divides: per submission, or per workload if there is only one."""
    own = board.own
    bars: dict[str, Counter[str]] = {}
    for row in own:
        for workload in (name for name in board.workloads if name in row.results):
            bar = bars.setdefault(row.name if len(own) > 1 else workload, Counter())
            for trial in row.results[workload].trials:
                bar.update(trial.spent_s)
    totals_s = {name: total for name, bar in bars.items() if (total := sum(bar.values())) > 0}
    if not totals_s:
        return None
    unit_s, unit = style.time_unit(max(totals_s.values()))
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
