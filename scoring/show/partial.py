"""A partial run's three tables, which every format keeps apart."""

import math
from typing import NamedTuple

from algoray.scoring.rank.outlook import Outlook
from algoray.scoring.rank.scoreboard import Scoreboard
from algoray.scoring.show.spelling import spell_cost
from algoray.scoring.versions import Measure
from algoray.scoring.wording import some


class Claim(NamedTuple):
    """A table whose first heading says what kind of claim it makes."""

    header: list[str]
    rows: list[list[str]]
    caption: str


def claims(board: Scoreboard) -> dict[str, Claim]:
    """Return what is settled, what is possible and what is estimated; nothing for a whole run."""
    if not (outlooks := board.outlooks):
        return {}
    count = sum(row.ranked for row in board.entrants)
    settled = Claim(
        [f"Settled ({board.by})", *outlooks],
        [
            [workload, *(_spell_range(*o.ranges[workload], board.by) for o in outlooks.values())]
            for workload in board.group.scored
        ],
        "A workload is settled once no trial that is left can change its result.",
    )
    possible = Claim(
        ["Still possible", "lowest score", "highest score", "best place", "worst place"],
        [
            [name, *_outwards(o.possible.score, 4), *map(str, o.possible.place)]
            for name, o in outlooks.items()
        ],
        f"The final score and the place among {count} lie within these bounds, whatever the open "
        "trials do.",
    )
    if len(outlooks) > 1:
        caption = " That includes those of your other submissions; --submissions leaves them out."
        possible = possible._replace(caption=possible.caption + caption)
    caption = (
        "This is a guess from the published submissions, in which near copies count once. "
        "Do not report it as a result."
    )
    if doubtful := sorted({name for o in outlooks.values() for name in o.doubtful}):
        caption += f" Faulty machines hid results on {some(doubtful)}, so the intervals are wide."
    estimated = Claim(
        ["Estimate, not a score", "may end near", "90% interval", "near place", "90% of places"],
        [[name, *_spell_estimate(outlook)] for name, outlook in outlooks.items()],
        caption,
    )
    return {"settled": settled, "possible": possible, "estimate": estimated}


def csv_cells(outlook: Outlook | None) -> dict[str, object]:
    """Return a row's further columns, which are empty for a submission without an outlook."""
    names = ["settled_workloads", "possible_score_low", "possible_score_high"]
    names += ["possible_place_best", "possible_place_worst"]
    names += ["estimate_median", "estimate_low", "estimate_high"]
    names += ["estimate_place", "estimate_place_best", "estimate_place_worst"]
    if outlook is None:
        return dict.fromkeys(names)
    possible, estimate = outlook.possible, outlook.estimate
    cells = ["; ".join(outlook.settled), *possible.score, *possible.place]
    cells += [estimate.score, *estimate.score_interval, estimate.place, *estimate.place_interval]
    return dict(zip(names, cells, strict=True))


def _spell_range(least: float, most: float, by: Measure) -> str:
    """Return a settled cost, or how far an open one is known.

    >>> [_spell_range(*ends, "steps") for ends in [(5, 5), (0, math.inf), (0, 7), (5, math.inf)]]
    ['5', 'open', 'open, ≤ 7', 'open, ≥ 5']
    """
    if least == most:
        return spell_cost(least, by)
    ends = [f"≥ {spell_cost(least, by)}"] if least else []
    ends += [f"≤ {spell_cost(most, by)}"] if most < math.inf else []
    return ", ".join(["open", *ends])


def _outwards(ends: tuple[float, float], decimals: int) -> list[str]:
    low, high = (round(end * 10**decimals, 6) for end in ends)
    return [f"{end / 10**decimals:.{decimals}f}" for end in (math.floor(low), math.ceil(high))]


def _spell_estimate(outlook: Outlook) -> list[str]:
    estimate = outlook.estimate
    return [
        f"about {estimate.score:.2f}",
        " to ".join(_outwards(estimate.score_interval, 2)),
        f"about {estimate.place}",
        "{} to {}".format(*estimate.place_interval),
    ]
