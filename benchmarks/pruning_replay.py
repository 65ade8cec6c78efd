"""Replay finished logs through the sweep's scheduling, and report the hours that it would save.

    python benchmarks/pruning_replay.py LOG_FOLDER_OR_ARCHIVE... [--concurrent N] [--give-up [M]]

Each submission is one sweep over all its workloads, which learns an outcome only once the replayed
trial has run that far. With --give-up, a submission is judged by envelopes made of the others'
trials. Exits with 1 if a workload's time under the written rules changes.
"""

import argparse
import json
import math
import sys
import tarfile
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from algoray.runner.errors import AlgorayError
from algoray.scoring.options import ScoreOptions
from algoray.scoring.rank.group import read_group
from algoray.scoring.rank.times import counted_s, expected_studies, group_times, workload_time
from algoray.trials.sweep.choosing import Chooser
from algoray.trials.sweep.giving_up import DEFAULT_MARGIN, Envelope
from algoray.trials.sweep.pruning import PlannedTrial


class InListedOrder(Chooser):
    """The order of release 0.1: the first of the workloads with the fewest running trials."""

    def _priority(self, trial):
        return super()._priority(trial)[:2]


def simulate(outcomes, concurrent=1, chooser_class=Chooser):
    """Run trials, given as plan: (seconds it would run, time to target or None), under pruning.

    Return the seconds that each one ran, those that were pruned, and the seconds from start to end.
    """
    chooser, clocks, active, pruned, wall_s = chooser_class(outcomes), {}, [], set(), 0.0
    while True:
        while len(active) < concurrent and (trial := chooser.next_trial()):
            clocks[trial] = 0.0
            if chooser.bound_s(trial):
                chooser.running(trial)
                active.append(trial)
            else:
                chooser.pruned(trial)
                pruned.add(trial)
        if not active:
            return clocks, pruned, wall_s
        stops = {trial: min(outcomes[trial][0], chooser.bound_s(trial)) for trial in active}
        first = min(active, key=lambda trial: stops[trial] - clocks[trial])
        elapsed = max(stops[first] - clocks[first], 0.0)
        wall_s += elapsed
        active.remove(first)
        for trial in active:
            clocks[trial] = min(clocks[trial] + elapsed, max(stops[trial], clocks[trial]))
            chooser.running(trial, clocks[trial])
        clocks[first] = max(clocks[first], stops[first])
        if clocks[first] >= outcomes[first][0]:
            chooser.finished(first, outcomes[first][1])
        else:
            chooser.pruned(first)
            pruned.add(first)


def rows_of(trial):
    """Return the clock and the metric of each evaluation, up to the one that met the target."""
    rows = list(zip(trial.curve.clock_s.tolist(), trial.curve.values.tolist(), strict=True))
    rows = rows[: int(trial.evaluations)] if trial.reached else rows
    return [(clock_s, value) for clock_s, value in rows if not math.isnan(value)]


def envelope_of(trials):
    """Return the envelope of those of one workload's trials that reached the target, if any."""
    hits = [trial for trial in trials if trial.reached and trial.curve]
    return Envelope.of_hits(hits[0].target, list(map(rows_of, hits))) if hits else None


def given_up_at_s(trial, envelope, margin):
    """Return the clock of the evaluation at which the rule stops a trial, or None."""
    column, rows = f"validation/{envelope.target.metric}", []
    for clock_s, value in rows_of(trial) if trial.curve else ():
        rows.append({"score": clock_s, column: value})
        if envelope.gives_up(rows, trial.budget_s, margin):
            return clock_s
    return None


def sweep_of(group, submission, results, margin):
    """Return a submission's plan with each trial's outcome, and the logged trial behind each."""
    outcomes, logged = {}, {}
    listed = [*group.scored, *results]
    for workload in sorted(results, key=listed.index):
        trials = results[workload].trials
        others = [t for t in group.trials if t.workload == workload and t.submission != submission]
        envelope = envelope_of(others) if margin else None
        names = sorted({trial.study for trial in trials})
        budget_s = trials[0].budget_s or math.inf
        for number, trial in enumerate(trials):
            point = json.dumps(trial.hyperparameters(), sort_keys=True)
            plan = PlannedTrial(names.index(trial.study), number, budget_s, point, workload)
            logged[plan], time_s = trial, counted_s(trial, "rules")
            outcomes[plan] = (time_s, time_s) if time_s < math.inf else (trial.ran[0], None)
            if envelope and (stop_s := given_up_at_s(trial, envelope, margin)) is not None:
                outcomes[plan] = (stop_s, None)
        # A study without logs is a miss, which the sweep learns when it gets to that study.
        for study in range(len(names), expected_studies(group, workload, None)):
            outcomes[PlannedTrial(study, 0, budget_s, "{}", workload)] = (0.0, None)
    return outcomes, logged


def replay(root, concurrent=1, benchmark=None, margin=None):
    """Return the totals over every submission of a folder of logs."""
    group = read_group(root, ScoreOptions(benchmark=benchmark))
    totals = Counter(trials=len(group.trials), spent_s=sum(t.ran[0] for t in group.trials))
    for submission, results in group_times(group, "rules").items():
        outcomes, logged = sweep_of(group, submission, results, margin)
        clocks, pruned, wall_s = simulate(outcomes, concurrent)
        listed_clocks, _, listed_wall_s = simulate(outcomes, concurrent, InListedOrder)
        hits = {plan for plan, trial in logged.items() if counted_s(trial, "rules") < math.inf}
        lost = {plan for plan in hits if outcomes[plan][1] is None}
        totals.update(
            unpruned_s=sum(run_s for run_s, _ in outcomes.values()),
            pruned_s=sum(clocks.values()),
            wall_s=wall_s,
            listed_s=sum(listed_clocks.values()),
            listed_wall_s=listed_wall_s,
            hits=len(hits),
            lost=len(lost),
            workloads=len(results),
        )
        for workload, result in results.items():
            kept = [
                replace(trial, hit=None) if plan in pruned or plan in lost else trial
                for plan, trial in logged.items()
                if plan.workload == workload
            ]
            studies = expected_studies(group, workload, None)
            totals["changed"] += workload_time(kept, "rules", studies).cost != result.cost
    return totals


def unpacked(path, scratch):
    """Return the folder of submissions that a path is, or that an archive holds."""
    if not path.is_file():
        return path
    with tarfile.open(path) as archive:
        archive.extractall(scratch, filter="data")
    tops = list(scratch.iterdir())
    return tops[0] if len(tops) == 1 else scratch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG_FOLDER_OR_ARCHIVE")
    parser.add_argument("--concurrent", type=int, default=1, help="trials at once")
    parser.add_argument("--give-up", type=float, nargs="?", const=DEFAULT_MARGIN, metavar="MARGIN")
    parser.add_argument("--benchmark", choices=["0.5", "0.6", "1.0"])
    options = parser.parse_args()
    if options.concurrent < 1 or not (options.give_up is None or options.give_up >= 1):
        parser.error("--concurrent and --give-up must be at least 1")
    changed = 0
    for path in options.logs:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                root = unpacked(path, Path(scratch))
                totals = replay(root, options.concurrent, options.benchmark, options.give_up)
            except (AlgorayError, tarfile.TarError) as error:
                sys.exit(f"{path}: {error}")
        changed += totals["changed"]
        print(f"{path.name}: {totals['trials']} trials, {options.concurrent} at once")
        print(f"  workload times changed  {totals['changed']} of {totals['workloads']}")
        if options.give_up:
            print(f"  hits given up           {totals['lost']} of {totals['hits']}")
        for label, key, wall in (
            ("really spent", "spent_s", None),
            ("giving up" if options.give_up else "stopping at the target", "unpruned_s", None),
            ("and pruning", "pruned_s", "wall_s"),
            ("in the order of 0.1", "listed_s", "listed_wall_s"),
        ):
            share = totals[key] / totals["spent_s"]
            span = f"  {totals[wall] / 3600:>7,.0f} h from start to end" if wall else ""
            print(f"  {label:<22}{totals[key] / 3600:>9,.0f} h  {share:>7.2%}{span}")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
