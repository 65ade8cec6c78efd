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
from algoray.runner.checkpoint.checkpoints import CONTENTS, flaw_of, prepared_weights
from algoray.runner.checkpoint.reading import PlainReader
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.runner.options.config import TrialConfig
from algoray.runner.system import storage
from algoray.trials.folder.names import CONFIG
from algoray.trials.folder.records import StartRecord
from algoray.trials.folder.trial_folder import TrialFolder

# Earlier releases did not note whether a checkpoint's weights were fit to evaluate.
_NEVER_AVERAGED = ("adamw", "nadamw", "nesterov", "heavy_ball", "muon")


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
    record: StartRecord
    # A newer checkpoint that holds only training weights.
    passed_over: str | None = None

    @property
    def config(self) -> TrialConfig:
        return self.record.config

    @property
    def framework(self) -> Framework:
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
def found_at(
    trial: str | os.PathLike[str], step: int | None = None, *, to_evaluate: bool = False
) -> Iterator[Found]:
    """Yield the newest checkpoint of a trial's folder, or the one that the path or `step` names.

    `to_evaluate` asks for weights that `prepare_for_eval` has given, which may be an average.
    """
    location = storage.resolve(os.fspath(trial), "The trial")
    if named := re.fullmatch(r"(.*)/checkpoint_(\d+)/?(\?.*)?", location):
        location = named[1] + (named[3] or "")
        step = int(named[2]) if step is None else step
    with TrialFolder.opened(location) as folder:
        if (record := folder.record()) is None:
            raise UsageError(
                f"{location} is not a trial's folder: it has no {CONFIG}. Give one such as "
                "results/nadamw/study_0/digits_jax/trial_1."
            )
        if not (names := folder.checkpoints()):
            raise UsageError(
                f"{location} has no checkpoint. Train with --keep-checkpoints 1 or more."
            )
        name = names[0] if step is None else f"checkpoint_{step}"
        if name not in names:
            raise UsageError(f"{location} has no {name}. Choose from: {', '.join(names)}.")
        never_averaged = record.format_version <= 2 and record.submission in _NEVER_AVERAGED
        if to_evaluate and not never_averaged:
            yield _prepared(folder, record, name, or_earlier=step is None)
        else:
            yield Found(folder.store, name, record)


def _prepared(folder: TrialFolder, record: StartRecord, name: str, *, or_earlier: bool) -> Found:
    if weights := prepared_weights(folder.store, name):
        return Found(folder.store, weights, record)
    for other in folder.checkpoints():
        if not (weights := prepared_weights(folder.store, other)):
            continue
        if or_earlier:
            return Found(folder.store, weights, record, passed_over=name)
        way = f"Take {other} (--step {other.removeprefix('checkpoint_')})."
        break
    else:
        way = "No other is kept, so train on to an evaluation or to the trial's end."
    raise UsageError(
        f"{storage.join(folder.location, name)} holds training weights, which prepare_for_eval "
        f"has not seen and may replace by an average. {way}"
    )


def load_checkpoint(trial: str | os.PathLike[str], step: int | None = None) -> Checkpoint:
    """Return the state in a trial's newest checkpoint, or in that of `step`, on the CPU.

    It needs the trial's framework, but neither Ray, nor data, nor the submission.
    """
    with found_at(trial, step) as found:
        return found.load()
