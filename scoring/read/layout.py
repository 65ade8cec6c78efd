"""Finding trial folders under a results folder, and listing whatever else lies there."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.scoring.versions import target_of

REPORT_NAME = "report.html"
EVALUATIONS = "eval_measurements.csv"
EVERYTHING = "measurements.csv"
FLAGS = "flags_0.json"
RECORDS = (
    *("result.json", "config.json", "hparams.json", ".status.json", "sweep.json"),
    *(FLAGS, EVALUATIONS),
)
_SWEEP = ".sweep/sweep.json"
_TRIAL = re.compile(r"trial_\d", re.IGNORECASE)
_WORKLOAD = re.compile(r"(.+?)(?:_(jax|pytorch))?")
_LAYOUT = f"<submission>/<study>/<workload>_<jax|pytorch>/trial_<k>/{EVALUATIONS}"


class NothingFoundError(UsageError):
    """A folder holds no readable trial, perhaps only as yet."""


def printable(text: object) -> str:
    r"""Return text that can be written as UTF-8, though it holds a file name that is not.

    >>> print(printable("caf\udce9"))
    caf\xe9
    """
    return str(text).encode(errors="backslashreplace").decode().replace("\\udc", "\\x")


@dataclass(frozen=True)
class Place:
    """Where a trial lies, and what its path says about it."""

    submission: str
    study: str
    workload: str
    framework: str
    folder: Path
    name: str

    @classmethod
    def of(cls, submission: str, study: str, folder: Path) -> "Place":
        """Return the place of something in a workload's folder, named by its usual path."""
        *_, workload, own = folder.parts
        name = printable(f"{submission}/{study}/{workload}/{own}")
        return cls(printable(submission), printable(study), *_split(workload), folder, name)


@dataclass(frozen=True)
class Skipped:
    """Something that was not scored, and why; `suspect` if it may hold a result."""

    path: Path
    reason: str
    suspect: bool = False


@dataclass
class Listing:
    """What a results folder holds; the `folder` of each of `sweeps` is that sweep's record."""

    root: Path
    trials: list[Place] = field(default_factory=list)
    sweeps: list[Place] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def list_results(root: Path) -> Listing:
    """List a folder of submissions, a single submission or a single trial."""
    if not root.is_dir():
        cause = "is a file; unpack it if it is an archive" if root.exists() else "does not exist"
        raise UsageError(f"{root} {cause}. Give the folder that holds {_LAYOUT}.")
    listing, children = Listing(root), _subfolders(root)
    whole = Path(os.path.abspath(root))  # noqa: PTH100 (a link keeps its own name)
    if _TRIAL.match(whole.name) and len(whole.parts) > 3 and _is_workload(whole.parent):
        listing.trials.append(Place.of(whole.parts[-4], whole.parts[-3], whole))
    elif any(map(_is_workload, children)) or any(
        child.name.lower().startswith("study") and any(map(_is_workload, _subfolders(child)))
        for child in children
    ):
        _list_submission(root, whole.name, listing)
    else:
        for folder in _subfolders(root, listing.skipped, "a file, not a submission folder"):
            _list_submission(folder, folder.name, listing)
    return listing


def nothing_found(root: Path, skipped: list[Skipped]) -> UsageError:
    """Return the error for a folder without one readable trial."""
    advice = f"Give the folder that holds {_LAYOUT}."
    if deeper := next(root.glob("*/*/*/*/trial_[0-9]*"), None):
        advice = f"Did you mean {deeper.parents[3]}?"
    first = sorted(skipped, key=lambda entry: not entry.suspect)[:5]
    reasons = "".join(f"\n  {entry.path}: {entry.reason}" for entry in first)
    return NothingFoundError(printable(f"Found no trial in {root}. {advice}{reasons}"))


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


def _split(name: str) -> tuple[str, str]:
    match = _WORKLOAD.fullmatch(name.lower())
    return (printable(match[1]), match[2] or "") if match else (printable(name), "")


def _is_swept(folder: Path) -> bool:
    return os.path.exists(folder / _SWEEP)  # noqa: PTH110 (false, too, where access is denied)


def _is_workload(folder: Path) -> bool:
    workload, framework = _split(folder.name)
    named = bool(framework) or target_of(workload) is not None
    return named and (
        any(_TRIAL.match(child.name) for child in _subfolders(folder)) or _is_swept(folder)
    )


def _list_submission(folder: Path, name: str, listing: Listing) -> None:
    skipped = listing.skipped
    children = _subfolders(folder, skipped, "a file, not a study folder")
    strays = [child for child in children if _is_workload(child)]
    studies = {
        child.name: _subfolders(child, skipped, "a file, not a workload folder")
        for child in children
        if child not in strays
    }
    nested = any(_is_workload(child) for members in studies.values() for child in members)
    if nested:
        skipped.extend(Skipped(path, "a workload folder outside a study", True) for path in strays)
    else:
        studies["study_0"] = strays  # The official runner's default layout has no study level.
    if not any(studies.values()):
        skipped.append(Skipped(folder, "no study with a workload folder"))
    for study, workloads in studies.items():
        for workload in workloads:
            if _TRIAL.match(workload.name):
                skipped.append(Skipped(workload, "a trial folder outside a workload folder"))
                continue
            # Files beside the trials are the official runner's console logs.
            members = _subfolders(workload)
            trials = [member for member in members if _TRIAL.match(member.name)]
            skipped.extend(
                Skipped(path, "not named trial_<number>")
                for path in members
                if not _TRIAL.match(path.name)
            )
            if nested and study == "study_0" and _is_swept(workload):
                place = Place.of(name, study, workload / "sweep")
                listing.sweeps.append(replace(place, folder=workload / _SWEEP))
            elif not trials:
                skipped.append(Skipped(workload, "no trial folder"))
            listing.trials += [Place.of(name, study, trial) for trial in trials]


@contextmanager
def local_root_if_given(
    location: str | os.PathLike[str] | None, only: Collection[str] = RECORDS
) -> Iterator[Path | None]:
    with nullcontext() if location is None else local_root(location, only) as folder:
        yield folder


@contextmanager
def local_root(location: str | os.PathLike[str], only: Collection[str] = RECORDS) -> Iterator[Path]:
    """Yield the results as a folder; of a bucket, the files with these names are copied."""
    location = os.fspath(location)
    if not storage.is_remote(location):
        yield Path(location).expanduser()
        return
    with storage.opened(storage.resolve(location, "ROOT")) as store:
        try:
            store.pull("", only=only)
        except OSError as error:
            raise UsageError(f"Cannot read {location}: {error}. Check the bucket.") from None
        yield store.path
