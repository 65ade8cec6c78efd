"""A trial's checkpoint, for whatever is not its own resume."""

import importlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from algoray.runner import frameworks
from algoray.runner.checkpoint.checkpoints import CONTENTS, finished, flaw_of
from algoray.runner.checkpoint.reading import PlainReader
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.runner.options.config import RunConfig
from algoray.runner.system import storage
from algoray.trials.folder import records


@dataclass(frozen=True)
class Checkpoint:
    """What `load_checkpoint` returns; `docs/checkpoints.md` describes the three states."""

    step: int
    params: Any
    model_state: Any
    optimizer_state: Any


@dataclass(frozen=True)
class Found:
    """A checkpoint that exists, in a store that is open."""

    store: storage.Store
    name: str
    config: RunConfig
    # Where the workload is defined, if it is the user's own.
    workload_file: str | None

    @property
    def framework(self) -> Framework:
        assert self.config.framework, "settled before it was stored"
        return self.config.framework

    def contents(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.store.read(f"{self.name}/{CONTENTS}") or b""))
        except ValueError:
            raise self._corrupt(f"{CONTENTS} cannot be read") from None

    def _corrupt(self, flaw: str) -> UsageError:
        return UsageError(
            f"{storage.join(self.store.location, self.name)} is corrupt ({flaw}). Restore it, "
            "or name an earlier checkpoint."
        )

    def load(self) -> Checkpoint:
        frameworks.require_framework(self.framework)
        self.store.pull(self.name)
        if flaw := flaw_of(self.store.path / self.name):
            raise self._corrupt(flaw)
        contents = self.contents()
        state = _weights(self.framework).read(PlainReader(self.store.path / self.name, contents))
        return Checkpoint(contents["progress"]["step"], state.params, state.model, state.optimizer)

    def put_into(self, fresh: tuple[Any, Any], *, pmap: bool = False) -> tuple[Any, Any]:
        """Return a new model's parameters and state with the saved values."""
        if self.framework != frameworks.active():
            raise UsageError(f"{self.store.location} was trained in {self.framework}. Use that.")
        saved = self.load()
        try:
            params, state = _weights(self.framework).put(
                fresh, (saved.params, saved.model_state), pmap
            )
        except UsageError as error:
            raise UsageError(
                f"The model in {self.store.location} does not fit: {error}. It is "
                f"{self.config.workload} at --size {self.config.size}."
            ) from None
        return params, state


def _weights(framework: Framework) -> Any:
    return importlib.import_module(f"algoray.trainers.{frameworks.family(framework)}_weights")


@contextmanager
def found_at(trial: str | os.PathLike[str], step: int | None = None) -> Iterator[Found]:
    """Yield the newest checkpoint of a trial's folder, or the one that the path or `step` names."""
    location = storage.resolve(os.fspath(trial), "The trial")
    if named := re.fullmatch(r"(.*)/checkpoint_(\d+)/?(\?.*)?", location):
        location, step = named[1] + (named[3] or ""), int(named[2]) if step is None else step
    with storage.opened(location) as store:
        if (start := records.stored_start(store)) is None:
            raise UsageError(
                f"{location} is not a trial's folder: it has no {records.CONFIG}. Give one such as "
                "results/nadamw/study_0/digits_jax/trial_1."
            )
        if not (names := finished(store)):
            raise UsageError(
                f"{location} has no checkpoint. Train with --keep-checkpoints 1 or more."
            )
        if (name := names[0] if step is None else f"checkpoint_{step}") not in names:
            raise UsageError(f"{location} has no {name}. Choose from: {', '.join(names)}.")
        yield Found(store, name, start["config"], start.get("workload_file"))


def load_checkpoint(trial: str | os.PathLike[str], step: int | None = None) -> Checkpoint:
    """Return the state in a trial's newest checkpoint, or in that of `step`, on the CPU.

    It needs the trial's framework, but neither Ray, nor data, nor the submission.
    """
    with found_at(trial, step) as found:
        return found.load()
