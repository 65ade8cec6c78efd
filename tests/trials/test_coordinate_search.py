"""The procedure of `algoray compare`, on made-up objectives."""

import math

import numpy as np
import pytest
from scipy import stats

from algoray.runner.options.search_space import Choice, Range
from algoray.scoring.rank.differences import Sample, difference, steps_to_match
from algoray.scoring.rank.tuned import Outcome, TuningCurve
from algoray.trials.sweep.coordinate_search import (
    CoordinateSearch,
    axis_of,
    rate_axis,
    trials_to_add,
)

SEEDS = 5


def tuned(searches, objectives, most=30):
    """Return each entrant's tuning trials; an objective takes a point and a seed."""
    done = [[] for _ in searches]
    while any(added := trials_to_add(list(zip(searches, done, strict=True)), most)):
        for outcomes, objective, trials in zip(done, objectives, added, strict=True):
            outcomes += [Outcome(point, -n, objective(point, -n)) for point, n in trials]
    return done


def by_rate(own_rate):
    return CoordinateSearch((rate_axis(own_rate),), {})


def valley(point, seed=0):
    """It is best at 0.01, and diverges from 0.1."""
    decades = math.log10(point["learning_rate"] / 0.01)
    return math.inf if decades >= 1 else decades**2


@pytest.mark.parametrize("own_rate", [1e-7, 1e-4, 0.01, 100.0])
def test_the_rate_is_found_from_any_default_and_all_get_as_many_trials(own_rate):
    searches = [by_rate(own_rate), by_rate(0.01)]
    done = tuned(searches, [valley, valley])
    assert len(done[0]) == len(done[1]) and done[0][0].point == {"learning_rate": own_rate}
    for search, outcomes in zip(searches, done, strict=True):
        assert search.best(outcomes) == {"learning_rate": 0.01}
        assert not TuningCurve(outcomes).edges(search.best(outcomes))


def test_an_optimum_that_the_trials_do_not_reach_is_at_an_edge():
    ((*outcomes,),) = tuned([search := by_rate(1e-7)], [valley], most=6)
    assert len(outcomes) == 6
    assert TuningCurve(outcomes).edges(search.best(outcomes)) == ["learning_rate"]


def test_names_are_searched_in_turn_until_none_improves_and_a_small_space_is_kept_level():
    def slanted(point, seed):
        x, y = math.log10(point["learning_rate"]) + 2, point["decay"] - 3
        return x * x + y * y + x * y + (point["kind"] != "b")

    axes = (
        axis_of("learning_rate", Range(1e-5, 1.0, "log")),
        axis_of("decay", Choice((4, 0, 1, 2, 3, -1, -2))),
        axis_of("kind", Choice(("a", "b"))),
    )
    small = CoordinateSearch((axis_of("learning_rate", Choice((0.01, 0.001))),), {"fixed": 1})
    large, few = tuned([search := CoordinateSearch(axes, {}), small], [slanted, valley], most=99)
    assert search.best(large) == {"learning_rate": 0.01, "decay": 3, "kind": "b"}
    assert len(few) == len(large) == len({(*o.point.values(), o.seed) for o in few})
    assert small.best(few) == {"learning_rate": 0.01, "fixed": 1}


def verdicts(rng, entrants, advantage=0.0):
    """Run the whole procedure once, and return the differences from the first entrant.

    Curvature, noise and default rates are drawn anew, so that no one shape can flatter it.
    """
    curvature, best = 10 ** rng.uniform(-1, 2), 10 ** rng.uniform(-3, -2)
    luck = rng.normal(1000, 3, 100)

    def objective(offset):
        def value(point, seed):
            steps = 3 * math.log10(point["learning_rate"] / best)
            return offset + curvature * steps**2 * (1 + (steps > 0)) + luck[seed] + rng.normal()

        return value

    objectives = [objective(-advantage * (number > 0)) for number in range(entrants)]
    searches = [by_rate(10 ** rng.uniform(-4, -2)) for _ in objectives]
    samples = []
    for search, value, done in zip(searches, objectives, tuned(searches, objectives), strict=True):
        chosen = search.best(done)
        fresh = {seed: value(chosen, seed) for seed in range(1, SEEDS + 1)}
        samples.append(Sample(fresh, chosen, TuningCurve(done)))
    return [difference(sample, samples[0], entrants - 1) for sample in samples[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("entrants", [2, pytest.param(4, marks=pytest.mark.release)])
def test_equal_entrants_are_told_apart_in_at_most_7_percent_of_1000_runs(entrants):
    rng = np.random.default_rng(0)
    claims = sum(any(d.is_shown for d in verdicts(rng, entrants)) for _ in range(1000))
    assert claims <= 70


def test_a_real_advantage_is_shown():
    rng = np.random.default_rng(1)
    found = [verdicts(rng, 2, advantage=8.0)[0] for _ in range(50)]
    assert sum(d.is_shown and d.mean < 0 for d in found) >= 30


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("entrants", [1, 3])
def test_without_tuning_the_interval_is_students_or_welchs(paired, entrants):
    mine, theirs = np.random.default_rng(2).normal(size=(2, 6))
    samples = Sample(dict(enumerate(mine))), Sample(dict(enumerate(theirs, 0 if paired else 9)))
    found = difference(*samples, entrants)
    test = (
        stats.ttest_rel(mine, theirs) if paired else stats.ttest_ind(mine, theirs, equal_var=False)
    )
    wanted = test.confidence_interval(1 - 0.05 / entrants)
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(wanted))
    assert found.paired == paired


def test_a_diverged_seed_gives_no_difference_and_a_diverged_length_no_bound():
    assert difference(Sample({1: 0.0, 2: math.inf}), Sample({1: 1.0, 2: 1.0}), 1) is None
    assert steps_to_match(0.0, {1: 2.0, 2: 1.0, 4: math.inf}).at_least == 2


def test_a_run_that_blew_up_widens_the_interval_by_no_more_than_the_loss():
    losses = {1e-4: 2.3, 0.03: 0.4, 3.0: 1e25}
    curve = TuningCurve([Outcome({"learning_rate": r}, 0, loss) for r, loss in losses.items()])
    assert 0 < curve.gain_between_points({"learning_rate": 0.03}) <= 0.4
