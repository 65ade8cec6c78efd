"""The code in an export: all that any of the exported trials used."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from algoray.algorithms.optimizer import parse_reference
from algoray.compat.code.bundle import ENTRY
from algoray.compat.code.source_scan import meaning
from algoray.scoring.wording import some
from algoray.trials.folder.code_copy import CodeCopy
from algoray.trials.folder.trial_folder import TrialFolder


@dataclass
class _Collected:
    """The files of one submission, optimizer or workload, by their way from its entry's folder."""

    files: dict[str, bytes] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    differing: set[str] = field(default_factory=set)
    _seen: set[tuple[str, str]] = field(default_factory=set)

    def add(self, copy: CodeCopy, entry_as: str | None = None) -> None:
        if (manifest := copy.manifest()) is None:
            return
        for stored_name, file in manifest.files.items():
            is_entry = stored_name == manifest.entry
            name = entry_as if entry_as and is_entry else stored_name
            if file.kind == "output" or (name, file.sha256) in self._seen:
                continue
            self._seen.add((name, file.sha256))
            # Release 0.2 stored a hidden file that the code named.
            is_hidden = manifest.format_version == 1 and Path(name).name.startswith(".")
            if not file.stored_as or (is_hidden and not is_entry):
                self.missing.add(name)
                continue
            content = copy.require_content(file)
            first = self.files.setdefault(name, content)
            if first != content and (file.kind == "data" or meaning(first) != meaning(content)):
                self.differing.add(name)

    def write(self, owner: str, there: Path) -> list[str]:
        """Write the files into the folder, and return any warnings."""
        outside = sorted(name for name in self.files if name.startswith("../"))
        # Files from outside go first, so that its own win where the names are the same.
        for name in (*outside, *(self.files.keys() - outside)):
            inside = [part for part in Path(name).parts if part not in (os.pardir, os.sep)]
            (path := there.joinpath(*inside)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.files[name])
        warnings = []
        if outside:
            moved = some([name.replace("../", "") for name in outside], 5)
            warnings.append(
                f"{owner} used files from outside its folder, which were put inside it: {moved}. "
                "Check its imports with `algoray check --official`."
            )
        if missing := sorted(self.missing - self.files.keys()):
            warnings.append(
                f"{owner} used files that are missing from the export, since they are hidden, "
                f"ignored by git, in --data-dir or too large: {', '.join(missing)}. "
                "Add those that it needs."
            )
        if self.differing:
            warnings.append(
                f"The trials of {owner} used several versions of {some(sorted(self.differing))}. "
                "The export has the first trial's."
            )
        return warnings


def write_code(name: str, given: str, trials: Iterable[str], there: Path, out: Path) -> list[str]:
    """Write the code that a submission's trials ran, and return any warnings.

    `given` is their `--submission`. A submission goes `there`; an optimizer, and workloads of the
    user's own, are no part of an official entry and get folders of their own in `out`.
    """
    optimizer = parse_reference(given)
    own, workloads = _Collected(), defaultdict[str, _Collected](_Collected)
    for location in trials:
        with TrialFolder.opened(location) as folder:
            own.add(CodeCopy(folder.store, "submission"), None if optimizer else ENTRY)
            copy = CodeCopy(folder.store, "workload")
            if copy.manifest() and (record := folder.record()):
                workloads[record.config.workload].add(copy)
    warnings = own.write(name, out / "optimizers" / name if optimizer else there)
    for workload, collected in workloads.items():
        warnings += collected.write(workload, out / "workloads" / workload)
    if optimizer:
        warnings.append(
            f"{name} is an optimizer in algoray's own step, so no submission was written. "
            f"`algoray new NAME --from-optimizer {shlex.quote(given)}` makes it one."
        )
    elif not own.files:
        warnings.append(
            f"{name} has no stored code, being a built-in algorithm or a run of another release or "
            "runner, so only its logs were written."
        )
    return warnings
