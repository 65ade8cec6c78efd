"""The keyword options of the public functions, for editors and type checkers.

The configuration models check the values, and a test holds the two to the same names.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from algoray.runner.facts import Faults, Framework, Size

PathLike: TypeAlias = str | os.PathLike[str]
# Its name, or the class or function itself.
Optimizer: TypeAlias = str | Callable[..., Any]
# Seconds, or a text such as "90m".
Duration: TypeAlias = float | str


class _Common(TypedDict, total=False):
    accelerator: str
    address: str
    batch_size: int
    budget: float
    checkpoint_every: Duration
    compile_cache: bool
    data_dir: PathLike
    device: Literal["auto", "cpu", "gpu"]
    devices_per_worker: int
    eval_batch_size: int
    eval_every_steps: int
    eval_splits: Literal["validation", "all", "none"]
    frozen_after: float
    gpus_per_node: int
    gpus_per_trial: float
    in_process: bool
    init_from: PathLike
    install_requirements: bool
    jax_style: Literal["jit", "pmap"]
    keep_checkpoints: int
    loader_placement: Literal["local", "any"]
    loader_workers: int | Literal["auto"]
    local_cache: PathLike
    max_restarts: int
    micro_batches: int | Literal["auto"]
    nodes: int
    official_faults: Faults
    out: PathLike
    overwrite: bool
    precision: Literal["tf32", "float32", "bf16"]
    resume: bool
    seed: int
    set: Mapping[str, Any] | Sequence[str]
    shard: Literal["none", "optimizer", "full"]
    size: Size
    step_hint: int
    stored_code: bool
    synthetic: bool
    target: float
    torch_compile: bool
    wait_for_nodes: float
    wandb: bool
    workers: int


class _NotForCompare(TypedDict, total=False):
    eval_period: float
    hparams: PathLike | Mapping[str, Any]
    max_steps: int
    name: str
    profile: bool
    ruleset: Literal["self", "external"]
    stop_at_target: bool
    time_scale: float | Literal["auto", "off"]


class _ManyTrials(TypedDict, total=False):
    dry_run: bool
    max_concurrent: int
    max_gpu_hours: float
    objective: str
    objective_at: Literal["best", "last"]
    objective_mode: Literal["min", "max"]
    optimizer: Optimizer | Sequence[Optimizer]
    search_space: PathLike | Mapping[str, Any] | Sequence[PathLike | Mapping[str, Any]]
    seeds: int
    time_limit: Duration
    trials: int


class RunOptions(_Common, _NotForCompare, total=False):
    optimizer: Optimizer
    study: int
    trial: int | Literal["next"]


class SweepOptions(_Common, _NotForCompare, _ManyTrials, total=False):
    give_up: bool | float
    grid: bool
    prune: bool
    # Each is a name, or one of Ray Tune's objects.
    scheduler: Any
    search: Any
    studies: int


class CompareOptions(_Common, _ManyTrials, total=False):
    baseline: PathLike
    framework: Framework
    group_by: str
    submission: PathLike | Sequence[PathLike]
