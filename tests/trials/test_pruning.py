import math
import random
import statistics

import pytest

from algoray.trials.sweep.pruning import PlannedTrial, Pruner
from benchmarks.pruning_replay import replay, simulate
from tests.scoring.logs import public

BUDGET_S = 100.0


def plan(studies, trials):
    return [[PlannedTrial(s, t, BUDGET_S, point=t) for t in range(trials)] for s in range(studies)]


def median_study(times_s):
    best = {}
    for trial, time_s in times_s.items():
        counted_s = math.inf if time_s is None or time_s > BUDGET_S else time_s
        best[trial.study] = min(best.get(trial.study, math.inf), counted_s)
    return statistics.median(best.values())


def generated(rng):
    """Return outcomes with ties, early divergence, late successes and uneven studies."""
    success, grain = rng.random(), rng.choice([1, 25])
    outcomes = {}
    for study in range(rng.randint(1, 6)):
        for trial in range(rng.randint(1, 5)):
            run_s = float(rng.randrange(grain, 130, grain))
            planned = PlannedTrial(study, trial, BUDGET_S, rng.choice([None, trial]))
            outcomes[planned] = (run_s, run_s if rng.random() < success else None)
    return outcomes


@pytest.mark.parametrize("concurrent", [1, 2, 3, 7, 30])
def test_pruning_never_changes_a_workloads_time(concurrent):
    rng, saved_s = random.Random(concurrent), 0.0
    for _ in range(250):
        outcomes = generated(rng)
        clocks, pruned = simulate(outcomes, concurrent)
        truth = {trial: time_s for trial, (_, time_s) in outcomes.items()}
        assert clocks.keys() == outcomes.keys()
        assert median_study(truth | dict.fromkeys(pruned)) == median_study(truth)
        saved_s += sum(min(outcomes[t][0], BUDGET_S) - clocks[t] for t in pruned)
    assert saved_s > 0


def test_nor_does_it_in_any_order_at_any_speed_with_stale_bounds():
    rng = random.Random(0)
    for _ in range(600):
        outcomes = generated(rng)
        pruner, seen = Pruner(outcomes), {}
        clocks, bounds = dict.fromkeys(outcomes, 0.0), dict.fromkeys(outcomes, math.inf)
        while len(seen) < len(outcomes):
            trial = rng.choice([trial for trial in outcomes if trial not in seen])
            if rng.random() < 0.7:
                assert pruner.bound_s(trial) <= bounds[trial]
                bounds[trial] = pruner.bound_s(trial)
            clocks[trial] = min(clocks[trial] + rng.uniform(0, 80), bounds[trial])
            if clocks[trial] >= outcomes[trial][0]:
                seen[trial] = outcomes[trial][1]
                pruner.finished(trial, seen[trial])
            elif clocks[trial] >= bounds[trial]:
                seen[trial] = None
                pruner.pruned(trial)
            else:
                pruner.running(trial, clocks[trial])
        assert median_study(seen) == median_study({t: o[1] for t, o in outcomes.items()})


def test_a_winner_bounds_its_siblings_and_two_studies_bound_the_third():
    first, second, third = plan(3, 2)
    pruner = Pruner([*first, *second, *third])
    pruner.finished(first[0], 40.0)
    assert [pruner.bound_s(study[1]) for study in (first, second, third)] == [40, 100, 100]
    pruner.finished(second[0], 60.0)
    assert [pruner.bound_s(study[1]) for study in (first, second, third)] == [40, 60, 60]


def test_a_study_sure_to_lie_below_the_median_need_not_improve():
    first, second, third = plan(3, 2)
    pruner = Pruner([*first, *second, *third])
    pruner.finished(first[0], 40.0)
    for trial in (*second, *third):
        assert pruner.bound_s(first[1]) == 40
        pruner.running(trial, 45.0)
    assert pruner.bound_s(first[1]) == 0


@pytest.mark.parametrize(("studies", "misses"), [(2, 1), (3, 2), (4, 2), (5, 3)])
def test_enough_missed_studies_settle_the_workload(studies, misses):
    trials = [study[0] for study in plan(studies, 1)]
    pruner = Pruner(trials)
    for trial in trials[:misses]:
        assert pruner.bound_s(trials[-1]) == BUDGET_S
        pruner.finished(trial, None)
    assert pruner.bound_s(trials[-1]) == 0


def test_crashes_bound_nothing_because_they_may_be_run_again():
    trials = [study[0] for study in plan(3, 1)]
    pruner = Pruner(trials)
    for trial in trials[:2]:
        pruner.failed(trial)
    assert pruner.next_trial() == trials[2]
    assert pruner.bound_s(trials[2]) == BUDGET_S


def test_a_point_that_won_goes_first_in_the_other_studies():
    first, second = plan(2, 3)
    pruner = Pruner([*first, *second])
    pruner.finished(first[0], None)
    pruner.finished(first[2], 30.0)
    assert pruner.next_trial() == second[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "share"), [("v0.5_external_tuning", 0.8), ("a100_self_tuning", 0.74)]
)
def test_replaying_the_public_logs_saves_hours_and_changes_no_time(name, share):
    totals = replay(public(name)[0])
    assert totals["workloads"] > 100
    assert totals["changed"] == 0
    assert totals["pruned_s"] <= share * totals["spent_s"]
