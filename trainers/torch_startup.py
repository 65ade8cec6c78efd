"""Giving a PyTorch process its device, its process group and the benchmark's settings."""

import contextlib
import datetime
import os
import secrets
import socket
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from algoray.runner.errors import UsageError
from algoray.runner.system.environment import environment
from algoray.runner.system.network import interface_of
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import Hardware
from algoray.trainers import torch_mesh

# One rank may compile for this long while the others wait in a collective.
_COLLECTIVE_TIMEOUT = datetime.timedelta(hours=1)


def gpu_environment(hardware: Hardware) -> dict[str, str]:
    """Return the official settings, except where the user has made their own."""
    # A submission that imports JAX must not have it reserve the GPU's memory.
    settings = {"JAX_PLATFORMS": "cpu", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if hardware.kernels.expandable_segments and "PYTORCH_ALLOC_CONF" not in os.environ:
        settings["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: value for name, value in settings.items() if name not in os.environ}


def start(hardware: Hardware, peers: Peers, cleanup: contextlib.ExitStack) -> None:
    rank_info = hardware.rank_info
    # Submissions read the ranks at import.
    settings: dict[str, object] = {
        "RANK": peers.rank,
        "WORLD_SIZE": peers.workers,
        # They also take it for their card's index, which differs past ten GPUs a node.
        "LOCAL_RANK": rank_info.gpu_index if hardware.gpu else rank_info.local_rank,
        "LOCAL_WORLD_SIZE": rank_info.local_workers,
        "NODE_RANK": rank_info.node_rank,
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(rank_info.host),
        # PyTorch caches compiled code by default, which would shorten the clock unseen.
        "TORCHINDUCTOR_CACHE_DIR": hardware.compile_cache / "torch"
        if hardware.compile_cache
        else cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)),
    }
    cleanup.enter_context(
        environment(settings | (gpu_environment(hardware) if hardware.gpu else {}))
    )
    if hardware.gpu and not torch.cuda.is_available():
        raise UsageError(
            f"PyTorch {torch.__version__} cannot use the GPUs. Install algoray's [cuda] extra, "
            "or run with --device cpu."
        )
    device = torch.device("cuda", rank_info.gpu_index) if hardware.gpu else torch.device("cpu")
    cleanup.callback(torch_mesh.use, torch_mesh.use(device))
    cleanup.enter_context(torch.random.fork_rng([device] * hardware.gpu))
    _choose_kernels(hardware, cleanup)
    # A process group puts its rank before each line of a traceback, also in a user's own process.
    cleanup.callback(setattr, sys, "excepthook", sys.excepthook)
    if peers.workers > 1:
        dist.init_process_group(
            torch_mesh.backend(),
            store=_store(hardware, peers, cleanup),
            rank=peers.rank,
            world_size=peers.workers,
            timeout=_COLLECTIVE_TIMEOUT,
        )
    elif not dist.is_initialized():
        torch_mesh.ensure_group()
        cleanup.callback(dist.destroy_process_group)


def _choose_kernels(hardware: Hardware, cleanup: contextlib.ExitStack) -> None:
    cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    for flag in ("allow_tf32", "benchmark"):
        cleanup.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    exact = hardware.setup.precision == "float32"
    torch.set_float32_matmul_precision("highest" if exact else "high")
    torch.backends.cudnn.allow_tf32 = not exact
    torch.backends.cudnn.benchmark = hardware.kernels.cudnn_benchmark
    torch.set_num_threads(hardware.threads)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # Code compiled by an earlier trial in this process.


def _store(hardware: Hardware, peers: Peers, cleanup: contextlib.ExitStack) -> dist.Store:
    host = hardware.rank_info.host
    if peers.broadcast(lambda: host.startswith("127.")):
        # A store over TCP would ask the network's name server what the loopback address is called.
        path = peers.broadcast(lambda: str(Path(tempfile.gettempdir(), secrets.token_hex(16))))
        if peers.leads:
            cleanup.callback(Path(path).unlink, missing_ok=True)
        return dist.FileStore(path, peers.workers)
    # Left to itself, the store listens on every interface.
    server = socket.create_server((host, 0)) if peers.leads else None
    host, port = peers.broadcast(lambda: (host, server.getsockname()[1] if server else 0))
    return dist.TCPStore(
        host, port, peers.workers, peers.leads, master_listen_fd=server.detach() if server else None
    )
