"""A training state as the files of a checkpoint, and back."""

import gc
import random
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.checkpoint.blobs import BlobWriter, Fetch, read_blob
from algoray.runner.checkpoint.holders import PLAIN
from algoray.runner.checkpoint.own_state import Change, Changes, OwnState
from algoray.runner.checkpoint.sharing import Sharing, Span, span_of_array, views_among
from algoray.runner.checkpoint.snapshot import SUBMISSION_PACKAGE, Codec, Origin, Writer
from algoray.runner.checkpoint.unpickling import Reader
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
        packages: Collection[str] = (SUBMISSION_PACKAGE,),
    ) -> None:
        """`fixtures` are the runner's own objects, to which a state may refer.

        `built_with` names the attributes that the workload had before the submission saw it, and
        `packages` hold the user's code.
        """
        self._codec, self._fixtures, self._peers, self._warn = codec, fixtures, peers, warn
        surveyor = codec()
        surveyor.note_fresh(fresh)
        fixtures = {**fixtures, **surveyor.fixtures(fresh)}
        self._origin = Origin.survey(fresh, surveyor, fixtures)
        named = (*fixtures.values(), *surveyor.homes(fresh).values())
        workload = fixtures["workload"]
        self._own = OwnState(packages, self._origin, codec(), named, workload, built_with)
        self._own.add_models(surveyor.kept_on_model(fresh))

    def write(self, checkpoint: Path, state: State) -> dict[str, Any]:
        """Write this rank's arrays, and return what the checkpoint's contents must say of all."""
        # First, since a writer keeps alive all that it can name.
        unsaved = self._codec().unsaved(state)
        found = self._own.changes(partial(self._can_store, state))
        with closing(BlobWriter(checkpoint, self._peers)) as blobs:
            codec, writer, parts = self._pickled(state, found, blobs.add, Sharing())
            sharing = Sharing(views_among(self._spans(state, writer)), writer.addresses())
            if sharing.views or sharing.addresses:
                # That is rare, and shows only now. The arrays are stored by content, so once.
                codec, writer, parts = self._pickled(state, found, blobs.add, sharing)
            shared, own = (blobs.add(partial(np.frombuffer, part, np.uint8)) for part in parts)
            index = blobs.finish()
        codec.save_sharded(checkpoint / SHARDED)
        mine: dict[str, Any] = {
            "shared": shared,
            "own": own,
            "outline": self._origin.outline,
            "used": sorted(writer.used),
            "refilled": sorted(writer.refilled),
            "late_modules": list(self._own.late_modules),
            "unsaved": [*found.lost, *unsaved],
        }
        ranks = self._peers.gather(mine)
        for name in (name for rank in ranks for name in rank["unsaved"]):
            self._warn(
                f"No checkpoint can hold {name}, so this trial cannot be resumed, and starts again "
                "if it loses a worker. Keep plain values in optimizer_state instead."
            )
        return {"ranks": ranks, "index": index}

    def _homes(self, codec: Codec, state: State) -> dict[str, Any]:
        return {**self._own.homes(), **codec.homes(state)}

    def _writer(
        self, codec: Codec, state: State, add_blob: Callable[[Fetch], str], sharing: Sharing
    ) -> Writer:
        fixtures, homes = {**self._fixtures, **codec.fixtures(state)}, self._homes(codec, state)
        return Writer(self._origin, codec, fixtures, homes, add_blob, self._own.name_of, sharing)

    def _pickled(
        self, state: State, found: Changes, add_blob: Callable[[Fetch], str], sharing: Sharing
    ) -> tuple[Codec, Writer, list[bytes]]:
        codec = self._codec()
        writer = self._writer(codec, state, add_blob, sharing)
        shared, own = codec.contents(state)
        beside = [tuple(change) for change in found.changes], found.in_place
        generators = random.getstate(), np.random.get_state()
        return codec, writer, [writer.dumps(shared, beside), writer.dumps((own, generators))]

    def _can_store(self, state: State, value: Any) -> bool:
        if all(isinstance(part, PLAIN) for part in value):
            return True
        try:
            self._writer(self._codec(), state, lambda fetch: "", Sharing()).dumps(None, value)
        except Exception:
            return False
        return True

    def _spans(self, state: State, writer: Writer) -> list[Span]:
        """Return the memory that the pickles hold, and that which a resume finds in place."""
        codec, spans = self._codec(), dict(writer.spans)
        for home in self._homes(codec, state).values():
            if span := codec.span_of(home):
                spans[id(home)] = span._replace(has_home=True)
        for array in self._own.arrays():
            spans[id(array)] = span_of_array(array, has_home=True)
        return list(spans.values())

    def read(
        self,
        checkpoint: Path,
        contents: Mapping[str, Any],
        devices: int,
        release: Callable[[], State],
    ) -> State:
        """Return this rank's saved state, put into the fresh one that `release` gives."""
        mine = self._my_part(contents, devices)
        if "late_modules" not in mine and self._origin.once_lost:
            raise UsageError(
                f"Cannot resume exactly: the optimizer state holds {self._origin.once_lost}, which "
                "the release that wrote this checkpoint did not save. Start again with --overwrite."
            )
        self._own.import_again(mine.get("late_modules", ()))
        codec, fresh = self._codec(), release()
        reader = Reader(
            self._origin,
            codec,
            {**self._fixtures, **codec.fixtures(fresh)},
            self._homes(codec, fresh),
            partial(read_blob, checkpoint, contents["index"]),
            mine.get("used"),
            mine.get("refilled", ()),
            self._own.find,
        )
        fresh = codec.emptied(fresh)
        gc.collect()
        codec.load_sharded(checkpoint / SHARDED)
        shared, *beside = reader.loads(reader.blob(mine["shared"]).tobytes())
        ((own, generators),) = reader.loads(reader.blob(mine["own"]).tobytes())
        for changes, _ in beside:
            self._own.apply(Change(*change) for change in changes)
        state: State = codec.adopt(fresh, shared, own)
        random.setstate(generators[0])
        np.random.set_state(generators[1])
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
