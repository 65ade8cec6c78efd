"""Putting one worker's parts together: trainer, workload, submission and batch sizes."""

import importlib
import math
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from algoray.algorithms.optimizer import member
from algoray.algorithms.registry import built_in
from algoray.algorithms.splitting import made_to_split, micro_batch_count
from algoray.compat.code.loading import loaded, module_of
from algoray.compat.code.project import Project
from algoray.compat.official_workloads import give_official_class_name
from algoray.runner import frameworks
from algoray.runner.data import BatchShard, Source
from algoray.runner.errors import UsageError
from algoray.runner.facts import OFFICIAL_GPUS, Setup
from algoray.runner.options.config import cache_home
from algoray.runner.options.hyperparameters import watched
from algoray.runner.records.step_observer import StepObserver
from algoray.runner.submission import Submission
from algoray.runner.system.machine import driver_fault, has_gpus
from algoray.runner.trainer import Hardware, Trainer
from algoray.trainers import shard_mode
from algoray.trials import varied
from algoray.trials.plan import Plan
from algoray.trials.requirements import cannot_shard, check_batch
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.user_log import UserLog
from algoray.workloads.common.workload import BaseWorkload
from algoray.workloads.registry import base_name, build_workload


@dataclass(frozen=True)
class WorkerComponents:
    hardware: Hardware
    trainer: Trainer
    workload: BaseWorkload[Any]
    submission: Submission
    shard: BatchShard
    eval_shard: BatchShard
    hyperparameters: Any
    # The hyperparameters that nothing has read so far.
    unread: set[str]


def hardware_of(plan: Plan, context: WorkerContext) -> Hardware:
    config, layout = plan.config, context.layout
    gpu = layout.gpu
    if gpu and not has_gpus():
        raise UsageError(
            f"Ray granted GPUs on {context.node}, but none works there. Mend its driver, or take "
            "the node out; `algoray doctor` checks all nodes, and --device cpu trains without GPUs."
        )
    if not gpu and config.device == "auto" and (fault := driver_fault()):
        raise UsageError(
            f"The GPUs of {context.node} do not work: nvidia-smi says {fault!r:.200}. Mend its "
            "driver, or train without GPUs by giving --device cpu."
        )
    compiles = gpu if config.torch_compile is None else config.torch_compile
    caches = config.size == "tiny" if config.compile_cache is None else config.compile_cache
    return Hardware(
        rank_info=context.rank_info,
        gpu=gpu,
        devices=layout.devices_per_worker,
        threads=1 if config.size == "tiny" or plan.facts.kernels.one_thread else layout.threads,
        setup=Setup(config.precision, plan.pmap, compiles and plan.framework == "pytorch"),
        kernels=plan.facts.kernels,
        compile_cache=cache_home() / "compiled" if caches else None,
        quick_compile=config.size == "tiny" and not gpu,
    )


def start_trainer(plan: Plan, context: WorkerContext, hardware: Hardware) -> Trainer:
    module = f"algoray.trainers.{frameworks.family(plan.framework)}_trainer"
    trainer: Trainer = importlib.import_module(module).Trainer(hardware, context.peers)
    return trainer


def assemble(
    plan: Plan,
    context: WorkerContext,
    source: Source,
    stack: ExitStack,
    project: Project | None = None,
) -> WorkerComponents:
    """Return the parts; they stay usable until the stack is closed."""
    config, bundle = plan.config, plan.submission.bundle
    context.enter("setting up")
    hardware = hardware_of(plan, context)
    stack.enter_context(frameworks.activated(plan.framework))
    trainer = start_trainer(plan, context, hardware)
    for note in (*plan.notes, *trainer.missed_settings):
        context.warn(note)
    # After an error the other ranks may never come, and leaving together would wait for them.
    stack.push(lambda error, *_: trainer.close() if not error or not context.own_process else None)
    shard_mode.choose(config.shard)
    stack.callback(shard_mode.choose, "none")
    # A submission that uses these generators unseeded is repeatable, and alike on all ranks.
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    random.seed(plan.seed)
    np.random.seed(plan.seed % 2**32)
    if bundle and (optimizer := plan.submission.optimizer):
        make = member(stack.enter_context(module_of(project or bundle)), optimizer, bundle.entry)
        submission = built_in(plan.submission.name, plan.framework, make)
    elif bundle:
        submission = stack.enter_context(loaded(project or bundle, plan.framework))
    else:
        submission = built_in(plan.submission.name, plan.framework)
    if config.shard not in ("none", *submission.shard_modes):
        raise cannot_shard(plan)
    layout = context.layout
    batch_size = config.batch_size or _batch_size(plan, submission, context.warn)
    check_batch(batch_size, layout.devices)
    shard = BatchShard(batch_size, context.peers.rank, layout.workers, layout.devices_per_worker)
    eval_shard = replace(
        shard, batch_size=_eval_batch_size(plan, submission, source, shard.devices)
    )
    workload = build_workload(plan.facts, plan.framework, hardware.setup)
    give_official_class_name(workload)
    user_log = stack.enter_context(UserLog(workload, plan.framework).receiving())
    workload.warn = context.warn
    workload.observer = StepObserver(trainer.hold)
    workload.attach_data(source)
    rows = batch_size // layout.devices
    workload.micro_batches = micro_batch_count(config.micro_batches, plan.facts, rows, context.warn)
    if workload.micro_batches > 1:
        # A JAX step sees the global batch, and a PyTorch step its own rank's part.
        whole = batch_size if plan.framework == "jax" else rows
        submission = made_to_split(submission, workload, whole, plan.name)
    submission = user_log.wrap(submission)
    trainer.attach(workload)
    hyperparameters, unread = _hyperparameters(plan, workload, context.warn)
    return WorkerComponents(
        hardware, trainer, workload, submission, shard, eval_shard, hyperparameters, unread
    )


def _ask(function: Callable[[str], Any], plan: Plan) -> int | None:
    for name in names_to_ask(plan.config.workload):
        try:
            size = function(name)
        except (ValueError, KeyError, NotImplementedError):
            continue
        if size is None:
            continue
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
            raise UsageError(
                f"{function.__name__}({name!r}) returned {size!r}. Return a positive integer."
            )
        return int(size)
    return None


def _batch_size(plan: Plan, submission: Submission, warn: Callable[[str], None]) -> int:
    if asked := _ask(submission.get_batch_size, plan):
        return plan.fit_batch(asked)
    default = plan.facts.batch_size
    warn(
        f"get_batch_size does not know {plan.config.workload!r}, so the workload's default batch "
        f"size of {default} is used."
    )
    return default


def _eval_batch_size(plan: Plan, submission: Submission, source: Source, devices: int) -> int:
    own = submission.get_eval_batch_size
    if asked := plan.config.eval_batch_size or (own and _ask(own, plan)):
        check_batch(asked, devices, "evaluation batch size")
        return asked
    per_device = plan.facts.eval_batch_size // max(devices, OFFICIAL_GPUS)
    largest = max(source.examples(split) for split in ("eval_train", "validation", "test"))
    return max(min(per_device, math.ceil(largest / devices)), 1) * devices


def _hyperparameters(
    plan: Plan, workload: BaseWorkload[Any], warn: Callable[[str], None]
) -> tuple[Any, set[str]]:
    point = plan.config.hparams
    if point is None:
        return (watched({})[0] if plan.config.ruleset == "external" else None), set()
    if plan.config.ruleset == "self":
        warn("Self-tuning has no hyperparameters, but they were given; see --ruleset external.")
    hyperparameters, unread = watched(point)
    if varied.has_conditions(plan.config):
        workload.runners_hyperparameters = varied.condition_names(plan.facts)
        unread.difference_update(workload.runners_hyperparameters)
    if isinstance(rate := point.get("dropout_rate"), int | float):
        workload.ask_dropout_rate(rate)
    if (plan.pmap or plan.submission.traits.old) and "dropout_rate" in point:
        workload.default_dropout_rate = hyperparameters.dropout_rate
    return hyperparameters, unread


def names_to_ask(workload: str) -> list[str]:
    """Return the names with which `get_batch_size` is tried, in order."""
    return list(dict.fromkeys([workload, base_name(workload)]))
