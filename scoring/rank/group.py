"""The trials that are scored together: one version, one ruleset, one set of workloads."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError
from algoray.scoring.objective import Objective
from algoray.scoring.options import ScoreOptions
from algoray.scoring.rank.code_versions import split_by_code
from algoray.scoring.rank.comparisons import Comparison, group_by_conditions
from algoray.scoring.read.layout import Skipped, printable
from algoray.scoring.read.reading import read_results, select
from algoray.scoring.read.trial import Trial
from algoray.scoring.versions import VERSIONS, Ruleset, Target, Version, base_of

_TIMESTAMPED = re.compile(r"(.+)-\d{4}(?:-\d\d){5}")


@dataclass
class Group:
    """Trials in their comparisons; `scored` names those that make up the score."""

    root: Path
    version: Version
    ruleset: Ruleset
    trials: list[Trial]
    comparisons: dict[str, Comparison]
    scored: tuple[str, ...]
    held_out: tuple[str, ...]
    development: bool
    search_spaces: dict[str, dict[str, Any]]
    skipped: list[Skipped]
    warnings: list[str]
    notes: list[str]

    def budget_s(self, workload: str) -> float:
        """Return the workload's budget: the official one, or else the longest that was applied."""
        official = None if self.development else self.version.budget_s(workload, self.ruleset)
        applied = (trial.budget_s or 0.0 for trial in self.trials if trial.workload == workload)
        return official or max(applied, default=0.0)

    @property
    def log_scaled(self) -> set[str]:
        """Return the hyperparameters that some sweep drew on a logarithmic scale."""
        spaces = (space.get("by_name", {}) for space in self.search_spaces.values())
        return {
            name for ranges in spaces for name in ranges if ranges[name].get("scaling") == "log"
        }

    def skipped_by_reason(self) -> dict[str, list[str]]:
        """Return what was not scored, under each reason."""
        paths = defaultdict(list)
        for entry in self.skipped:
            paths[printable(entry.reason)].append(printable(entry.path))
        return paths

    def target(self, workload: str) -> Target | None:
        """Return the workload's target, if any trial states it."""
        return next((t.target for t in self.trials if t.workload == workload and t.target), None)

    def objective(self, workload: str) -> Objective | None:
        """Return what the workload's trials are judged by, besides their times."""
        trials = (trial for trial in self.trials if trial.workload == workload)
        return next((trial.judged_by for trial in trials if trial.judged_by), None)

    def is_ruled(self, workload: str) -> bool:
        """Say whether the benchmark's rules apply to the workload."""
        return not self.development and workload in (*self.scored, *self.held_out)


def read_group(root: Path, options: ScoreOptions) -> Group:
    """Read a results folder; against the leaderboard, its workloads count even if none was run."""
    chosen = options.workloads or ()
    found = read_results(select(root, options.submissions or (), chosen, variants=True))
    root, trials, skipped = found.root, found.trials, found.skipped
    notes: list[str] = []
    version = VERSIONS[options.benchmark or _infer_benchmark(trials, notes)]
    ruleset = options.ruleset or _infer_ruleset(trials, root, notes)
    trials = _keep_ruleset(trials, ruleset, root, skipped)
    for trial in trials:
        if trial.record is None and ruleset == "self":
            length = replace(trial.conditions.length, ruleset=ruleset)
            trial.conditions = replace(trial.conditions, length=length)
    trials = _merge_timestamped(trials, notes)
    comparisons = group_by_conditions(
        trials, allow_mixed=options.allow_mixed, benchmark=bool(options.against)
    )
    real = {comparison.name for comparison in comparisons if comparison.own and comparison.begun}
    if not any(comparison.begun for comparison in comparisons):
        real = {comparison.name for comparison in comparisons if comparison.own}
    development = not options.against and not real & {*version.workloads, *version.held_out}
    if version.held_out and not development:
        others = {name for name in real if base_of(name)} - set(version.held_out)
        folders = dict.fromkeys(t.folder.parent for t in trials if t.workload in others)
        skipped += [Skipped(folder, "a variant that was not held out") for folder in folders]
        trials = [trial for trial in trials if trial.workload not in others]
        comparisons = [comparison for comparison in comparisons if comparison.name not in others]
    budgets_s = {name: version.budget_s(name, ruleset) for name in real}
    for trial in trials:
        trial.budget_s = trial.budget_s or budgets_s.get(trial.workload)
    split_frameworks(trials, notes)
    warnings = split_by_code(trials)
    present = {comparison.name for comparison in comparisons if comparison.main}
    official = [name for name in version.workloads if not chosen or name in chosen]
    if not official and not development:
        raise UsageError(
            f"--workloads names no scored workload of version {version.name}. "
            f"Choose from: {', '.join(version.workloads)}."
        )
    return Group(
        root=root,
        version=version,
        ruleset=ruleset,
        trials=trials,
        comparisons={comparison.name: comparison for comparison in comparisons},
        scored=tuple(sorted(present) if development else official),
        held_out=tuple(
            name
            for name in version.held_out
            if not development and name in present and base_of(name) in official
        ),
        development=development,
        search_spaces=found.search_spaces,
        skipped=skipped,
        warnings=warnings,
        notes=notes,
    )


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


def split_frameworks(trials: list[Trial], notes: list[str]) -> None:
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
