"""The one reader of a results folder, behind every command that looks at results."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoray.runner.errors import unknown
from algoray.scoring.read.csv_files import UnreadableError
from algoray.scoring.read.json_files import read_object
from algoray.scoring.read.layout import Listing, Place, Skipped, list_results, nothing_found
from algoray.scoring.read.measurements import read_curve
from algoray.scoring.read.records import CurveReader, read_trial
from algoray.scoring.read.trial import Conditions, Trial
from algoray.scoring.versions import BASE_OF, TARGETS

_MOST_TRIALS = 10_000


@dataclass
class Found:
    """A folder's trials, those that a sweep has yet to start included.

    `search_spaces` holds, for each submission's folder that was swept, the space as it was stored.
    """

    root: Path
    trials: list[Trial]
    skipped: list[Skipped]
    search_spaces: dict[str, dict[str, Any]]


def select(
    root: Path,
    submissions: Collection[str] = (),
    workloads: Collection[str] = (),
    *,
    variants: bool = False,
) -> Listing:
    """List the named submissions and workloads, or all; with `variants`, theirs come too."""
    listing = list_results(root.expanduser())
    places = [*listing.trials, *listing.sweeps]
    for kind, names in (("submission", submissions), ("workload", workloads)):
        present = {getattr(place, kind) for place in places}
        for name in names if places else ():
            # A workload of the benchmark that nobody ran counts as a miss.
            if name not in present and not (variants and kind == "workload" and name in TARGETS):
                raise unknown(kind, name, present)

    def wanted(place: Place) -> bool:
        names = {place.workload, BASE_OF.get(place.workload) if variants else None}
        return (not submissions or place.submission in submissions) and (
            not workloads or not names.isdisjoint(workloads)
        )

    listing.trials = list(filter(wanted, listing.trials))
    listing.sweeps = list(filter(wanted, listing.sweeps))
    return listing


def read_results(listing: Listing, read: CurveReader = read_curve) -> Found:
    """Read the listed trials; a folder without one is an error."""
    skipped = list(listing.skipped)
    trials = [trial for place in listing.trials if (trial := read_trial(place, skipped, read))]
    spaces = {}
    taken = {trial.folder for trial in trials} if listing.sweeps else set()
    for sweep in listing.sweeps:
        try:
            record = read_object(sweep.folder)
            trials += [t for t in _planned(sweep, record) if t.folder not in taken]
            if space := record.get("search space"):
                spaces[sweep.submission] = dict(space)
        except (UnreadableError, KeyError, TypeError, ValueError) as error:
            reason = f"it does not say which trials are still to run ({error})"
            skipped.append(Skipped(sweep.folder, reason, suspect=True))
    if not trials:
        raise nothing_found(listing.root, skipped)
    _complete_bare_records(trials)
    return Found(listing.root, trials, skipped, spaces)


def _planned(sweep: Place, record: dict[str, Any]) -> Iterator[Trial]:
    """Yield every trial of a sweep as a waiting one."""
    studies, trials = int(record["studies"]), int(record["trials"])
    # A list is drawn from without replacement, so a short one gives short studies.
    if "points" in (space := record.get("search space") or {}):
        trials = min(trials, len(space["points"]))
    if studies * trials > _MOST_TRIALS:
        raise ValueError(f"it plans more than {_MOST_TRIALS:,} trials")
    workload = sweep.folder.parents[1]
    for study, number in itertools.product(range(studies), range(1, trials + 1)):
        folder = workload.parents[1] / f"study_{study}" / workload.name / f"trial_{number}"
        place = Place.of(sweep.submission, f"study_{study}", folder)
        yield Trial(
            **vars(place),
            target=TARGETS.get(place.workload),
            status="waiting",
            budget_s=float(record.get("budget_s") or 0) or None,
            conditions=Conditions(time_scale=float(record.get("time_scale") or 0) or None),
        )


def _complete_bare_records(trials: list[Trial]) -> None:
    """Let a record without its settings, as of a trial that never began, take its siblings'."""
    whole = {
        (trial.submission, trial.workload, trial.framework): trial
        for trial in trials
        if trial.ruleset and trial.target
    }
    sizes = {(t.submission, t.workload, t.framework): t.batch_size for t in trials if t.batch_size}
    for trial in trials:
        sibling = whole.get(key := (trial.submission, trial.workload, trial.framework))
        if not sibling or not trial.status:
            continue
        if not trial.ruleset and not trial.curve:
            trial.stand_in, trial.target = sibling.stand_in, sibling.target
            trial.ruleset, trial.budget_s = sibling.ruleset, trial.budget_s or sibling.budget_s
        elif not trial.target and trial.stand_in == sibling.stand_in:
            trial.target = sibling.target
        if trial.status in ("running", "unfinished", "failed"):
            trial.batch_size = trial.batch_size or sizes.get(key)
