"""Finding trial folders under a results folder, and listing whatever else lies there."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.scoring.versions import TARGETS

REPORT_NAME = "report.html"
_READ = ("result.json", "config.json", "hparams.json", "eval_measurements.csv")
_TRIAL = re.compile(r"trial_\d", re.IGNORECASE)
_WORKLOAD = re.compile(r"(.+?)(?:_(jax|pytorch))?")
_LAYOUT = "<submission>/<study>/<workload>_<jax|pytorch>/trial_<k>/eval_measurements.csv"


@dataclass(frozen=True)
class Place:
    """Where a trial lies, and what its path says about it."""

    submission: str
    study: str
    workload: str
    framework: str
    folder: Path


@dataclass(frozen=True)
class Skipped:
    """Something that was not scored, and why; `suspect` if it may hold a result."""

    path: Path
    reason: str
    suspect: bool = False


def find_trials(root: Path, skipped: list[Skipped]) -> list[Place]:
    """Return the trials of a folder of submissions, or of a single submission."""
    if not root.is_dir():
        cause = "is a file; unpack it if it is an archive" if root.exists() else "does not exist"
        raise UsageError(f"{root} {cause}. Give the folder that holds {_LAYOUT}.")
    children = _subfolders(root)
    if any(map(_is_workload, children)) or any(
        child.name.lower().startswith("study") and any(map(_is_workload, _subfolders(child)))
        for child in children
    ):
        return _submission(root, skipped)
    return [
        place
        for folder in _subfolders(root, skipped, "a file, not a submission folder")
        for place in _submission(folder, skipped)
    ]


def nothing_to_score(root: Path, skipped: list[Skipped]) -> UsageError:
    """Return the error for a folder without one readable trial."""
    advice = f"Give the folder that holds {_LAYOUT}."
    if deeper := next(root.glob("*/*/*/*/trial_[0-9]*"), None):
        advice = f"Did you mean {deeper.parents[3]}?"
    first = sorted(skipped, key=lambda entry: not entry.suspect)[:5]
    reasons = "".join(f"\n  {entry.path}: {entry.reason}" for entry in first)
    return UsageError(f"Found no trial to score in {root}. {advice}{reasons}")


def _subfolders(folder: Path, skipped: list[Skipped] | None = None, file: str = "") -> list[Path]:
    """Return the visible folders in order; files are listed as skipped if `file` says why."""
    listed = [] if skipped is None else skipped
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if entry.name[0] != ".")
    except OSError as error:
        listed.append(Skipped(folder, f"it cannot be listed: {error.strerror}", suspect=True))
        return []
    files = [name for name, is_dir in entries if file and not is_dir and name != REPORT_NAME]
    listed.extend(Skipped(folder / name, file) for name in files)
    return [folder / name for name, is_dir in entries if is_dir]


def _split(folder: Path) -> tuple[str, str]:
    match = _WORKLOAD.fullmatch(folder.name.lower())
    return (match[1], match[2] or "") if match else (folder.name, "")


def _is_workload(folder: Path) -> bool:
    workload, framework = _split(folder)
    named = bool(framework) or workload in TARGETS
    return named and any(_TRIAL.match(child.name) for child in _subfolders(folder))


def _submission(folder: Path, skipped: list[Skipped]) -> list[Place]:
    name = Path(os.path.abspath(folder)).name  # noqa: PTH100 (a link keeps its own name)
    children = _subfolders(folder, skipped, "a file, not a study folder")
    strays = [child for child in children if _is_workload(child)]
    studies = {
        child.name: _subfolders(child, skipped, "a file, not a workload folder")
        for child in children
        if child not in strays
    }
    if any(_is_workload(child) for members in studies.values() for child in members):
        skipped.extend(Skipped(path, "a workload folder outside a study", True) for path in strays)
    else:
        studies["study_0"] = strays  # The official runner's default layout has no study level.
    if not any(studies.values()):
        skipped.append(Skipped(folder, "no study with a workload folder"))
    places = []
    for study, workloads in studies.items():
        for workload in workloads:
            if _TRIAL.match(workload.name):
                skipped.append(Skipped(workload, "a trial folder outside a workload folder"))
                continue
            # Files beside the trials are the official runner's console logs.
            members = _subfolders(workload)
            trials = [member for member in members if _TRIAL.match(member.name)]
            skipped.extend(
                Skipped(path, "not named trial_<number>") for path in members if path not in trials
            )
            if not trials:
                skipped.append(Skipped(workload, "no trial folder"))
            places += [Place(name, study, *_split(workload), trial) for trial in trials]
    return places


@contextmanager
def local_root(location: str) -> Iterator[Path]:
    """Yield the results as a folder; of a bucket, only what scoring reads is copied."""
    if not storage.is_remote(location):
        yield Path(location)
        return
    with storage.opened(storage.settle(location, "ROOT")) as store:
        try:
            store.pull("", only=_READ)
        except OSError as error:
            raise UsageError(f"Cannot read {location}: {error}. Check the bucket.") from None
        yield store.path
