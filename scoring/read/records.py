"""Reading one trial's folder: our records, or the official runner's."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from algoray.runner.records.liveness import STATUS, read_status
from algoray.runner.records.result import FORMAT_VERSION, RESULT
from algoray.runner.system.files import require_version
from algoray.runner.system.storage import Store
from algoray.scoring.read.csv_files import UnreadableError
from algoray.scoring.read.json_files import read_object
from algoray.scoring.read.layout import EVALUATIONS, Place, Skipped
from algoray.scoring.read.measurements import Curve, metric_column, read_curve
from algoray.scoring.read.trial import Conditions, Trial
from algoray.scoring.rules import trial_time_s
from algoray.scoring.versions import TARGETS, Target

CurveReader = Callable[[Path, str], Curve]


def read_trial(
    place: Place, skipped: list[Skipped], read: CurveReader = read_curve
) -> Trial | None:
    """Return the trial in a folder, or list the reason why it does not count."""
    path = place.folder
    try:
        files = {name.lower(): name for name in os.listdir(path)}  # noqa: PTH208 (thrice as fast)
        trial = Trial(**vars(place), target=TARGETS.get(place.workload))
        trial.has_point = "hparams.json" in files
        table = path / files[EVALUATIONS] if EVALUATIONS in files else None
        status = read_status(Store(path)) if STATUS in files else None
        trial.live = status if status and status.live else None
        if RESULT in files:
            path = path / files[RESULT]
            _take_result(trial, path, table, read)
        elif (start := _start(path / files.get("config.json", ""), files)) or status:
            path = path / "config.json"
            _take_start(trial, start, table, read)
        elif table is None:
            skipped.append(Skipped(path, f"no {EVALUATIONS}"))
            return None
        elif trial.target is None:
            raise UnreadableError(f"{place.workload!r} is not a known workload")
        else:
            path = table
            _take_curve(trial, read(table, trial.target.metric), trial.target)
    except (UnreadableError, OSError) as error:
        skipped.append(Skipped(path, str(error), suspect=True))
        return None
    except (KeyError, TypeError, ValueError) as error:
        skipped.append(Skipped(path, f"it is not a whole record ({error!r}); restore it", True))
        return None
    # A command removes its status a moment after it has written the result.
    if trial.live and trial.status in ("unfinished", "failed", "pruned"):
        trial.status = "running"
    return trial


def _take_curve(trial: Trial, curve: Curve, target: Target) -> None:
    trial.curve, trial.oddities = curve, curve.oddities
    trial.ran = float(curve.clock_s.max()), float(curve.steps[-1])
    trial.spent_s = {
        "training": trial.ran[0],
        "evaluation": curve.eval_s,
        "logging": curve.logging_s,
    }
    values = curve.values
    reached = values >= target.value if target.higher_is_better else values <= target.value
    if reached[row := int(reached.argmax())]:
        trial.time_s, trial.steps = float(curve.clock_s[row]), float(curve.steps[row])
        trial.evaluations = row + 1
        # Losing digits lowers a number. Our own trials have other records that say more.
        unsure = curve.table.unended == metric_column(target.metric) and row == len(values) - 1
        if unsure and not target.higher_is_better and not trial.status:
            trial.oddities += (
                f"line {curve.table.lines[-1]} has no line end, so the {values[row]:g} that meets "
                "the target may be cut short; if it is whole, end the line",
            )
        if row:
            trial.before = float(curve.clock_s[row - 1]), float(curve.steps[row - 1])


def _take_settings(trial: Trial, record: dict[str, Any]) -> None:
    """Take what a result and the record of a start have in common."""
    config = trial.config = dict(record.get("config") or {})
    trial.ruleset = config["ruleset"] if config.get("ruleset") in ("external", "self") else None
    trial.budget_s = float(record.get("budget_s") or 0) or None
    trial.batch_size = int(record.get("batch_size") or config.get("batch_size") or 0) or None
    trial.departures = tuple(map(str, record.get("departures") or ()))
    changes = ["tiny"] * (config.get("size") == "tiny")
    changes += ["synthetic"] * bool(config.get("synthetic"))
    known = trial.target
    if given := record.get("target"):
        metric = str(given["metric"]).removeprefix("validation/")
        trial.target = Target(metric, float(given["value"]), bool(given["higher_is_better"]))
        # The ImageNet targets are one minus an error rate, which can move the last bit.
        if known and known.metric == metric and math.isclose(known.value, trial.target.value):
            trial.target = known
    elif changes or config.get("target") is not None:
        trial.target = None
    trial.stand_in = ", ".join(changes or ["own target"] * bool(known and trial.target != known))
    if config:
        trial.conditions = _conditions(record, config, trial.departures)


def _counted(devices: Iterable[object]) -> str:
    return ", ".join(f"{n} x {name}" for name, n in sorted(Counter(map(str, devices)).items()))


def _conditions(
    record: dict[str, Any], config: dict[str, Any], departures: tuple[str, ...]
) -> Conditions:
    hardware = dict(record.get("hardware") or {})
    names = hardware.get("devices") or ()
    devices = _counted(names)
    if (nodes := int(hardware.get("nodes") or 1)) > 1:
        devices += f" on {nodes} nodes"
    if earlier := hardware.get("earlier_devices"):
        devices += f" after {' and '.join(map(_counted, earlier))}"
    code = str(record.get("submission_sha256") or "")
    version, asked = int(record.get("format_version") or 1), config.get("time_scale")
    return Conditions(
        clock="benchmark" if asked or record.get("time_scale") else "raw",
        time_scale=float(record.get("time_scale") or 0) or None,
        scale_by_hand=asked not in (None, "auto"),
        devices=devices,
        # Nodes with the same GPUs often differ in their processors, which matter little there.
        processor=str(hardware.get("processor") or "") if set(names) == {"cpu"} else "",
        shared_card=any(departure.startswith("shared_gpu:") for departure in departures),
        faults=str(config.get("official_faults") or ("fix" if version == 1 else "keep")),
        code=code,
        # Without digests, hashes compare only within one version of the format.
        digests=tuple(dict(record.get("submission_digests") or {f":{version}": code}).items()),
        record_version=version,
    )


def _start(path: Path, files: dict[str, str]) -> dict[str, Any]:
    """Return our record of a trial's start; nothing if the file is somebody else's."""
    try:
        content = read_object(path) if "config.json" in files else {}
    except UnreadableError:
        return {}
    config = inner if isinstance(inner := content.get("config"), dict) else content
    ours = "format_version" in content or {"ruleset", "workload"} & config.keys()
    return content | {"config": config} if ours else {}


def _take_start(trial: Trial, start: dict[str, Any], table: Path | None, read: CurveReader) -> None:
    trial.status = "unfinished"
    _take_settings(trial, start)
    if table and trial.target:
        try:
            _take_curve(trial, read(table, trial.target.metric), trial.target)
        except UnreadableError:
            return  # It may be in the middle of being written.
        trial.oddities = ()


def _take_result(trial: Trial, path: Path, table: Path | None, read: CurveReader) -> None:
    record = read_object(path)
    if "format_version" not in record:
        raise UnreadableError("it has no format_version, so it is not algoray's; move it away")
    require_version(record["format_version"], FORMAT_VERSION, path)
    trial.status, trial.ended_by = str(record["status"]), str(record.get("ended_by") or "")
    _take_settings(trial, record)
    hit_s, hit_steps = record.get("time_to_target_s"), record.get("steps_to_target")
    stated_s = trial_time_s(None if hit_s is None else float(hit_s))
    clock_s, wait_s, eval_s, logging_s = (
        float(record.get(f"{part}_s") or 0)
        for part in ("submission_time", "data_wait", "eval_time", "logging_time")
    )
    if table and trial.target:
        try:
            _take_curve(trial, read(table, trial.target.metric), trial.target)
        except UnreadableError as error:
            if stated_s < math.inf:
                trial.oddities = (f"its time is from result.json, not {table.name}, as {error}",)
    if stated_s == math.inf and trial.status in ("pruned", "diverged"):
        # Such a row was lost to a restart, or comes with a loss that is not a number.
        trial.time_s, trial.steps, trial.evaluations = math.inf, math.nan, math.inf
    elif trial.curve is None:
        trial.time_s, trial.steps = stated_s, math.nan if hit_steps is None else float(hit_steps)
    elif not math.isclose(trial.time_s, stated_s, rel_tol=1e-6) and trial.status != "failed":
        trial.oddities += (
            f"result.json gives a time of {stated_s:g} s and the measurements "
            f"{trial.time_s:g} s, which is the one used",
        )
    trial.ran = clock_s, float(record.get("steps") or trial.ran[1])
    raw_s = float(record.get("raw_submission_time_s") or clock_s)
    trial.spent_s = {
        "training": max(raw_s - wait_s, 0.0),
        "waiting for data": wait_s,
        "evaluation": eval_s,
        "logging": logging_s,
    }
