"""What known submissions say of a new one, before it has run anything.

On a workload, a submission has a *kind*: the chance that a study reaches the target, and the usual
cost of one that does. One *ability* ties the workloads together, as closely as the known results
go together. There are two *readings* of those results, in both of which a family counts once:

- In the plain one, the new submission is near a known family. Results from a machine that it does
  not share are left out. This gives the estimate.
- In the wary one, it may also be like no family, and anything might have happened where a result
  is from another machine. An interval spans both readings.

Arrays end in their axes: R readings, A abilities, Q chances, C costs, K kinds (Q by C),
S submissions, W workloads.
"""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from algoray.scoring.rank import profiles
from algoray.scoring.rank.families import families
from algoray.scoring.rank.times import Times, WorkloadTime, cost
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.versions import Measure

CHANCES_Q = np.array([0.005, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.995])
# Logarithms of a cost's share of its workload's limit.
LOG_COSTS_C = np.linspace(math.log(0.01), 0.0, 64)
ABILITIES_A = np.linspace(-2.4, 2.4, 9)
ABILITY_WEIGHTS_A = special.softmax(-(ABILITIES_A**2) / 2)

# Spreads of the logarithm of a cost: between studies at least, around a family at least, and of a
# submission that is like no family.
_LEAST_NOISE, _LEAST_SPREAD, _WIDE_SPREAD = 0.08, 0.12, 0.5
# The correlation of two workloads' results that is assumed, and how many families that is worth.
_USUAL_CORRELATION, _WORTH_FAMILIES = 0.2, 4
# How many families "like none of them" is worth, in the plain reading and in the wary one.
_NOVELTY_R = (0.05, 1.5)
# In the wary one, a result from another machine adds this much of its weight to that.
_OF_ANOTHER_MACHINE = 0.5
# The weight of a known submission's hits and misses there, as a share of their own.
_WARY_TRUST = 0.5
# What is assumed of the trials that do not win their study, and how many of them that is worth.
_USUAL_HITS, _USUAL_LAG, _WORTH_TRIALS = 0.35, 0.25, 10


@dataclass(frozen=True)
class WorkloadPrior:
    # The most that reaching the target can cost, and the best rival's cost.
    limit: float
    record: float
    # The standard deviation of the logarithm of the cost, between one submission's studies.
    noise: float
    kinds_RAK: Floats
    # Of the trials that lose to another in their study: the share that reach the target, and the
    # mean logarithm of their cost over the winner's.
    losers_hits: float
    losers_lag: float
    # Whether known submissions missed the target on a machine that the new one does not share.
    doubtful: bool


@dataclass(frozen=True)
class Prior:
    scored: tuple[str, ...]
    held_out: tuple[str, ...]
    workloads: Mapping[str, WorkloadPrior]
    families: int


@dataclass(frozen=True)
class _Cell:
    """One known submission's studies on one workload."""

    weight: float
    log_costs: list[float]
    misses: int
    elsewhere: bool
    # The logarithm of each losing trial's cost over its study's winner's.
    lags: list[float]

    def likelihood(self) -> Floats:
        chances_Q: Floats = CHANCES_Q ** len(self.log_costs) * (1 - CHANCES_Q) ** self.misses
        return chances_Q


def learn(
    rivals: Times,
    limits: Mapping[str, float],
    held_out: Sequence[str] = (),
    elsewhere: Collection[tuple[str, str]] = (),
    by: Measure = "seconds",
    without: Collection[str] = (),
) -> Prior:
    """Return the prior on the workloads of `limits`, which lists the held-out ones last.

    `elsewhere` holds the pairs of submission and workload that ran on another machine. The rivals
    in `without` set records, but teach nothing.
    """
    names = list(limits)
    records_W = profiles.cost_matrix(rivals, names).min(axis=0, initial=np.inf)
    known = {name: results for name, results in rivals.items() if name not in without}
    costs_SW = profiles.cost_matrix(known, names)
    family = families(dict(zip(known, costs_SW.tolist(), strict=True)))
    sizes = Counter(family.values())
    weights_S = np.array([1 / sizes[family[name]] for name in known])
    cells = {
        workload: [
            _cell(known[name].get(workload), limit, by, weight, (name, workload) in elsewhere)
            for name, weight in zip(known, weights_S, strict=True)
        ]
        for workload, limit in limits.items()
    }
    every_cell = [cell for own in cells.values() for cell in own]
    chances_Q = _usual_chances([cell for cell in every_cell if not cell.elsewhere])
    sound_SW = np.array([[not cell.elsewhere for cell in own] for own in cells.values()], bool).T
    correlation = _correlation(earned(costs_SW, records_W), sound_SW, weights_S)
    anywhere_C = _around(every_cell, _WIDE_SPREAD)
    workloads = {}
    for (name, limit), record in zip(limits.items(), records_W.tolist(), strict=True):
        own = cells[name]
        lags = [lag for cell in own for lag in cell.lags]
        finite = [lag for lag in lags if lag < math.inf]
        kinds_RK = _kinds(own, chances_Q, anywhere_C)
        workloads[name] = WorkloadPrior(
            limit=limit,
            record=record,
            noise=_noise(own if any(len(cell.log_costs) > 1 for cell in own) else every_cell),
            kinds_RAK=np.array([_by_ability(each_K, correlation) for each_K in kinds_RK]),
            losers_hits=(len(finite) + _WORTH_TRIALS * _USUAL_HITS) / (len(lags) + _WORTH_TRIALS),
            losers_lag=(sum(finite) + _WORTH_TRIALS * _USUAL_LAG) / (len(finite) + _WORTH_TRIALS),
            doubtful=any(cell.elsewhere and cell.misses for cell in own),
        )
    scored = tuple(name for name in names if name not in held_out)
    return Prior(scored, tuple(held_out), workloads, len(sizes))


def earned(costs: Floats, record: Floats | float) -> Floats:
    """Return what costs earn on one workload, beside a rival's record.

    >>> earned(np.array([5.0, 25.0, np.inf]), 10.0).tolist()
    [1.0, 0.5, 0.0]
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = (profiles.MAX_RATIO - costs / record) / (profiles.MAX_RATIO - 1)
    return np.where(np.isinf(costs), 0.0, np.clip(shares, 0.0, 1.0))


def log_share(spent: float, limit: float) -> float:
    """Return a cost on the scale of `LOG_COSTS_C`."""
    return math.log(min(max(spent / limit, math.exp(LOG_COSTS_C[0])), 1.0))


def _cell(
    result: WorkloadTime | None, limit: float, by: Measure, weight: float, elsewhere: bool
) -> _Cell:
    if result is None or result.void:
        return _Cell(weight, [], 1, elsewhere, [])
    hits = [log_share(each, limit) for each in result.study_costs.values() if each <= limit]
    lags = [
        math.log(max(cost(trial, "published", by) / best, 1.0))
        for trial, study in result.counted.items()
        if trial not in result.winners and 0 < (best := result.study_costs[study]) < math.inf
    ]
    return _Cell(weight, hits, len(result.study_costs) - len(hits), elsewhere, lags)


def _normalised(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum()
    return shares


def _usual_chances(cells: Sequence[_Cell]) -> Floats:
    """Return how often each chance occurs, by expectation maximisation with two cells of doubt."""
    even_Q = chances_Q = _normalised(np.ones(len(CHANCES_Q)))
    likelihoods = [(cell.weight, cell.likelihood()) for cell in cells]
    for _ in range(30):
        seen_Q = sum(weight * _normalised(chances_Q * each_Q) for weight, each_Q in likelihoods)
        chances_Q = _normalised(seen_Q + 2 * even_Q)
    return chances_Q


def _bell(centre: float, spread: float) -> Floats:
    bell_C: Floats = special.softmax(-(((LOG_COSTS_C - centre) / spread) ** 2) / 2)
    return bell_C


def _around(cells: Iterable[_Cell], spread: float, otherwise_C: Floats | None = None) -> Floats:
    """Return the costs near those of the cells that have one."""
    bells = [c.weight * _bell(statistics.fmean(c.log_costs), spread) for c in cells if c.log_costs]
    if bells:
        return _normalised(np.sum(bells, axis=0))
    return _bell(0.0, 2 * _WIDE_SPREAD) if otherwise_C is None else otherwise_C


def _noise(cells: Iterable[_Cell]) -> float:
    variances = [statistics.variance(cell.log_costs) for cell in cells if len(cell.log_costs) > 1]
    return max(math.sqrt(statistics.fmean(variances or [0.0])), _LEAST_NOISE)


def _kinds(cells: Sequence[_Cell], chances_Q: Floats, anywhere_C: Floats) -> list[Floats]:
    """Return the chance of each kind on one workload, in each reading."""
    centres = [statistics.fmean(cell.log_costs) for cell in cells if cell.log_costs]
    # Silverman's rule, by which fewer submissions give a smoother picture.
    spread = statistics.stdev(centres) * len(centres) ** -0.2 if len(centres) > 1 else 0.0
    spread = max(spread, _LEAST_SPREAD)
    wide_C = 0.8 * _around(cells, _WIDE_SPREAD, anywhere_C) + 0.2 * anywhere_C + 1e-5
    usual_C = _around(cells, spread, wide_C)
    costs_SC = [_around([cell], spread, usual_C) for cell in cells]

    def reading(usual_Q: Floats, trust: float, novelty: float) -> Floats:
        kinds_QC = novelty * np.outer(usual_Q, _normalised(wide_C))
        for cell, own_C in zip(cells, costs_SC, strict=True):
            if not cell.elsewhere:
                own_Q = _normalised(usual_Q * cell.likelihood() ** trust)
                kinds_QC += cell.weight * np.outer(own_Q, own_C)
        return _normalised(kinds_QC).ravel()

    plain, wary = _NOVELTY_R
    wary += _OF_ANOTHER_MACHINE * sum(cell.weight for cell in cells if cell.elsewhere)
    # The wary reading expects more studies to go against their siblings than have been seen to.
    any_Q = (chances_Q + 1 / len(CHANCES_Q)) / 2
    return [reading(chances_Q, 1.0, plain), reading(any_Q, _WARY_TRUST, wary)]


def _correlation(earned_SW: Floats, sound_SW: Floats, weights_S: Floats) -> float:
    """Return how closely a submission's results on two workloads go together."""
    weights_SW = weights_S[:, None] * sound_SW
    totals_W = np.maximum(weights_SW.sum(axis=0), 1e-9)
    centred_SW = (earned_SW - (weights_SW * earned_SW).sum(axis=0) / totals_W) * sound_SW
    covariances_WW = (weights_S[:, None] * centred_SW).T @ centred_SW
    deviations_W = np.sqrt(np.diag(covariances_WW))
    apart_WW = ~np.eye(len(deviations_W), dtype=bool)
    most = np.outer(deviations_W, deviations_W)[apart_WW].sum()
    seen = covariances_WW[apart_WW].sum() / most if most > 1e-9 else _USUAL_CORRELATION
    evidence = max(float(weights_S.sum()) - 1, 0.0)
    shrunk = (evidence * seen + _WORTH_FAMILIES * _USUAL_CORRELATION) / (evidence + _WORTH_FAMILIES)
    return float(np.clip(shrunk, _USUAL_CORRELATION / 2, 0.8))


def _by_ability(kinds_K: Floats, correlation: float) -> Floats:
    """Return the kinds' chances at each ability, by a Gaussian copula."""
    reached_Q = special.bdtrc(1, 3, CHANCES_Q)  # By most of three studies.
    merits_K = np.outer(reached_Q, np.exp(-LOG_COSTS_C / 2)).ravel()
    order_K = np.argsort(merits_K, kind="stable")
    edges = special.ndtri(np.clip(np.cumsum([0.0, *kinds_K[order_K]]), 0.0, 1.0))
    shifted = (edges - math.sqrt(correlation) * ABILITIES_A[:, None]) / math.sqrt(1 - correlation)
    kinds_AK = np.empty((len(ABILITIES_A), len(kinds_K)))
    kinds_AK[:, order_K] = np.diff(special.ndtr(shifted), axis=1)
    # No result may be impossible at any ability.
    return np.maximum(kinds_AK, 1e-3 * kinds_K)
