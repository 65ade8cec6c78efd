"""How a trial's workers and devices are spread over nodes."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from algoray.runner.errors import UsageError
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.options.config import Options
from algoray.runner.system.machine import local_cpus, local_gpus
from algoray.runner.wording import counted
from algoray.trials.messages import Layout
from algoray.trials.plan import Plan
from algoray.trials.requirements import check_batch


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int = 0
    accelerator: str | None = None
    # Whether it is only a guess at what an autoscaler may start.
    assumed: bool = False


def this_machine() -> Node:
    gpus = local_gpus()
    return Node(local_cpus(), len(gpus), gpus[0] if gpus else None)


def has_gpus_of(node: Node, accelerator: str | None) -> bool:
    return bool(node.gpus) and _matches(node, accelerator)


def _matches(node: Node, accelerator: str | None) -> bool:
    return (accelerator or "").lower() in (node.accelerator or "").lower()


def _room(nodes: Sequence[Node], gpu: bool, accelerator: str | None, devices: int) -> list[int]:
    """Return how many workers each node holds, the largest first."""
    fitting = [node for node in nodes if _matches(node, accelerator)]
    return sorted((node.gpus // devices if gpu else node.cpus for node in fitting), reverse=True)


def _fits(per_node: Sequence[int], room: Sequence[int]) -> bool:
    return len(per_node) <= len(room) and all(map(int.__le__, per_node, room))


def choose_layout(options: Options, nodes: Sequence[Node], *, check: bool = True) -> Layout:
    """Return the layout that the options ask for; with `check`, only one that the nodes hold."""
    if share := options.gpus_per_trial:
        more = (options.workers, options.devices_per_worker, options.nodes, options.gpus_per_node)
        if any(count not in (None, 1) for count in more):
            raise UsageError(
                "--gpus-per-trial gives a trial one worker. Leave the other counts out."
            )
        options = options.changed(gpus_per_node=1)
    asks_for_gpus = options.gpus_per_node or options.accelerator
    if asks_for_gpus and options.device == "cpu":
        raise UsageError("--device cpu contradicts the options that ask for GPUs. Drop one.")
    if options.framework == "pytorch" and (each := options.devices_per_worker or 1) > 1:
        raise UsageError(
            f"--devices-per-worker {options.devices_per_worker} is for JAX; PyTorch has a process "
            f"for each device. Use --workers {each * (options.workers or 1)}."
        )
    gpu = bool(asks_for_gpus) or options.device == "gpu"
    gpu = gpu or (options.device == "auto" and any(node.gpus for node in nodes))
    if gpu:
        known = [n for n in nodes if not n.assumed and has_gpus_of(n, options.accelerator)]
        workers, devices, spread = _on_gpus(
            options, _room(known or nodes, True, options.accelerator, 1)
        )
    else:
        workers, spread = options.workers or options.nodes or 1, options.nodes
        devices = options.devices_per_worker or 1
    room = _room(nodes, gpu, options.accelerator, devices)
    if spread and workers % spread:
        raise UsageError(
            f"{counted(workers, 'worker')} do not split over --nodes {spread}. "
            f"Use --workers {spread * math.ceil(workers / spread)}."
        )
    per_node = (workers // spread,) * spread if spread else _packed(workers, room)
    cpus = min((node.cpus for node in nodes if node.cpus), default=1)
    threads = 1 if gpu else max(cpus // max(per_node), 1)
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        threads = max(int(chosen), 1)
    layout = Layout(per_node, devices, gpu, options.accelerator, threads, share or 1)
    if check and not _fits(per_node, room):
        raise _too_small(layout, nodes)
    return layout


def _on_gpus(options: Options, room: list[int]) -> tuple[int, int, int | None]:
    """Return the workers, the GPUs of each, and the number of nodes if that is settled."""
    nodes, each = options.nodes, options.devices_per_worker
    in_jax = options.framework == "jax"
    if options.gpus_per_node or (nodes and not options.workers):
        nodes = nodes or 1
        smallest = room[nodes - 1] if len(room) >= nodes else 1
        per_node = options.gpus_per_node or max(min(OFFICIAL_GPUS // nodes, smallest), each or 1)
        total = nodes * per_node
        each = each or (max(total // (options.workers or nodes), 1) if in_jax else 1)
        if per_node % each or options.workers not in (None, total // each):
            raise UsageError(
                f"{counted(nodes, 'node')} with {counted(per_node, 'GPU')} each do not give "
                f"{counted(options.workers or nodes, 'worker')} with {counted(each, 'GPU')} each. "
                "Leave --workers and --devices-per-worker out."
            )
        return total // each, each, nodes
    if options.workers or (in_jax and each):
        return options.workers or 1, each or 1, nodes
    total = max(min(OFFICIAL_GPUS, sum(room)), 1)
    for processes in range(1, total + 1) if in_jax else ():
        if total % processes == 0 and _fits([total // processes] * processes, room):
            return processes, total // processes, processes
    return total, 1, None


def _packed(workers: int, room: Sequence[int]) -> tuple[int, ...]:
    """Fill the largest nodes first; what finds no room goes on further nodes like the largest."""
    sizes = [size for size in room if size]
    per_node: list[int] = []
    while left := workers - sum(per_node):
        size = sizes[len(per_node)] if len(per_node) < len(sizes) else max(sizes, default=left)
        per_node.append(min(size, left))
    return tuple(sorted(per_node, reverse=True))


def _too_small(layout: Layout, nodes: Sequence[Node]) -> UsageError:
    room = [size for size in _room(nodes, layout.gpu, layout.accelerator, 1) if size]
    kind = f"{layout.accelerator or ''} GPU".strip() if layout.gpu else "CPU"
    needed = layout.devices if layout.gpu else layout.workers
    asked = f"{counted(layout.workers, 'worker')} ({counted(needed, kind)})"
    if needed <= sum(room):
        asked += f" on {counted(len(layout.per_node), 'node')}"
    there = f"{counted(sum(room), kind)} on {counted(len(room), 'node')}" if room else f"0 {kind}s"
    kinds = sorted({node.accelerator for node in nodes if node.accelerator})
    others = f" (its GPUs: {', '.join(kinds)})" if kinds and layout.accelerator else ""
    remedy = "Ask for fewer" if room else "Run with --device cpu"
    return UsageError(
        f"The trial asks for {asked}, but there are only {there}{others}. {remedy}, or give the "
        "--address of a larger cluster; --wait-for-nodes SECONDS waits for nodes to join."
    )


def side_by_side(layout: Layout, nodes: Sequence[Node]) -> int:
    """Return how many trials of the layout the nodes hold at once."""
    room = _room(nodes, layout.gpu, layout.accelerator, layout.devices_per_worker)
    trials = 0
    while _fits(layout.per_node, room := sorted(room, reverse=True)):
        trials += 1
        room[: len(layout.per_node)] = [r - n for r, n in zip(room, layout.per_node, strict=False)]
    return trials * math.floor(1 / layout.gpu_share + 1e-9)


def lay_out(plan: Plan, nodes: Sequence[Node]) -> Layout:
    """Return the trial's layout on these nodes, or say all that is wrong with it."""
    config, complaints = plan.config, []
    layout = choose_layout(config, nodes, check=False)
    checks: list[Callable[[], object]] = [
        lambda: check_batch(plan.known_batch_size() or layout.devices, layout.devices),
        lambda: check_batch(config.eval_batch_size or 0, layout.devices, "evaluation batch size"),
        lambda: choose_layout(config, nodes, check=config.wait_for_nodes is None),
    ]
    for check in checks:
        try:
            check()
        except UsageError as error:
            complaints.append(str(error))
    if complaints:
        raise UsageError("\n".join(reversed(complaints)))
    return layout


def lay_out_again(options: Options, layout: Layout, nodes: Sequence[Node]) -> Layout:
    """Return the same workers and devices on the nodes that are left, or wait for the old ones."""
    with suppress(UsageError):
        same = options.changed(
            workers=layout.workers,
            devices_per_worker=layout.devices_per_worker,
            device="gpu" if layout.gpu else "cpu",
        )
        return replace(choose_layout(same, nodes), threads=layout.threads)
    return layout
