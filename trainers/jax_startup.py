"""Giving a JAX process its devices, its peers and the benchmark's settings."""

import functools
import os

import jax

from algoray.runner.errors import UsageError
from algoray.runner.system.network import free_port
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import Hardware
from algoray.trainers import jax_mesh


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


def start(hardware: Hardware, peers: Peers) -> None:
    _choose_devices(hardware)
    exact = hardware.setup.precision == "float32"
    jax.config.update("jax_default_matmul_precision", "float32" if exact else "tensorfloat32")
    jax.config.update("jax_threefry_partitionable", True)
    jax.config.update("jax_disable_most_optimizations", hardware.quick_compile)
    _choose_cache(hardware)
    if peers.workers > 1:
        _join(hardware, peers)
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


def _choose_devices(hardware: Hardware) -> None:
    from jax._src import xla_bridge

    if xla_bridge.backends_are_initialized():
        # An earlier in-process trial, or the caller, has used JAX; its code must not be reused.
        jax.clear_caches()
        on_gpu = jax.default_backend() == "gpu"
        if (on_gpu, jax.local_device_count()) == (hardware.gpu, hardware.devices):
            return
        from jax.extend.backend import clear_backends

        clear_backends()
    jax_mesh.forget()
    if hardware.gpu:
        os.environ.update(gpu_environment(hardware))
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(hardware.devices))))
    jax.config.update("jax_platforms", "cuda,cpu" if hardware.gpu else "cpu")
    jax.config.update("jax_num_cpu_devices", 1 if hardware.gpu else hardware.devices)


def _choose_cache(hardware: Hardware) -> None:
    from jax.experimental.compilation_cache import compilation_cache

    compilation_cache.reset_cache()
    # Said either way, since a cache named in the environment would shorten the clock unseen.
    jax.config.update("jax_enable_compilation_cache", hardware.compile_cache is not None)
    if hardware.compile_cache:
        jax.config.update("jax_compilation_cache_dir", str(hardware.compile_cache / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _join(hardware: Hardware, peers: Peers) -> None:
    host = hardware.rank_info.host
    from jax._src.lib import _jax

    # Gloo would advertise whatever the host's name resolves to, and JAX has no setting.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=host
    )
    # JAX's own handler would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    address = peers.decide(lambda: f"{host}:{free_port(host)}")
    jax.distributed.initialize(
        address,
        peers.workers,
        peers.rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
