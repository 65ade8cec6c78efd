"""From workload times to ratios, performance profiles, scores and their intervals.

Arrays end in their axes: S submissions, W workloads, T values of tau. Leading axes are resamples.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from algoray.scoring.rank.times import Times
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.versions import Method, base_of

MAX_RATIO = 4.0
TAUS_T = np.linspace(1.0, MAX_RATIO, 100)
RESAMPLES = 2000
COVERAGE = 0.95
# Scores that differ by less differ only by rounding.
TIE = 1e-12


def cost_matrix(times: Times, workloads: Sequence[str], *, lower: bool = False) -> Floats:
    """Return each submission's costs or their lower bounds, infinite where nothing was run."""
    costs_SW = np.full((len(times), len(workloads)), np.inf)
    for row, results in enumerate(times.values()):
        for column, name in enumerate(workloads):
            if name in results:
                costs_SW[row, column] = results[name].lower if lower else results[name].cost
    return costs_SW


def ratios(times_SW: Floats, scored: Sequence[str], held_out: Sequence[str]) -> Floats:
    """Return each time over the best, for columns that are `scored` and then `held_out`."""
    times_SW = times_SW.copy()
    bases = [scored.index(base_of(name) or name) for name in held_out]
    base_SW, variant_SW = times_SW[..., : len(scored)], times_SW[..., len(scored) :]
    # Someone who fails a base workload cannot set the record of its variant.
    variant_SW[np.isinf(base_SW[..., bases])] = np.inf
    times_SW[times_SW > MAX_RATIO * times_SW.min(axis=-2, keepdims=True)] = np.inf
    base_SW[..., bases] = np.where(np.isinf(variant_SW), np.inf, base_SW[..., bases])
    best_SW = base_SW.min(axis=-2, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios_SW = np.where(base_SW == best_SW, 1.0, base_SW / best_SW)
    return np.where(np.isinf(base_SW), np.inf, ratios_SW)


def profiles(ratios_SW: Floats) -> Floats:
    """Return the share of workloads within each tau of the best."""
    shares_ST: Floats = (ratios_SW[..., None] <= TAUS_T).mean(axis=-2)
    return shares_ST


def scores(ratios_SW: Floats, method: Method) -> Floats:
    """Return the area under each profile: exact, or by the published trapezoid rule.

    >>> scores(np.array([[1.0], [2.0], [4.0]]), "published").round(5).tolist()
    [1.0, 0.67172, 0.00505]
    """
    if method == "rules":
        areas_SW = np.maximum(MAX_RATIO - ratios_SW, 0.0) / (MAX_RATIO - 1.0)
    else:
        gaps = len(TAUS_T) - 1
        areas_SW = np.clip((gaps + 0.5 - np.searchsorted(TAUS_T, ratios_SW)) / gaps, 0.0, 1.0)
    scores_S: Floats = areas_SW.mean(axis=-1)
    return scores_S


def ranks(by_name: Mapping[str, float]) -> dict[str, int]:
    """Return each score's place; scores that differ only by rounding share one.

    >>> ranks({"a": 0.1 + 0.2, "b": 0.3, "c": 0.1})
    {'a': 1, 'b': 1, 'c': 3}
    """
    return {
        name: 1 + sum(other > score + TIE for other in by_name.values())
        for name, score in by_name.items()
    }


def intervals(
    times: Times, scored: Sequence[str], held_out: Sequence[str], method: Method
) -> dict[str, tuple[float, float] | None]:
    """Return a percentile bootstrap interval per submission, resampling everybody's studies.

    A workload with a study that is pruned, cut short or unfinished is held fixed, and its
    submission gets no interval. Nor does one that has no workload of two studies.
    """
    workloads = [*scored, *held_out]
    drawn_RSW = np.tile(cost_matrix(times, workloads), (RESAMPLES, 1, 1))
    varied, fixed = set(), set()
    for row, (submission, results) in enumerate(times.items()):
        for column, name in enumerate(workloads):
            if name in results and results[name].open_studies:
                fixed.add(submission)
            elif name in results and len(results[name].study_costs) > 1:
                varied.add(submission)
                # Its own draws, so that no other result changes them.
                generator = np.random.default_rng(zlib.crc32(f"{submission}/{name}".encode()))
                sample = results[name].sample
                draws = np.sort(generator.choice(sample, (RESAMPLES, len(sample))), axis=1)
                middle = draws[:, (len(sample) - 1) // 2] + draws[:, len(sample) // 2]
                drawn_RSW[:, row, column] = middle / 2
    scores_RS = scores(ratios(drawn_RSW, scored, held_out), method)
    tail = (1 - COVERAGE) / 2
    ends_S2 = np.quantile(scores_RS, [tail, 1 - tail], axis=0).T.tolist()
    return {
        submission: (low, high) if submission in varied - fixed else None
        for submission, (low, high) in zip(times, ends_S2, strict=True)
    }
