"""The trials that are scored together: one version, one ruleset, one set of workloads."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from algoray.runner.errors import UsageError, unknown
from algoray.scoring.layout import Skipped, find_trials, nothing_to_score
from algoray.scoring.records import Trial, read_trial
from algoray.scoring.versions import BASE_OF, TRIALS_PER_STUDY, VERSIONS, Ruleset, Target, Version

_TIMESTAMPED = re.compile(r"(.+)-\d{4}(?:-\d\d){5}")


@dataclass
class Group:
    """Trials with their budgets settled; `scored` are the workloads that make up the score."""

    root: Path
    version: Version
    ruleset: Ruleset
    trials: list[Trial]
    scored: tuple[str, ...]
    held_out: tuple[str, ...]
    development: bool
    skipped: list[Skipped]
    notes: list[str]

    def budget_s(self, workload: str) -> float:
        """Return the workload's budget: the official one, or else the longest that was applied."""
        official = None if self.development else self.version.budget_s(workload, self.ruleset)
        applied = (trial.budget_s or 0.0 for trial in self.trials if trial.workload == workload)
        return official or max(applied, default=0.0)

    def skipped_by_reason(self) -> dict[str, list[Path]]:
        """Return what was not scored, under each reason."""
        paths = defaultdict(list)
        for entry in self.skipped:
            paths[entry.reason].append(entry.path)
        return paths

    def target(self, workload: str) -> Target | None:
        """Return the workload's target, if any trial states it."""
        return next((t.target for t in self.trials if t.workload == workload and t.target), None)


def read_group(
    root: Path,
    benchmark: str | None = None,
    ruleset: Ruleset | None = None,
    *,
    official: bool = False,
) -> Group:
    """Read a results folder; `official` keeps the benchmark's workloads even if none was run."""
    if benchmark is not None and benchmark not in VERSIONS:
        raise unknown("benchmark version", str(benchmark), VERSIONS)
    if ruleset is not None and ruleset not in TRIALS_PER_STUDY:
        raise unknown("ruleset", ruleset, TRIALS_PER_STUDY)
    root = root.expanduser()
    skipped: list[Skipped] = []
    notes: list[str] = []
    trials = [t for place in find_trials(root, skipped) if (t := read_trial(place, skipped))]
    if not trials:
        raise nothing_to_score(root, skipped)
    version = VERSIONS[benchmark or _infer_benchmark(trials, notes)]
    ruleset = ruleset or _infer_ruleset(trials, root, notes)
    trials = _keep_ruleset(trials, ruleset, root, skipped)
    _complete_bare_records(trials)
    for trial in trials:
        if trial.budget_s is None and not trial.stand_in:
            trial.budget_s = version.budget_s(trial.workload, ruleset)
    trials = _split_frameworks(_merge_timestamped(trials, notes), notes)

    real = {trial.workload for trial in trials if not trial.stand_in}
    development = not official and not real & {*version.limits, *version.held_out}
    if version.held_out and not development:
        others = set(BASE_OF) - set(version.held_out)
        folders = dict.fromkeys(t.folder.parent for t in trials if t.workload in others)
        skipped += [Skipped(folder, "a variant that was not held out") for folder in folders]
        trials = [trial for trial in trials if trial.workload not in others]
    _name_stand_ins(trials, development)
    present = {trial.workload for trial in trials}
    scored = tuple(sorted(present) if development else version.limits)
    held_out = () if development else tuple(name for name in version.held_out if name in present)
    return Group(root, version, ruleset, trials, scored, held_out, development, skipped, notes)


def _infer_benchmark(trials: list[Trial], notes: list[str]) -> str:
    if set(VERSIONS["0.5"].held_out) <= {trial.workload for trial in trials if not trial.status}:
        notes.append(
            "Scored as version 0.5, because the logs hold its six held-out variants. "
            "--benchmark sets the version."
        )
        return "0.5"
    return "1.0"


def _infer_ruleset(trials: list[Trial], root: Path, notes: list[str]) -> Ruleset:
    recorded = {trial.ruleset for trial in trials if trial.ruleset}
    if len(recorded) > 1:
        raise UsageError(
            f"{root} holds runs of both rulesets, which are scored as separate groups. "
            "Choose one with --ruleset external or --ruleset self."
        )
    if recorded:
        return "self" if "self" in recorded else "external"
    sizes = Counter(trial.folder.parent for trial in trials)
    tuned = any(trial.has_point for trial in trials) or max(sizes.values()) > 1
    notes.append(
        "Taken as external tuning, because studies have hyperparameters or several trials. "
        "--ruleset sets it."
        if tuned
        else "Taken as self-tuning, because each study has one trial and no hyperparameters. "
        "--ruleset sets it."
    )
    return "external" if tuned else "self"


def _keep_ruleset(
    trials: list[Trial], ruleset: Ruleset, root: Path, skipped: list[Skipped]
) -> list[Trial]:
    others = [trial for trial in trials if trial.ruleset not in (None, ruleset)]
    if len(others) == len(trials):
        raise UsageError(
            f"Every run in {root} used the {others[0].ruleset} ruleset, not {ruleset}. "
            "Leave out --ruleset."
        )
    skipped += [Skipped(t.folder, f"run under the {t.ruleset} ruleset", True) for t in others]
    return [trial for trial in trials if trial.ruleset in (None, ruleset)]


def _complete_bare_records(trials: list[Trial]) -> None:
    """Let a record without its settings, as of a trial that never began, take its siblings'."""
    whole = {(t.submission, t.workload, t.framework): t for t in trials if t.ruleset}
    for trial in trials:
        sibling = whole.get((trial.submission, trial.workload, trial.framework))
        if sibling and trial.status and not trial.ruleset and not trial.curve:
            trial.stand_in, trial.target = sibling.stand_in, sibling.target


def _merge_timestamped(trials: list[Trial], notes: list[str]) -> list[Trial]:
    names = {trial.submission for trial in trials}
    merged = list(trials)
    for name in sorted(names):
        if (match := _TIMESTAMPED.fullmatch(name)) and match[1] in names:
            merged += [replace(t, submission=match[1]) for t in trials if t.submission == name]
            notes.append(
                f"The trials of {name} also count for {match[1]}, as in the official scorer."
            )
    return merged


def _split_frameworks(trials: list[Trial], notes: list[str]) -> list[Trial]:
    frameworks = defaultdict(set)
    for trial in trials:
        frameworks[trial.submission, trial.workload].add(trial.framework)
    mixed = {name for (name, _), found in frameworks.items() if len(found - {""}) > 1}
    notes += [
        f"{name} ran a workload in both frameworks, so each framework is scored by itself."
        for name in sorted(mixed)
    ]
    for trial in trials:
        if trial.submission in mixed and trial.framework:
            trial.submission += f" ({trial.framework})"
    return trials


def _name_stand_ins(trials: list[Trial], development: bool) -> None:
    """Keep a tiny or synthetic run from being compared with a run of another kind."""
    kinds, targets = defaultdict(set), defaultdict(set)
    for trial in trials:
        kinds[trial.workload].add(trial.stand_in)
        if trial.target:
            targets[trial.workload, trial.stand_in].add(trial.target)
    for trial in trials:
        labels = []
        if trial.stand_in and (not development or len(kinds[trial.workload]) > 1):
            labels.append(trial.stand_in)
        if trial.target and len(targets[trial.workload, trial.stand_in]) > 1:
            labels.append(f"target {trial.target.value:g}")
        if labels:
            trial.workload += f" ({', '.join(labels)})"
