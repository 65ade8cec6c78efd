"""How figures are written, alike on the console, in tables and in the report."""

import math

from algoray.scoring.rank.seeds import Seeds
from algoray.scoring.rank.speedups import Speedup
from algoray.scoring.rank.times import WorkloadTime
from algoray.scoring.versions import Measure


def spell_seconds(time_s: float) -> str:
    """Return a time with the digits that matter, or "miss".

    >>> [spell_seconds(time_s) for time_s in (0.4321, 43.21, 4321.5, math.inf)]
    ['0.43', '43.2', '4,322', 'miss']
    """
    if time_s == math.inf:
        return "miss"
    return f"{time_s:,.{2 if time_s < 10 else 1 if time_s < 1000 else 0}f}"


def spell_cost(cost: float, by: Measure) -> str:
    """Return seconds, steps or examples.

    >>> spell_cost(1200.0, "steps"), spell_cost(2_194_400_000.0, "examples")
    ('1,200', '2,194.4M')
    """
    if by == "seconds" or cost == math.inf:
        return spell_seconds(cost)
    return f"{cost / 1e6:,.1f}M" if cost >= 1e7 else f"{cost:,.0f}"


def spell_result(result: WorkloadTime | None, by: Measure) -> str:
    """Return a workload's cost, a bound on it, or the word that stands in its place."""
    if result is None:
        return "not run"
    if result.void:
        return "void"
    if result.least is None:
        return spell_cost(result.cost, by)
    if result.median:
        return f"≤ {spell_cost(result.cost, by)}"
    return f"> {spell_cost(result.least, by)}" if result.least else "pending"


def spell_speedup(speedup: Speedup | None) -> str:
    """Return a speedup, or the bounds on it; those are rounded outwards.

    >>> [spell_speedup(Speedup(*ends)) for ends in [(2, 2), (2.0009, math.inf), (0, 0.5001)]]
    ['2.000', '≥ 2.000', '≤ 0.501']
    """
    if speedup is None or (not speedup.low and speedup.high == math.inf):
        return "unknown"
    ends = []
    if speedup.low == speedup.high:
        ends.append(f"{speedup.low:.3f}")
    else:
        if speedup.low:
            ends.append(f"≥ {math.floor(1000 * speedup.low) / 1000:.3f}")
        if speedup.high < math.inf:
            ends.append(f"≤ {math.ceil(1000 * speedup.high) / 1000:.3f}")
    text = ", ".join(ends)
    if speedup.workloads < speedup.scored:
        return f"on {speedup.workloads} of {speedup.scored} workloads: {text}"
    return text


def spell_seeds(seeds: Seeds | None, plus_minus: str = " ± ") -> str:
    """Return a best metric's mean, and its standard deviation over seeds with as many decimals."""
    if seeds is None:
        return "none"
    size = math.floor(math.log10(abs(seeds.mean))) if seeds.mean else 0
    decimals = max(3 - size - (size < -1), 0)
    spread = "" if seeds.deviation is None else f"{plus_minus}{seeds.deviation:.{decimals}f}"
    return f"{seeds.mean:.{decimals}f}{spread}"
