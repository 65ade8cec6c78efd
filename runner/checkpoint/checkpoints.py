"""Checkpoints: a folder for each, which counts once its manifest, written last, exists."""

import copy
import gc
import itertools
import json
import os
import random
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.checkpoint.blobs import BlobWriter, read_blob
from algoray.runner.checkpoint.snapshot import Codec, Origin, Reader, Writer
from algoray.runner.checkpoint.unsaved import Unsaved
from algoray.runner.errors import CheckpointWriteError, StorageError, UsageError
from algoray.runner.progress import Progress, Row
from algoray.runner.records.history import HISTORY
from algoray.runner.system.files import checksum, require_version, writing
from algoray.runner.system.peers import Peers
from algoray.runner.system.storage import Store, join
from algoray.runner.trainer import State

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
CONTENTS = "contents.json"
SHARDED = "sharded"
# Evaluations are moved out of `contents.json` this many at a time, so that it stays small.
_PAGE_ROWS = 256


def newest_first(store: Store) -> list[str]:
    """Return a trial's checkpoints, finished or not."""
    found = [name for name in store.names() if re.fullmatch(r"checkpoint_\d+", name)]
    return sorted(found, key=lambda name: int(name.split("_")[1]), reverse=True)


def finished(store: Store) -> list[str]:
    return [name for name in newest_first(store) if store.read(f"{name}/{MANIFEST}") is not None]


def flaw_of(checkpoint: Path) -> str | None:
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


def _older_rows(page: int) -> str:
    return f"{HISTORY}/evaluations_{page}.json"


def progress_of(store: Store, contents: Mapping[str, Any]) -> Progress:
    rows = []
    for page, crc in enumerate(contents.get("older_evaluations", ())):
        if zlib.crc32(stored := store.read(_older_rows(page)) or b"") != crc:
            raise ValueError(f"{_older_rows(page)} is missing or has the wrong checksum")
        rows += json.loads(stored)
    return Progress(**contents["progress"], evaluations=rows + contents["evaluations"])


def saved_progress(store: Store) -> Progress:
    """Return how far the trial had got at its newest readable checkpoint."""
    for name in finished(store):
        with suppress(ValueError, KeyError, TypeError):
            return progress_of(store, json.loads(store.read(f"{name}/{CONTENTS}") or b""))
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
    # Recorded so that `algoray eval` can repeat an evaluation to the digit.
    eval_batch_size: int | None = None
    # Raises unless this attempt may still write.
    fence: Callable[[], None] = lambda: None
    # Whether a checkpoint is sent and committed beside the training. All ranks must be on one node.
    background: bool = False
    # The checksums of the pages of older evaluations, each of which is written once.
    _pages: list[int] = field(default_factory=list)
    _pending: Future[None] | None = None

    def survey(self, fresh: State, built_with: Collection[str] = ()) -> None:
        """Take note of the state that `init_optimizer_state` has just returned.

        `built_with` names the attributes that the workload had before that call.
        """
        codec = self.codec()
        codec.note_fresh(fresh)
        fixtures = {**self.fixtures, **codec.fixtures(fresh)}
        self._origin = origin = Origin.survey(fresh, codec, fixtures)
        named = {id(value) for value in (*fixtures.values(), *codec.homes(fresh).values())}
        opaque = {id(reference()) for reference in origin.opaque}

        def is_saved(value: Any) -> bool:
            return id(value) in named or (
                id(value) not in opaque and origin.number(value) is not None
            )

        self._unsaved = Unsaved(self.fixtures["workload"], built_with, origin.opaque, is_saved)
        if origin.has_iterator:
            self.warn(
                "The optimizer state holds a generator, which a resume or restart would begin "
                "anew. Compute its values from global_step instead."
            )

    def _warn_of(self, names: Iterable[str]) -> None:
        for name in names:
            self.warn(
                f"No checkpoint holds {name}, which changes in training, so a resume or restart "
                "resets it. Keep it in optimizer_state, or make it in init_optimizer_state."
            )

    def save(
        self, state: State, progress: Progress, then: Callable[[], None] = lambda: None
    ) -> None:
        """Write a checkpoint, and call `then` once it counts."""
        self.wait()
        name, store, peers = f"checkpoint_{progress.step}", self.store, self.peers
        with self._writing(name):
            peers.broadcast(lambda: self._make_empty(name))
            (store.path / name).mkdir(exist_ok=True)
            contents = self._write_state(store.path / name, state)
            counters = {key: value for key, value in vars(progress).items() if key != "evaluations"}
            contents["progress"] = copy.deepcopy(counters)
            rows = progress.evaluations[len(self._pages) * _PAGE_ROWS :]
            if self.background:
                peers.merge(
                    store.path / name, lambda all: self._start(name, contents, rows, all, then)
                )
                return
            # In a bucket each rank has a copy with its own files; on a disk one sees all.
            sums = self._send(name) if store.remote or peers.leads else {}
            peers.merge(sums, lambda every: self._commit(name, contents, rows, every))
        then()

    def wait(self) -> None:
        """Wait until the last checkpoint counts, and raise its error if it does not."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _start(
        self,
        name: str,
        contents: dict[str, Any],
        rows: list[Row],
        folders: list[Path],
        then: Callable[[], None],
    ) -> None:
        """Take over every rank's files, and finish in a thread that needs no other rank."""
        for folder in set(folders) - {self.store.path / name}:
            shutil.copytree(
                folder, self.store.path / name, copy_function=os.replace, dirs_exist_ok=True
            )
            shutil.rmtree(folder)

        def finish() -> None:
            with self._writing(name):
                self._commit(name, contents, rows, [self._send(name)])
            then()

        pool = ThreadPoolExecutor(1, "checkpoint")
        self._pending = pool.submit(finish)
        pool.shutdown(wait=False)

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            with writing(join(self.store.location, name)):
                yield
        except StorageError as error:
            # The driver removes it. If this rank did, another would blame the missing folder.
            raise CheckpointWriteError(str(error), name) from None

    def _send(self, name: str) -> dict[str, int]:
        sums = _seal(self.store.path / name)
        self.store.push(name)
        self.store.forget(name)
        return sums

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
        codec.save_sharded(checkpoint / SHARDED)
        if writer.has_views:
            self.warn(
                "NumPy arrays in the optimizer state share memory, and after a resume or restart "
                "they no longer would. Keep only the whole array, and slice it in each step."
            )
        mine: dict[str, Any] = {
            **dict(zip(("shared", "own"), digests, strict=True)),
            "outline": self._origin.outline,
            "used": sorted(writer.used),
            "refilled": sorted(writer.refilled),
            "unsaved": [*self._unsaved.changed(), *codec.unsaved(state)],
        }
        ranks = self.peers.gather(mine)
        self._warn_of(name for rank in ranks for name in rank["unsaved"])
        return {
            "data": self.data_fingerprint,
            "devices": self.devices,
            "batch_size": self.batch_size,
            "eval_batch_size": self.eval_batch_size,
            "ranks": ranks,
            "index": index,
        }

    def _commit(
        self, name: str, contents: dict[str, Any], rows: list[Row], sums: list[dict[str, int]]
    ) -> None:
        self.fence()  # Sending may have waited out an outage.
        while len(rows) > _PAGE_ROWS:
            page, rows = json.dumps(rows[:_PAGE_ROWS]).encode(), rows[_PAGE_ROWS:]
            self.store.write(_older_rows(len(self._pages)), page)
            self._pages.append(zlib.crc32(page))
        text = json.dumps({**contents, "older_evaluations": self._pages, "evaluations": rows})
        self.store.write(f"{name}/{CONTENTS}", text)
        crc32 = {file: crc for some in sums for file, crc in some.items()}
        crc32[CONTENTS] = zlib.crc32(text.encode())
        manifest = {"format_version": FORMAT_VERSION, "crc32": crc32}
        self.store.write(f"{name}/{MANIFEST}", json.dumps(manifest, indent=1))
        for old in newest_first(self.store)[self.keep :]:
            self._discard(old)

    def restore(self, release: Callable[[], State]) -> tuple[State, Progress] | None:
        """Return the newest whole checkpoint's state and progress, if there is one.

        `release` then gives the fresh state, to which nothing else may refer any longer.
        """
        name, progress, warnings = self.peers.broadcast(self._choose)
        for warning in warnings:
            self.warn(warning)
        if name is None:
            return None
        if not self.peers.leads:
            self.store.pull(name)
        checkpoint = self.store.path / name
        contents = json.loads((checkpoint / CONTENTS).read_bytes())
        mine, codec, fresh = self._my_part(contents), self.codec(), release()
        reader = Reader(
            self._origin,
            codec,
            {**self.fixtures, **codec.fixtures(fresh)},
            codec.homes(fresh),
            partial(read_blob, checkpoint, contents["index"]),
            mine.get("used"),
            mine.get("refilled", ()),
        )
        fresh = codec.emptied(fresh)
        gc.collect()
        codec.load_sharded(checkpoint / SHARDED)
        shared = reader.loads(reader.blob(mine["shared"]).tobytes())
        own, (python_generator, numpy_generator) = reader.loads(reader.blob(mine["own"]).tobytes())
        state = codec.adopt(fresh, shared, own)
        random.setstate(python_generator)
        np.random.set_state(numpy_generator)
        self._warn_of(name for rank in contents["ranks"] for name in rank.get("unsaved", ()))
        self._pages = contents.get("older_evaluations", [])
        self.store.forget(name)
        self.peers.broadcast(lambda: self._discard_after(name))
        return state, progress

    def _choose(self) -> tuple[str | None, Progress, list[str]]:
        flaws: list[str] = []
        for name in finished(self.store):
            self.store.pull(name)
            if (flaw := flaw_of(self.store.path / name)) is None:
                try:
                    contents = json.loads((self.store.path / name / CONTENTS).read_bytes())
                    progress = progress_of(self.store, contents)
                    return name, progress, [f"{text}; going back to {name}." for text in flaws]
                except ValueError as error:
                    flaw = str(error)
            flaws.append(f"{name} is corrupt ({flaw})")
        if flaws:
            raise UsageError(
                f"Every checkpoint in {self.store.location} is corrupt: {'; '.join(flaws)}. "
                "Restore the files from a copy, or start again with --overwrite."
            )
        self._discard_after(None)
        return None, Progress(), []

    def _discard_after(self, kept: str | None) -> None:
        """Remove what is broken or unfinished, so that it is never counted among those kept."""
        for newer in itertools.takewhile(lambda name: name != kept, newest_first(self.store)):
            self._discard(newer)

    def _discard(self, name: str) -> None:
        # The manifest goes first, so that a half-deleted checkpoint never counts.
        self.store.remove(f"{name}/{MANIFEST}")
        self.store.remove(name)

    def _my_part(self, contents: Mapping[str, Any]) -> Mapping[str, Any]:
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
        ranks: list[Mapping[str, Any]] = contents["ranks"]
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
