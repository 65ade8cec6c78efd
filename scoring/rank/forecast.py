"""Drawing the ways in which one submission's remaining trials may turn out.

Arrays end in their axes: R readings, A abilities, K kinds, C usual costs, B costs of one study,
D draws at one ability, N draws of a whole submission, S submissions, W workloads.
"""

import functools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from algoray.scoring.rank import profiles
from algoray.scoring.rank.prior import (
    ABILITY_WEIGHTS_A,
    CHANCES_Q,
    LOG_COSTS_C,
    Prior,
    WorkloadPrior,
    log_share,
)
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.rules import median_places
from algoray.scoring.versions import Method

Indices = NDArray[np.intp]

COVERAGE = 0.9
_DRAWS_AT_ONE_ABILITY, _DRAWS = 160, 1500
_LOG_COSTS_B = LOG_COSTS_C
_STEP = LOG_COSTS_C[1] - LOG_COSTS_C[0]
# A point that has won a study is so many times as likely to win another as all the rest together.
_ODDS_OF_A_WINNER = 2.0
# This share of the studies scatter so many times as widely as the rest.
_STRAYS, _STRAY_FACTOR = 0.15, 3.0


@dataclass(frozen=True)
class Attempt:
    """What is known of one trial: its cost, which is infinite for a miss, or else how far it is."""

    study: Hashable
    cost: float | None = None
    spent: float = 0.0
    # Its hyperparameters, if other studies may have the same.
    point: Hashable = None


@dataclass(frozen=True)
class Estimate:
    """The median of the final score and place, and the ends of their 90% intervals."""

    score: float
    score_interval: tuple[float, float]
    place: int
    place_interval: tuple[int, int]


class _Study:
    """What one study's trials say of its cost, which is that of the trial that wins it."""

    def __init__(
        self, prior: WorkloadPrior, attempts: Sequence[Attempt], wins: Counter[Hashable]
    ) -> None:
        odds = [1 + _ODDS_OF_A_WINNER * (len(attempts) - 1) * wins[a.point] for a in attempts]
        chances = [each / sum(odds) for each in odds]
        waiting = [(a, p) for a, p in zip(attempts, chances, strict=True) if a.cost is None]
        ended = len(attempts) - len(waiting)
        self.best = _best(attempts)
        self.floor = min([self.best, *(attempt.spent for attempt, _ in waiting)])
        self._limit = prior.limit

        # For each cost of a winner that has yet to end: the chance that an open trial is that one,
        # times the likelihood of the best of the trials that would then have lost to it.
        costs_B = prior.limit * np.exp(_LOG_COSTS_B + _STEP / 2)
        open_B = sum((p * (a.spent < costs_B) for a, p in waiting), np.zeros(len(costs_B)))
        lags_B = log_share(self.best, prior.limit) - _LOG_COSTS_B
        later_B = np.exp(-np.maximum(lags_B, 0.0) / prior.losers_lag)
        slower_B = 1 - prior.losers_hits * (1 - later_B)
        costs_CB = _scatter(_LOG_COSTS_B - LOG_COSTS_C[:, None], prior.noise)
        totals_C = costs_CB.sum(axis=1)
        if self.best == math.inf:
            losers_B = slower_B**ended
            stands_QC = np.outer(1 - CHANCES_Q, np.ones(len(LOG_COSTS_C)))
        else:
            density_B = prior.losers_hits * later_B / prior.losers_lag * (lags_B > 0)
            losers_B = ended * slower_B ** (ended - 1) * density_B
            won = 1 - sum(chance for _, chance in waiting)
            density_C = _scatter(log_share(self.best, prior.limit) - LOG_COSTS_C, prior.noise)
            stands_QC = np.outer(CHANCES_Q, won * density_C / (totals_C * _STEP))
        self._beaten_CB = costs_CB / totals_C[:, None] * open_B * losers_B
        self._beaten_K = np.outer(CHANCES_Q, self._beaten_CB.sum(axis=1)).ravel()
        self.likelihood_K = stands_QC.ravel() + self._beaten_K

    def draw(self, kinds_RAD: Indices, generator: np.random.Generator) -> Floats:
        beaten_RAD, level_RAD, jitter_RAD = generator.random((3, *kinds_RAD.shape))
        if self.floor == self.best:
            return np.full(kinds_RAD.shape, self.best)
        # Each row of running shares is raised by its number, so that one search serves all.
        totals_CB = np.cumsum(self._beaten_CB + 1e-300, axis=1)
        stacked = (totals_CB / totals_CB[:, -1:] + np.arange(len(totals_CB))[:, None]).ravel()
        rows_RAD = kinds_RAD % len(LOG_COSTS_C)
        cells_RAD = np.searchsorted(stacked, rows_RAD + level_RAD) % len(_LOG_COSTS_B)
        logs_RAD = np.minimum(_LOG_COSTS_B[cells_RAD] + (jitter_RAD - 0.5) * _STEP, 0.0)
        costs_RAD = np.clip(self._limit * np.exp(logs_RAD), self.floor, self.best)
        is_beaten_RAD = beaten_RAD * self.likelihood_K[kinds_RAD] < self._beaten_K[kinds_RAD]
        return np.where(is_beaten_RAD, costs_RAD, self.best)


def _best(attempts: Sequence[Attempt]) -> float:
    return min((each.cost for each in attempts if each.cost is not None), default=math.inf)


def _scatter(gaps: Floats, deviation: float) -> Floats:
    """Return the density of a study's cost around the usual one, but for a constant factor."""

    def logistic(spread: float) -> Floats:
        decayed = np.exp(-abs(gaps) * math.pi / (math.sqrt(3) * spread))
        density: Floats = decayed / (1 + decayed) ** 2 / spread
        return density

    return (1 - _STRAYS) * logistic(deviation) + _STRAYS * logistic(_STRAY_FACTOR * deviation)


def _is_decided(attempts: Sequence[Attempt]) -> bool:
    """Say whether all of a study's trials have had their turn."""
    return all(each.cost is not None or each.spent for each in attempts)


def _winning_point(attempts: Sequence[Attempt]) -> list[Hashable]:
    best = _best(attempts) if _is_decided(attempts) else math.inf
    return [each.point for each in attempts if each.cost == best < math.inf and each.point][:1]


class WorkloadForecast:
    """One workload's studies, drawn at each ability given the trials that have run."""

    def __init__(self, prior: WorkloadPrior, attempts: Sequence[Attempt], seed: int) -> None:
        members = defaultdict(list)
        for attempt in attempts:
            members[attempt.study].append(attempt)
        wins = Counter(point for own in members.values() for point in _winning_point(own))
        self._studies = {name: _Study(prior, own, wins) for name, own in members.items()}
        logs_K, tried = np.zeros(prior.kinds_RAK.shape[-1]), set[Hashable]()
        for name, own in members.items():
            points = {each.point for each in own if each.cost is not None}
            # To repeat a point says nothing new of those that the study has yet to try.
            repeats = points <= tried - {None, *wins} and not _is_decided(own)
            if not (points and repeats):
                logs_K += np.log(self._studies[name].likelihood_K + 1e-300)
            tried |= points
        self._kinds_RAK = prior.kinds_RAK * np.exp(logs_K - logs_K.max())
        self._seed = seed
        self.evidence_RA: Floats = self._kinds_RAK.sum(axis=-1)

    @functools.cached_property
    def studies_RAD(self) -> dict[Hashable, Floats]:
        """Each study's cost."""
        generator = np.random.default_rng(self._seed)
        # Evenly spaced draws, in a random order, have less noise than independent ones.
        levels_D = (generator.permutation(_DRAWS_AT_ONE_ABILITY) + 0.5) / _DRAWS_AT_ONE_ABILITY
        totals_RAK = np.cumsum(self._kinds_RAK, axis=-1)
        kinds_RAD = np.array(
            [[np.searchsorted(row, row[-1] * levels_D) for row in rows] for rows in totals_RAK]
        )
        return {name: study.draw(kinds_RAD, generator) for name, study in self._studies.items()}

    @functools.cached_property
    def costs_RAD(self) -> Floats:
        """The workload's cost, which is the median study's."""
        ordered = np.sort(list(self.studies_RAD.values()), axis=0)
        lower, upper = median_places(len(ordered))
        costs_RAD: Floats = (ordered[lower] + ordered[upper]) / 2
        return costs_RAD


class Forecast:
    """One submission on all workloads; the same trials always give the same draws."""

    def __init__(self, prior: Prior, untried: Sequence[Attempt], name: str = "") -> None:
        """`untried` are the trials of a workload of which nothing is known."""
        self.prior, self._name = prior, name
        self.workloads: dict[str, WorkloadForecast] = {}
        for workload in prior.workloads:
            self.observe(workload, untried)

    def observe(self, workload: str, attempts: Sequence[Attempt]) -> None:
        """Take all that is known of a workload's trials, those that have yet to run included."""
        seed = zlib.crc32(f"{self._name}/{workload}".encode(errors="replace"))
        self.workloads[workload] = WorkloadForecast(self.prior.workloads[workload], attempts, seed)

    def places(self) -> tuple[Indices, Indices, Indices]:
        """Return indices into arrays of axes RAD, which pick equally likely draws of axes RN."""
        logs_RA = np.sum([np.log(each.evidence_RA) for each in self.workloads.values()], axis=0)
        totals_RA = np.cumsum(special.softmax(logs_RA + np.log(ABILITY_WEIGHTS_A), axis=1), axis=1)
        levels_N = (np.arange(_DRAWS) + 0.5) / _DRAWS
        abilities_RN = np.array([np.searchsorted(row, levels_N) for row in totals_RA])
        readings_R1 = np.arange(len(totals_RA))[:, None]
        return readings_R1, abilities_RN, np.arange(_DRAWS) % _DRAWS_AT_ONE_ABILITY

    def costs(self) -> Floats:
        """Return draws of every workload's cost, with the axes RNW."""
        places = self.places()
        costs_RNW = np.stack([each.costs_RAD[places] for each in self.workloads.values()], axis=-1)
        # Two submissions' abilities have nothing to do with each other.
        generator = np.random.default_rng(zlib.crc32(self._name.encode(errors="replace")))
        return generator.permutation(costs_RNW, axis=1)


def estimates(
    drawn: Sequence[Floats], rivals_SW: Floats, prior: Prior, method: Method
) -> list[Estimate]:
    """Return an estimate for each submission whose costs were drawn, ranked with all the others."""
    own_RNSW = np.stack(drawn, axis=-2)
    rivals_RNSW = np.broadcast_to(rivals_SW, (*own_RNSW.shape[:2], *rivals_SW.shape))
    costs_RNSW = np.concatenate([own_RNSW, rivals_RNSW], axis=-2)
    scores_RNS = profiles.scores(profiles.ratios(costs_RNSW, prior.scored, prior.held_out), method)
    tail = (1 - COVERAGE) / 2

    def summary(values_RN: Floats) -> tuple[float, float, float]:
        low = np.quantile(values_RN, tail, axis=1, method="lower").min()
        high = np.quantile(values_RN, 1 - tail, axis=1, method="higher").max()
        return float(low), float(np.quantile(values_RN[0], 0.5, method="lower")), float(high)

    found = []
    for own_RN in np.moveaxis(scores_RNS, -1, 0)[: len(drawn)]:
        low, score, high = summary(own_RN)
        ahead_RN = (scores_RNS > own_RN[..., None] + profiles.TIE).sum(axis=-1)
        best, place, worst = map(int, summary(1 + ahead_RN))
        found.append(Estimate(score, (low, high), place, (best, worst)))
    return found
