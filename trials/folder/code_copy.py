"""The copy of the user's code in a trial's folder, from which every later attempt runs."""

import io
import json
import os
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

import pydantic

from algoray.compat.code.bundle import Bundle, Used, sha256_of, sha256_on_disk
from algoray.compat.code.import_resolver import absolute
from algoray.compat.code.source_scan import meaning
from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json, writing
from algoray.trials.plan import Role

FORMAT_VERSION = 2


class StoredFile(pydantic.BaseModel, frozen=True):
    kind: Literal["code", "data", "output"]
    sha256: str = ""
    # None for a file that is private or too large, and for an output.
    stored_as: str | None = None


class Manifest(pydantic.BaseModel, frozen=True):
    """Every path in it leads from the entry's folder."""

    format_version: int = FORMAT_VERSION
    entry: str
    # Only this leads from the project's root.
    entry_from_root: str = ""
    module: str | None = None
    git: dict[str, Any] | None
    search: list[str]
    packages: dict[str, str] = {}
    files: dict[str, StoredFile]

    def paths(self, entry: Path, *kinds: str) -> dict[Path, StoredFile]:
        """Return the files of these kinds, by where they lie if the entry lies there."""
        return {
            entry if name == self.entry else absolute(entry.parent / name): file
            for name, file in self.files.items()
            if file.kind in kinds
        }


@dataclass(frozen=True)
class CodeCopy:
    store: storage.Store
    role: Role

    @property
    def _folder(self) -> str:
        return f"{self.role}_code"

    def manifest(self) -> Manifest | None:
        if (stored := self.store.read(f"{self._folder}.json")) is None:
            return None
        path = storage.join(self.store.location, f"{self._folder}.json")
        try:
            content = json.loads(stored)
            require_version(content["format_version"], FORMAT_VERSION, path)
            manifest = Manifest(**content)
            _ = manifest.files[manifest.entry]
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{path} cannot be read: {error!r}. Restore it, or use --overwrite."
            ) from None
        return manifest

    def save(self, bundle: Bundle) -> None:
        """Store what the code has used; a file that is stored already is never written again."""
        before, used = self.manifest(), bundle.used
        entry = before.entry if before else bundle.entry.name
        files = dict(before.files) if before else {}
        held = {**used.data, **used.code}
        folders = [path.parent for path in held]
        if bundle.entry.is_relative_to(bundle.root):
            folders.append(bundle.root)
        top = os.path.commonpath(folders)
        git = before.git if before else None
        if before is None and bundle.commit:
            git = {"commit": bundle.commit, "dirty": False}
        with writing(storage.join(self.store.location, self._folder)):
            for path, sha256 in sorted(bundle.hashes().items()):
                name = entry if path == bundle.entry else bundle.relative(path)
                if name in files and files[name].stored_as:
                    continue
                place = None
                if path in held and path not in used.private:
                    place = os.path.relpath(path, top)
                    if any(file.stored_as == place for file in files.values()):
                        place = f"{sha256[:8]}/{place}"
                    self.store.write(f"{self._folder}/{place}", held[path])
                if git and name not in files and path not in bundle.committed:
                    git = {**git, "dirty": True}
                kind: Any = "code" if path in used.code else "data"
                files[name] = StoredFile(kind=kind, sha256=sha256, stored_as=place)
            for path in sorted(used.written - used.code.keys()):
                files[bundle.relative(path)] = StoredFile(kind="output")
            searched = [f for f in bundle.search if any(f in path.parents for path in used.code)]
            manifest = Manifest(
                entry=entry,
                entry_from_root=os.path.relpath(bundle.entry, bundle.root),
                module=bundle.module,
                git=git,
                search=[bundle.relative(folder) for folder in searched],
                packages={name: bundle.relative(path) for name, path in bundle.packages.items()},
                files=files,
            )
            if manifest != before:
                self.store.write(f"{self._folder}.json", strict_json(manifest.model_dump()))

    def content(self, file: StoredFile) -> bytes | None:
        """Return a stored file, unless it has been edited or deleted there."""
        content = self.store.read(f"{self._folder}/{file.stored_as}") if file.stored_as else None
        return content if content is not None and sha256_of(content) == file.sha256 else None

    def require_content(self, file: StoredFile) -> bytes:
        if (content := self.content(file)) is None:
            place = storage.join(self.store.location, self._folder, file.stored_as or "")
            raise UsageError(
                f"{place} has been edited or deleted, so the trial's code is no longer known. "
                "Restore it, or start again with --overwrite."
            )
        return content

    def changes(self, manifest: Manifest, bundle: Bundle) -> list[str]:
        """Name the files that mean something else now than when the trial used them."""
        files, changed = bundle.files, []
        for path, file in manifest.paths(bundle.entry, "code", "data").items():
            now_sha256 = sha256_of(files[path]) if path in files else sha256_on_disk(path)
            if now_sha256 == file.sha256:
                continue
            then = self.content(file) if file.kind == "code" and now_sha256 else None
            if then is None or meaning(then) != meaning(files.get(path) or path.read_bytes()):
                changed.append(path)
        # A new file may answer an import; version 1 took no editable install for the user's.
        known = manifest.paths(bundle.entry, "code", "data", "output")
        exempt = bundle.packages.values() if manifest.format_version == 1 else ()
        changed += (
            p for p in bundle.code if p not in known and not any(map(p.is_relative_to, exempt))
        )
        return sorted(str(path).removeprefix(f"{bundle.root}/") for path in changed)

    def restored(self, manifest: Manifest, bundle: Bundle) -> Bundle:
        """Return the bundle with all that the trial has used, as it was then."""
        entry, files = bundle.entry, bundle.files
        kinds: dict[str, dict[Path, bytes]] = {"code": {}, "data": {}}
        hashed, private = {}, set(bundle.used.private)
        for path, file in manifest.paths(entry, "code", "data").items():
            is_held = path in files and sha256_of(files[path]) == file.sha256
            if file.stored_as:
                kinds[file.kind][path] = files[path] if is_held else self.require_content(file)
                continue
            if not is_held and sha256_on_disk(path) != file.sha256:
                raise UsageError(
                    f"{path} has changed or is gone, and {self.store.location} has no copy of it, "
                    "since it is hidden, ignored by git, in --data-dir or too large. Restore it, "
                    "or start again with --overwrite."
                )
            if file.kind == "code":
                kinds["code"][path] = files[path] if is_held else path.read_bytes()
                private.add(path)
            else:
                hashed[path] = file.sha256
        written = frozenset(manifest.paths(entry, "output"))
        search = [absolute(entry.parent / name) for name in manifest.search]
        return replace(
            bundle,
            used=Used(kinds["code"], kinds["data"], hashed, written, frozenset(private)),
            search=tuple(dict.fromkeys([*bundle.search, *search])),
            packages={name: absolute(entry.parent / to) for name, to in manifest.packages.items()},
            module=manifest.module,
        )

    def unused_files(self, entry: Path) -> dict[Path, bytes]:
        """Return the files that release 0.2 stored in case the trial came to use them."""
        if (packed := self.store.read(name := f"{self._folder}.zip")) is None:
            return {}
        try:
            with zipfile.ZipFile(io.BytesIO(packed)) as archive:
                return {
                    absolute(entry.parent / os.fsdecode(unquote_to_bytes(way))): archive.read(way)
                    for way in archive.namelist()
                }
        except (zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(
                f"{storage.join(self.store.location, name)} cannot be read: {error}. Restore it, "
                "or delete it to take those files from the disk."
            ) from None
