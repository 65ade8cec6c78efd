"""This process's device, and the one global mesh."""

import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from algoray.runner.system.network import interface_of

_device: torch.device | None = None


def device() -> torch.device:
    """Return the device on which this process trains."""
    return _device or torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def use(chosen: torch.device | None) -> torch.device | None:
    """Choose this process's device, and return the choice before."""
    global _device
    before, _device = _device, chosen
    if chosen is not None and chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    mesh.cache_clear()
    return before


def workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def backend() -> str:
    return "cpu:gloo,cuda:nccl" if device().type == "cuda" else "gloo"


def ensure_group() -> None:
    """Make a process group of one where none exists, since some submissions always need it."""
    if not dist.is_initialized():
        # A group of one talks to nobody, so it need not listen on the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of("127.0.0.1"))
        dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)


@functools.cache
def mesh() -> DeviceMesh:
    """Return the mesh over all ranks, with the one axis `batch`."""
    ensure_group()
    return DeviceMesh.from_group(dist.group.WORLD, device().type, mesh_dim_names=("batch",))  # type: ignore[arg-type]
