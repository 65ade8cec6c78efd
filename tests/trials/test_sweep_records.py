"""A sweep's records through starts, kills, deletions and resumes, with no process behind them."""

import collections
import math
import random
import shutil
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from algoray.runner.progress import Progress
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.show.scores_json import as_dict
from algoray.trials import outcome
from algoray.trials.driver.interrupts import Interrupts
from algoray.trials.driver.planning import read_submission, resolve_options
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.mailbox import MemoryMailbox
from algoray.trials.messages import Ended
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.console import QuietSweep
from algoray.trials.sweep.folders import WorkloadFolders
from algoray.trials.sweep.planning import plan_sweep
from algoray.trials.sweep.scheduler import SweepScheduler
from algoray.trials.sweep.summary import summarise

BUDGET_S = 30


class World:
    """Each trial has a true time, which is drawn anew if it is deleted."""

    def __init__(self, out, seed):
        self.out, self.rng = out, random.Random(seed)
        self.studies, self.trials = self.rng.randint(2, 4), self.rng.randint(1, 3)
        miss = self.rng.choice([0.2, 0.6])
        self.truth = collections.defaultdict(
            lambda: math.inf if self.rng.random() < miss else float(self.rng.randint(2, 12))
        )

    def command(self, trials_to_end, crashes):
        """Run `sweep --resume` until it is done, or killed after so many trials."""
        shape = {"studies": self.studies, "trials": self.trials, "ruleset": "external"}
        config = SweepConfig(
            workloads="digits",
            framework="pytorch",
            out=self.out,
            resume=True,
            keep_checkpoints=0,
            seed=0,
            **shape,
        )
        submission, at_once = read_submission("nadamw"), self.rng.randint(1, 3)
        sweep = plan_sweep(
            resolve_options(config, submission, local=False), submission, local=False
        )
        with ExitStack() as stack:
            parts = (
                MemoryMailbox(),
                Interrupts(),
                QuietSweep(),
                lambda: at_once,
                1,
                time.monotonic(),
            )
            scheduler = SweepScheduler(
                sweep.config, [WorkloadFolders(sweep, "digits", stack)], *parts
            )
            while trials_to_end and not scheduler.finished:
                while trial := scheduler.next_trial():
                    with TrialFolder.locked(trial.plan.folder) as folder:
                        folder.begin(trial.plan, folder.start_for(trial.plan))
                scheduler.tick()
                if scheduler.running:
                    trial = self.rng.choice(list(scheduler.running.values()))
                    scheduler.ended(trial, self.end(trial, self.rng.random() < crashes))
                    trials_to_end -= 1
            return summarise(sweep.config, scheduler.trials) if scheduler.finished else None

    def end(self, trial, crashes):
        true_s = self.truth[trial.planned.study, trial.planned.trial]
        clock_s = min(true_s, trial.control.bound_s + 0.5, BUDGET_S)
        ending = "target" if clock_s == true_s else "budget" if clock_s == BUDGET_S else "pruned"
        rows = [(1, 0.1, 0.0), *[(2, true_s, 1.0)] * (ending == "target")]
        names = ("global_step", "score", "validation/accuracy")
        lines = "".join(",".join(map(str, line)) + "\n" for line in (names, *rows))
        evaluations = [dict(zip(names, row, strict=True)) for row in rows]
        progress = Progress(
            2, submission_s=clock_s, evaluations=evaluations, ending=None if crashes else ending
        )
        result = outcome.result_of(trial.plan, progress, error="a crash" if crashes else None)
        Path(trial.plan.folder, "eval_measurements.csv").write_text(lines)
        Path(trial.plan.folder, "result.json").write_text(result.to_json())
        return Ended(error=result.error) if crashes else Ended(result)

    def delete_one(self):
        if folders := sorted(self.out.glob("*/study_*/*/trial_*")):
            shutil.rmtree(folder := self.rng.choice(folders))
            self.truth.pop((int(folder.parts[-3][6:]), int(folder.name[6:])), None)

    def true_time(self):
        trials = range(1, self.trials + 1)
        return statistics.median(min(self.truth[s, t] for t in trials) for s in range(self.studies))


@pytest.mark.parametrize("seed", range(25))
def test_sweep_and_score_agree_and_pruning_changes_no_time(seed, tmp_path):
    world = World(tmp_path, seed)
    for turn in range(6):
        last = turn == 5
        found = world.command(math.inf if last else world.rng.randint(1, 12), 0 if last else 0.15)
        if found:
            (digits,) = found.workloads.values()
            scored = as_dict(score_folder(tmp_path, method="rules", studies=world.studies))
            assert (scored["times"]["nadamw"]["digits"] or math.inf) == (digits.time_s or math.inf)
            assert digits.complete or not last
            assert not digits.complete or (digits.time_s or math.inf) == world.true_time()
        if world.rng.random() < 0.6:
            world.delete_one()
