"""The copy of the user's code in a trial's folder, from which every later attempt runs."""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from algoray.compat.code.bundle import Bundle, absolute, meaning, place_of
from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json, writing

FORMAT_VERSION = 1
FOLDER = "submission_code"
MANIFEST = "submission_code.json"
SPARE = "submission_code.zip"
# Every trial of a sweep stores this much at most, of files that it may never use.
SPARE_BYTES = 2 << 20


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _relative(path: Path, bundle: Bundle) -> str:
    """Name a file by its way from the entry's folder, so that the project may move."""
    return os.path.relpath(path, bundle.entry.parent)


def manifest_of(store: storage.Store) -> dict[str, Any] | None:
    if (stored := store.read(MANIFEST)) is None:
        return None
    path = storage.join(store.location, MANIFEST)
    try:
        manifest: dict[str, Any] = json.loads(stored)
        require_version(manifest["format_version"], FORMAT_VERSION, path)
        for file in manifest["files"].values():
            _ = file["kind"], file["sha256"], file["stored_as"]
        _ = manifest["files"][manifest["entry"]], manifest["search"], manifest["git"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} cannot be read: {error!r}. Restore it, or use --overwrite."
        ) from None
    return manifest


def save(store: storage.Store, bundle: Bundle) -> None:
    """Store the bundle's code and data; a file that is stored already is never written again."""
    before = manifest_of(store)
    files = {**bundle.code, **bundle.data}
    top = os.path.commonpath([bundle.root, *(path.parent for path in files)])
    if not bundle.entry.is_relative_to(bundle.root):
        top = os.path.commonpath([path.parent for path in files])
    entry = before["entry"] if before else bundle.entry.name
    known: Mapping[str, Any] = before["files"] if before else {}
    taken = {file["stored_as"] for file in known.values()}
    listed = {}
    with writing(storage.join(store.location, FOLDER)):
        for path, content in sorted(files.items()):
            name = entry if path == bundle.entry else _relative(path, bundle)
            if name not in known:
                place = os.path.relpath(path, top)
                place = f"{_sha256(content)[:8]}/{place}" if place in taken else place
                store.write(f"{FOLDER}/{place}", content)
            listed[name] = known.get(name) or {
                "kind": "code" if path in bundle.code else "data",
                "sha256": _sha256(content),
                "stored_as": place,
            }
        # Data that the trial has turned out to write is not its input.
        outputs = {name: {**file, "kind": "output"} for name, file in known.items()}
        used = (f for f in bundle.search if any(f in path.parents for path in bundle.code))
        manifest = {
            "format_version": FORMAT_VERSION,
            "entry": entry,
            "git": before["git"] if before else bundle.git,
            "search": [_relative(folder, bundle) for folder in used],
            "files": outputs | listed,
        }
        if before is None and bundle.spare:
            store.write(SPARE, _packed(bundle))
        if manifest != before:
            store.write(MANIFEST, strict_json(manifest))


def _packed(bundle: Bundle) -> bytes:
    """Return an archive of the spare files that fit, the smallest of the entry's folder first."""
    names = {_relative(path, bundle): content for path, content in bundle.spare.items()}
    room, packed = SPARE_BYTES, io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(names, key=lambda name: (name.startswith("../"), len(names[name]))):
            if len(names[name]) <= room:
                room -= len(names[name])
                # Quoted, a name is ASCII, and unpacking cannot leave its folder.
                archive.writestr(quote(os.fsencode(name), safe=""), names[name])
    return packed.getvalue()


def with_spare(store: storage.Store, bundle: Bundle) -> Bundle:
    """Return the bundle with the stored copy of the files that the trial has yet to use."""
    if (packed := store.read(SPARE)) is None:
        return bundle
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            files = {os.fsdecode(unquote_to_bytes(n)): archive.read(n) for n in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{storage.join(store.location, SPARE)} cannot be read: {error}. Restore it, or delete "
            "it to take those files from the disk."
        ) from None
    spare = {absolute(bundle.entry.parent / name): content for name, content in files.items()}
    return replace(bundle, spare={**bundle.spare, **spare})


def _stored(store: storage.Store, file: Mapping[str, str]) -> bytes | None:
    content = store.read(f"{FOLDER}/{file['stored_as']}")
    return content if content is not None and _sha256(content) == file["sha256"] else None


def _inputs(manifest: Mapping[str, Any], entry: Path) -> dict[Path, Mapping[str, str]]:
    return {
        entry if name == manifest["entry"] else absolute(entry.parent / name): file
        for name, file in manifest["files"].items()
        if file["kind"] != "output"
    }


def _present(path: Path, files: Mapping[Path, bytes]) -> bytes | None:
    with suppress(OSError):
        return files[path] if path in files else path.read_bytes()
    return None


def changes(store: storage.Store, manifest: Mapping[str, Any], bundle: Bundle) -> list[str]:
    """Name the files that mean something else now than in the stored copy."""
    inputs, files = _inputs(manifest, bundle.entry), bundle.files
    changed = [path for path in bundle.code if path not in inputs]
    for path, file in inputs.items():
        if (now := _present(path, files)) is not None and _sha256(now) == file["sha256"]:
            continue
        then = _stored(store, file) if file["kind"] == "code" else None
        if now is None or then is None or meaning(now) is None or meaning(now) != meaning(then):
            changed.append(path)
    return sorted(str(path).removeprefix(f"{bundle.root}/") for path in changed)


def restored(store: storage.Store, manifest: Mapping[str, Any], bundle: Bundle) -> Bundle:
    """Return the bundle with the stored code and data in place of its own."""
    files = bundle.files
    kinds: dict[str, dict[Path, bytes]] = {"code": {}, "data": {}}
    for path, file in _inputs(manifest, bundle.entry).items():
        same = path in files and _sha256(files[path]) == file["sha256"]
        if (content := files[path] if same else _stored(store, file)) is None:
            place = storage.join(store.location, FOLDER, file["stored_as"])
            raise UsageError(
                f"{place} has been edited or deleted, so the trial's code is no longer known. "
                "Restore it, or start again with --overwrite."
            )
        kinds[file["kind"]][path] = content
    search = [absolute(bundle.entry.parent / name) for name in manifest["search"]]
    return replace(
        bundle,
        code=kinds["code"],
        data=kinds["data"],
        spare=files,
        search=tuple(dict.fromkeys([*bundle.search, *search])),
        git=manifest["git"],
    )


def bundle_at(store: storage.Store, manifest: Mapping[str, Any], entry: Path) -> Bundle:
    """Return the stored code as if it lay at `entry`, whatever lies there now."""
    root = Path.cwd()
    return restored(store, manifest, Bundle(entry, root, {}, search=(root,), place=place_of(root)))
