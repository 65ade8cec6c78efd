"""Reading one trial's folder: our records, or the official runner's."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoray.runner.checkpoint.checkpoints import saved_progress
from algoray.runner.progress import Progress
from algoray.runner.records.conditions import (
    UNTRAINED,
    Conditions,
    Length,
    Task,
    is_untrained,
    standing_of,
)
from algoray.runner.records.liveness import STATUS, read_status
from algoray.runner.records.result import FORMAT_VERSION, RESULT, Result
from algoray.runner.system.files import require_version
from algoray.runner.system.storage import Store
from algoray.scoring.read.csv_files import Table
from algoray.scoring.read.errors import UnreadableError
from algoray.scoring.read.json_files import read_object
from algoray.scoring.read.layout import EVALUATIONS, FLAGS, Place, Skipped
from algoray.scoring.read.measurements import BATCHES, Curve, Spent, curve_of, metric_column
from algoray.scoring.read.trial import Trial
from algoray.scoring.versions import target_of

_CONFIG = "config.json"


@dataclass
class Opened:
    """A trial whose records have been read, and the file of its evaluations, which has not."""

    trial: Trial
    evaluations: Path | None


def open_trial(place: Place, skipped: list[Skipped]) -> Opened | None:
    """Read a trial's records, or list the reason why it does not count."""
    folder = path = place.folder
    try:
        files = {name.lower(): name for name in os.listdir(path)}  # noqa: PTH208 (thrice as fast)
        status = read_status(Store(folder)) if STATUS in files else None
        if RESULT in files:
            path = folder / files[RESULT]
            trial = _of_stored_result(place, path)
        elif (start := _start(folder, files)) or status:
            path = folder / _CONFIG
            trial = _of_start(place, start)
        elif EVALUATIONS not in files:
            skipped.append(Skipped(folder, f"no {EVALUATIONS}"))
            return None
        else:
            trial = _of_official_runner(place, files)
    except (UnreadableError, OSError) as error:
        skipped.append(Skipped(path, str(error), suspect=True))
        return None
    except (KeyError, TypeError, ValueError) as error:
        problem = " ".join(str(error).split()[:16])
        skipped.append(Skipped(path, f"it is not a whole record ({problem}); restore it", True))
        return None
    trial.has_point = "hparams.json" in files
    trial.has_checkpoints = any(name.startswith("checkpoint_") for name in files)
    trial.live = status if status and status.live else None
    # A command removes its status a moment after it has written the result.
    if trial.live and trial.status in ("unfinished", "failed", "pruned"):
        trial.status = "running"
    return Opened(trial, folder / files[EVALUATIONS] if EVALUATIONS in files else None)


def _of_official_runner(place: Place, files: dict[str, str]) -> Trial:
    if (target := target_of(place.workload)) is None:
        raise UnreadableError(f"{place.workload!r} is not a known workload")
    flags = _readable(place.folder / files[FLAGS]) if FLAGS in files else {}
    max_steps = flags.get("max_global_steps")
    length = Length(max_steps=max_steps if type(max_steps) is int else None)
    return Trial(**vars(place), conditions=Conditions(Task(place.workload, target), length))


def _readable(path: Path) -> dict[str, Any]:
    try:
        return read_object(path)
    except UnreadableError:
        return {}


def _start(folder: Path, files: dict[str, str]) -> dict[str, Any]:
    """Return our record of a trial's start; nothing if the file is somebody else's."""
    content = _readable(folder / files[_CONFIG]) if _CONFIG in files else {}
    config = inner if isinstance(inner := content.get("config"), dict) else content
    ours = "format_version" in content or {"ruleset", "workload"} & config.keys()
    return content | {"config": config} if ours else {}


def _as_result(place: Place, content: dict[str, Any]) -> Result:
    """Return a record as a result; what scoring can do without may be missing from it."""
    unknown = {"ended_by": "", "target": {}, "budget_s": 0.0, "config": {}, "versions": {}}
    known = {name: value for name, value in content.items() if value is not None}
    # The folder's names count, since users rename and move folders.
    names = {"workload": place.workload, "framework": place.framework, "folder": str(place.folder)}
    names["submission"] = place.submission
    return Result.model_validate(unknown | {"submission_sha256": ""} | known | names)


def _of_stored_result(place: Place, path: Path) -> Trial:
    content = read_object(path)
    if "format_version" not in content:
        raise UnreadableError("it has no format_version, so it is not algoray's; move it away")
    require_version(content["format_version"], FORMAT_VERSION, path)
    return of_result(place, _as_result(place, content))


def _of_start(place: Place, start: dict[str, Any]) -> Trial:
    content = {"format_version": FORMAT_VERSION} | start | {"status": "failed"}
    if not start.get("conditions"):
        # Older starts do not say what data was opened, but their checkpoints do.
        content["departures"] = _saved_progress(place.folder).departures
    trial = of_result(place, _as_result(place, content))
    trial.status = "unfinished"
    trial.opened = bool(start.get("conditions") or content["departures"])
    return trial


def _saved_progress(folder: Path) -> Progress:
    return saved_progress(Store(folder))


def of_result(place: Place, result: Result) -> Trial:
    """Return the trial of one of our results, as yet without its evaluations."""
    conditions = result.conditions
    task, own = conditions.task, target_of(place.workload)
    target = task.target
    if target is None:
        as_defined = (task.size, task.data, result.config.get("target")) == ("full", "own", None)
        target = own if as_defined else None
    elif own and own.metric == target.metric and math.isclose(own.value, target.value):
        target = own  # The ImageNet targets are one minus an error rate, which can move a bit.
    if (task.workload, task.target) != (place.workload, target):
        conditions = replace(conditions, task=replace(task, workload=place.workload, target=target))
    return Trial(
        **vars(place),
        conditions=conditions,
        status=result.status,
        record=result,
        opened=result.status not in ("failed", "pruned") or bool(result.steps or result.metrics),
        batch_size=result.batch_size or result.config.get("batch_size"),
        budget_s=result.budget_s or None,
    )


def complete(trial: Trial, table: Table | UnreadableError | None) -> None:
    """Give a trial its evaluations and its standing; an official one must have evaluations."""
    flaw = table if isinstance(table, UnreadableError) else None
    if isinstance(table, Table) and trial.target:
        try:
            per_step = _batches_per_step(trial, table)
            _take_curve(trial, curve_of(table, trial.target.metric, per_step))
        except UnreadableError as error:
            flaw = error
    if trial.record is None and flaw:
        raise flaw
    if trial.record and trial.status in ("unfinished", "running") and not trial.ended_by:
        trial.oddities = ()  # The file may be in the middle of being written.
    elif trial.record:
        _take_result(trial, trial.record, flaw)
    _take_standing(trial)


def _batches_per_step(trial: Trial, table: Table) -> float:
    """Return the batches in a step of a trial whose rows do not count them; NaN if unknown."""
    result = trial.record
    if result is None or (BATCHES in table.columns and table.filled(BATCHES).all()):
        return 1.0
    # The step of those releases drew one batch. A built-in algorithm's digest is its hash's start.
    digests = result.submission_digests
    if ":optimizer" in digests or digests == {"": result.submission_sha256[:16]}:
        return 1.0
    saved = _saved_progress(trial.folder) if trial.has_checkpoints else None
    if not saved or not saved.step:
        trial.draws_assumed = True
        return 1.0
    if saved.batches_drawn == saved.step or saved.step == result.steps_to_target:
        return saved.batches_drawn / saved.step
    return math.nan


def _take_curve(trial: Trial, curve: Curve) -> None:
    target, values = trial.target, curve.values
    assert target, "a curve is of the target's metric"
    trial.curve, trial.oddities = curve, curve.oddities
    trial.ran = curve.spent(int(curve.clock_s.argmax()))
    trial.spent_s = {
        "training": trial.ran.seconds,
        "evaluation": curve.eval_s,
        "logging": curve.logging_s,
    }
    reached = values >= target.value if target.higher_is_better else values <= target.value
    if not reached[row := int(reached.argmax())]:
        return
    trial.hit, trial.evaluations = curve.spent(row), row + 1
    if row:
        trial.before = curve.spent(row - 1)
    # Losing digits lowers a number. Our own trials have other records that say more.
    unsure = curve.table.unended == metric_column(target.metric) and row == len(values) - 1
    if unsure and not target.higher_is_better and trial.record is None:
        trial.oddities += (
            f"line {curve.table.lines[-1]} has no line end, so the {values[row]:g} that meets "
            "the target may be cut short; if it is whole, end the line",
        )


def _take_result(trial: Trial, result: Result, flaw: UnreadableError | None) -> None:
    stated_s = math.inf if result.time_to_target_s is None else result.time_to_target_s
    if stated_s == math.inf and result.status in ("pruned", "diverged"):
        # Such a row was lost to a restart, or comes with a loss that is not a number.
        trial.hit, trial.evaluations = None, math.inf
    elif trial.curve is None and stated_s < math.inf:
        steps = result.steps_to_target or math.nan
        examples = result.examples_to_target
        batches = examples / trial.batch_size if examples and trial.batch_size else steps
        trial.hit, trial.draws_assumed = Spent(stated_s, steps, batches), not examples
        if flaw:
            trial.oddities = (f"its time is from result.json, not {EVALUATIONS}, as {flaw}",)
    elif not math.isclose(trial.time_s, stated_s, rel_tol=1e-6) and result.status != "failed":
        trial.oddities += (
            f"result.json gives a time of {stated_s:g} s and the measurements "
            f"{trial.time_s:g} s, which is the one used",
        )
    steps = result.steps or trial.ran.steps
    per_step = trial.ran.batches / trial.ran.steps if trial.ran.steps else 1.0
    trial.ran = Spent(result.submission_time_s, float(steps), steps * per_step)
    raw_s = result.raw_submission_time_s or result.submission_time_s
    trial.spent_s = {
        "training": max(raw_s - result.data_wait_s, 0.0),
        "waiting for data": result.data_wait_s,
        "evaluation": result.eval_time_s,
        "logging": result.logging_time_s,
    }


def _take_standing(trial: Trial) -> None:
    length, ended_by = trial.conditions.length, trial.ended_by
    if not ended_by and not trial.hit and length.max_steps and trial.status in ("", "missed"):
        # The official runner's logs do not say why they end.
        ended_by = "max_steps"
    batches = trial.hit.batches if trial.hit else None
    evaluates = trial.config.get("eval_splits") != "none"
    trial.standing, trial.void_reason = standing_of(
        trial.status, ended_by, length, batches, evaluates
    )
    if is_untrained(batches):
        trial.hit, trial.evaluations, trial.void_reason = None, math.inf, UNTRAINED
