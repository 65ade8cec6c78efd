import math
import random
import statistics

import pytest

from algoray.scoring.versions import Target
from algoray.trials.sweep.choosing import Chooser
from algoray.trials.sweep.giving_up import Envelope, published_envelope
from algoray.trials.sweep.pruning import PlannedTrial, Pruner, still_pruned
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
    for _ in range(100):
        outcomes = generated(rng)
        clocks, pruned, _ = simulate(outcomes, concurrent)
        truth = {trial: time_s for trial, (_, time_s) in outcomes.items()}
        assert clocks.keys() == outcomes.keys()
        assert median_study(truth | dict.fromkeys(pruned)) == median_study(truth)
        saved_s += sum(min(outcomes[t][0], BUDGET_S) - clocks[t] for t in pruned)
    assert saved_s > 0


def test_nor_does_it_in_any_order_at_any_speed_with_stale_bounds():
    rng = random.Random(0)
    for _ in range(300):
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


def test_pruned_trials_stay_pruned_until_the_outcomes_behind_that_are_gone():
    rng, freed = random.Random(0), 0
    for _ in range(200):
        outcomes = generated(rng)
        clocks, pruned, _ = simulate(outcomes, rng.choice([1, 3]))
        finished = {t: time_s for t, (_, time_s) in outcomes.items() if t not in pruned}
        pruned_at_s = {trial: clocks[trial] for trial in pruned}
        assert still_pruned(outcomes, finished, pruned_at_s) == pruned
        finished = {trial: time_s for trial, time_s in finished.items() if rng.random() < 0.7}
        kept = still_pruned(outcomes, finished, pruned_at_s)
        freed += len(pruned - kept)
        # Whatever the deleted and the pruned trials turn out to give, the kept ones do not matter.
        for _ in range(5):
            redone = {
                trial: rng.choice([None, pruned_at_s.get(trial, 0.0) + rng.uniform(0, 60)])
                for trial in outcomes
            } | finished
            assert median_study(redone | dict.fromkeys(kept)) == median_study(redone)
    assert freed


@pytest.mark.release
@pytest.mark.parametrize(("studies", "trials"), [(3, 3333), (10_000, 1)])
def test_the_largest_sweep_is_scheduled_to_its_end(studies, trials):
    rng = random.Random(0)
    times_s = {trial: rng.uniform(1, 150) for study in plan(studies, trials) for trial in study}
    _, pruned, _ = simulate({t: (time_s, time_s) for t, time_s in times_s.items()})
    assert median_study(times_s | dict.fromkeys(pruned)) == median_study(times_s)


def test_places_go_to_idle_workloads_and_first_to_the_longest():
    budgets_s = {"short": 10.0, "long": 90.0, "middle": 50.0}
    chooser = Chooser(
        PlannedTrial(study, 1, budget_s, workload=name)
        for name, budget_s in budgets_s.items()
        for study in range(3)
    )
    started = []
    for _ in range(3):
        started.append(chooser.next_trial())
        chooser.running(started[-1])
    assert [trial.workload for trial in started] == ["long", "middle", "short"]
    chooser.failed(started[2])
    assert chooser.next_trial() == PlannedTrial(1, 1, 10.0, workload="short")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_trial_is_given_up_only_behind_every_hit(sign):
    target = Target("m", sign * 0.9, higher_is_better=sign > 0)
    hits = [[(1, 0.2), (10, 0.6), (20, 0.1), (30, 0.9)], [(2, 0.1), (15, 0.5), (40, 0.95)]]
    envelope = Envelope.of_hits(target, [[(t, sign * v) for t, v in hit] for hit in hits])

    def gives_up(*points, margin=2):
        rows = [{"score": clock_s, "validation/m": sign * value} for clock_s, value in points]
        return envelope.gives_up(rows, BUDGET_S, margin)

    assert not gives_up((9, 0.0)) and gives_up((10, 0.0))
    assert not gives_up((29, 0.4)) and gives_up((30, 0.4)) and not gives_up((30, 0.4), margin=3)
    assert not gives_up((20, 0.5), (30, 0.0), (31, math.nan))
    assert gives_up((80, 0.89)) and not gives_up((80, 0.9))


def test_a_workload_that_nobody_reached_is_never_given_up():
    assert published_envelope("imagenet_resnet") is published_envelope("digits") is None
    row = {"score": 5000.0, "validation/mean_average_precision": 0.05}
    assert published_envelope("ogbg").gives_up([row], 16_954.5)


@pytest.mark.parametrize(
    ("name", "concurrent", "margin", "share"),
    [
        pytest.param("v0.5_external_tuning", 1, None, 0.8, marks=pytest.mark.release),
        pytest.param("a100_self_tuning", 3, None, 0.8, marks=pytest.mark.slow),
        pytest.param("a100_self_tuning", 1, 2, 0.56, marks=pytest.mark.slow),
    ],
)
def test_replaying_the_public_logs_saves_hours_and_changes_no_time(name, concurrent, margin, share):
    totals = replay(public(name)[0], concurrent, margin=margin)
    assert totals["workloads"] > 100
    assert totals["changed"] == 0
    assert totals["pruned_s"] <= share * totals["spent_s"]
    assert totals["wall_s"] <= totals["listed_wall_s"] * (1 + 1e-9)
