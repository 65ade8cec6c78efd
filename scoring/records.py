"""One trial as scoring sees it, read from our records or from the official runner's."""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.options.user_files import decode
from algoray.runner.system.files import require_version
from algoray.scoring.layout import Place, Skipped
from algoray.scoring.measurements import Curve, UnreadableError, read_curve
from algoray.scoring.versions import TARGETS, Target

_RESULT_VERSION = 1


@dataclass(eq=False)
class Trial:
    """A trial's first success, if any, and what qualifies it.

    `status` is that of our record, "unfinished" before there is one, "published" for a leaderboard
    figure, and empty for the official runner's logs. `stand_in` names what keeps a time from
    meaning what the benchmark's does: "tiny", "synthetic" or "own target".
    """

    submission: str
    study: str
    workload: str
    framework: str
    folder: Path
    target: Target | None
    time_s: float = math.inf
    steps: float = math.nan
    evaluations: float = math.inf
    budget_s: float | None = None
    status: str = ""
    ruleset: str | None = None
    stand_in: str = ""
    departures: tuple[str, ...] = ()
    has_point: bool = False
    curve: Curve | None = None
    spent_s: dict[str, float] = field(default_factory=dict)
    oddities: tuple[str, ...] = ()

    def hyperparameters(self) -> dict[str, Any]:
        """Return the trial's point, which is empty under self-tuning or if its file is damaged."""
        try:
            return _object(self.folder / "hparams.json") if self.has_point else {}
        except UnreadableError:
            return {}


def read_trial(place: Place, skipped: list[Skipped]) -> Trial | None:
    """Return the trial in a folder, or list the reason why it does not count."""
    path = place.folder
    try:
        files = {name.lower(): name for name in os.listdir(path)}  # noqa: PTH208 (thrice as fast)
        trial = Trial(**vars(place), target=TARGETS.get(place.workload))
        trial.has_point = "hparams.json" in files
        table = files.get("eval_measurements.csv")
        if "result.json" in files:
            path = place.folder / files["result.json"]
            _read_record(trial, path, place.folder / table if table else None)
        elif "config.json" in files and _read_unfinished(trial, path / files["config.json"]):
            pass
        elif table is None:
            skipped.append(Skipped(path, "no eval_measurements.csv"))
            return None
        elif trial.target is None:
            raise UnreadableError(f"{place.workload!r} is not a known workload")
        else:
            path = path / table
            _take_curve(trial, read_curve(path, trial.target.metric), trial.target)
    except (UnreadableError, OSError) as error:
        skipped.append(Skipped(path, str(error), suspect=True))
        return None
    return trial


def _object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(decode(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableError(f"it is not readable JSON: {error}") from None
    if not isinstance(content, dict):
        raise UnreadableError("it is not a JSON object")
    return content


def _take_curve(trial: Trial, curve: Curve, target: Target) -> None:
    trial.curve, trial.oddities = curve, curve.oddities
    trial.spent_s = {
        "training": float(curve.clock_s.max()),
        "evaluation": curve.eval_s,
        "logging": curve.logging_s,
    }
    compare = np.greater_equal if target.higher_is_better else np.less_equal
    reached = compare(curve.values, target.value)
    if reached.any():
        row = int(reached.argmax())
        trial.time_s, trial.steps = float(curve.clock_s[row]), float(curve.steps[row])
        trial.evaluations = row + 1


def _take_config(trial: Trial, config: dict[str, Any]) -> None:
    trial.ruleset = config["ruleset"] if config.get("ruleset") in ("external", "self") else None
    changes = ["tiny"] * (config.get("size") == "tiny")
    changes += ["synthetic"] * bool(config.get("synthetic"))
    if not changes and trial.target != TARGETS.get(trial.workload, trial.target):
        changes = ["own target"]
    trial.stand_in = ", ".join(changes)


def _read_unfinished(trial: Trial, path: Path) -> bool:
    """Mark a trial of ours that has no result yet; False if the file is somebody else's."""
    try:
        content = _object(path)
    except UnreadableError:
        return False
    config = inner if isinstance(inner := content.get("config"), dict) else content
    if "format_version" not in content and not {"ruleset", "workload"} & config.keys():
        return False
    trial.status = "unfinished"
    _take_config(trial, config)
    trial.target = None  # Only a result states the target that was really applied.
    return True


def _read_record(trial: Trial, path: Path, table: Path | None) -> None:
    record = _object(path)
    if "format_version" not in record:
        raise UnreadableError("it has no format_version, so it is not algoray's; move it away")
    require_version(record["format_version"], _RESULT_VERSION, path)
    try:
        trial.status = str(record["status"])
        if given := record.get("target"):
            metric = str(given["metric"]).removeprefix("validation/")
            trial.target = Target(metric, float(given["value"]), bool(given["higher_is_better"]))
            # The ImageNet targets are one minus an error rate, which can move the last bit.
            known = TARGETS.get(trial.workload)
            if known and known.metric == metric and math.isclose(known.value, given["value"]):
                trial.target = known
        trial.budget_s = float(record.get("budget_s") or 0) or None
        trial.departures = tuple(map(str, record.get("departures") or ()))
        _take_config(trial, dict(record.get("config") or {}))
        if trial.stand_in and not given:
            trial.target = None
        stated_s, stated_steps = (
            float(default if record.get(key) is None else record[key])
            for key, default in (("time_to_target_s", math.inf), ("steps_to_target", math.nan))
        )
        clock_s, wait_s, eval_s, logging_s = (
            float(record.get(f"{part}_s") or 0)
            for part in ("submission_time", "data_wait", "eval_time", "logging_time")
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableError(f"it is not a whole result ({error!r}); restore it") from None
    if table and trial.target:
        try:
            _take_curve(trial, read_curve(table, trial.target.metric), trial.target)
        except UnreadableError as error:
            if trial.status == "reached":
                trial.oddities = (f"its time is from result.json, not {table.name}, as {error}",)
    if trial.status == "pruned":
        trial.time_s, trial.steps, trial.evaluations = math.inf, math.nan, math.inf
    elif trial.curve is None:
        trial.time_s, trial.steps = stated_s, stated_steps
    elif not math.isclose(trial.time_s, stated_s, rel_tol=1e-6):
        trial.oddities += (
            f"result.json gives a time of {stated_s:g} s and the measurements "
            f"{trial.time_s:g} s, which is the one used",
        )
    trial.spent_s = {
        "training": max(clock_s - wait_s, 0.0),
        "waiting for data": wait_s,
        "evaluation": eval_s,
        "logging": logging_s,
    }
