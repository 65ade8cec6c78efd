"""Derive the shipped times, curves and give-up envelopes from the published self-tuning logs.

python -m benchmarks.published_figures LOG_FOLDER
"""

import json
import math
import sys
from pathlib import Path

import numpy as np

from algoray.scoring.options import ScoreOptions
from algoray.scoring.rank import faults, leaderboard
from algoray.scoring.rank.group import read_group
from algoray.scoring.rank.times import group_times
from algoray.trials.sweep import giving_up
from benchmarks.pruning_replay import envelope_of

CREDIT = (
    "the MLCommons Algorithms Working Group and the authors of the submissions, from "
    "logs/self_tuning of github.com/mlcommons/submissions_algorithms (working branch a100_scoring, "
    "commit ec13723), Apache License 2.0."
)
UNEVEN = 1.25
MOST_POINTS = 16


def is_uneven(trials):
    paces = [(t.curve.clock_s[-1] - t.curve.clock_s[0]) / t.curve.steps[-1] for t in trials]
    return max(paces) > UNEVEN * min(paces)


def success(trial):
    hit, before = trial.hit, trial.before
    return hit and [hit.seconds, int(hit.steps), before.seconds, int(before.steps)]


def thinned(result):
    """Return a few evaluations of the trial that set the time, or else of the median one."""
    trial = result.median or result.seeds.trials[len(result.seeds.trials) // 2]
    curve = trial.curve
    rows = [
        row
        for row in range(int(min(trial.evaluations, len(curve.values))))
        if math.isfinite(curve.values[row])
    ]
    kept = np.unique(np.linspace(0, len(rows) - 1, MOST_POINTS).round().astype(int))
    return [
        [round(curve.clock_s[row]), int(curve.steps[row]), float(f"{curve.values[row]:.6g}")]
        for row in (rows[place] for place in kept)
    ]


def figures(root):
    """Return the content of each shipped file."""
    group = read_group(root, ScoreOptions())
    times = group_times(group, "published")
    submissions = {
        name: {
            "framework": next(iter(results.values())).trials[0].framework,
            "uneven": [workload for workload, got in results.items() if is_uneven(got.trials)],
            "step_s": {w: round(faults.step_s(got), 4) for w, got in results.items()},
            "studies": {w: list(map(success, got.trials)) for w, got in results.items()},
        }
        for name, results in times.items()
    }
    envelopes = {w: envelope_of([t for t in group.trials if t.workload == w]) for w in group.scored}
    return {
        leaderboard.FIGURES: {
            "format_version": 2,
            "credit": CREDIT,
            "about": "Each study's seconds and steps to target, then those of the evaluation "
            f"before; null is a miss. Uneven step times differ by over {UNEVEN} times.",
            "submissions": submissions,
        },
        leaderboard.CURVES: {
            "format_version": 1,
            "credit": CREDIT,
            "about": f"The seconds, step and validation value of up to {MOST_POINTS} evaluations "
            "of the median trial.",
            "submissions": {
                name: {workload: thinned(got) for workload, got in results.items()}
                for name, results in times.items()
            },
        },
        giving_up.FIGURES: {
            "format_version": 1,
            "credit": CREDIT,
            "about": "Pairs of seconds and the validation value that every trial which went on to "
            "reach the target had by then.",
            "workloads": {
                workload: list(map(list, zip(found.times_s, found.values, strict=True)))
                for workload, found in envelopes.items()
                if found
            },
        },
    }


def lines(value, indent=""):
    """Return JSON with a line for each key, so that a change is easy to review."""
    if not isinstance(value, dict):
        return json.dumps(value)
    inner = indent + "  "
    entries = (f"{inner}{json.dumps(key)}: {lines(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for path, content in figures(Path(sys.argv[1])).items():
        path.write_text(lines(content) + "\n")
