"""What a trial's workers and their supervisor tell each other, by way of a shared board."""

import json
import math
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from algoray import __version__
from algoray.algorithms import registry as algorithms
from algoray.compat.bundle import Bundle
from algoray.compat.traits import Traits, plain_batch_size
from algoray.runner import errors
from algoray.runner.facts import Facts, Framework, budget_s
from algoray.runner.loop import Schedule
from algoray.runner.options.config import RunConfig
from algoray.runner.records.calibration import Calibration
from algoray.runner.wording import counted
from algoray.workloads.registry import find_facts

_KINDS: dict[str, type[errors.AlgorayError]] = {
    kind.__name__: kind
    for kind in (
        errors.UsageError,
        errors.StorageError,
        errors.SuspendedError,
        errors.WorkerLostError,
        errors.TrialError,
    )
}


class Board(Protocol):
    """Small texts by key, seen by all processes of a command."""

    def post(self, key: str, text: str) -> None: ...
    def read(self, key: str) -> str | None: ...
    def clear(self, prefix: str) -> None: ...


class MemoryBoard:
    """The board of a command that is one process."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def post(self, key: str, text: str) -> None:
        self._texts[key] = text

    def read(self, key: str) -> str | None:
        return self._texts.get(key)

    def clear(self, prefix: str) -> None:
        self._texts = {k: text for k, text in self._texts.items() if not k.startswith(prefix)}


@dataclass
class WorkerStatus:
    """One worker's latest word."""

    host: str = ""
    node_id: str = ""
    pid: int = 0
    beats: int = 0
    training: bool = False
    done: bool = False
    step: int = 0
    clock_s: float = 0.0
    # The clock at the newest checkpoint, which no restart can undo.
    saved_s: float = 0.0
    evaluation: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The newest of the lines that the submission has printed, and the count of all.
    printed: list[str] = field(default_factory=list)
    lines_printed: int = 0
    # The error's kind, its message, and when it happened.
    failure: tuple[str, str, float] | None = None
    answer: Any = None

    def dumps(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def loads(cls, text: str | None) -> "WorkerStatus":
        return cls(**json.loads(text)) if text else cls()

    def fail(self, error: errors.AlgorayError, unix_s: float) -> None:
        kind = next(name for name, known in _KINDS.items() if isinstance(error, known))
        self.failure = self.failure or (kind, str(error), unix_s)

    def error(self) -> errors.AlgorayError | None:
        return _KINDS[self.failure[0]](self.failure[1]) if self.failure else None


@dataclass
class Word:
    """The supervisor's word to all workers."""

    bound_s: float = float("inf")
    suspend: bool = False
    abort: bool = False

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str | None) -> "Word":
        return cls(**json.loads(text)) if text else cls()


@dataclass(frozen=True)
class Layout:
    # The workers on each node.
    per_node: tuple[int, ...] = (1,)
    devices_per_worker: int = 1
    gpu: bool = False
    accelerator: str | None = None
    # For each worker's operations on the CPU.
    threads: int = 1

    @property
    def workers(self) -> int:
        return sum(self.per_node)

    @property
    def devices(self) -> int:
        return self.workers * self.devices_per_worker

    def __str__(self) -> str:
        kind = f"{self.accelerator or ''} GPU".strip() if self.gpu else "CPU device"
        parts = (self.workers, "worker"), (self.devices, kind), (len(self.per_node), "node")
        return "{} with {} on {}".format(*(counted(*part) for part in parts))


_BUILT_IN = Traits(("jax", "pytorch"), pmap=False, old=False, may_shard=True)


@dataclass(frozen=True)
class Entry:
    """A submission, read once."""

    name: str
    # None for a built-in algorithm.
    bundle: Bundle | None = None
    traits: Traits = _BUILT_IN

    @property
    def sha256(self) -> str:
        if self.bundle:
            return self.bundle.sha256
        return algorithms.source_sha256(self.name)

    @property
    def identity(self) -> str:
        """What must not change at a resume; a built-in algorithm outlasts our releases."""
        return self.bundle.sha256 if self.bundle else self.name


@dataclass(frozen=True)
class Plan:
    """One trial, ready to be sent to its workers."""

    config: RunConfig
    entry: Entry
    folder: str
    # Tells this command's own restarts from another command's work.
    job: str = field(default_factory=lambda: secrets.token_hex(6))
    # JSON files to write as `<key>_<preemption count>.json`.
    companions: Mapping[str, Any] = field(default_factory=dict)
    # From the sweep around the trial.
    departures: tuple[str, ...] = ()
    version: str = __version__
    # What --time-scale auto has come to, once the workers have seen their hardware.
    calibration: Calibration | None = None

    @property
    def official_facts(self) -> Facts[Any]:
        """The workload, without the target and the step hint that the options may give it."""
        config = self.config
        return find_facts(config.workload, config.size, config.official_faults, config.framework)

    @property
    def facts(self) -> Facts[Any]:
        config, facts = self.config, self.official_facts
        if config.target is not None:
            facts = replace(facts, target=replace(facts.target, validation=config.target))
        return replace(facts, step_hint=config.step_hint) if config.step_hint else facts

    @property
    def time_scale(self) -> float | None:
        """What a real second counts as; None for raw seconds, and until `auto` is settled."""
        if self.config.time_scale == "auto":
            return self.calibration.scale if self.calibration else None
        return self.config.time_scale

    @property
    def framework(self) -> Framework:
        assert self.config.framework, "settled with the options"
        return self.config.framework

    @property
    def seed(self) -> int:
        assert self.config.seed is not None, "settled with the folder"
        return self.config.seed

    @property
    def name(self) -> str:
        return self.config.name or self.entry.name

    @property
    def pmap(self) -> bool:
        style = self.config.jax_style
        return self.framework == "jax" and (style == "pmap" if style else self.entry.traits.pmap)

    @property
    def schedule(self) -> Schedule:
        config, facts = self.config, self.facts
        return Schedule(
            facts.target,
            config.budget or budget_s(facts.budget_s, config.ruleset),
            config.eval_period or facts.eval_period_s,
            config.max_steps or config.step_hint,
            config.eval_splits,
            config.stop_at_target,
            config.eval_every_steps,
            config.checkpoint_every if config.keep_checkpoints else math.inf,
            self.official_facts.official_step_s if config.time_scale else None,
        )

    def changed(self, **options: Any) -> "Plan":
        return replace(self, config=self.config.model_copy(update=options))

    def fit_batch(self, asked: int) -> int:
        """Return the batch size to use where the submission asks for this one."""
        return min(asked, self.facts.batch_size) if self.config.size == "tiny" else asked

    def known_batch_size(self) -> int | None:
        """Return the batch size, if that is clear without importing the submission."""
        workload, bundle = self.config.workload, self.entry.bundle
        if self.config.batch_size:
            return self.config.batch_size
        if bundle is None:
            return self.fit_batch(algorithms.batch_size(self.entry.name, workload))
        asked = plain_batch_size(bundle, workload)
        return asked and self.fit_batch(asked)
