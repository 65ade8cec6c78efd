"""Trials' logs as the official scorer reads them: no stray file, and a CSV in each trial."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from algoray.runner.wording import counted
from algoray.scoring.rank.caveats import some
from algoray.scoring.rank.group import Group
from algoray.scoring.read.csv_files import CLOCKS, read_table
from algoray.scoring.read.layout import EVALUATIONS, EVERYTHING
from algoray.scoring.read.trial import PENDING, Trial
from algoray.scoring.show.tables import csv_text
from algoray.scoring.versions import TRIALS_PER_STUDY

COPIED = (EVERYTHING, "hparams.json", "flags_0.json", "meta_data_0.json")


def by_submission(group: Group) -> dict[str, list[Trial]]:
    """Return the trials to hand in, under a folder name for each submission."""
    members = defaultdict(list)
    # Any other workload fails the strict count, and a variant changes the official scores.
    scored = {*group.scored, *group.held_out}
    for trial in group.trials:
        folder = trial.name.partition("/")[0]
        # Timestamped folders are merged by the official scorer itself.
        if trial.submission.startswith(folder) and (group.development or trial.workload in scored):
            labels = re.findall(r"\w+", trial.submission.removeprefix(folder))
            members["_".join([folder, *labels])].append(trial)
    return members


def is_whole(trial: Trial) -> bool:
    """Say whether the official scorer would read the trial's CSV as its true outcome."""
    return trial.curve is not None and (trial.reached or trial.status not in (*PENDING, "failed"))


def write_logs(trials: list[Trial], folder: Path) -> int:
    """Write one submission's whole trials, and return their number."""
    whole = list(filter(is_whole, trials))
    for trial in whole:
        there = folder / trial.name.partition("/")[2].lower()
        there.mkdir(parents=True)
        for name in (name for name in COPIED if (trial.folder / name).is_file()):
            shutil.copyfile(trial.folder / name, there / name)
        source = next(path for path in trial.folder.iterdir() if path.name.lower() == EVALUATIONS)
        (there / EVALUATIONS).write_bytes(_plain_csv(source).encode())
    return len(whole)


def _plain_csv(path: Path) -> str:
    """Return a file as the official runner writes it, however it has been saved since."""
    columns = read_table(path).columns
    columns["score"] = next(columns[name] for name in CLOCKS if name in columns)
    names = sorted(columns)
    rows = zip(*(columns[name].tolist() for name in names), strict=True)
    return csv_text([names, *([int(x) if x.is_integer() else x for x in row] for row in rows)])


def still_to_do(group: Group, name: str, trials: list[Trial]) -> Iterator[str]:
    """Yield what keeps a submission's logs from being an official entry."""
    for states, way in (((*PENDING, "failed"), "--resume"), (("pruned",), "--resume --no-prune")):
        if absent := [t.name for t in trials if t.status in states and not is_whole(t)]:
            yield (
                f"{name}: left out {counted(len(absent), 'trial')} without a whole log, which must "
                f"still be run with {way}: {some(absent, 5)}."
            )
    if cut := [t.name for t in trials if t.status == "pruned" and is_whole(t)]:
        yield (
            f"{name}: the logs of {counted(len(cut), 'pruned trial')} end early, as misses. "
            f"Run them to their end with --resume --no-prune: {some(cut, 5)}."
        )
    if departures := sorted({departure for trial in trials for departure in trial.departures}):
        yield f"{name} departs from the rules, which its logs do not show: {'; '.join(departures)}."
    if group.development:
        yield (
            f"{name} ran no benchmark workload in full. The official scorer stops at a workload "
            "that it does not know, and judges the others by their official targets."
        )
        return
    sizes: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for trial in filter(is_whole, trials):
        sizes[trial.workload][trial.study] += 1
    studies, each = group.version.studies, TRIALS_PER_STUDY[group.ruleset]
    wanted = [*group.version.limits, *group.version.held_out]
    if short := [w for w in wanted if list(sizes[w].values()) != [each] * studies]:
        yield (
            f"{name}: the official scorer's strict mode needs {studies} studies of "
            f"{counted(each, 'trial')} for each workload. These must still be run, or have "
            f"another number: {', '.join(short)}."
        )
