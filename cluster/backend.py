"""Our Ray Train backend: it seats the workers, and lets them find each other.

`JaxTrainer` hands co-located workers the same GPUs. The frameworks' own groups are made later, by
the trainers, in the same way with Ray and without.
"""

import os
import signal
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from algoray.cluster.board import ClusterBoard
from algoray.cluster.feed import on_ray_data
from algoray.runner.system.peers import Invitation, Peers, Rendezvous
from algoray.runner.trainer import RankInfo
from algoray.trials.messages import Layout, Word
from algoray.trials.worker.context import Job, WorkerContext, serve

# What a worker's process keeps between Ray Train's calls.
_orders = Word()
_held: dict[str, Any] = {}


def _open_rendezvous() -> Invitation:
    rendezvous = _held["rendezvous"] = Rendezvous(ray.util.get_node_ip_address())
    return rendezvous.invitation


def _meet(invitation: Invitation, rank: int, workers: int) -> None:
    # This runs on the main thread, which the training function does not.
    signal.signal(signal.SIGTERM, lambda *_: setattr(_orders, "suspend", True))
    _held["peers"] = (
        Peers.join(invitation, rank, workers) if rank else _held["rendezvous"].admit(workers)
    )


class _OwnGpus(Backend):
    """Each worker sees only what it was granted, as JAX needs."""

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        invitation, workers = worker_group.execute_single(0, _open_rendezvous), len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(rank, _meet, invitation, rank, workers)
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


def work(job: Job, layout: Layout, attempt: str) -> None:
    """The training function of every worker."""
    train = ray.train.get_context()
    granted = tuple(map(str, ray.get_gpu_ids()))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not layout.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Other trials may hold this node's GPUs.
    rank_info = RankInfo(
        host=ray.util.get_node_ip_address(),
        local_rank=train.get_local_rank(),
        local_workers=train.get_local_world_size(),
        node_rank=train.get_node_rank(),
        gpu_index=visible.index(granted[0]) if granted else 0,
    )
    context = WorkerContext(
        layout,
        ClusterBoard(),
        attempt,
        rank_info,
        _held["peers"],
        own_process=True,
        gpu_ids=granted,
        launch_loaders=on_ray_data,
        orders=_orders,
    )
    context.report.node_id = ray.get_runtime_context().get_node_id()
    serve(context, job)
