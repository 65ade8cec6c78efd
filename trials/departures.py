"""The ways in which a trial was not an official one, each as "kind: text"."""

import hashlib
from collections.abc import Iterator, Sequence

from algoray.runner.facts import OFFICIAL_GPUS, budget_s
from algoray.runner.trainer import Hardware
from algoray.runner.wording import counted
from algoray.trials.plan import Plan
from algoray.workloads.common import differences


def of_plan(plan: Plan) -> Iterator[str]:
    config, facts = plan.config, plan.facts
    official_s = budget_s(facts.budget_s, config.ruleset)
    if config.budget not in (None, official_s):
        yield f"budget: {config.budget:g} s, not {official_s:g} s"
    if config.max_steps:
        yield f"max_steps: ended after {counted(config.max_steps, 'step')} at most"
    if config.eval_period not in (None, facts.eval_period_s):
        yield f"eval_period: {config.eval_period:g} s, not {facts.eval_period_s} s"
    if config.eval_every_steps:
        yield f"eval_every_steps: {config.eval_every_steps}, not every {facts.eval_period_s} s"
    if config.step_hint:
        yield f"step_hint: {config.step_hint}, not {plan.official_facts.step_hint}"
    if config.target is not None:
        yield f"target: {config.target:g}, not {plan.official_facts.target.validation:g}"
    if plan.time_scale:
        how = "as calibrated" if plan.calibration else "as given"
        yield f"time_scale: a second counts as {plan.time_scale:.4g}, {how}"
    if config.eval_splits == "none":
        yield "evaluation: none"
    if config.precision != "tf32":
        yield f"precision: {config.precision}, not tf32"
    if config.size != "full":
        yield f"size: {config.size}"
    for name, value in config.model_sizes.items():
        yield f"size: {name} {value}"
    if config.synthetic:
        yield "data: synthetic"
    if config.batch_size:
        yield f"batch: {config.batch_size}, set from outside the submission"
    if (config.gpus_per_trial or 1) < 1:
        yield f"shared_gpu: {config.gpus_per_trial:g} of a card, so only steps compare, not seconds"
    if config.micro_batches != 1:
        yield f"micro_batches: {config.micro_batches}; batch statistics span one micro-batch"
    if config.ruleset == "self" and config.hparams is not None:
        yield "hyperparameters: given under self-tuning"
    if config.profile:
        yield "profile: tracing is on the clock"
    if not facts.keeps_faults:
        yield "official_faults: fixed, though the targets were set with them"
    if (plan.pmap or plan.submission.traits.old) and "dropout_rate" in (config.hparams or {}):
        yield "training: an old submission's dropout_rate takes effect, which version 1.0 ignores"
    if facts.differences is not None:
        for difference in (*facts.differences, *differences.RUNNER):
            if difference.touches(plan.framework, facts.official_faults):
                yield str(difference)
    yield from plan.departures


def with_workload_code(plan: Plan, found: list[str]) -> list[str]:
    """Add the hash of what a user's workload has used to make its data and model.

    It is a condition of the trial, so the first attempt's holds.
    """
    kind = "workload: your own"
    if plan.origin is None or any(text.startswith(kind) for text in found):
        return found
    sha256 = plan.origin.sha256
    if bundle := plan.origin.bundle:
        # What a resume accepts, such as a new comment, does not set trials apart either.
        sha256 = hashlib.sha256(ascii(sorted(bundle.digests().items())).encode()).hexdigest()
    return [*found, f"{kind}, with the code {sha256[:12]}"]


def of_hardware(plan: Plan, hardware: Hardware, names: Sequence[str], nodes: int) -> Iterator[str]:
    official = all("A100" in name and "40GB" in name.replace(" ", "") for name in names)
    if not official or len(names) != OFFICIAL_GPUS or nodes > 1:
        found = ", ".join(f"{names.count(name)} x {name}" for name in sorted(set(names)))
        yield f"hardware: {found} on {counted(nodes, 'node')}, not 4 x A100 40 GB on one"
    if hardware.compile_cache:
        yield "compile_cache: the compilation cache may have shortened the clock"
    compiles = hardware.kernels.compile_model or hardware.kernels.compile_loss
    if (
        plan.framework == "pytorch"
        and hardware.gpu
        and compiles
        and not hardware.setup.torch_compile
    ):
        yield "torch_compile: off"


def of_resume(plan: Plan, preemptions: int) -> Iterator[str]:
    if preemptions:
        charged = "" if plan.time_scale else "; recompiling was charged"
        yield f"resume: resumed {counted(preemptions, 'time')}{charged}"
