"""Handing in: submissions and their logs, in the layout of the official submissions repository."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import require_writable, strict_json
from algoray.scoring.options import ScoreOptions
from algoray.scoring.rank import caveats
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.read.layout import RECORDS, local_root, printable
from algoray.scoring.read.trial import Trial
from algoray.scoring.show import official_logs
from algoray.scoring.wording import some
from algoray.trials.export_code import write_code

_SPACE = "tuning_search_space.json"


@dataclass(frozen=True)
class Export:
    """What was written, and what a reader must be told about it."""

    logs: Path
    trials: int
    code: list[Path]
    warnings: list[str]


def export(root: str, out: Path, options: ScoreOptions) -> Export:
    """Write the results' submissions and logs into a new or empty folder."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Give --out a new one.")
    with local_root(root, (*RECORDS, *official_logs.COPIED)) as folder:
        if out.resolve().is_relative_to(folder.resolve()):
            raise UsageError(
                f"{out} would be taken for a submission. Give --out a folder outside {root}."
            )
        board = score_folder(folder, **options.model_dump())
        group, members = board.group, official_logs.by_submission(board)
        warnings = [*group.warnings, *caveats.about_files(group), *board.reasons]
        warnings += caveats.about_conditions(group)
        exported = {trial.workload for trials in members.values() for trial in trials}
        if others := sorted({trial.workload for trial in group.trials} - exported):
            warnings.append(
                "Left out what the official scorer does not score or does not know: "
                f"{some(others)}."
            )
        if not members:
            raise UsageError(f"No trial in {root} has a result to hand in. {' '.join(warnings)}")
        if not any(
            official_logs.is_whole(trial) for trials in members.values() for trial in trials
        ):
            raise UsageError(f"No trial in {root} has a whole log yet. Carry on with --resume.")
        require_writable(out, "--out")
        kind = f"{group.ruleset}_tuning"
        count, code = 0, []
        try:
            for name, studies in members.items():
                count += official_logs.write_logs(studies, out / "logs" / kind / name)
                warnings += official_logs.still_to_do(group, name, studies)
                trials = list(studies)
                given = next(
                    (t.config["submission"] for t in trials if t.config.get("submission")), ""
                )
                there = out / "submissions" / kind / name
                warnings += write_code(name, given, _locations(root, folder, trials), there, out)
                if there.exists():
                    code.append(there)
                    space = group.search_spaces.get(trials[0].name.partition("/")[0])
                    if space:
                        warnings += _write_space(name, space, trials, there / _SPACE)
            official_logs.write_notes(warnings, out)
        except OSError as error:
            raise UsageError(
                f"Could not export to {out}: {error}. Remove it and try again."
            ) from None
    return Export(out / "logs" / kind, count, code, list(map(printable, warnings)))


def _locations(root: str, folder: Path, trials: list[Trial]) -> Iterator[str]:
    """Yield where the trials are stored, those that ran first; `folder` may be a bucket's copy."""
    for trial in sorted(trials, key=lambda trial: trial.curve is None):
        if storage.is_remote(root):
            yield storage.join(
                storage.resolve(root, "ROOT"), *trial.folder.relative_to(folder).parts
            )
        else:
            yield str(trial.folder)


def _write_space(name: str, stored: dict[str, Any], trials: list[Trial], path: Path) -> list[str]:
    """Write a sweep's search space, and warn of trials that it could not have given."""
    points = {trial.name: trial.hyperparameters() for trial in trials if trial.has_point}
    space = _official_space(stored, next(iter(points.values()), {}))
    path.write_text(strict_json(space))
    outside = [trial for trial, point in points.items() if not _holds(space, point)]
    return [
        f"{name}'s {_SPACE} does not hold the hyperparameters of {some(outside)}. The "
        "rules allow one search space for all workloads."
    ] * bool(outside)


def _holds(space: Any, point: dict[str, Any]) -> bool:
    if isinstance(space, list):
        return point in space
    return point.keys() == space.keys() and all(
        point[name] in entry["feasible_points"]
        if "feasible_points" in entry
        else isinstance(point[name], int | float) and entry["min"] <= point[name] <= entry["max"]
        for name, entry in space.items()
    )


def _official_space(stored: dict[str, Any], point: dict[str, Any]) -> Any:
    """Return a sweep's space in the official form, with what `--set` added to its points."""
    if "points" in stored:
        return stored["points"]
    added = {name: {"values": [v]} for name, v in point.items() if name not in stored["by_name"]}
    return {
        name: {"feasible_points": entry["values"]}
        if "values" in entry
        else {"min": entry["low"], "max": entry["high"], "scaling": entry["scaling"]}
        for name, entry in (stored["by_name"] | added).items()
    }
