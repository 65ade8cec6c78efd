"""The published version 1.0 results, as trials that can be scored beside a user's."""

import functools
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.errors import UsageError, unknown
from algoray.runner.records.conditions import Conditions, Task
from algoray.scoring.rank.group import Group
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.read.measurements import Spent
from algoray.scoring.read.trial import Trial
from algoray.scoring.versions import VERSIONS, Measure, target_of

FIGURES = Path(__file__).with_name("leaderboard.json")
CURVES = Path(__file__).with_name("published_curves.json")
_SUFFIX = " (published)"

# The logs lack batch sizes, so these are from the submissions' sources.
_STANDARD_BATCH_SIZES = {
    "criteo1tb": 262_144,
    "fastmri": 32,
    "finewebedu_lm": 64,
    "imagenet_resnet": 1024,
    "imagenet_vit": 1024,
    "librispeech_conformer": 256,
    "librispeech_deepspeech": 256,
    "ogbg": 512,
    "wmt": 128,
}
_SCHEDULE_FREE_PYTORCH = {
    "fastmri": 16,
    "librispeech_conformer": 224,
    "librispeech_deepspeech": 128,
}
_SCHEDULE_FREE_JAX = {"librispeech_deepspeech": 128, "finewebedu_lm": 32}
_OWN_BATCH_SIZES = {
    "schedule_free_adamw": _SCHEDULE_FREE_PYTORCH,
    "schedule_free_adamw_v2": _SCHEDULE_FREE_PYTORCH,
    "schedule_free_adamw_jax": _SCHEDULE_FREE_JAX,
    "schedule_free_adamw_jax_v2": _SCHEDULE_FREE_JAX,
}
_UNKNOWN_BATCH_SIZES = ("ademamix", "lion")

_SLOW_SPEECH = (
    "JAX ran LibriSpeech at 2.7 to 4.5 times the official step time, so those seconds and misses "
    "describe the machine"
)
_LOW_IMAGENET = (
    "PyTorch ran ImageNet at 2.2 to 2.7 times the official step time and its validation figures "
    "are too low, so neither seconds nor steps hold"
)
_UNEVEN = "the step time differs by over 1.25 times between the submission's own studies"


@functools.cache
def _published() -> Any:
    return json.loads(FIGURES.read_text(encoding="utf-8"))


def published_names() -> list[str]:
    return list(_published()["submissions"])


@functools.cache
def _curves() -> Any:
    return json.loads(CURVES.read_text(encoding="utf-8"))["submissions"]


def step_s(trial: Trial) -> float:
    """Return the seconds that a step took in a published trial's submission and workload."""
    entry = _published()["submissions"][trial.submission.removesuffix(_SUFFIX)]
    return float(entry["step_s"][trial.workload])


def curve(submission: str, workload: str, by: Measure) -> tuple[Floats, Floats] | None:
    """Return some evaluations of a published submission's median trial: costs, then values."""
    name = submission.removesuffix(_SUFFIX)
    if (rows := _curves()[name].get(workload)) is None:
        return None
    seconds, steps, values = np.array(rows, float).T
    examples = steps * (_batch_size(name, workload) or math.nan)
    return {"seconds": seconds, "steps": steps, "examples": examples}[by], values


def _batch_size(submission: str, workload: str) -> int | None:
    if submission in _UNKNOWN_BATCH_SIZES or submission not in _published()["submissions"]:
        return None
    return (_STANDARD_BATCH_SIZES | _OWN_BATCH_SIZES.get(submission, {})).get(workload)


def fill_batch_sizes(group: Group) -> list[str]:
    """Give the published submissions' own logs their batch sizes; return those submissions."""
    filled = set()
    for trial in group.trials if (group.version.name, group.ruleset) == ("1.0", "self") else ():
        if not trial.status and (size := _batch_size(trial.submission, trial.workload)):
            trial.batch_size = size
            filled.add(trial.submission)
    return sorted(filled)


def unsound(trials: Collection[Trial], by: Measure) -> str | None:
    """Return why a published submission's result on one workload cannot be trusted, if so."""
    first = next(iter(trials))
    if first.status != "published":
        return None
    if first.framework == "pytorch" and first.workload.startswith("imagenet"):
        return _LOW_IMAGENET
    timed = by == "seconds" or not all(trial.reached for trial in trials)
    if timed and first.framework == "jax" and first.workload.startswith("librispeech"):
        return _SLOW_SPEECH
    uneven = _published()["submissions"][first.submission.removesuffix(_SUFFIX)]["uneven"]
    return _UNEVEN if by == "seconds" and first.workload in uneven else None


def _trial(name: str, workload: str, success: list[float] | None, study: str, taken: bool) -> Trial:
    budget_s = VERSIONS["1.0"].budget_s(workload, "self")
    trial = Trial(
        submission=name + _SUFFIX if taken else name,
        study=study,
        workload=workload,
        framework=_published()["submissions"][name]["framework"],
        folder=FIGURES,
        conditions=Conditions(Task(workload, target_of(workload))),
        batch_size=_batch_size(name, workload),
        budget_s=budget_s,
        status="published",
    )
    if success:
        seconds, steps, before_s, before_steps = success
        trial.hit = Spent(seconds, steps, steps)
        trial.before = Spent(before_s, before_steps, before_steps)
    else:
        trial.ran = Spent(seconds=budget_s or 0.0)
    return trial


def add_published(group: Group, only: Collection[str] = ()) -> None:
    """Add these published submissions, or all, to a group, with the notes that go with them."""
    if group.version.name != "1.0":
        raise UsageError(
            f"The shipped leaderboard is of version 1.0, and version {group.version.name} used "
            "other hardware and budgets. Leave out --against, or give --benchmark 1.0."
        )
    taken = {trial.submission for trial in group.trials}
    for name, entry in _published()["submissions"].items():
        for workload, studies in entry["studies"].items() if not only or name in only else ():
            group.trials += [
                _trial(name, workload, success, f"study_{number}", name in taken)
                for number, success in enumerate(studies)
                if workload in group.scored
            ]
    group.notes.append(
        f"The published times are from the official runner on {group.version.hardware}. Times "
        "from another runner or other hardware are not strictly comparable with them, even in "
        "benchmark seconds; examples depend on neither."
    )
    if group.ruleset != "self":
        group.notes.append(
            "The published times are self-tuning and these runs are external tuning. "
            "The benchmark ranks the two apart, so this ranking is only a guide."
        )
    group.notes.append(f"Published times: {_published()['credit']}")


def published_group(workloads: Collection[str] = (), only: Collection[str] = ()) -> Group:
    """Return these published submissions by themselves, on these workloads; by default all."""
    version = VERSIONS["1.0"]
    if strange := next((name for name in workloads if name not in version.workloads), None):
        raise unknown("scored workload", strange, version.workloads)
    if strange := next((name for name in only if name not in published_names()), None):
        raise unknown("published submission", strange, published_names())
    scored = tuple(name for name in version.workloads if not workloads or name in workloads)
    group = Group(Path(), version, "self", [], {}, scored, (), False, {}, [], [], [])
    add_published(group, only)
    return group
