"""Checkpoints: a folder for each, which counts once its manifest, written last, exists."""

import dataclasses
import json
import os
import random
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.blobs import BlobWriter, read_blob
from algoray.runner.errors import StorageError, UsageError
from algoray.runner.files import checksum, require_version, write_atomically, writing
from algoray.runner.peers import Peers
from algoray.runner.progress import Progress
from algoray.runner.snapshot import Codec, Origin, Reader, Writer
from algoray.runner.trainer import State

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_CONTENTS = "contents.json"
_SHARDED = "sharded"


def newest_first(folder: Path) -> list[Path]:
    """Return a trial's checkpoint folders, finished or not."""
    found = [path for path in folder.iterdir() if re.fullmatch(r"checkpoint_\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("_")[1]), reverse=True)


def _flaw(checkpoint: Path) -> str | None:
    """Return what is wrong with a finished checkpoint, if anything."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        require_version(manifest["format_version"], FORMAT_VERSION, checkpoint)
        for name, crc in manifest["crc32"].items():
            if checksum(checkpoint / name) != crc:
                return f"{name} has the wrong checksum"
    except (OSError, ValueError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def read_progress(checkpoint: Path) -> Progress:
    return Progress(**json.loads((checkpoint / _CONTENTS).read_bytes())["progress"])


@dataclass
class Checkpoints:
    """Saves and restores one trial. Every rank makes the same calls."""

    folder: Path
    keep: int
    peers: Peers
    codec: Callable[[], Codec]
    # The runner's own objects to which a state may refer.
    fixtures: Mapping[str, Any]
    data_fingerprint: str
    devices: int
    warn: Callable[[str], None]

    def survey(self, fresh: State) -> None:
        """Take note of the state that `init_optimizer_state` has just returned."""
        codec = self.codec()
        self._origin = Origin.survey(fresh, codec, {**self.fixtures, **codec.fixtures(fresh)})

    def save(self, state: State, progress: Progress) -> None:
        checkpoint = self.folder / f"checkpoint_{progress.step}"
        try:
            with writing(checkpoint):
                self.peers.decide(lambda: _make_empty(checkpoint))
                contents = self._write_state(checkpoint, state)
                contents["progress"] = dataclasses.asdict(progress)
                self.peers.decide(lambda: self._commit(checkpoint, contents))
        except StorageError:
            if not (checkpoint / MANIFEST).exists():
                shutil.rmtree(checkpoint, ignore_errors=True)  # Leaves room for the result.
            raise

    def _write_state(self, checkpoint: Path, state: State) -> dict[str, Any]:
        codec = self.codec()
        shared, own = codec.contents(state)
        fixtures = {**self.fixtures, **codec.fixtures(state)}
        with closing(BlobWriter(checkpoint, self.peers)) as blobs:
            writer = Writer(self._origin, codec, fixtures, codec.homes(state), blobs.add)
            parts = [writer.dumps(shared), writer.dumps((own, _generators()))]
            digests = [blobs.add(lambda p=p: np.frombuffer(p, np.uint8)) for p in parts]  # type: ignore[misc]
            index = blobs.finish()
        codec.save_sharded(checkpoint / _SHARDED)
        ranks = self.peers.gather([self._origin.outline, *digests])
        return {
            "data": self.data_fingerprint,
            "devices": self.devices,
            "ranks": [dict(zip(("outline", "shared", "own"), r, strict=True)) for r in ranks],
            "index": index,
        }

    def _commit(self, checkpoint: Path, contents: Mapping[str, Any]) -> None:
        write_atomically(checkpoint / _CONTENTS, json.dumps(contents))
        files = [path for path in checkpoint.rglob("*") if path.is_file()]
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        sums = {path.relative_to(checkpoint).as_posix(): checksum(path) for path in files}
        manifest = {"format_version": FORMAT_VERSION, "crc32": sums}
        write_atomically(checkpoint / MANIFEST, json.dumps(manifest, indent=1))
        for old in newest_first(self.folder)[self.keep :]:
            _discard(old)

    def restore(self, fresh: State) -> tuple[State, Progress] | None:
        """Return the newest whole checkpoint's state and progress, if there is one."""
        name, warnings = self.peers.decide(self._choose)
        for warning in warnings:
            self.warn(warning)
        if name is None:
            return None
        checkpoint = self.folder / name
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
        self.peers.decide(lambda: self._discard_after(checkpoint))
        return state, Progress(**contents["progress"])

    def _choose(self) -> tuple[str | None, list[str]]:
        finished = [path for path in newest_first(self.folder) if (path / MANIFEST).exists()]
        warnings = []
        for checkpoint in finished:
            if (flaw := _flaw(checkpoint)) is None:
                return checkpoint.name, warnings
            warnings.append(f"{checkpoint.name} is corrupt ({flaw}); trying the one before.")
        if finished:
            raise UsageError(
                f"Every checkpoint in {self.folder} is corrupt. {' '.join(warnings)} There is "
                "none. Restore the files from a copy, or start again with --overwrite."
            )
        self._discard_after(None)
        return None, []

    def _discard_after(self, checkpoint: Path | None) -> None:
        """Remove what is broken or unfinished, so that it is never counted among those kept."""
        for newer in newest_first(self.folder):
            if newer == checkpoint:
                break
            _discard(newer)

    def _my_part(self, contents: Mapping[str, Any]) -> Mapping[str, str]:
        if contents["data"] != self.data_fingerprint:
            raise UsageError(
                f"Cannot resume: the data has changed (fingerprint {contents['data']}, now "
                f"{self.data_fingerprint}). Give the --data-dir of the first attempt."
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


def _make_empty(checkpoint: Path) -> None:
    _discard(checkpoint)
    checkpoint.mkdir()


def _discard(checkpoint: Path) -> None:
    # The manifest goes first, so that a half-deleted checkpoint never counts.
    (checkpoint / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)
