"""Telling apart the versions of a submission's code."""

from collections import defaultdict

from algoray.runner.records.result import Result
from algoray.scoring.read.trial import Trial


def _code(trial: Trial) -> str:
    return trial.record.submission_sha256 if trial.record else ""


def _digests(result: Result) -> dict[str, str]:
    # Without digests, hashes compare only within one version of the format.
    return result.submission_digests or {f":{result.format_version}": result.submission_sha256}


def split_by_code(trials: list[Trial]) -> list[str]:
    """Make each version of a submission's code a submission of its own; return the warnings."""
    members = defaultdict(list)
    for trial in trials:
        members[trial.submission].append(trial)
    warnings = []
    for name, own in members.items():
        known = [trial.record for trial in own if trial.record and _code(trial)]
        version_of = _versions(known)
        if len(codes := sorted(set(version_of.values()))) > 1:
            newest = {t.workload: version_of[_code(t)] for t in own if _code(t)}
            for trial in own:
                code = version_of.get(_code(trial)) or newest.get(trial.workload, codes[0])
                trial.submission += f" (code {code[:8]})"
            warnings.append(
                f"The trials of {name} ran {len(codes)} versions of its code, so each version is "
                "scored by itself. Run the older trials again, or give each version its own --name."
            )
        elif len(version_of) > 1 and len({min(_digests(each)) for each in known}) > 1:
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
    for trial in trials:
        # Only a trial that ran to its end has recorded the files that it found for itself.
        if trial.record and trial.status in ("reached", "missed"):
            used[trial.workload].append(set(_digests(trial.record)))
    odd = (set.union(*sets) - set.intersection(*sets) for sets in used.values())
    return sorted({name for names in odd for name in names if name[:1] not in ("", ":")})


def _versions(known: list[Result]) -> dict[str, str]:
    """Return, for each hash, the first one that stands for the same version of the code.

    Trials need not use the same files, as when each workload has its own settings. They ran one
    version unless a file that both used meant something else.
    """
    versions: dict[str, dict[str, str]] = {}
    version_of: dict[str, str] = {}
    for each in (each for each in known if each.submission_sha256 not in version_of):
        digests = _digests(each)
        agreeing = (
            code
            for code, files in versions.items()
            if all(files.get(name, digest) == digest for name, digest in digests.items())
        )
        version_of[each.submission_sha256] = first = next(agreeing, each.submission_sha256)
        versions.setdefault(first, {}).update(digests)
    return version_of
