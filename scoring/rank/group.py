"""The trials that are scored together: one version, one ruleset, one set of workloads."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError
from algoray.scoring.options import ScoreOptions
from algoray.scoring.read.layout import Skipped, printable
from algoray.scoring.read.reading import read_results, select
from algoray.scoring.read.trial import Conditions, Trial
from algoray.scoring.versions import BASE_OF, VERSIONS, Ruleset, Target, Version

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
        if trial.budget_s is None and not trial.stand_in:
            trial.budget_s = version.budget_s(trial.workload, ruleset)
    trials = _split_frameworks(_merge_timestamped(trials, notes), notes)
    warnings = _split_code(trials)

    # A sweep's waiting trials do not yet show whether they will be tiny.
    begun = [trial for trial in trials if trial.status != "waiting"] or trials
    real = {trial.workload for trial in begun if not trial.stand_in}
    development = not options.against and not real & {*version.limits, *version.held_out}
    if version.held_out and not development:
        others = set(BASE_OF) - set(version.held_out)
        folders = dict.fromkeys(t.folder.parent for t in trials if t.workload in others)
        skipped += [Skipped(folder, "a variant that was not held out") for folder in folders]
        trials = [trial for trial in trials if trial.workload not in others]
    _name_stand_ins(trials, development, notes)
    present = {trial.workload for trial in trials}
    official = [name for name in version.limits if not chosen or name in chosen]
    if not official and not development:
        raise UsageError(
            f"--workloads names no scored workload of version {version.name}. "
            f"Choose from: {', '.join(version.limits)}."
        )
    return Group(
        root=root,
        version=version,
        ruleset=ruleset,
        trials=trials,
        scored=tuple(sorted(present) if development else official),
        held_out=tuple(
            name
            for name in version.held_out
            if not development and name in present and BASE_OF[name] in official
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


def _split_code(trials: list[Trial]) -> list[str]:
    """Make each version of a submission's code a submission of its own; return the warnings."""
    members = defaultdict(list)
    for trial in trials:
        members[trial.submission].append(trial)
    warnings = []
    for name, own in members.items():
        known = [trial.conditions for trial in own if trial.conditions.code]
        version_of = _versions(known)
        if len(codes := sorted(set(version_of.values()))) > 1:
            newest = {t.workload: version_of[code] for t in own if (code := t.conditions.code)}
            for trial in own:
                code = version_of.get(trial.conditions.code) or newest.get(trial.workload, codes[0])
                trial.submission += f" (code {code[:8]})"
            warnings.append(
                f"The trials of {name} ran {len(codes)} versions of its code, so each version is "
                "scored by itself. Run the older trials again, or give each version its own --name."
            )
        elif len(version_of) > 1 and len({min(each.digests)[0] for each in known}) > 1:
            warnings.append(
                f"The trials of {name} were recorded by releases that identify code differently, "
                "so it could not be checked that they all ran the same code."
            )
        elif files := _not_used_by_all(own):
            warnings.append(
                f"Only some trials of {name} on one workload used {', '.join(files[:9])}. They are "
                "scored together, since the files that they share are the same."
            )
    return warnings


def _not_used_by_all(trials: list[Trial]) -> list[str]:
    used = defaultdict(list)
    # Only a trial that ran to its end has recorded the files that it found for itself.
    for trial in (trial for trial in trials if trial.status in ("reached", "missed")):
        used[trial.workload].append({name for name, _ in trial.conditions.digests})
    odd = (set.union(*sets) - set.intersection(*sets) for sets in used.values())
    return sorted({name for names in odd for name in names if name[:1] not in ("", ":")})


def _versions(known: list[Conditions]) -> dict[str, str]:
    """Return, for each hash, the first one that stands for the same version of the code.

    Trials need not use the same files, as when each workload has its own settings. They ran one
    version unless a file that both used meant something else.
    """
    versions: dict[str, dict[str, str]] = {}
    version_of: dict[str, str] = {}
    for each in (each for each in known if each.code not in version_of):
        agreeing = (
            code
            for code, files in versions.items()
            if all(files.get(name, digest) == digest for name, digest in each.digests)
        )
        version_of[each.code] = first = next(agreeing, each.code)
        versions.setdefault(first, {}).update(each.digests)
    return version_of


def _name_stand_ins(trials: list[Trial], development: bool, notes: list[str]) -> None:
    """Keep a tiny or synthetic run from being compared with a run of another kind."""
    kinds, targets = defaultdict(set), defaultdict(set)
    for trial in trials:
        kinds[trial.workload].add(trial.stand_in)
        if trial.target:
            targets[trial.workload, trial.stand_in].add(trial.target)
    notes += [
        f"{workload} was run with different sizes, data or targets, which are ranked apart."
        for workload, found in sorted(kinds.items())
        if len(found) > 1 or any(len(targets[workload, kind]) > 1 for kind in found)
    ]
    for trial in trials:
        labels = []
        if trial.stand_in and (not development or len(kinds[trial.workload]) > 1):
            labels.append(trial.stand_in)
        if trial.target and len(targets[trial.workload, trial.stand_in]) > 1:
            labels.append(f"target {trial.target.value:g}")
        if labels:
            trial.workload += f" ({', '.join(labels)})"
