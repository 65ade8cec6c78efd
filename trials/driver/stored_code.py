"""`--stored-code`: taking the user's code from a command's trials, and not from the disk."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from algoray.compat.code.bundle import Bundle, around, sha256_of, sha256_on_disk
from algoray.compat.code.import_resolver import absolute
from algoray.runner.options.config import Options
from algoray.runner.system import storage
from algoray.trials.folder.code_copy import CodeCopy
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.plan import Role
from algoray.workloads.custom.loading import Origin, remember


def trials_of(options: Options, name: str) -> list[str]:
    """Return the existing trials of that name which the options of a run or a sweep stand for."""
    given = options.given()
    study = str(getattr(options, "study", r"\d+"))
    trial = str(getattr(options, "trial", r"\d+"))
    framework = options.framework or "(jax|pytorch)"
    root = storage.lasting(storage.resolve(options.out, "--out"))
    patterns = f"study_{study}", f".+_{framework}", f"trial_{trial}"
    found = list(_matching(storage.join(root, options.name or name), patterns))
    asked = [f"/{workload}_" for workload in given.get("workloads") or [given.get("workload")]]
    return sorted(found, key=lambda location: not any(part in location for part in asked))


def _matching(location: str, patterns: tuple[str, ...]) -> Iterator[str]:
    if not patterns:
        yield location
        return
    with storage.opened(location) as store:
        names = [name for name in store.names() if re.fullmatch(patterns[0], name)]
    for name in names:
        yield from _matching(storage.join(location, name), patterns[1:])


def stored_bundle(trials: Iterable[str], role: Role, entry: Path | None) -> Bundle | None:
    """Return the first trial's code as if it lay at `entry`, else where that trial found it.

    Of the files that only the other trials have used, it has their copies at hand.
    """
    bundle: Bundle | None = None
    files: dict[Path, bytes] = {}
    for location in trials:
        with TrialFolder.opened(location) as folder:
            copy = CodeCopy(folder.store, role)
            if (manifest := copy.manifest()) is None:
                continue
            if bundle is None:
                entry = entry or absolute(manifest.entry_from_root)
                bundle = copy.restored(manifest, around(entry))
                unused = copy.unused_files(entry)
            elif manifest.files[manifest.entry].sha256 != sha256_of(bundle.code[bundle.entry]):
                continue
            for path, file in manifest.paths(bundle.entry, "code", "data").items():
                if path not in files and (content := copy.content(file)) is not None:
                    files[path] = content
    if bundle is None:
        return None
    # A trial stores the data that it reads itself, so none of the first one's counts as used.
    used = replace(bundle.used, data={}, hashed={})
    working_folder = bundle.working_folder
    at_hand = replace(working_folder, files={**working_folder.files, **unused, **files})
    data = {path: content for path, content in files.items() if path.suffix != ".py"}
    differs = any(sha256_on_disk(path) != sha256_of(content) for path, content in data.items())
    return replace(bundle, used=used, working_folder=at_hand, from_copy=differs)


def stored_workload(given: str, trials: Iterable[str]) -> str:
    """Make the stored copy of a workload's file known, if there is one, and return its name."""
    if not given.lower().endswith(".py"):
        return given
    path, own = absolute(given), []
    for location in trials:
        with TrialFolder.opened(location) as folder:
            if (record := folder.record()) and record.workload_file == str(path):
                own.append(location)
    bundle = stored_bundle(own, "workload", path)
    return remember(Origin(str(path), bundle)).definition.name if bundle else given
