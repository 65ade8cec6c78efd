"""Checkpoints: a folder for each, which counts once its manifest, written last, exists."""

import itertools
import json
import os
import random
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.checkpoint.blobs import BlobWriter, read_blob
from algoray.runner.checkpoint.snapshot import Codec, Origin, Reader, Writer
from algoray.runner.errors import StorageError, UsageError
from algoray.runner.progress import Progress
from algoray.runner.system.files import checksum, require_version, writing
from algoray.runner.system.peers import Peers
from algoray.runner.system.storage import Store, join
from algoray.runner.trainer import State

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_CONTENTS = "contents.json"
_SHARDED = "sharded"


def newest_first(store: Store) -> list[str]:
    """Return a trial's checkpoints, finished or not."""
    found = [name for name in store.names() if re.fullmatch(r"checkpoint_\d+", name)]
    return sorted(found, key=lambda name: int(name.split("_")[1]), reverse=True)


def _finished(store: Store) -> list[str]:
    return [name for name in newest_first(store) if store.read(f"{name}/{MANIFEST}") is not None]


def _flaw(checkpoint: Path) -> str | None:
    """Return what is wrong with a finished checkpoint, if anything."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        require_version(manifest["format_version"], FORMAT_VERSION, checkpoint)
        for name, crc in manifest["crc32"].items():
            if checksum(checkpoint / name) != crc:
                return f"{name} has the wrong checksum"
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def _progress(contents: Mapping[str, Any]) -> Progress:
    return Progress(**contents["progress"], evaluations=contents["evaluations"])


def saved_progress(store: Store) -> Progress:
    """Return how far the trial had got at its newest readable checkpoint."""
    for name in _finished(store):
        with suppress(ValueError, KeyError, TypeError):
            return _progress(json.loads(store.read(f"{name}/{_CONTENTS}") or b""))
    return Progress()


@dataclass
class Checkpoints:
    """Saves and restores one trial. Every rank makes the same calls."""

    store: Store
    keep: int
    peers: Peers
    codec: Callable[[], Codec]
    # The runner's own objects to which a state may refer.
    fixtures: Mapping[str, Any]
    data_fingerprint: str
    devices: int
    batch_size: int
    warn: Callable[[str], None]
    # Each evaluation is turned into text once, or checkpoints would get ever slower.
    _rows: list[str] = field(default_factory=list)

    def survey(self, fresh: State) -> None:
        """Take note of the state that `init_optimizer_state` has just returned."""
        codec = self.codec()
        self._origin = Origin.survey(fresh, codec, {**self.fixtures, **codec.fixtures(fresh)})
        if self._origin.has_iterator:
            self.warn(
                "The optimizer state holds a generator, which a resume or restart would begin "
                "anew. Compute its values from global_step instead."
            )

    def save(self, state: State, progress: Progress) -> None:
        name, store = f"checkpoint_{progress.step}", self.store
        try:
            with writing(join(store.location, name)):
                self.peers.decide(lambda: self._make_empty(name))
                (store.path / name).mkdir(exist_ok=True)
                contents = self._write_state(store.path / name, state)
                # In a bucket each rank has a copy with its own files; on a disk one sees all.
                sums = _seal(store.path / name) if store.remote or self.peers.leads else {}
                store.push(name)
                store.forget(name)
                self.peers.merge(sums, lambda every: self._commit(name, contents, progress, every))
        except StorageError:
            with suppress(OSError):
                if name not in _finished(store):
                    store.remove(name)  # Leaves room for the result.
            raise

    def _make_empty(self, name: str) -> None:
        self._discard(name)
        (self.store.path / name).mkdir()

    def _write_state(self, checkpoint: Path, state: State) -> dict[str, Any]:
        codec = self.codec()
        shared, own = codec.contents(state)
        fixtures = {**self.fixtures, **codec.fixtures(state)}
        with closing(BlobWriter(checkpoint, self.peers)) as blobs:
            writer = Writer(self._origin, codec, fixtures, codec.homes(state), blobs.add)
            parts = [writer.dumps(shared), writer.dumps((own, _generators()))]
            digests = [blobs.add(partial(np.frombuffer, part, np.uint8)) for part in parts]
            index = blobs.finish()
        codec.save_sharded(checkpoint / _SHARDED)
        ranks = self.peers.gather([self._origin.outline, *digests])
        return {
            "data": self.data_fingerprint,
            "devices": self.devices,
            "batch_size": self.batch_size,
            "ranks": [dict(zip(("outline", "shared", "own"), r, strict=True)) for r in ranks],
            "index": index,
        }

    def _commit(
        self, name: str, contents: dict[str, Any], progress: Progress, sums: list[dict[str, int]]
    ) -> None:
        self._rows += map(json.dumps, progress.evaluations[len(self._rows) :])
        counters = {key: value for key, value in vars(progress).items() if key != "evaluations"}
        opened = json.dumps({**contents, "progress": counters}).removesuffix("}")
        text = f'{opened}, "evaluations": [{", ".join(self._rows)}]}}'
        self.store.write(f"{name}/{_CONTENTS}", text)
        crc32 = {file: crc for some in sums for file, crc in some.items()}
        crc32[_CONTENTS] = zlib.crc32(text.encode())
        manifest = {"format_version": FORMAT_VERSION, "crc32": crc32}
        self.store.write(f"{name}/{MANIFEST}", json.dumps(manifest, indent=1))
        for old in newest_first(self.store)[self.keep :]:
            self._discard(old)

    def restore(self, fresh: State) -> tuple[State, Progress] | None:
        """Return the newest whole checkpoint's state and progress, if there is one."""
        name, warnings = self.peers.decide(self._choose)
        for warning in warnings:
            self.warn(warning)
        if name is None:
            return None
        if not self.peers.leads:
            self.store.pull(name)
        checkpoint = self.store.path / name
        contents = json.loads((checkpoint / _CONTENTS).read_bytes())
        mine = self._my_part(contents)
        codec = self.codec()
        codec.load_sharded(checkpoint / _SHARDED)

        def blob(digest: str) -> Any:
            return read_blob(checkpoint, contents["index"], digest)

        fixtures = {**self.fixtures, **codec.fixtures(fresh)}
        reader = Reader(self._origin, codec, fixtures, codec.homes(fresh), blob)
        shared = reader.loads(blob(mine["shared"]).tobytes())
        own, (python_generator, numpy_generator) = reader.loads(blob(mine["own"]).tobytes())
        state = codec.adopt(fresh, shared, own)
        random.setstate(python_generator)
        np.random.set_state(numpy_generator)
        self.store.forget(name)
        self.peers.decide(lambda: self._discard_after(name))
        return state, _progress(contents)

    def _choose(self) -> tuple[str | None, list[str]]:
        finished = _finished(self.store)
        flaws: list[str] = []
        for name in finished:
            self.store.pull(name)
            if (flaw := _flaw(self.store.path / name)) is None:
                return name, [f"{text}; going back to {name}." for text in flaws]
            flaws.append(f"{name} is corrupt ({flaw})")
        if finished:
            raise UsageError(
                f"Every checkpoint in {self.store.location} is corrupt: {'; '.join(flaws)}. "
                "Restore the files from a copy, or start again with --overwrite."
            )
        self._discard_after(None)
        return None, []

    def _discard_after(self, kept: str | None) -> None:
        """Remove what is broken or unfinished, so that it is never counted among those kept."""
        for newer in itertools.takewhile(lambda name: name != kept, newest_first(self.store)):
            self._discard(newer)

    def _discard(self, name: str) -> None:
        # The manifest goes first, so that a half-deleted checkpoint never counts.
        self.store.remove(f"{name}/{MANIFEST}")
        self.store.remove(name)

    def _my_part(self, contents: Mapping[str, Any]) -> Mapping[str, str]:
        if contents["data"] != self.data_fingerprint:
            raise UsageError(
                f"Cannot resume: the data has changed (fingerprint {contents['data']}, now "
                f"{self.data_fingerprint}). Give the --data-dir of the first attempt."
            )
        if contents["batch_size"] != self.batch_size:
            raise UsageError(
                f"Cannot resume: get_batch_size gave {contents['batch_size']}, and now gives "
                f"{self.batch_size}. Use {contents['devices']} devices, as before."
            )
        ranks: list[Mapping[str, str]] = contents["ranks"]
        if (len(ranks), contents["devices"]) == (self.peers.workers, self.devices):
            return ranks[self.peers.rank]
        outlines = {*self.peers.gather(self._origin.outline), *(r["outline"] for r in ranks)}
        if len(outlines) > 1 or len({rank["shared"] for rank in ranks}) > 1:
            raise UsageError(
                f"Cannot resume on {self.peers.workers} workers: this submission's state depends "
                f"on the rank or their number. Use --workers {len(ranks)}, with "
                f"{contents['devices']} devices in all, as before."
            )
        return ranks[self.peers.rank % len(ranks)]


def _generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _seal(checkpoint: Path) -> dict[str, int]:
    """Wait until the files are on the disk, and return their checksums."""
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return {path.relative_to(checkpoint).as_posix(): checksum(path) for path in files}
