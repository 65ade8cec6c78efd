"""`--loader-workers auto`: the fewest loaders that keep ahead of the step, measured once."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from algoray.runner.data import BatchShard, Source
from algoray.runner.errors import AlgorayError
from algoray.runner.options.config import cache_home
from algoray.runner.queue import Stream
from algoray.runner.system.children import call_in_child
from algoray.runner.system.files import strict_json, write_atomically
from algoray.runner.system.machine import local_cpus, local_gpus, processor
from algoray.runner.trainer import RankInfo
from algoray.runner.wording import counted
from algoray.trials.messages import Layout
from algoray.trials.plan import Plan
from algoray.trials.sources import Opener
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.loader_rates import batch_cpu_s, loaders_per_s
from algoray.trials.worker.loaders import BatchMaker
from algoray.trials.worker.step_timing import Length, time_steps
from algoray.workloads.registry import base_name, find_facts

FORMAT_VERSION = 1
# Loaders must be so much faster than the step, since their speed varies with images and disks.
MARGIN = 1.25
# A batch this quick is never worth starting processes, or timing a step.
QUICK_S = 0.02
# The trainer's own thread makes batches that take no more than this part of a step.
_THREAD_FRACTION = 0.1
_PROBE = Length(warm_up=3, steps=10, within_s=3.0)


@dataclasses.dataclass(frozen=True)
class Choice:
    loaders: int
    # The seconds of a step, and those between two batches of so many loaders.
    step_s: float
    batch_s: float


def most_loaders(trainers: int) -> int:
    """Return how many loaders each of this node's trainers may have, keeping a core itself."""
    return max(local_cpus() // trainers - 1, 1)


def most_for(plan: Plan, context: WorkerContext) -> int:
    """Return how many loaders this worker may have; `any` adds the cluster's spare cores."""
    spare = context.spare_cpus() if plan.config.loader_placement == "any" else 0
    return max(most_loaders(context.rank_info.local_workers), spare // context.layout.workers)


def fewest(cpu_s: float, step_s: float, most: int, rate: Callable[[int], float]) -> Choice:
    """Return the choice for a batch of that cost; `rate` measures batches a second by count.

    >>> fewest(cpu_s=1.0, step_s=0.25, most=16, rate=lambda count: 0.8 * count).loaders
    7
    """
    if cpu_s < max(QUICK_S, _THREAD_FRACTION * step_s):
        return Choice(0, step_s, cpu_s)
    count = min(math.ceil(MARGIN * cpu_s / step_s), most)
    while (lead := rate(count) * step_s) < MARGIN and count < most:
        count = min(math.ceil(count * MARGIN / lead), most)
    return Choice(count, step_s, step_s / lead)


def automatic(plan: Plan, context: WorkerContext, source: Source, reopen: Opener) -> int:
    """Return the number of loaders for each worker; every rank must call it."""
    if not source.costly:
        return 0
    peers, layout = context.peers, context.layout
    batch_size = plan.known_batch_size() or plan.facts.batch_size
    batch_size = math.ceil(batch_size / layout.devices) * layout.devices
    shard = BatchShard(batch_size, peers.rank, layout.workers, layout.devices_per_worker)
    setting = _setting(plan, layout, source, shard) if peers.leads else {}
    if not (choice := peers.broadcast(lambda: _recall(setting))):
        cpu_s = max(peers.gather(batch_cpu_s(source, shard, within_s=0.05)))
        if cpu_s < QUICK_S:
            return 0
        _say(context, "Measuring how many loader workers this machine needs.")
        timed_s = peers.broadcast(lambda: _probe(plan, context, reopen, shard))
        step_s = timed_s or _reference_step_s(plan) or cpu_s / local_cpus()
        most = min(peers.gather(most_for(plan, context)))
        anywhere = plan.config.loader_placement == "any"
        maker = BatchMaker(reopen, source.fingerprint, 0, shard, 0, anywhere)

        def rate(count: int) -> float:
            # All ranks at once, since they will share cores and disks in the trial too.
            return min(peers.gather(loaders_per_s(maker, count, context.loaders)))

        choice = fewest(cpu_s, peers.broadcast(lambda: step_s), most, rate)
        if timed_s and peers.leads:
            _remember(setting, choice)
    pace = f"a batch every {choice.batch_s:.3g} s, and a step takes {choice.step_s:.3g} s"
    who = counted(choice.loaders, "loader worker") if choice.loaders else "the trainer's thread"
    _say(context, f"Batches come from {who}: {pace}.")
    if choice.batch_s > choice.step_s:
        context.warn(f"Loading cannot keep up: it makes {pace}. {remedy(plan, source)}")
    return choice.loaders


def remedy(plan: Plan, source: Source) -> str:
    """Return what helps once there is a loader for every core."""
    ways = ["Use a node with more cores"]
    if not plan.config.synthetic:
        if getattr(source, "form", "decoded") != "decoded":
            ways.append("prepare the data with --cache decoded")
        if not plan.config.local_cache:
            ways.append("give --local-cache if the data lies on a file server")
    return ", or ".join(ways) + "."


def _say(context: WorkerContext, text: str) -> None:
    if context.peers.leads:
        # A worker's standard output is what reaches the console.
        print(text, file=sys.stdout if context.own_process else sys.stderr, flush=True)


def _reference_step_s(plan: Plan) -> float | None:
    return find_facts(base_name(plan.config.workload)).reference_step_s.get(plan.framework)


def _probe(plan: Plan, context: WorkerContext, reopen: Opener, shard: BatchShard) -> float | None:
    """Time NAdamW on this worker's devices, in a process whose weights and code die with it."""
    own = plan.baseline().changed(batch_size=shard.size, compile_cache=False)
    layout = dataclasses.replace(context.layout, per_node=(1,))
    rank_info = RankInfo(context.rank_info.host, gpu_index=context.rank_info.gpu_index)
    timing = functools.partial(_time_one_batch, own, layout, rank_info, context.own_process, reopen)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            no_trace = {"TMPDIR": scratch, "TRITON_CACHE_DIR": scratch, "CUDA_CACHE_DISABLE": "1"}
            return call_in_child(timing, no_trace)
    except AlgorayError as error:
        context.warn(
            "--loader-workers auto could not time a step, and goes by that of four A100s "
            f"({str(error).strip().splitlines()[-1]})."
        )
        return None


def _time_one_batch(
    plan: Plan, layout: Layout, rank_info: RankInfo, on_ray: bool, reopen: Opener
) -> float:
    def feed(shard: BatchShard, position: int) -> Any:
        return nullcontext(Stream(itertools.repeat(source.train_batch(plan.seed, position, shard))))

    source, context = (
        reopen(),
        WorkerContext(layout, rank_info=rank_info, own_process=on_ray),
    )
    return time_steps(plan, context, source, feed, _PROBE).step_s


def _setting(plan: Plan, layout: Layout, source: Source, shard: BatchShard) -> dict[str, Any]:
    """Return all that the choice depends on."""
    chosen = {
        "workload",
        "size",
        "framework",
        "precision",
        "torch_compile",
        "synthetic",
        "loader_placement",
        "official_faults",
    }
    return {
        **plan.config.model_dump(include=chosen),
        "processor": processor(),
        "cores": local_cpus(),
        "gpus": sorted(set(local_gpus())) if layout.gpu else [],
        "workers_on_node": max(layout.per_node),
        "devices_per_worker": layout.devices_per_worker,
        "batch_per_worker": shard.size,
        "data": [source.fingerprint, getattr(source, "form", ""), bool(plan.config.local_cache)],
    }


def _path(setting: Mapping[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(setting, sort_keys=True).encode()).hexdigest()[:12]
    return cache_home() / "loader_workers" / f"{setting['workload']}-{digest}.json"


def _recall(setting: Mapping[str, Any]) -> Choice | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(_path(setting).read_bytes())
        if stored["format_version"] == FORMAT_VERSION and int(stored["loaders"]) >= 0:
            return Choice(int(stored["loaders"]), float(stored["step_s"]), float(stored["batch_s"]))
    return None


def _remember(setting: Mapping[str, Any], choice: Choice) -> None:
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(choice), "setting": setting}
    with suppress(OSError):  # Then it is measured again next time.
        _path(setting).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_path(setting), strict_json(stored))
