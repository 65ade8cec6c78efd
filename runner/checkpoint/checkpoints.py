"""Checkpoints: a folder for each, which counts once its manifest, written last, exists."""

import copy
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algoray.runner.checkpoint.state import StateFiles
from algoray.runner.errors import CheckpointWriteError, StorageError, UsageError
from algoray.runner.progress import Progress, Row
from algoray.runner.records.history import HISTORY
from algoray.runner.system.files import checksum, require_version, writing
from algoray.runner.system.peers import Peers
from algoray.runner.system.storage import Store, join
from algoray.runner.trainer import State

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
CONTENTS = "contents.json"
# Inside a trial's last checkpoint: the weights after `prepare_for_eval`, if it holds others.
PREPARED = "prepared"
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
    counters = {"step_origin": "earlier", **contents["progress"]}
    return Progress(**counters, evaluations=rows + contents["evaluations"])


def saved_progress(store: Store) -> Progress:
    """Return how far the trial had got at its newest readable checkpoint."""
    for name in finished(store):
        with suppress(ValueError, KeyError, TypeError):
            return progress_of(store, json.loads(store.read(f"{name}/{CONTENTS}") or b""))
    return Progress()


def lost_state(store: Store) -> list[str]:
    """Name the state that the trial's newest readable checkpoint is known to lack."""
    for name in finished(store):
        with suppress(ValueError, KeyError, TypeError):
            ranks = json.loads(store.read(f"{name}/{CONTENTS}") or b"")["ranks"]
            return sorted({lost for rank in ranks for lost in rank.get("unsaved", ())})
    return []


def _is_prepared(contents: Mapping[str, Any]) -> bool:
    # Earlier releases did not say, but a step that was evaluated had been prepared.
    steps = [row["global_step"] for row in contents["evaluations"][-1:] if "global_step" in row]
    return bool(contents.get("prepared", steps == [contents["progress"]["step"]]))


def prepared_weights(store: Store, name: str) -> str | None:
    """Return where a checkpoint holds the weights that an evaluation would see, if it does."""
    if store.read(f"{name}/{PREPARED}/{MANIFEST}") is not None:
        return f"{name}/{PREPARED}"
    try:
        return name if _is_prepared(json.loads(store.read(f"{name}/{CONTENTS}") or b"")) else None
    except (ValueError, KeyError, TypeError):
        return name  # Whoever loads it says that it is corrupt.


@dataclass(frozen=True)
class Chosen:
    """The checkpoint from which an attempt carries on; without a name, it starts at step 0."""

    name: str | None = None
    progress: Progress = field(default_factory=Progress)
    prepared: bool = False
    warnings: tuple[str, ...] = ()


def choose(store: Store, *, discard_all: bool = False) -> Chosen:
    """Return the newest whole checkpoint; only the leader calls this."""
    flaws: list[str] = []
    for name in [] if discard_all else finished(store):
        store.pull(name)
        if (flaw := flaw_of(store.path / name)) is None:
            try:
                contents = json.loads((store.path / name / CONTENTS).read_bytes())
                warnings = tuple(f"{text}; going back to {name}." for text in flaws)
                return Chosen(name, progress_of(store, contents), _is_prepared(contents), warnings)
            except ValueError as error:
                flaw = str(error)
        flaws.append(f"{name} is corrupt ({flaw})")
    if flaws:
        raise UsageError(
            f"Every checkpoint in {store.location} is corrupt: {'; '.join(flaws)}. "
            "Restore the files from a copy, or start again with --overwrite."
        )
    _discard_after(store, None)
    return Chosen()


def _discard_after(store: Store, kept: str | None) -> None:
    """Remove what is broken or unfinished, so that it is never counted among those kept."""
    for newer in itertools.takewhile(lambda name: name != kept, newest_first(store)):
        _discard(store, newer)


def _discard(store: Store, name: str) -> None:
    # The manifest goes first, so that a half-deleted checkpoint never counts.
    store.remove(f"{name}/{MANIFEST}")
    store.remove(name)


@dataclass
class Checkpoints:
    """Saves and restores one trial. Every rank makes the same calls."""

    store: Store
    keep: int
    peers: Peers
    files: StateFiles
    data_fingerprint: str
    devices: int
    batch_size: int
    # Recorded so that `algoray eval` can repeat an evaluation to the digit.
    eval_batch_size: int | None = None
    # Raises unless this attempt may still write.
    fence: Callable[[], None] = lambda: None
    # Whether a checkpoint is sent and committed beside the training. All ranks must be on one node.
    background: bool = False
    # Whether the newest checkpoint holds weights that an evaluation would see.
    last_is_prepared: bool = True
    # The checksums of the pages of older evaluations, each of which is written once.
    _pages: list[int] = field(default_factory=list)
    _pending: Future[None] | None = None

    def save(
        self,
        state: State,
        progress: Progress,
        then: Callable[[], None] = lambda: None,
        prepared: bool = True,
    ) -> None:
        """Write a checkpoint, and call `then` once it counts.

        `prepared` says whether its weights are those that an evaluation would see.
        """
        self._save(f"checkpoint_{progress.step}", state, progress, then, prepared)

    def add_prepared(self, state: State, progress: Progress) -> None:
        """Add the weights to evaluate to this step's checkpoint."""
        name = f"checkpoint_{progress.step}/{PREPARED}"
        self._save(name, state._replace(optimizer=None), progress, lambda: None, prepared=True)
        self.peers.broadcast(self.wait)

    def _save(
        self, name: str, state: State, progress: Progress, then: Callable[[], None], prepared: bool
    ) -> None:
        self.wait()
        self.last_is_prepared = prepared
        store, peers = self.store, self.peers
        with self._writing(name):
            peers.broadcast(lambda: self._make_empty(name))
            (store.path / name).mkdir(parents=True, exist_ok=True)
            contents = {
                "data": self.data_fingerprint,
                "devices": self.devices,
                "batch_size": self.batch_size,
                "eval_batch_size": self.eval_batch_size,
                "prepared": prepared,
                **self.files.write(store.path / name, state),
            }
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
        _discard(self.store, name)
        (self.store.path / name).mkdir(parents=True)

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
        self._prune()

    def _prune(self) -> None:
        """Keep the newest checkpoints, and one with weights to evaluate if those have none."""
        names = newest_first(self.store)
        if len(names) <= self.keep:
            return
        evaluable = next((name for name in names if prepared_weights(self.store, name)), None)
        for old in names[self.keep :]:
            if old != evaluable:
                _discard(self.store, old)

    def restore(self, name: str, release: Callable[[], State]) -> State:
        """Return the state in the checkpoint that `choose` has found.

        `release` gives the fresh state, to which nothing else may refer any longer.
        """
        if not self.peers.leads:
            self.store.pull(name)
        checkpoint = self.store.path / name
        contents = json.loads((checkpoint / CONTENTS).read_bytes())
        self._require_same_setting(contents)
        state = self.files.read(checkpoint, contents, self.devices, release)
        self._pages = contents.get("older_evaluations", [])
        self.store.forget(name)
        self.peers.broadcast(lambda: _discard_after(self.store, name))
        return state

    def _require_same_setting(self, contents: Mapping[str, Any]) -> None:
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


def _seal(checkpoint: Path) -> dict[str, int]:
    """Wait until the files are on the disk, and return their checksums."""
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return {path.relative_to(checkpoint).as_posix(): checksum(path) for path in files}
