"""What a cluster has or may get, and waiting until it has room for a trial."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import ray
import ray.train

from algoray.cluster import copying, internals
from algoray.runner.errors import UsageError
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.options.config import QUEUE_S, WAIT_S, Options, RunConfig
from algoray.runner.options.user_files import read_document
from algoray.trials.driver.layout import Node, has_gpus_of
from algoray.trials.driver.monitor import TICK_S, Monitor
from algoray.trials.messages import Layout
from algoray.trials.sources import node_copy

# The resources that a trial takes on one node.
Bundle: TypeAlias = dict[str, float]
_ACCELERATOR = "accelerator_type:"
# An autoscaler's "no limit" is taken as this many nodes.
_MOST_NODES = 256
_GRANT_S = 5.0


def _node(resources: Mapping[str, float]) -> Node:
    kinds = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    return Node(
        int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), min(kinds, default=None)
    )


def alive() -> list[dict[str, Any]]:
    leaving = internals.draining_nodes()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving]


def present() -> list[Node]:
    return [_node(node["Resources"]) for node in alive()]


def _promised() -> list[Node]:
    """Return the workers that Ray's cluster launcher may start; it leaves its file on the head."""
    path = Path("~/ray_bootstrap_config.yaml").expanduser()
    launcher = read_document(path, "cluster file") if path.exists() else {}
    most = launcher.get("max_workers", _MOST_NODES)
    return [
        _node(kind.get("resources", {}))
        for kind in launcher.get("available_node_types", {}).values()
        for _ in range(min(kind.get("max_workers", most), most, _MOST_NODES))
    ]


def possible(options: Options) -> list[Node]:
    """Return the cluster's nodes, or those that it may grow to.

    Ray does not say what other autoscalers may start. Where there is a sign of one, room for two
    more trials is assumed, so that a sweep keeps asking for nodes for as long as they come.
    """
    here = present()
    if promised := _promised():
        return max(
            here, promised, key=lambda ns: (sum(n.gpus for n in ns), sum(n.cpus for n in ns))
        )
    workers = [node for node in here if node.cpus or node.gpus]
    # KubeRay sets the variable in the pods of a cluster that it scales.
    if workers and not (options.wait_for_nodes or "RAY_CLOUD_INSTANCE_ID" in os.environ):
        return here
    wants_gpus = options.device == "gpu" or options.gpus_per_node or options.accelerator
    like = [node for node in workers if has_gpus_of(node, options.accelerator)]
    if not like and options.device != "cpu" and (wants_gpus or not workers):
        kind = options.accelerator and options.accelerator.upper()  # As Ray names NVIDIA's cards.
        like = [Node(48, options.gpus_per_node or OFFICIAL_GPUS, kind)]
    largest = max(like or workers or [Node(options.workers or 1)], key=lambda n: (n.gpus, n.cpus))
    return here + [replace(largest, assumed=True)] * 2 * (options.nodes or 1)


def _per_worker(layout: Layout, options: Options) -> dict[str, float]:
    """Return what each worker holds; on GPUs, the CPUs are left to the loaders."""
    held: dict[str, float] = (
        {"GPU": layout.devices_per_worker * layout.gpu_share} if layout.gpu else {"CPU": 1}
    )
    if wanted := layout.accelerator:
        kinds = [n.accelerator or wanted for n in possible(options) if has_gpus_of(n, wanted)]
        held[_ACCELERATOR + min(kinds, key=len, default=wanted)] = 0.001
    return held


def _room(
    bundles: Sequence[Bundle], keep_waiting: Callable[[], bool], avoiding: Collection[str] = ()
) -> list[str]:
    """Return a node that is free now for each bundle, or none at all if the wait is given up."""
    elsewhere = [{"ray.io/node-id": f"!in({','.join(avoiding)})"}] * len(bundles)
    group = ray.util.placement_group(
        list(bundles), "STRICT_SPREAD", bundle_label_selector=elsewhere if avoiding else None
    )
    try:
        while not group.wait(5 * TICK_S):
            if not keep_waiting():
                return []
        found = ray.util.placement_group_table(group)["bundles_to_node_id"]
        return [found[number] for number in range(len(bundles))]
    finally:
        ray.util.remove_placement_group(group)


def _for_a_while() -> Callable[[], bool]:
    """Return a `keep_waiting` for room that is free now, which Ray may take a moment to grant."""
    deadline = time.monotonic() + _GRANT_S
    return lambda: time.monotonic() < deadline


class Waiting:
    """One attempt's wait for nodes. Train's own wait can be neither limited nor interrupted."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._limit_s = monitor.options.wait_for_nodes or WAIT_S
        self._began, self._next_word_s = time.monotonic(), 5.0

    def until_free(self) -> Any:
        """Return Train's `ScalingConfig` once the layout fits; asking makes an autoscaler act."""
        layout = self._monitor.layout
        each = _per_worker(layout, self._monitor.options)
        bundles = [{name: n * amount for name, amount in each.items()} for n in layout.per_node]
        found = self._room_with_data(bundles)
        where: dict[str, Any] = {"placement_strategy": "STRICT_PACK"}
        if len(bundles) > 1 and len(bundles) == layout.workers:
            where = {"placement_strategy": "STRICT_SPREAD"}
        elif len(bundles) > 1:
            # Train has a bundle for each worker, so only naming nodes can say "four on each".
            ids = [found[node] for node, n in enumerate(layout.per_node) for _ in range(n)]
            where = {"label_selector": [{"ray.io/node-id": node_id} for node_id in ids]}
        return ray.train.ScalingConfig(
            num_workers=layout.workers, use_gpu=layout.gpu, resources_per_worker=each, **where
        )

    def _room_with_data(self, bundles: Sequence[Bundle]) -> list[str]:
        """Return nodes that have room and the data. While they copy it, others may use them."""
        options = self._monitor.options
        copy = node_copy(options.workload, options) if isinstance(options, RunConfig) else None
        have_data: set[str] = set()
        while True:
            found = _room(bundles, self._go_on_waiting)
            if copy is None or have_data.issuperset(found):
                return found
            # Trials that begin together find the same free nodes, so all but one go elsewhere.
            busy: set[str] = set()
            while lacking := set(found) - have_data - busy:
                busy_here = copying.copy_to(lacking, copy, self._while_copying)
                have_data |= lacking - busy_here
                busy |= busy_here
                if busy_here:
                    found = _room(bundles, _for_a_while(), avoiding=busy)
            self._began = time.monotonic()  # That was no wait for nodes.

    def _while_copying(self) -> None:
        self._monitor.tick()
        if time.monotonic() - self._began > self._next_word_s:
            self._monitor.view.say("Copying the data to the nodes, before their devices are taken.")
            self._next_word_s = 2 * self._next_word_s + 60

    def _go_on_waiting(self) -> bool:
        monitor, limit_s = self._monitor, self._limit_s
        monitor.tick()
        waited_s, free = time.monotonic() - self._began, ray.available_resources()
        state = f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free"
        if waited_s > self._next_word_s:
            limit = "" if limit_s == QUEUE_S else f" up to {limit_s:g} s"
            monitor.view.say(f"Waiting{limit} for {monitor.layout}; {state}.")
            self._next_word_s = 2 * self._next_word_s + 60
        if waited_s > limit_s:
            raise UsageError(
                f"Waited {limit_s:g} s for {monitor.layout}, and {state}. Free or add nodes, ask "
                "for fewer, or raise --wait-for-nodes."
            )
        return True
