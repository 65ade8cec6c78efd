"""`algoray submission-runner`: the official runner's command line and folders."""

import dataclasses
import functools
import os
import platform
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from algoray.cli import official_flags
from algoray.cluster.connection import connected
from algoray.cluster.preparing import on_ray_data
from algoray.datasets import catalogue
from algoray.datasets.cache import cache_folder
from algoray.datasets.local_cache import corpora_of
from algoray.datasets.official_folder import place_for_caches
from algoray.datasets.preparation import one_by_one
from algoray.launch.run import check_here, plan_trial, run_plan
from algoray.runner.errors import UsageError
from algoray.runner.options import search_space
from algoray.runner.options.config import RunConfig, build_config
from algoray.runner.options.hyperparameters import Point
from algoray.runner.system import storage
from algoray.runner.system.environment import environment
from algoray.runner.system.machine import local_cpus, local_gpus
from algoray.trials.driver.console import summary
from algoray.trials.folder.trial_folder import TrialFolder, remove_trial, trial_folders
from algoray.trials.plan import Plan

_ALL_CHECKPOINTS = 1_000_000


def submission_runner(arguments: Sequence[str]) -> None:
    flags, ours = official_flags.parse(arguments)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Under torchrun, one process starts as many workers as were asked for.
        if os.environ["RANK"] != "0":
            return
        ours.setdefault("workers", os.environ["WORLD_SIZE"])
    name = (
        flags["experiment_name"] + time.strftime("-%Y-%m-%d-%H-%M-%S") * flags["append_timestamp"]
    )
    root = storage.lasting(storage.resolve(flags["experiment_dir"], "--experiment_dir"))
    parts = *filter(None, name.split("/")), f"{flags['workload']}_{flags['framework']}"
    location = storage.join(root, *parts)
    plans = [_plan(flags, ours, location, index, point) for index, point in _points(flags)]
    data_dir = _prepare_data(plans[0], flags)
    plans = [plan.changed(data_dir=data_dir) for plan in plans]
    check_here(plans[0])
    with ExitStack() as stack:
        if flags["set_pytorch_max_split_size"]:
            stack.enter_context(environment({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:256"}))
        if len(plans) > 1 and not plans[0].config.in_process:
            stack.enter_context(connected(plans[0].config.address))
        results = [run_plan(plans[0])]
        print(summary(results[0]))
        whole = flags["hparam_start_index"] is None and flags["hparam_end_index"] is None
        for old in trial_folders(location) if flags["overwrite"] and whole else ():
            if old != plans[0].folder:
                remove_trial(old)
        for plan in plans[1:]:
            results.append(run_plan(plan))
            print(summary(results[-1]))
    times = [result.time_to_target_s for result in results if result.time_to_target_s is not None]
    print(f"Final {flags['workload']} score: {min(times, default=float('inf'))}")


def _points(flags: dict[str, Any]) -> list[tuple[int, Point | None]]:
    file, count = flags["tuning_search_space"], flags["num_tuning_trials"]
    if flags["tuning_ruleset"] == "self":
        if file:
            raise UsageError("Self-tuning has no search space. Leave --tuning_search_space out.")
        return [(0, None)]
    if not file:
        raise UsageError(
            "External tuning needs --tuning_search_space; or use --tuning_ruleset=self."
        )
    space = search_space.load_search_space(Path(file))
    if isinstance(space, search_space.PointList):
        points = list(space.points[: max(count, 0)])
    else:
        points = search_space.quasi_random_points(space, count)
    start, end = flags["hparam_start_index"], flags["hparam_end_index"]
    if not (chosen := list(enumerate(points))[start:end]):
        raise UsageError(
            f"--num_tuning_trials={count} gives {len(points)} points, and none has an index from "
            f"--hparam_start_index={start} to before --hparam_end_index={end}. Change those."
        )
    return list(chosen)


def _plan(
    flags: dict[str, Any], ours: dict[str, Any], location: str, index: int, point: Point | None
) -> Plan:
    trial = storage.join(location, f"trial_{index + 1}")
    resume = flags["resume_last_run"] and not flags["overwrite"]
    seed = None if flags["rng_seed"] is None else flags["rng_seed"] + index
    kept = _ALL_CHECKPOINTS if flags["save_intermediate_checkpoints"] else 1
    values = {
        **{name: flags[name] for name in ("workload", "framework", "data_dir", "torch_compile")},
        "submission": flags["submission_path"],
        "ruleset": flags["tuning_ruleset"],
        "trial": index + 1,
        "seed": seed,
        "time_scale": "off",
        "out": flags["experiment_dir"],
        "max_steps": flags["max_global_steps"],
        "eval_splits": "none" if flags["skip_evals"] else "all",
        "keep_checkpoints": kept if flags["save_checkpoints"] else 0,
        # Given at all, it has each evaluation saved, as the official flag says.
        "checkpoint_every": "10m",
        "resume": resume,
        "overwrite": flags["overwrite"],
        "wandb": flags["use_wandb"],
        "profile": flags["profile"] or flags["capture_jax_trace"],
    }
    plan = plan_trial(build_config(RunConfig, values | ours).changed(hparams=point), varies=False)
    plan = dataclasses.replace(plan, key_ruleset=plan.config.ruleset)
    with TrialFolder.opened(trial) as folder:
        if resume and (record := folder.record()):
            plan = record.followed_by(plan)  # The metadata has the seed.
    companions = {"flags": flags | ours, "meta_data": _metadata(plan)}
    return dataclasses.replace(plan, folder=trial, companions=companions)


def _metadata(plan: Plan) -> dict[str, Any]:
    facts, gpus = plan.facts, local_gpus()
    workload = {
        "target_metric_name": facts.target.metric,
        "validation_target_value": facts.target.validation,
        "test_target_value": facts.target.test,
        "max_allowed_runtime_sec": facts.budget_s,
        "eval_period_time_sec": facts.eval_period_s,
        "step_hint": facts.step_hint,
        "eval_batch_size": facts.eval_batch_size,
        **{f"num_{split}_examples": size for split, size in vars(facts.examples).items()},
    }
    return {f"workload.{name}": value for name, value in workload.items()} | {
        "rng_seed": plan.seed,
        "os_platform": platform.platform(),
        "python_version": platform.python_version(),
        "cpu_count": local_cpus(),
        "gpu_count": len(gpus),
        "gpu_model_name": gpus[0] if gpus else None,
    }


def _prepare_data(plan: Plan, flags: dict[str, Any]) -> str | None:
    """Make our cache of a folder of official data, once, and return the folder that holds it."""
    config, corpora = plan.config, corpora_of(plan.facts.name)
    official = Path(config.data_dir or "")
    if config.synthetic or not corpora or not official.is_dir() or not any(official.iterdir()):
        return config.data_dir
    sources = {corpora[0]: official}
    if flags["imagenet_v2_data_dir"] and "imagenet_v2" in corpora:
        sources["imagenet_v2"] = Path(storage.resolve(flags["imagenet_v2_data_dir"], "It"))
    if all(cache_folder(official, corpus).exists() for corpus in sources):
        return config.data_dir
    data_dir = place_for_caches(official, corpora)
    vocabulary = flags["librispeech_tokenizer_vocab_path"]
    execute: Any = (
        one_by_one if config.in_process else functools.partial(on_ray_data, config.address)
    )
    for corpus, source in sources.items():
        if not cache_folder(data_dir, corpus).exists():
            print(f"Preparing {corpus} from {source} once, in {data_dir}.", file=sys.stderr)
            own = corpus == "librispeech" and vocabulary
            options = {"tokenizer": storage.resolve(vocabulary, "It")} if own else {}
            catalogue.prepare_in(
                str(data_dir), corpus, source, options, overwrite=False, execute=execute
            )
    return str(data_dir)
