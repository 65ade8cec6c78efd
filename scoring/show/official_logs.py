"""Trials' logs as the official scorer reads them: no stray file, and a CSV in each trial."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from algoray.runner.records.conditions import Standing
from algoray.runner.wording import counted
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.scoreboard import Scoreboard
from algoray.scoring.read.csv_files import CLOCKS, read_table
from algoray.scoring.read.layout import EVALUATIONS, EVERYTHING, printable
from algoray.scoring.read.trial import Trial
from algoray.scoring.show.tables import csv_text, markdown_text
from algoray.scoring.versions import TRIALS_PER_STUDY
from algoray.scoring.wording import some

NOTES = "NOTES.md"
COPIED = (EVERYTHING, "hparams.json", "flags_0.json", "meta_data_0.json")


def by_submission(board: Scoreboard) -> dict[str, dict[Trial, str]]:
    """Return the trials to hand in, each with its study, under a folder name for each submission.

    They are those that make up the scored times, so the official scorer finds the same ones.
    """
    members: dict[str, dict[Trial, str]] = defaultdict(dict)
    # Any other workload fails the strict count, and a variant changes the official scores.
    scored = (*board.group.scored, *board.group.held_out)
    for row in board.entrants:
        for result in (row.results[name] for name in scored if name in row.results):
            for trial, study in result.counted.items():
                folder = trial.name.partition("/")[0]
                # Timestamped folders are merged by the official scorer itself.
                if row.name.startswith(folder):
                    labels = re.findall(r"\w+", row.name.removeprefix(folder))
                    members["_".join([folder, *labels])][trial] = study
    return members


def is_whole(trial: Trial) -> bool:
    """Say whether the trial has a log that no further attempt is about to change."""
    return trial.curve is not None and (trial.reached or trial.standing is not Standing.UNFINISHED)


def write_logs(trials: dict[Trial, str], folder: Path) -> int:
    """Write one submission's whole trials, and return their number."""
    whole = list(filter(is_whole, trials))
    for trial in whole:
        there = folder / "/".join([trials[trial], *trial.name.split("/")[2:]]).lower()
        there.mkdir(parents=True)
        for name in (name for name in COPIED if (trial.folder / name).is_file()):
            shutil.copyfile(trial.folder / name, there / name)
        source = next(path for path in trial.folder.iterdir() if path.name.lower() == EVALUATIONS)
        (there / EVALUATIONS).write_bytes(_plain_csv(source).encode())
    return len(whole)


def write_notes(warnings: list[str], folder: Path) -> None:
    """Write down what the logs cannot say of themselves, so that it travels with them."""
    if warnings:
        lines = ["# Notes on these results", "", *(f"- {markdown_text(w)}" for w in warnings)]
        (folder / NOTES).write_text(printable("\n".join(lines)) + "\n", encoding="utf-8")


def _plain_csv(path: Path) -> str:
    """Return a file as the official runner writes it, however it has been saved since."""
    columns = read_table(path).columns
    columns["score"] = next(columns[name] for name in CLOCKS if name in columns)
    names = sorted(columns)
    rows = zip(*(columns[name].tolist() for name in names), strict=True)
    return csv_text([names, *([int(x) if x.is_integer() else x for x in row] for row in rows)])


def still_to_do(group: Group, name: str, trials: dict[Trial, str]) -> Iterator[str]:
    """Yield what keeps a submission's logs from being an official entry."""
    for standing, way in (
        (Standing.UNFINISHED, "--resume"),
        (Standing.CUT_SHORT, "--resume --no-prune"),
    ):
        if absent := [t.name for t in trials if t.standing is standing and not is_whole(t)]:
            yield (
                f"{name}: left out {counted(len(absent), 'trial')} without a whole log, which must "
                f"still be run with {way}: {some(absent, 5)}."
            )
    if cut := [t.name for t in trials if t.status == "pruned" and is_whole(t)]:
        yield (
            f"{name}: the logs of {counted(len(cut), 'pruned trial')} end early, as misses. "
            f"Run them to their end with --resume --no-prune: {some(cut, 5)}."
        )
    if cut := [trial.name for trial in trials if trial.hit_its_limit and not trial.reached]:
        yield (
            f"{name}: --max-steps cut {counted(len(cut), 'trial')} short, which the official "
            f"scorer takes for misses: {some(cut, 5)}."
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
        sizes[trial.workload][trials[trial]] += 1
    studies, each = group.version.studies, TRIALS_PER_STUDY[group.ruleset]
    wanted = [*group.version.workloads, *group.version.held_out]
    if short := [w for w in wanted if list(sizes[w].values()) != [each] * studies]:
        yield (
            f"{name}: the official scorer's strict mode needs {studies} studies of "
            f"{counted(each, 'trial')} for each workload. These must still be run, or have "
            f"another number: {', '.join(short)}."
        )
