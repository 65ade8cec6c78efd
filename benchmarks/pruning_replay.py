"""Replay finished logs through the sweep's pruning, and report the hours that it would save.

    python benchmarks/pruning_replay.py LOG_FOLDER_OR_ARCHIVE... [--concurrent N]

The pruner learns an outcome only once the replayed trial has run that far. Exits with 1 if a
workload's time under the written rules changes.
"""

import argparse
import json
import math
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from algoray.runner.errors import AlgorayError
from algoray.scoring.group import read_group
from algoray.scoring.times import counted_s, expected_studies, group_times, workload_time
from algoray.trials.sweep.pruning import PlannedTrial, Pruner


def simulate(outcomes, concurrent=1):
    """Run trials, given as plan: (seconds it would run, time to target or None), under pruning.

    Return the seconds that each one ran, and the set of those that were pruned.
    """
    pruner, clocks, active, pruned = Pruner(outcomes), {}, [], set()
    while True:
        while len(active) < concurrent and (trial := pruner.next_trial()):
            clocks[trial] = 0.0
            if pruner.bound_s(trial):
                pruner.running(trial)
                active.append(trial)
            else:
                pruner.pruned(trial)
                pruned.add(trial)
        if not active:
            return clocks, pruned
        stops = {trial: min(outcomes[trial][0], pruner.bound_s(trial)) for trial in active}
        first = min(active, key=lambda trial: stops[trial] - clocks[trial])
        elapsed = max(stops[first] - clocks[first], 0.0)
        active.remove(first)
        for trial in active:
            clocks[trial] = min(clocks[trial] + elapsed, max(stops[trial], clocks[trial]))
            pruner.running(trial, clocks[trial])
        clocks[first] = max(clocks[first], stops[first])
        if clocks[first] >= outcomes[first][0]:
            pruner.finished(first, outcomes[first][1])
        else:
            pruner.pruned(first)
            pruned.add(first)


def replay_workload(trials, studies, concurrent):
    """Return the seconds spent with stopping at the target alone, then pruning, and the trials."""
    names = sorted({trial.study for trial in trials})
    logged, outcomes = {}, {}
    for number, trial in enumerate(trials):
        point = json.dumps(trial.hyperparameters(), sort_keys=True)
        plan = PlannedTrial(names.index(trial.study), number, trial.budget_s or math.inf, point)
        time_s = counted_s(trial, "rules")
        logged[plan] = trial
        outcomes[plan] = (time_s, time_s) if time_s < math.inf else (spent_s(trial), None)
    # A study without logs is a miss, which the pruner learns last, when it gets to that study.
    for study in range(len(names), studies):
        outcomes[PlannedTrial(study, 0, math.inf)] = (0.0, None)
    clocks, pruned = simulate(outcomes, concurrent)
    kept = [replace(t, time_s=math.inf) if plan in pruned else t for plan, t in logged.items()]
    return sum(run_s for run_s, _ in outcomes.values()), sum(clocks.values()), kept


def spent_s(trial):
    """Return the submission time that a trial really used."""
    return trial.spent_s.get("training", 0.0) + trial.spent_s.get("waiting for data", 0.0)


def replay(root, concurrent=1, benchmark=None):
    """Return the totals over every submission and workload of a folder of logs."""
    group = read_group(root, benchmark)
    totals = {"ruleset": group.ruleset, "trials": len(group.trials), "workloads": 0, "changed": 0}
    totals |= {"spent_s": sum(map(spent_s, group.trials)), "unpruned_s": 0.0, "pruned_s": 0.0}
    for results in group_times(group, "rules").values():
        for workload, result in results.items():
            studies = expected_studies(group, workload, None)
            unpruned_s, pruned_s, kept = replay_workload(result.trials, studies, concurrent)
            totals["workloads"] += 1
            totals["changed"] += workload_time(kept, "rules", studies).time_s != result.time_s
            totals["unpruned_s"] += unpruned_s
            totals["pruned_s"] += pruned_s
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
    parser.add_argument("--concurrent", type=int, default=1, help="trials of a workload at once")
    parser.add_argument("--benchmark", choices=["0.5", "0.6", "1.0"])
    options = parser.parse_args()
    if options.concurrent < 1:
        parser.error("--concurrent must be at least 1")
    changed = 0
    for path in options.logs:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                totals = replay(
                    unpacked(path, Path(scratch)), options.concurrent, options.benchmark
                )
            except (AlgorayError, tarfile.TarError) as error:
                sys.exit(f"{path}: {error}")
        changed += totals["changed"]
        print(f"{path.name}: {totals['ruleset']} ruleset, {totals['trials']} trials")
        print(f"  workload times changed  {totals['changed']} of {totals['workloads']}")
        for label, key in (
            ("really spent", "spent_s"),
            ("stopping at the target", "unpruned_s"),
            ("and pruning", "pruned_s"),
        ):
            share = totals[key] / totals["spent_s"]
            print(f"  {label:<22}{totals[key] / 3600:>9,.0f} h  {share:>7.2%}")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
