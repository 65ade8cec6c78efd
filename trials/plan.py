"""From options to a plan: all that can be checked before any worker starts is checked here."""

import math
import secrets
import types
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from algoray import __version__
from algoray.algorithms import registry as algorithms
from algoray.compat.bundle import Bundle, gather
from algoray.compat.traits import Traits, plain_batch_size, read_traits
from algoray.runner import frameworks, storage
from algoray.runner.config import Options, RunConfig, default_data_dir
from algoray.runner.errors import UsageError, require_modules, unknown
from algoray.runner.facts import Facts, Framework, budget_s
from algoray.runner.loop import Schedule
from algoray.workloads.registry import base_name, find_facts

Settled = TypeVar("Settled", bound=Options)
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

    @property
    def facts(self) -> Facts[Any]:
        return find_facts(self.config.workload, self.config.size)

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
            config.max_steps,
            config.eval_splits,
            config.stop_at_target,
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


def read_entry(submission: str) -> Entry:
    """Return a built-in algorithm by its name, or else the submission at that path."""
    path = Path(submission).expanduser()
    if submission in algorithms.names():
        if (path / "submission.py").exists():
            raise UsageError(
                f"{submission!r} names a built-in algorithm and a folder here. Give "
                f"./{submission} for the folder, or run from elsewhere for the algorithm."
            )
        return Entry(submission)
    if not path.exists():
        if path.suffix or len(path.parts) > 1:
            raise UsageError(f"The submission {submission} does not exist. Check the path.")
        raise unknown("submission", submission, algorithms.names())
    bundle = gather(path)
    return Entry(bundle.name, bundle, read_traits(bundle))


def settle(options: Settled, entry: Entry, *, local: bool) -> Settled:
    """Return the options with defaults filled in; `local` says that this machine will train."""
    if options.resume and options.overwrite:
        raise UsageError("--resume and --overwrite contradict each other. Give one of them.")
    if options.in_process and (
        options.address or max(options.workers or 1, options.nodes or 1) > 1
    ):
        raise UsageError(
            "--in-process trains in this one process, so it takes neither --address nor more than "
            "one of --workers or --nodes. Leave it out to use Ray."
        )
    if options.in_process and options.install_requirements:
        raise UsageError("--install-requirements needs Ray. With --in-process, use pip yourself.")
    name = options.name or entry.name
    if not name or name.startswith(".") or "/" in name or "\\" in name:
        raise UsageError(f"{name!r} cannot name the results' folder. Give --name a plain word.")
    framework = _framework(options, entry)
    if local:
        frameworks.require_framework(framework)
        require_modules({"wandb": "wandb"} if options.wandb else {}, "--wandb")
    cache = options.local_cache
    return options.model_copy(
        update={
            "framework": framework,
            "out": storage.lasting(storage.settle(options.out, "--out")),
            "data_dir": storage.settle(options.data_dir or default_data_dir(), "--data-dir"),
            "local_cache": cache and storage.settle(cache, "--local-cache"),
        }
    )


def _framework(options: Options, entry: Entry) -> Framework:
    imported = entry.traits.frameworks
    if options.framework is None:
        return imported[0] if entry.bundle and imported else frameworks.default_framework()
    if imported and options.framework not in imported:
        raise UsageError(
            f"{options.submission} is written for {imported[0]}, not --framework "
            f"{options.framework}. Use --framework {imported[0]}."
        )
    return options.framework


def make_plan(config: RunConfig, entry: Entry, *, local: bool) -> Plan:
    """Return the plan of a settled configuration."""
    parts = f"study_{config.study}", f"{config.workload}_{config.framework}"
    name = config.name or entry.name
    plan = Plan(config, entry, storage.join(config.out, name, *parts, f"trial_{config.trial}"))
    facts = plan.facts
    if local:
        require_modules(facts.needs, f"The workload {facts.name}")
    if config.precision == "bf16" and not facts.supports_bf16:
        raise UsageError(f"{facts.name} has no --precision bf16. Use tf32 or float32.")
    if config.jax_style == "pmap" and (plan.framework != "jax" or not entry.bundle):
        raise UsageError("--jax-style pmap is for a JAX submission of your own. Leave it out.")
    if config.shard != "none" and (plan.pmap or not entry.traits.may_shard):
        raise cannot_shard(plan)
    if entry.bundle is None:
        algorithms.find_algorithm(entry.name).settings(
            types.SimpleNamespace(**config.hparams or {})
        )
    return plan


def cannot_shard(plan: Plan) -> UsageError:
    shard = plan.config.shard
    return UsageError(
        f"{plan.entry.name} does not support --shard {shard}: a submission opts in by listing "
        f"{shard!r} in SHARD_MODES and using algoray.sharding (docs/submissions.md), without pmap. "
        "Use --shard none."
    )


def check_batch(batch_size: int, devices: int, what: str = "batch size") -> None:
    """Refuse a global batch that the devices cannot share equally."""
    if batch_size % devices:
        flag = what.replace("evaluation", "eval").replace(" ", "-")
        raise UsageError(
            f"The {what} {batch_size} does not divide over {devices} devices. Use "
            f"{math.gcd(batch_size, devices)} (--workers, --devices-per-worker), or "
            f"--{flag} {devices * math.ceil(batch_size / devices)}."
        )


def names_to_ask(workload: str) -> list[str]:
    """Return the names with which `get_batch_size` is tried, in order."""
    return list(dict.fromkeys([workload, base_name(workload)]))
