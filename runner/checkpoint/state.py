"""A training state as the files of a checkpoint, and back."""

import gc
import random
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.checkpoint.blobs import BlobWriter, read_blob
from algoray.runner.checkpoint.snapshot import Codec, Origin, Reader, Writer
from algoray.runner.checkpoint.unsaved import Unsaved
from algoray.runner.errors import UsageError
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import State

SHARDED = "sharded"


class StateFiles:
    """Knows the state that `init_optimizer_state` returned. Every rank makes the same calls."""

    def __init__(
        self,
        fresh: State,
        codec: Callable[[], Codec],
        fixtures: Mapping[str, Any],
        peers: Peers,
        warn: Callable[[str], None],
        built_with: Collection[str] = (),
    ) -> None:
        """`fixtures` are the runner's own objects, to which a state may refer.

        `built_with` names the attributes that the workload had before the submission saw it.
        """
        self._codec, self._fixtures, self._peers, self._warn = codec, fixtures, peers, warn
        surveyor = codec()
        surveyor.note_fresh(fresh)
        fixtures = {**fixtures, **surveyor.fixtures(fresh)}
        self._origin = origin = Origin.survey(fresh, surveyor, fixtures)
        named = {id(value) for value in (*fixtures.values(), *surveyor.homes(fresh).values())}
        opaque = {id(reference()) for reference in origin.opaque}

        def is_saved(value: Any) -> bool:
            return id(value) in named or (
                id(value) not in opaque and origin.number(value) is not None
            )

        self._unsaved = Unsaved(fixtures["workload"], built_with, origin.opaque, is_saved)
        if origin.has_iterator:
            warn(
                "The optimizer state holds a generator, which a resume or restart would begin "
                "anew. Compute its values from global_step instead."
            )

    def _warn_of(self, names: Iterable[str]) -> None:
        for name in names:
            self._warn(
                f"No checkpoint holds {name}, which changes in training, so this trial cannot be "
                "resumed. Keep it in optimizer_state, or make it in init_optimizer_state."
            )

    def write(self, checkpoint: Path, state: State) -> dict[str, Any]:
        """Write this rank's arrays, and return what the checkpoint's contents must say of all."""
        codec = self._codec()
        shared, own = codec.contents(state)
        fixtures = {**self._fixtures, **codec.fixtures(state)}
        generators = random.getstate(), np.random.get_state()
        with closing(BlobWriter(checkpoint, self._peers)) as blobs:
            writer = Writer(self._origin, codec, fixtures, codec.homes(state), blobs.add)
            parts = [writer.dumps(shared), writer.dumps((own, generators))]
            digests = [blobs.add(partial(np.frombuffer, part, np.uint8)) for part in parts]
            index = blobs.finish()
        codec.save_sharded(checkpoint / SHARDED)
        if writer.has_views:
            self._warn(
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
        ranks = self._peers.gather(mine)
        self._warn_of(name for rank in ranks for name in rank["unsaved"])
        return {"ranks": ranks, "index": index}

    def read(
        self,
        checkpoint: Path,
        contents: Mapping[str, Any],
        devices: int,
        release: Callable[[], State],
    ) -> State:
        """Return this rank's saved state, put into the fresh one that `release` gives."""
        mine, codec, fresh = self._my_part(contents, devices), self._codec(), release()
        reader = Reader(
            self._origin,
            codec,
            {**self._fixtures, **codec.fixtures(fresh)},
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
        state: State = codec.adopt(fresh, shared, own)
        random.setstate(python_generator)
        np.random.set_state(numpy_generator)
        return state

    def _my_part(self, contents: Mapping[str, Any], devices: int) -> Mapping[str, Any]:
        peers = self._peers
        ranks: list[Mapping[str, Any]] = contents["ranks"]
        if (len(ranks), contents["devices"]) == (peers.workers, devices):
            return ranks[peers.rank]
        outlines = {*peers.gather(self._origin.outline), *(rank["outline"] for rank in ranks)}
        if len(outlines) > 1 or len({rank["shared"] for rank in ranks}) > 1:
            raise UsageError(
                f"Cannot resume on {peers.workers} workers: this submission's state depends "
                f"on the rank or their number. Use --workers {len(ranks)}, with "
                f"{contents['devices']} devices in all, as before."
            )
        return ranks[peers.rank % len(ranks)]
