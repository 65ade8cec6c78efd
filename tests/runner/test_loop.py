"""The benchmark's clock, on fake time."""

import math
import threading
from dataclasses import dataclass, field, replace
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from algoray.runner.clock import Clock
from algoray.runner.control import Control
from algoray.runner.errors import SuspendedError, TrialError
from algoray.runner.facts import Target
from algoray.runner.loop import Halt, Loop, Schedule, decide_halt
from algoray.runner.progress import Progress
from algoray.runner.system.peers import Peers, Rendezvous

SCHEDULE = Schedule(Target("accuracy", 0.9, 0.9, True), budget_s=100, eval_period_s=10)


@dataclass
class World:
    """A learner, its device and the time; the device works off a queue behind the host."""

    host_s: float = 1.0
    device_s: float = 0.0
    compile_s: float = 0.0
    compiled_s: float = 0.0
    refresh_s: float = 0.0
    prepare_s: float = 0.0
    eval_s: float = 0.0
    log_s: float = 0.0
    good_from: float = math.inf
    nan_from: float = math.inf
    complete_at: int | None = None
    now: float = 0.0
    idle_at: float = 0.0
    steps: int = 0
    state: None = None
    eval_results: list = field(default_factory=list)
    train_state: dict = field(default_factory=dict)
    evaluated: list = field(default_factory=list)
    saved: list = field(default_factory=list)
    # How many steps old the work was for which an ordinary step waited.
    lags: list = field(default_factory=list)

    def step(self, step):
        self.now += self.host_s + self.compile_s * (step < 2) + self.refresh_s * (step == 1)
        self.compiled_s += self.compile_s * (step < 2)
        self.idle_at = max(self.idle_at, self.now) + self.device_s
        self.steps = step + 1
        return self.steps != self.complete_at

    def prepare_for_eval(self, steps):
        self.now += self.prepare_s

    def wait(self):
        self.now = max(self.now, self.idle_at)

    def mark(self, state):
        done_at, step = self.idle_at, self.steps

        def wait():
            self.lags.append(self.steps - step)
            self.now = max(self.now, done_at)

        return wait

    def evaluate(self, state, splits):
        self.now += self.eval_s
        self.evaluated += [(self.steps, split) for split in splits]
        figures = {
            "accuracy": float(self.steps >= self.good_from),
            "loss": math.nan if self.steps >= self.nan_from else 1.0,
        }
        return {f"{split}/{name}": value for split in splits for name, value in figures.items()}

    def run(self, schedule=SCHEDULE, peers=None, control=None, scale=1.0, progress=None):
        self.progress, peers = progress or Progress(), peers or Peers()

        def save():
            self.now += self.log_s
            self.saved.append(self.steps)

        clock = Clock(
            self.progress, peers, self.wait, lambda: self.now, scale, lambda: self.compiled_s
        )
        parts = self.mark, self.evaluate, lambda row: None, save, lambda: None, lambda: self.now
        Loop(
            schedule, self.progress, self, peers, clock, lambda: control or Control(), *parts
        ).run()
        return self.progress


def on_ranks(worlds, schedule):
    """Run a world for each rank, over real sockets; return each one's progress or error."""
    rendezvous, ends = Rendezvous("127.0.0.1"), [None] * len(worlds)

    def run(rank):
        count = len(worlds)
        peers = Peers.join(rendezvous.address, rank, count) if rank else rendezvous.accept(count)
        try:
            ends[rank] = worlds[rank].run(schedule, peers)
        except Exception as error:
            ends[rank] = error.with_traceback(None)

    threads = [threading.Thread(target=run, args=(r,), daemon=True) for r in range(len(worlds))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    return ends


def column(progress, name):
    return [row[name] for row in progress.evaluations]


@pytest.mark.parametrize(
    ("clock_s", "control", "complete", "checkpoint_due", "halt"),
    [
        (5, Control(), None, False, Halt(save=False)),
        (5, Control(), None, True, Halt()),
        (5, Control(suspend=True), None, False, Halt()),
        (11, Control(), None, False, Halt(evaluate=True, save=False)),
        (11, Control(), None, True, Halt(evaluate=True)),
        (11, Control(suspend=True), None, False, Halt(evaluate=True)),
        (11, Control(bound_s=11), None, False, Halt(evaluate=True, save=False)),
        (12, Control(bound_s=11), None, False, Halt("pruned")),
        (12, Control(bound_s=11, stop="gave_up"), None, False, Halt("gave_up")),
        (5, Control(), "max_steps", False, Halt("max_steps", evaluate=True)),
        (5, Control(1, "scheduler"), "submission", False, Halt("submission", evaluate=True)),
        (100, Control(), None, False, Halt("budget")),
        (100, Control(stop="scheduler"), "max_steps", False, Halt("budget")),
    ],
)
def test_the_decision_at_a_halt(clock_s, control, complete, checkpoint_due, halt):
    progress = Progress(7, submission_s=clock_s, evaluations=[{"global_step": 1, "score": 1}])
    assert decide_halt(SCHEDULE, progress, control, complete, checkpoint_due) == halt
    never = replace(SCHEDULE, eval_splits="none")
    assert not decide_halt(never, progress, control, complete, checkpoint_due).evaluate


def test_first_evaluation_follows_the_first_step_and_then_one_each_period():
    progress = World().run(replace(SCHEDULE, budget_s=35))
    assert column(progress, "global_step") == column(progress, "score") == [1, 11, 21, 31]
    assert (progress.ending, progress.submission_s) == ("budget", 35)


def test_each_delay_lands_on_its_own_clock_and_the_clocks_add_up():
    world = World(prepare_s=0.5, eval_s=7, log_s=100)
    progress = world.run(replace(SCHEDULE, max_steps=5))
    assert (progress.submission_s, progress.eval_s, progress.logging_s) == (6, 21, 200)
    assert world.now == 6 + 21 + 200


def test_slow_storage_moves_no_score():
    quick, slow = World(good_from=25).run(), World(good_from=25, log_s=50, eval_s=50).run()
    assert column(quick, "score") == column(slow, "score") == [1, 11, 21, 31]
    assert slow.ending == "target"


def test_work_still_queued_on_the_device_is_the_submissions():
    progress = World(host_s=0, device_s=3).run(replace(SCHEDULE, max_steps=3))
    assert (progress.submission_s, progress.eval_s) == (9, 0)


def test_no_evaluation_is_recorded_when_preparing_for_it_spends_the_budget():
    world = World(prepare_s=4, good_from=2)
    progress = world.run(replace(SCHEDULE, budget_s=19))
    assert (progress.ending, column(progress, "score")) == ("budget", [5])


def test_budget_holds_without_evaluations():
    progress = World().run(replace(SCHEDULE, eval_splits="none"))
    assert (progress.ending, progress.step, progress.evaluations) == ("budget", 100, [])


def test_other_splits_wait_for_the_target_unless_asked_for():
    world = World(good_from=11)
    world.run()
    assert [step for step, split in world.evaluated if split == "test"] == [11]
    world = World(good_from=11)
    world.run(replace(SCHEDULE, eval_splits="all"))
    assert [step for step, split in world.evaluated if split == "eval_train"] == [1, 11]


def test_nan_loss_ends_the_trial_and_meets_no_target():
    progress = World(nan_from=5, good_from=5).run()
    assert (progress.ending, progress.step) == ("diverged", 11)
    assert SCHEDULE.first_hit(progress.evaluations) is None


def test_a_submission_that_ends_training_gets_a_last_evaluation():
    progress = World(complete_at=4).run()
    assert (progress.ending, column(progress, "global_step")) == ("submission", [1, 4])


def test_a_bound_prunes_and_a_suspension_checkpoints():
    assert World().run(control=Control(bound_s=15.5)).submission_s == 16
    world = World()
    with pytest.raises(SuspendedError):
        world.run(control=Control(suspend=True))
    assert world.saved == [1]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    ranks=st.integers(1, 3),
    host_s=st.sampled_from([0.0, 0.1, 0.7]),
    device_s=st.sampled_from([0.13, 0.5, 1.9]),
    period_s=st.floats(2, 20),
    budget_s=st.floats(5, 60),
)
@example(ranks=2, host_s=0.0, device_s=1.9, period_s=2.0, budget_s=14.0)
def test_ranks_agree_evaluate_in_time_and_never_drain(ranks, host_s, device_s, period_s, budget_s):
    worlds = [World(host_s=host_s, device_s=device_s, eval_s=3) for _ in range(ranks)]
    ends = on_ranks(worlds, replace(SCHEDULE, budget_s=budget_s, eval_period_s=period_s))
    assert all(end == ends[0] for end in ends)
    scores, step_s = column(ends[0], "score"), max(host_s, device_s)
    assert ends[0].ending == "budget" and all(score < budget_s for score in scores)
    for earlier, later in pairwise(scores):
        # The first step after a halt also fills the pipeline.
        assert period_s - 1e-9 <= later - earlier <= period_s + 4 * step_s + min(host_s, device_s)
    assert all(lag >= 2 for world in worlds for lag in world.lags)


def test_ranks_that_end_training_at_different_steps_get_an_error_and_no_deadlock():
    ends = on_ranks([World(), World(complete_at=4)], SCHEDULE)
    assert isinstance(ends[0], TrialError) and "some ranks only" in str(ends[0])


SCALED = replace(SCHEDULE, scaled=True)


def scaled(baseline_s, cost=1, **more):
    """Run an optimizer that costs so many baseline steps, on a machine with that baseline."""
    return World(host_s=cost * baseline_s, **more).run(SCALED, scale=0.25 / baseline_s)


def test_a_machine_three_times_slower_gives_the_same_trial_in_benchmark_seconds():
    quick, slow = (scaled(s, good_from=200, compile_s=40 * s + 7) for s in (0.5, 1.5))
    assert (quick.ending, quick.step, quick.submission_s) == ("target", 201, 50.25)
    assert column(slow, "global_step") == column(quick, "global_step") == [1, 41, 81, 121, 161, 201]
    assert column(slow, "score") == pytest.approx(column(quick, "score"))
    assert column(slow, "raw_submission_time")[-1] == slow.raw_submission_s == 201 * 1.5 + 2 * 67


def test_an_optimizer_that_costs_twice_the_baseline_gets_half_the_steps():
    assert (scaled(0.5).step, scaled(0.5, cost=2).step) == (400, 200)


def test_work_in_the_first_steps_is_charged_and_only_compilation_is_free():
    progress = scaled(0.5, compile_s=70, refresh_s=20, prepare_s=2, good_from=2)
    assert column(progress, "score")[0] == 0.25 + 1
    assert column(progress, "global_step") == [1, 2]
    assert progress.submission_s == 2 * (0.25 + 1) + 10


def test_the_submission_sees_the_scaled_clock():
    world = World(host_s=4)
    world.run(replace(SCALED, max_steps=20), scale=1 / 16)
    assert world.train_state["accumulated_submission_time"] == 19 * 0.25


@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluations_by_step_do_not_depend_on_speed(ranks):
    schedule = replace(SCHEDULE, eval_every_steps=7, max_steps=23, budget_s=1000)
    for host_s in (0.01, 30):
        ends = on_ranks([World(host_s=host_s) for _ in range(ranks)], schedule)
        assert all(column(end, "global_step") == [1, 7, 14, 21, 23] for end in ends)


def test_checkpoints_come_by_wall_time_too_and_off_the_clock():
    world = World(log_s=9)
    progress = world.run(replace(SCHEDULE, checkpoint_every_s=4, budget_s=15))
    assert world.saved == [1, 5, 9, 11, 15] and column(progress, "score") == [1, 11]


@pytest.mark.parametrize("cost_s", [0.01, 0.3, 5, 14])
@pytest.mark.parametrize("budget_s", [1000, 1717, 3333])
@pytest.mark.parametrize("period_s", [3, 43, 5000])
def test_checkpoints_take_at_most_three_percent(cost_s, budget_s, period_s):
    world = World(log_s=cost_s, eval_s=1)
    progress = world.run(replace(SCHEDULE, budget_s=budget_s, eval_period_s=period_s))
    assert progress.logging_s <= 0.03 * world.now
    assert (world.saved[0], world.saved[-1]) == (1, progress.step)
    # Nor are they needlessly rare: a wait for the allowance, and then for an evaluation.
    longest_s = max(3 * cost_s, 2) / 0.025 + min(period_s + 1, 601)
    assert max(later - earlier for earlier, later in pairwise(world.saved)) <= longest_s


def test_cheap_checkpoints_follow_each_evaluation_and_a_first_hit_is_always_saved():
    cheap, dear = World(log_s=0.1), World(log_s=30, good_from=25)
    for world in (cheap, dear):
        world.run(replace(SCHEDULE, budget_s=45, stop_at_target=False))
    assert (cheap.saved, dear.saved) == ([1, 11, 21, 31, 41, 45], [1, 31, 45])


def test_ranks_agree_on_checkpoints_whatever_each_ones_disk_does():
    worlds = [World(log_s=1), World(log_s=0)]
    on_ranks(worlds, replace(SCHEDULE, budget_s=200))
    assert worlds[0].saved == worlds[1].saved
    assert 2 < len(worlds[0].saved) < len(worlds[0].progress.evaluations) / 2


@pytest.mark.parametrize("bound_s", [3.5, 10.5, 11.5])
def test_a_pruned_trial_that_is_taken_up_again_ends_like_an_unpruned_one(bound_s):
    schedule = replace(SCHEDULE, eval_every_steps=11, max_steps=30)
    pruned = World(prepare_s=0.25).run(schedule, control=Control(bound_s))
    assert pruned.ending == "pruned"
    resumed = World(prepare_s=0.25, steps=pruned.step).run(schedule, progress=pruned)
    assert column(resumed, "score") == column(World(prepare_s=0.25).run(schedule), "score")


@pytest.mark.parametrize("device_s", [1e-4, 7e-4, 1.9e-3])
def test_very_quick_steps_are_marked_less_often_and_evaluated_as_promptly(device_s):
    world = World(host_s=5e-5, device_s=device_s)
    rows = world.run(replace(SCHEDULE, budget_s=3, eval_period_s=0.7)).evaluations
    gaps = [later["score"] - earlier["score"] for earlier, later in pairwise(rows)]
    assert len(gaps) == 4 and all(0.7 <= gap <= 0.7 + 4.5 * device_s for gap in gaps)
    assert len(world.lags) < world.steps / 4
