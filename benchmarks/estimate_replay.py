"""Replay finished logs as sweeps with a limit on their hours, and judge the estimates.

    python benchmarks/estimate_replay.py LOG_FOLDER_OR_ARCHIVE --share 0.05 [--json]

Each submission gets that share of the hours in its own logs. The sweep's own code chooses its
trials, and learns of each only as far as the hours have paid for it. The estimate is that of
`algoray score`. Both learn from the other families alone, and the place is among all submissions.
As on the leaderboard, a study without logs is left out and a workload without any is a miss. A
study's time is that of its fastest trial.
"""

import argparse
import json
import math
import statistics
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from algoray.runner.errors import AlgorayError, UsageError
from algoray.scoring.options import ScoreOptions
from algoray.scoring.rank import faults, profiles
from algoray.scoring.rank.families import families
from algoray.scoring.rank.forecast import Attempt, Forecast, estimates
from algoray.scoring.rank.group import read_group
from algoray.scoring.rank.prior import learn
from algoray.scoring.rank.times import group_times
from algoray.scoring.versions import VERSIONS
from algoray.trials.sweep.capped import CappedChooser, Hours, Subject, rehearse
from algoray.trials.sweep.pruning import PlannedTrial

if not __package__:
    sys.path.append(str(Path(__file__).parents[1]))
from benchmarks.pruning_replay import unpacked


def likeliest_version(group):
    """Return the version whose budgets are nearest to the longest trials; logs do not name it."""
    longest_s = defaultdict(float)
    for trial in (trial for trial in group.trials if trial.workload in group.scored):
        longest_s[trial.workload] = max(longest_s[trial.workload], trial.ran.seconds, 1.0)

    def misfit(version):
        budgets_s = {name: version.budget_s(name, group.ruleset) for name in longest_s}
        if None in budgets_s.values():
            return math.inf
        return sum(abs(math.log(longest_s[name] / budgets_s[name])) for name in longest_s)

    return min([group.version, *VERSIONS.values()], key=misfit).name


def read_logs(root, benchmark=None):
    group = read_group(root, ScoreOptions(benchmark=benchmark))
    if (
        not (benchmark or group.held_out)
        and (name := likeliest_version(group)) != group.version.name
    ):
        group = read_group(root, ScoreOptions(benchmark=name))
    return group


def usual_counts(group):
    """Return the usual number of studies of a workload, and of trials in a study."""
    trials = Counter((t.submission, t.workload, t.study) for t in group.trials)
    studies = Counter((submission, workload) for submission, workload, _ in trials)
    return statistics.mode(studies.values()), statistics.mode(trials.values())


def sweep_of(results, budgets_s, studies, trials):
    """Return a submission's plan, with the clock at which each trial ends and its time."""
    outcomes = {}
    for workload, budget_s in budgets_s.items():
        by_study = defaultdict(list)
        for trial, study in results[workload].counted.items() if workload in results else ():
            by_study[study].append(trial)
        logged = [by_study[study] for study in sorted(by_study)]
        for study, own in enumerate(logged or [[]] * studies):
            for number, trial in enumerate(own):
                point = trial.hyperparameters() and json.dumps(
                    trial.hyperparameters(), sort_keys=True
                )
                plan = PlannedTrial(study, number, budget_s, point or None, workload)
                time_s = trial.time_s if trial.reached else None
                outcomes[plan] = (trial.ran.seconds if time_s is None else time_s, time_s)
            for number in range(len(own), trials):
                outcomes[PlannedTrial(study, number, budget_s, None, workload)] = (0.0, None)
    return outcomes


def replay(group, share):
    """Return the figures of all submissions together, and those of each."""
    studies, trials = usual_counts(group)
    present = {trial.workload for trial in group.trials}
    workloads = [*group.scored, *group.held_out]
    # No hit is lost to a budget that the logs' own runner did not have.
    budgets_s = {name: group.budget_s(name) or 1.0 for name in workloads}
    for trial in (trial for trial in group.trials if trial.reached and trial.workload in budgets_s):
        budgets_s[trial.workload] = max(budgets_s[trial.workload], trial.time_s)
    for trial in group.trials:
        trial.budget_s = budgets_s.get(trial.workload, trial.budget_s)
    times = group_times(group, "rules", studies=1)
    if len(times) < 2:
        raise UsageError("A place needs at least two submissions. Give the folder that holds all.")
    costs_SW = profiles.cost_matrix(times, workloads)
    ratios_SW = profiles.ratios(costs_SW, group.scored, group.held_out)
    scores = dict(zip(times, profiles.scores(ratios_SW, "published").tolist(), strict=True))
    places, family = (
        profiles.ranks(scores),
        families(dict(zip(times, costs_SW.tolist(), strict=True))),
    )
    rows = {}
    for name, results in times.items():
        rivals = {other: own for other, own in times.items() if other != name}
        relatives = [other for other in rivals if family[other] == family[name]]
        known = {other: own for other, own in rivals.items() if other not in relatives}
        elsewhere = faults.on_another_machine(
            known, group.version, faults.official_framework(results)
        )
        prior = learn(rivals, budgets_s, group.held_out, elsewhere, without=relatives)
        # A workload that nobody ran is not of this benchmark, and is a miss for all.
        forecast = Forecast(prior, [Attempt(0, math.inf)])
        swept_s = {name: budget_s for name, budget_s in budgets_s.items() if name in present}
        outcomes = sweep_of(results, swept_s, studies, trials)
        logged_s = sum(t.ran.seconds for got in results.values() for t in got.trials)
        # All of the logged hours are enough for every trial, whatever is expected of the last.
        hours = Hours(share * logged_s * (1 - 1e-9) if share < 1 else math.inf)
        subjects = {workload: Subject(forecast, workload) for workload in swept_s}
        spent_s = rehearse(CappedChooser(outcomes, subjects, hours), outcomes)
        rivals_SW = profiles.cost_matrix(rivals, workloads)
        (estimate,) = estimates([forecast.costs()], rivals_SW, prior, "published")
        low, high = estimate.score_interval
        rows[name] = {
            "family": family[name],
            "score": scores[name],
            "place": places[name],
            "estimated_score": estimate.score,
            "estimated_place": estimate.place,
            "interval": [low, high],
            "covered": low - profiles.TIE <= scores[name] <= high + profiles.TIE,
            "trials": dict(Counter(trial.workload for trial in spent_s)),
            "hours": sum(spent_s.values()) / 3600,
            "logged_hours": logged_s / 3600,
        }

    def mean(value):
        return statistics.fmean(map(value, rows.values()))

    return {
        "place_error": mean(lambda row: abs(row["estimated_place"] - row["place"])),
        "coverage": mean(lambda row: row["covered"]),
        "share_used": mean(lambda row: row["hours"]) / mean(lambda row: row["logged_hours"]),
        "score_error": mean(lambda row: abs(row["estimated_score"] - row["score"])),
        "interval_width": mean(lambda row: row["interval"][1] - row["interval"][0]),
        "share": share,
        "benchmark": group.version.name,
        "families": len(set(family.values())),
        "submissions": rows,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", type=Path, metavar="LOG_FOLDER_OR_ARCHIVE")
    parser.add_argument("--share", type=float, default=0.05, help="of the logged hours")
    parser.add_argument("--benchmark", choices=list(VERSIONS), help="default: from the logs")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not 0 <= options.share <= 1:
        parser.error(f"--share {options.share:g} is not from 0 to 1; 5% is 0.05")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            group = read_logs(unpacked(options.logs, Path(scratch)), options.benchmark)
            found = replay(group, options.share)
        except (AlgorayError, tarfile.TarError) as error:
            sys.exit(f"{options.logs}: {error}")
    if options.json:
        print(json.dumps(found, indent=2))
        return
    for name, row in sorted(found["submissions"].items(), key=lambda item: item[1]["place"]):
        low, high = row["interval"]
        print(
            f"{name:<34} place {row['place']:>2}, estimated {row['estimated_place']:>2}   "
            f"score {row['score']:.3f}, estimated {row['estimated_score']:.3f} "
            f"({low:.3f} to {high:.3f})   {row['hours']:,.1f} h"
        )
    for key in ("place_error", "coverage", "share_used", "score_error", "interval_width"):
        print(f"{key:<16}{found[key]:.3f}")


if __name__ == "__main__":
    main()
