"""Our Ray Train backend, and the function that Train runs on each worker.

`JaxTrainer` hands co-located workers the same GPUs. The frameworks' own groups are made later, by
the trainers, in the same way with Ray and without.
"""

import os
import signal
import time
from dataclasses import dataclass
from typing import Any

import cloudpickle
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from algoray.cluster.feed import on_ray_data, spare_cpus
from algoray.runner.errors import WorkerLostError
from algoray.runner.progress import Row
from algoray.runner.system.peers import Peers, Rendezvous, RendezvousAddress
from algoray.runner.system.signals import SCHEDULER_SIGNALS
from algoray.runner.trainer import RankInfo
from algoray.trials.driver.monitor import TICK_S
from algoray.trials.mailbox import Mailbox
from algoray.trials.messages import (
    Assignment,
    Layout,
    WorkersPlaced,
    assignments_for,
    news_of_group,
)
from algoray.trials.worker.context import WorkerContext, serve

# A report waits until Train's controller has taken the one before, which it does twice a second.
_REPORT_EVERY_S = 2.0
# What a worker's process keeps between Ray Train's calls.
_held: dict[str, Any] = {}


def _open_rendezvous() -> RendezvousAddress:
    rendezvous = _held["rendezvous"] = Rendezvous(ray.util.get_node_ip_address())
    return rendezvous.address


def _meet(leader: RendezvousAddress, rank: int, workers: int) -> None:
    peers = Peers.join(leader, rank, workers) if rank else _held["rendezvous"].accept(workers)
    context = _held["context"] = WorkerContext(Layout(), peers=peers, own_process=True)
    # This runs on the main thread, which the training function does not.
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, lambda *_: context.suspend())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SCHEDULER_SIGNALS)


class _OwnGpus(Backend):
    """Each worker sees only what it was granted, as JAX needs."""

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        leader, workers = worker_group.execute_single(0, _open_rendezvous), len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(rank, _meet, leader, rank, workers)
                for rank in range(workers)
            ]
        )


class _NodesGpus(_OwnGpus):
    """Each worker sees its trial's GPUs on the node, so that NCCL can go from one to another."""

    share_cuda_visible_devices = True


@dataclass
class MeshBackend(BackendConfig):
    in_pytorch: bool

    @property
    def backend_cls(self) -> type[Backend]:
        return _NodesGpus if self.in_pytorch else _OwnGpus


def work(mailbox: Mailbox, group: str) -> None:
    """Serve the driver's next attempt. Only a lost worker is raised, for Train to restart all."""
    context: WorkerContext = _held["context"]
    sent = context.peers.broadcast(lambda: cloudpickle.dumps(_await_assignment(mailbox, group)))
    if (assignment := cloudpickle.loads(sent)) is None:
        return
    train, granted = ray.train.get_context(), tuple(map(str, ray.get_gpu_ids()))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not assignment.layout.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Other trials may hold this node's GPUs.
    context.layout, context.attempt = assignment.layout, assignment.attempt
    context.mailbox, context.loaders, context.report = mailbox, on_ray_data, _Reporter(context)
    context.spare_cpus = spare_cpus
    context.node_id, context.gpu_ids = ray.get_runtime_context().get_node_id(), granted
    context.rank_info = RankInfo(
        host=ray.util.get_node_ip_address(),
        local_rank=train.get_local_rank(),
        local_workers=train.get_local_world_size(),
        node_rank=train.get_node_rank(),
        gpu_index=visible.index(granted[0]) if granted else 0,
    )
    if isinstance(failure := serve(context, assignment.job), WorkerLostError):
        raise failure


def _await_assignment(mailbox: Mailbox, group: str) -> Assignment | None:
    while not (sent := mailbox.receive(assignments_for(group))):
        time.sleep(TICK_S)
    mailbox.send(news_of_group(group), WorkersPlaced(ray.util.get_current_placement_group()))
    return sent[-1]


@dataclass
class _Reporter:
    context: WorkerContext
    due: float = 0.0

    def __call__(self, row: Row) -> None:
        if self.context.peers.broadcast(lambda: time.monotonic() >= self.due):
            ray.train.report(row)
            self.due = time.monotonic() + _REPORT_EVERY_S
