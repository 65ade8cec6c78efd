"""What a cluster has or may get, and reserving a trial's share of it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from algoray.runner.errors import UsageError
from algoray.runner.options.config import QUEUE_S, WAIT_S
from algoray.trials.driver.layout import Node
from algoray.trials.driver.monitor import TICK_S, Monitor
from algoray.trials.messages import Layout

_ACCELERATOR = "accelerator_type:"
# An autoscaler's "no limit" is taken as this many nodes.
_MOST_NODES = 256


def _node(resources: Mapping[str, float]) -> Node:
    kinds = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    return Node(
        int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), min(kinds, default=None)
    )


def draining() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def alive() -> list[dict[str, Any]]:
    leaving = draining()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving]


def _promised() -> list[Node]:
    """Return all nodes that an autoscaler may start; none on a fixed cluster."""
    config = ray._private.state.state.get_cluster_config()
    # A fixed cluster describes each node that it has ever had as a group of its own.
    groups = [g for g in (config.node_group_configs if config else ()) if g.name[:5] != "node_"]
    counts = [_MOST_NODES if g.max_count < 0 else min(g.max_count, _MOST_NODES) for g in groups]
    return [_node(g.resources) for g, n in zip(groups, counts, strict=True) for _ in range(n)]


def possible() -> list[Node]:
    """Return the cluster's nodes, or those that it may grow to."""
    present = [_node(node["Resources"]) for node in alive()]
    return max(
        present, _promised(), key=lambda ns: (sum(n.gpus for n in ns), sum(n.cpus for n in ns))
    )


def per_worker(layout: Layout) -> dict[str, float]:
    """Return what each worker holds; on GPUs, the CPUs are left to the loaders."""
    return {"CPU": 0, "GPU": layout.devices_per_worker} if layout.gpu else {"CPU": 1}


def _bundle(layout: Layout, workers: int) -> dict[str, float]:
    bundle = {name: amount * workers for name, amount in per_worker(layout).items() if amount}
    if wanted := layout.accelerator:
        kinds = {node.accelerator or "" for node in possible()}
        kind = min(
            (kind for kind in kinds if wanted.lower() in kind.lower()), key=len, default=wanted
        )
        bundle[_ACCELERATOR + kind] = 0.001
    return bundle


@contextmanager
def reserved(monitor: Monitor, wait_s: float | None) -> Iterator[PlacementGroup]:
    """Hold a bundle on each of the layout's nodes; they are freed if this process dies."""
    layout, limit_s = monitor.layout, wait_s or WAIT_S
    bundles = [_bundle(layout, workers) for workers in layout.per_node]
    group = ray.util.placement_group(bundles, "STRICT_SPREAD")
    try:
        start, next_word_s = time.monotonic(), 5.0
        while not group.wait(5 * TICK_S):
            monitor.tick()
            waited_s, free = time.monotonic() - start, ray.available_resources()
            state = f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free"
            if waited_s > limit_s:
                raise UsageError(
                    f"Waited {limit_s:g} s for {layout}, and {state}. Free or add nodes, ask for "
                    "fewer, or raise --wait-for-nodes."
                )
            if waited_s > next_word_s:
                limit = "" if limit_s == QUEUE_S else f" up to {limit_s:g} s"
                monitor.view.say(f"Waiting{limit} for {layout}; {state}.")
                next_word_s = 2 * next_word_s + 60
        yield group
    finally:
        ray.util.remove_placement_group(group)
