"""`algoray doctor`: the checks that precede every trial, for all nodes and on demand."""

import functools
import importlib
import math
import secrets
import socket
import time
from dataclasses import dataclass, field
from typing import Any

import ray

from algoray.cluster import nodes
from algoray.cluster.mailbox import on_node
from algoray.cluster.train import OnRay
from algoray.datasets import catalogue
from algoray.runner import frameworks
from algoray.runner.errors import AlgorayError
from algoray.runner.facts import Framework, Kernels, Setup
from algoray.runner.options.config import Options
from algoray.runner.system import storage
from algoray.runner.system.machine import driver_fault, has_gpus, local_gpus
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import Hardware
from algoray.trials import outcome
from algoray.trials.driver.layout import choose_layout, has_gpus_of
from algoray.trials.driver.monitor import Monitor, View
from algoray.trials.folder import lock
from algoray.trials.mailbox import MemoryMailbox
from algoray.trials.messages import Layout
from algoray.trials.run import run_job
from algoray.trials.worker import preflight
from algoray.trials.worker.context import WorkerContext

_NUMBERS = 1 << 22
_WAIT_S = 120.0


@dataclass
class Findings:
    nodes: list[dict[str, Any]] = field(default_factory=list)
    # For each framework: the layout tried, and the megabytes a second of an all-reduce.
    collectives: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Each with its remedy.
    failures: list[str] = field(default_factory=list)


def _examine(out: str, attempt: str, data_dir: str) -> dict[str, Any]:
    """Return what one node has and sees."""
    found: dict[str, Any] = {"host": socket.gethostname(), "gpus": local_gpus(), "complaints": []}
    found["driver_fault"] = driver_fault()
    found["versions"] = outcome.versions("jax") | outcome.versions("pytorch")
    found["storage"], found["data"] = "shared", {}
    try:
        with storage.opened(out) as store:
            peers = Peers(rank=secrets.randbits(30))
            preflight.check_storage(WorkerContext(Layout(), attempt=attempt, peers=peers), store)
    except AlgorayError as error:
        found["storage"] = "not shared"
        found["complaints"].append(str(error))
    try:
        for state in catalogue.survey(data_dir, every_byte=False):
            if state.state == "damaged":
                found["complaints"].append(state.details)
            elif state.state == "ready":
                found["data"][state.name] = state.details
    except AlgorayError as error:
        found["complaints"].append(str(error))
    return found


def _measure(framework: Framework, context: WorkerContext) -> float:
    layout = context.layout
    gpu = layout.gpu and has_gpus()
    hardware = Hardware(
        context.rank_info, gpu, layout.devices_per_worker, 1, Setup(), Kernels(), None
    )
    module = importlib.import_module(f"algoray.trainers.{frameworks.family(framework)}_trainer")
    trainer = module.Trainer(hardware, context.peers)
    preflight.check_collective(context, trainer)
    spent_s = []
    for _ in range(4):
        start = time.perf_counter()
        trainer.add_up(_NUMBERS)
        spent_s.append(time.perf_counter() - start)
    context.peers.gather(None)  # Closing would cut off a rank that is still adding up.
    trainer.close()
    return 4 * _NUMBERS / min(spent_s) / 1e6


def examine(options: Options, view: View) -> Findings:
    """Check the connected cluster; `out` and `data_dir` must be resolved."""
    _start_a_worker(options, view)
    findings, alive = Findings(), nodes.alive()
    with lock.locked(storage.join(options.out, ".doctor")) as held:
        asked = [
            ray.remote(_examine)
            .options(**on_node(node["NodeID"]))
            .remote(held.store.location, held.attempt, options.data_dir or "")
            for node in alive
        ]
        for node, answer in zip(alive, asked, strict=True):
            _take(findings, node, answer)
    for kind, remedy in (
        ("versions", "Install the same environment on every node."),
        ("data", "Prepare it once, in a --data-dir that all nodes share."),
    ):
        for name in sorted({name for node in findings.nodes for name in node[kind]}):
            values = {node["address"]: node[kind].get(name, "none") for node in findings.nodes}
            if len(set(values.values())) > 1:
                findings.failures.append(f"The nodes differ in {name}: {values}. {remedy}")
    installed: dict[Framework, str] = {"jax": "jax", "pytorch": "torch"}
    for framework, package in installed.items():
        everywhere = findings.nodes and all(package in node["versions"] for node in findings.nodes)
        if options.framework == framework or (everywhere and not options.framework):
            _try_collective(findings, options.changed(framework=framework), view)
    if not findings.collectives and not findings.failures:
        findings.failures.append("No framework is installed. Install the [jax] or [torch] extra.")
    return findings


def _take(findings: Findings, node: dict[str, Any], answer: Any) -> None:
    address, resources = node["NodeManagerAddress"], node["Resources"]
    try:
        found = ray.get(answer, timeout=_WAIT_S)
    except ray.exceptions.RayError as error:
        reason = str(error).splitlines()[-1]
        findings.failures.append(f"{address} cannot run algoray ({reason}). Install it there.")
        return
    complaints = found.pop("complaints")
    if fault := found.pop("driver_fault"):
        complaints.append(f"nvidia-smi says {fault!r:.200}. Mend the driver.")
    if (granted := int(resources.get("GPU", 0))) > len(found["gpus"]):
        complaints.append(
            f"Ray offers {granted} GPUs, and nvidia-smi finds {len(found['gpus'])}. Mend the "
            "driver, or start Ray there with the right --num-gpus."
        )
    findings.failures += [f"On {address}: {complaint}" for complaint in complaints]
    findings.nodes.append({"address": address, "cpus": int(resources.get("CPU", 0)), **found})


def _start_a_worker(options: Options, view: View) -> None:
    """Have an autoscaler start a node, if the cluster has none of the kind that is asked for."""
    wants_gpus = options.device == "gpu" or options.accelerator
    if not any(
        has_gpus_of(node, options.accelerator) if wants_gpus else node.cpus or node.gpus
        for node in nodes.present()
    ):
        layout = choose_layout(options.changed(workers=1), nodes.possible(options))
        nodes.Waiting(Monitor(MemoryMailbox(), "doctor", layout, options, view)).until_free()


def _widest_layout(options: Options) -> Layout:
    """Return workers on all GPUs; without any, one on each node, or two on the only one."""
    present, kind = nodes.present(), options.accelerator
    if gpus := sorted((node.gpus for node in present if has_gpus_of(node, kind)), reverse=True):
        each = math.gcd(*gpus) if options.framework == "jax" else 1
        return Layout(tuple(count // each for count in gpus), each, gpu=True, accelerator=kind)
    cpus = [node.cpus for node in present if node.cpus]
    return Layout((1,) * len(cpus) if len(cpus) > 1 else (min(sum(cpus), 2),))


def _try_collective(findings: Findings, options: Options, view: View) -> None:
    framework, layout = options.framework, _widest_layout(options)
    assert framework, "chosen by the caller"
    # The workers get fifteen times this to meet.
    patient = options.changed(wait_for_nodes=_WAIT_S, frozen_after=16)
    try:
        speed = run_job(functools.partial(_measure, framework), OnRay(), layout, patient, view)
    except AlgorayError as error:
        findings.failures.append(
            f"The {framework} collective failed: {str(error).splitlines()[-1]} Open all ports "
            "between the nodes, and set NCCL_SOCKET_IFNAME where they have several interfaces."
        )
    else:
        measured = speed if layout.devices > 1 else None
        findings.collectives[framework] = {"layout": str(layout), "megabytes_per_s": measured}
