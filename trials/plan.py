"""One trial, resolved and checked."""

import hashlib
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from algoray import __version__
from algoray.algorithms import registry as algorithms
from algoray.compat.code.bundle import Bundle
from algoray.compat.code.traits import Traits, plain_batch_size
from algoray.runner.facts import Facts, Framework, Ruleset, budget_s
from algoray.runner.loop import Schedule
from algoray.runner.options.config import Options, RunConfig, TrialConfig
from algoray.runner.records.calibration import Calibration
from algoray.workloads.custom.loading import Origin
from algoray.workloads.registry import find_facts

MEASURING_SEED = 2**62 + 1
# An optimizer's code is kept as a submission's is.
Role = Literal["submission", "workload"]
_BUILT_IN = Traits(("jax", "pytorch"), pmap=False, old=False, may_shard=True)


def has_official_pace(options: Options, facts: Facts[Any]) -> bool:
    """Say whether the budget is one of the benchmark's, which were set on the official machine."""
    return (
        facts.kind != "development"
        and options.size == "full"
        and not getattr(options, "model_sizes", None)
    )


@dataclass(frozen=True)
class SubmissionSource:
    """A submission, read once."""

    name: str
    # None for a built-in algorithm.
    bundle: Bundle | None = None
    traits: Traits = _BUILT_IN
    # Under `--optimizer`, its class or function; a bundle then holds that, and no submission.
    optimizer: str | None = None

    @property
    def uses_our_step(self) -> bool:
        return self.bundle is None or self.optimizer is not None

    @property
    def sha256(self) -> str:
        if self.bundle and self.optimizer:
            return hashlib.sha256(f"{self.bundle.sha256}:{self.optimizer}".encode()).hexdigest()
        if self.bundle:
            return self.bundle.sha256
        return algorithms.source_sha256(self.name)

    @property
    def digests(self) -> dict[str, str]:
        """What must agree, wherever two trials both have it, for them to have run one version."""
        if self.bundle is None:
            return {"": self.sha256[:16]}
        return self.bundle.digests() | ({":optimizer": self.optimizer} if self.optimizer else {})

    @property
    def identity(self) -> str:
        """What must not change at a resume; a built-in algorithm outlasts our releases."""
        return self.sha256 if self.bundle else self.name


@dataclass(frozen=True)
class Plan:
    """One trial, ready to be sent to its workers."""

    config: TrialConfig
    submission: SubmissionSource
    folder: str
    # Tells this command's own restarts from another command's work.
    job: str = field(default_factory=lambda: secrets.token_hex(6))
    # The options that the user left open, which a resume takes from the trial's record.
    inherits: frozenset[str] = frozenset()
    # The ruleset whose official keys the seed leads to. They differ, and trials of one seed must
    # be paired, so only `submission-runner` and trials of earlier releases go by their own.
    key_ruleset: Ruleset = "self"
    # JSON files to write as `<key>_<preemption count>.json`.
    companions: Mapping[str, Any] = field(default_factory=dict)
    # From the sweep around the trial.
    departures: tuple[str, ...] = ()
    # What was decided for the user, and is shown with the warnings.
    notes: tuple[str, ...] = ()
    version: str = __version__
    # What --time-scale auto has come to, once the workers have seen their hardware.
    calibration: Calibration | None = None
    # The code of a workload of the user's own; a process that receives it knows the workload.
    origin: Origin | None = None

    @property
    def official_facts(self) -> Facts[Any]:
        """The workload, without the target and the step hint that the options may give it."""
        config = self.config
        found = find_facts(config.workload, config.size, config.official_faults, config.framework)
        return found.resized(config.model_sizes)

    @property
    def facts(self) -> Facts[Any]:
        config, facts = self.config, self.official_facts
        if config.target is not None:
            facts = replace(facts, target=replace(facts.target, validation=config.target))
        return replace(facts, step_hint=config.step_hint) if config.step_hint else facts

    @property
    def target(self) -> dict[str, Any]:
        """The validation target, as records hold it."""
        target = self.facts.target
        return {
            "metric": f"validation/{target.metric}",
            "value": target.validation,
            "higher_is_better": target.higher_is_better,
        }

    @property
    def time_scale(self) -> float | None:
        """What a real second counts as; None for raw seconds, and until `auto` is calibrated."""
        if self.config.time_scale == "auto":
            return self.calibration.scale if self.calibration else None
        return None if self.config.time_scale == "off" else self.config.time_scale

    @property
    def framework(self) -> Framework:
        return self.config.framework

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def name(self) -> str:
        return self.config.name or self.submission.name

    @property
    def pmap(self) -> bool:
        style = self.config.jax_style
        return self.framework == "jax" and (
            style == "pmap" if style else self.submission.traits.pmap
        )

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
            scaled=config.time_scale != "off",
        )

    @property
    def bundles(self) -> dict[Role, Bundle]:
        """The user's code in the trial."""
        found: dict[Role, Bundle | None] = {
            "submission": self.submission.bundle,
            "workload": self.origin.bundle if self.origin else None,
        }
        return {role: bundle for role, bundle in found.items() if bundle}

    def with_bundles(self, bundles: Mapping[Role, Bundle]) -> "Plan":
        submission, origin = self.submission, self.origin
        if "submission" in bundles:
            submission = replace(submission, bundle=bundles["submission"])
        if origin and "workload" in bundles:
            origin = replace(origin, bundle=bundles["workload"])
        return replace(self, submission=submission, origin=origin)

    def changed(self, **options: Any) -> "Plan":
        return replace(self, config=self.config.changed(**options))

    def baseline(self) -> "Plan":
        """Return the plan of NAdamW, which set the official pace, on the same data and devices."""
        usual = (
            "submission",
            "ruleset",
            "hparams",
            "jax_style",
            "shard",
            "batch_size",
            "eval_batch_size",
            "step_hint",
            "init_from",
            "compile_cache",
        )
        plain = {name: RunConfig.model_fields[name].default for name in usual}
        # The seed is no trial's, in all likelihood, so that measuring warms no trial's pages.
        return replace(self, submission=SubmissionSource("nadamw"), companions={}).changed(
            **plain, seed=MEASURING_SEED
        )

    def fit_batch(self, asked: int) -> int:
        """Return the batch size to use where the submission asks for this one."""
        return min(asked, self.facts.batch_size) if self.config.size != "full" else asked

    def known_batch_size(self) -> int | None:
        """Return the batch size, if that is clear without importing the submission."""
        workload, bundle = self.config.workload, self.submission.bundle
        if self.config.batch_size:
            return self.config.batch_size
        if bundle is None or self.submission.optimizer:
            return self.fit_batch(algorithms.batch_size(self.submission.name, workload))
        asked = plain_batch_size(bundle, workload)
        return asked and self.fit_batch(asked)
