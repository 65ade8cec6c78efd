"""Which submissions cannot be told apart, since a target is seen only at an evaluation."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from algoray.scoring.rank import profiles
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.times import Times
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.versions import Method

_ROUNDING = 1e-12


def by_score(group: Group, times: Times, method: Method) -> dict[str, list[str]]:
    """Return each submission's peers: those whose order against it the evaluations leave open.

    The order of two is open if their scores are equal, or if the one behind would be ahead had it
    crossed each target just after the evaluation before its success.
    """
    workloads, names = [*group.scored, *group.held_out], list(times)
    costs_SW = profiles.cost_matrix(times, workloads)
    lower_SW = profiles.cost_matrix(times, workloads, lower=True)

    def scores(matrix_SW: Floats) -> Floats:
        return profiles.scores(profiles.ratios(matrix_SW, group.scored, group.held_out), method)

    scores_S = scores(costs_SW)
    peers: dict[str, set[str]] = {name: set() for name in names}
    for behind, name in enumerate(names):
        lucky_SW = costs_SW.copy()
        lucky_SW[behind] = lower_SW[behind]
        lucky_S, lead_S = scores(lucky_SW), scores_S - scores_S[behind]
        equal_S = (abs(lead_S) <= _ROUNDING) & (scores_S > 0)
        passed_S = (lead_S > _ROUNDING) & (lucky_S[behind] > lucky_S + _ROUNDING)
        for other in (names[index] for index in np.flatnonzero(equal_S | passed_S)):
            peers[name].add(other)
            peers[other].add(name)
    return {name: sorted(found - {name}) for name, found in peers.items()}


def by_workload(times: Times, workloads: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """Return each workload's pairs of submissions whose ranges, lower bound to cost, overlap."""
    pairs = {}
    for workload in workloads:
        hits = {n: r[workload] for n, r in times.items() if workload in r}
        hits = {name: hit for name, hit in hits.items() if hit.cost < math.inf}
        pairs[workload] = [
            (one, other)
            for (one, a), (other, b) in itertools.combinations(hits.items(), 2)
            if max(a.lower, b.lower) < min(a.cost, b.cost) or a.cost == b.cost
        ]
    return {workload: found for workload, found in pairs.items() if found}
