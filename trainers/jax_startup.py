"""Giving a JAX process its devices, its peers and the benchmark's settings."""

import functools
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

from algoray.runner.errors import UsageError
from algoray.runner.system.environment import environment
from algoray.runner.system.machine import has_gpus
from algoray.runner.system.network import free_port
from algoray.runner.system.patches import patched
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import Hardware
from algoray.trainers import jax_mesh

# XLA reads its variables once in a process, so those of an earlier trial go on holding.
_started_with: dict[str, str] = {}


def gpu_environment(hardware: Hardware) -> dict[str, str]:
    """Return the official settings, except where the user has made their own."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_enable_triton_gemm" not in flags:
        flags = f"{flags} --xla_gpu_enable_triton_gemm=false".strip()
    settings = {"XLA_FLAGS": flags}
    fraction = hardware.kernels.jax_memory_fraction
    # JAX refuses to start if both spellings are set.
    if fraction and not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & {
        *os.environ
    }:
        settings["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(fraction)
    return settings


def missed_settings(hardware: Hardware, started_with: Mapping[str, str] | None) -> list[str]:
    """Say which official settings come too late for a JAX that started with these variables."""
    if not hardware.gpu or started_with is None:
        return []
    wanted = gpu_environment(hardware)
    missed = [
        f"{name}={value}" for name, value in wanted.items() if started_with.get(name) != value
    ]
    return [
        f"JAX was in use before the trial, so it runs without {' and '.join(missed)}. Set that "
        "before JAX starts, or leave --in-process out."
    ] * bool(missed)


def _configure(cleanup: ExitStack, **settings: Any) -> None:
    for name, value in settings.items():
        cleanup.callback(jax.config.update, name, jax.config.values[name])
        jax.config.update(name, value)


def start(hardware: Hardware, peers: Peers, cleanup: ExitStack) -> list[str]:
    """Set JAX up until `cleanup` is closed, and return the settings that came too late."""
    missed = _choose_devices(hardware, cleanup)
    exact = hardware.setup.precision == "float32"
    _configure(
        cleanup,
        jax_default_matmul_precision="float32" if exact else "tensorfloat32",
        jax_threefry_partitionable=True,
        jax_disable_most_optimizations=hardware.quick_compile,
    )
    _choose_cache(cache_folder(hardware, peers.workers), cleanup)
    if peers.workers > 1:
        _join(hardware, peers, cleanup)
    try:
        found = len(jax.local_devices(backend="gpu" if hardware.gpu else "cpu"))
    except RuntimeError as error:
        raise UsageError(
            f"JAX cannot use the GPUs: {error}\nInstall algoray's [cuda] extra, or run with "
            "--device cpu."
        ) from None
    if found != hardware.devices:
        raise UsageError(
            f"JAX sees {found} devices, not {hardware.devices}. Use --devices-per-worker {found}, "
            "or start the trial in a process that has not used JAX yet."
        )
    return missed


def _choose_devices(hardware: Hardware, cleanup: ExitStack) -> list[str]:
    from jax._src import xla_bridge

    used = xla_bridge.backends_are_initialized()
    missed = missed_settings(hardware, {**os.environ, **_started_with} if used else None)
    if used:
        # An earlier in-process trial, or the caller, has used JAX; its code must not be reused.
        jax.clear_caches()
        on_gpu = jax.default_backend() == "gpu"
        if (on_gpu, jax.local_device_count()) == (hardware.gpu, hardware.devices):
            return missed
        _drop_devices()
    jax_mesh.forget()
    _configure(cleanup, jax_platforms="cuda,cpu" if hardware.gpu else "cpu")
    if hardware.gpu:
        _started_with.update({} if used else gpu_environment(hardware))
        cleanup.enter_context(environment(gpu_environment(hardware)))
        _configure(cleanup, jax_cuda_visible_devices=",".join(map(str, range(hardware.devices))))
    elif hardware.devices > 1 or used or has_gpus() or _asks_for_cpu_devices():
        _configure(cleanup, jax_num_cpu_devices=hardware.devices)
        cleanup.callback(_drop_devices)  # Else the caller's JAX would be left with ours.
    return missed


def _asks_for_cpu_devices() -> bool:
    flags = os.environ.get("XLA_FLAGS", "")
    return jax.config.values["jax_num_cpu_devices"] > 1 or "platform_device_count" in flags


def _drop_devices() -> None:
    from jax.extend.backend import clear_backends

    clear_backends()
    jax_mesh.forget()


def cache_folder(hardware: Hardware, workers: int) -> Path | None:
    """Return where compiled code is kept, if it is.

    Only process 0 writes to JAX's cache, on its own node, and on a hit it does not compile. The
    other processes would then wait for ever for its part of the autotuning that XLA shares out
    among them on GPUs (`xla_gpu_shard_autotuning`).
    """
    if hardware.compile_cache is None or (hardware.gpu and workers > 1):
        return None
    return hardware.compile_cache / "jax"


def _choose_cache(folder: Path | None, cleanup: ExitStack) -> None:
    from jax.experimental.compilation_cache import compilation_cache

    compilation_cache.reset_cache()
    cleanup.callback(compilation_cache.reset_cache)
    # Said either way, since a cache named in the environment would shorten the clock unseen.
    _configure(cleanup, jax_enable_compilation_cache=folder is not None)
    if folder:
        _configure(
            cleanup,
            jax_compilation_cache_dir=str(folder),
            jax_persistent_cache_min_compile_time_secs=0,
        )


def _join(hardware: Hardware, peers: Peers, cleanup: ExitStack) -> None:
    host = hardware.rank_info.host
    from jax._src.lib import _jax

    # Gloo would advertise whatever the host's name resolves to, and JAX has no setting.
    on_host = functools.partial(_jax.make_gloo_tcp_collectives, hostname=host)
    cleanup.enter_context(patched(_jax, "make_gloo_tcp_collectives", on_host))
    # JAX's own handler would swallow SIGTERM.
    _configure(cleanup, jax_enable_preemption_service=False)
    leader, port = peers.broadcast(lambda: (host, free_port(host)))
    if {"grpc_proxy", "https_proxy", "http_proxy"} & {*os.environ}:
        # gRPC would take the way to rank 0 through a site's web proxy, which cannot reach it.
        direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        hosts = ",".join(filter(None, [leader, direct]))
        cleanup.enter_context(environment({"no_grpc_proxy": hosts}))
    jax.distributed.initialize(
        f"{leader}:{port}",
        peers.workers,
        peers.rank,
        coordinator_bind_address=f"{leader}:{port}",
        cluster_detection_method="deactivate",
    )
    cleanup.callback(jax.distributed.shutdown)
