"""Joining a Ray cluster, or starting a private one that talks to nothing but this machine."""

import importlib.util
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

import algoray
from algoray.cluster import cleanup
from algoray.cluster.logs import logs_to
from algoray.runner.errors import UsageError
from algoray.runner.system.environment import environment
from algoray.runner.system.machine import local_cpus
from algoray.runner.system.patches import patched

# Ray's sockets lie this deep below its folder, and their paths may have about 100 bytes.
_LONGEST_FOLDER = 30


def is_local(address: str | None) -> bool:
    """Say whether a private Ray would be started, and so this machine is all there is."""
    joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not joined and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextmanager
def connected(address: str | None = None, log: Path | None = None) -> Iterator[None]:
    """Be connected to Ray within the block; its chatter goes to the log, if one is given."""
    if "ray" not in sys.modules and importlib.util.find_spec("ray") is None:
        raise UsageError(
            "Ray is not installed. Install algoray's dependencies, or add --in-process."
        )
    with ExitStack() as stack:
        if is_local(address):
            stack.enter_context(private_ray(log))
        else:
            stack.enter_context(logs_to(log))
            stack.enter_context(_joined(address or os.environ.get("RAY_ADDRESS") or "auto"))
        yield


def _init(**options: Any) -> None:
    import ray

    on_main = threading.current_thread() is threading.main_thread()
    before = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(log_to_driver=False, **options)
    finally:
        if on_main and before is not None:
            signal.signal(signal.SIGTERM, before)  # Ray puts in a handler that exits at once.


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    if "://" in address:
        raise UsageError(
            f"The address {address} is not a Ray head's. Give HOST:PORT (6379 by default) from one "
            "of its nodes, or send the command with `ray job submit`."
        )
    _require_listener(address)
    try:
        _init(address=address)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UsageError(
            f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]} Check the "
            "address and RAY_AUTH_TOKEN, or leave --address and RAY_ADDRESS out for a local Ray."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Fail at once where Ray would go on trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UsageError(
            f"No Ray cluster answers at {address} ({error}). Give its head's HOST:PORT, or leave "
            "--address and RAY_ADDRESS out for a local Ray."
        ) from None


def private_settings() -> dict[str, str]:
    """Return the variables that keep a Ray on loopback and away from its usage server."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray would lower its workers' priority, and with it the submission's speed.
        "RAY_worker_niceness": "0",
        # Workers that were started ahead lack our runtime environment, and would never be used.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


@contextmanager
def private_ray(log: Path | None = None, **resources: Any) -> Iterator[None]:
    """Start a Ray on loopback, without telemetry, and stop it at the end of the block."""
    roomy = len(tempfile.gettempdir()) <= _LONGEST_FOLDER - 12
    folder = Path(tempfile.mkdtemp(prefix="ray", dir=None if roomy else "/tmp"))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(environment(private_settings()))
        stack.enter_context(logs_to(log))
        import ray
        from ray._private import ray_constants

        tokens = vars(ray._raylet)["AuthenticationTokenLoader"].instance()

        # Both were read from the environment, which may have been before we set it.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        tokens.reset_cache()
        stack.callback(tokens.reset_cache)
        stack.callback(_shut_down, ray, set(psutil.Process().children(recursive=True)))
        # A head asks the clouds' metadata addresses where it is, unless its home has this file.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        here = str(Path(algoray.__file__).parents[1])
        path = {} if "site-packages" in here else {"PYTHONPATH": _on_path(here)}
        for_workers = {"HOME": str(Path.home())}
        with (
            environment({"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), **path}),
            _without_idlers(),
        ):
            _init(
                address="local",
                num_cpus=local_cpus(),
                include_dashboard=False,
                _temp_dir=str(folder),
                runtime_env={"env_vars": for_workers},
                **resources,
            )
        stack.enter_context(cleanup.watching(folder, _offspring(ray)))
        yield


@contextmanager
def _without_idlers() -> Iterator[None]:
    """Leave out three processes that cost seconds to start, and for which Ray has no switch.

    They would report usage, scale the cluster, and pass on logs to the driver.
    """
    from ray._private.node import Node

    with ExitStack() as stack:
        for starter in ("start_api_server", "start_monitor", "start_log_monitor"):
            stack.enter_context(patched(Node, starter, lambda *_, **__: None))
        yield


def _on_path(folder: str) -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))


def _offspring(ray: Any) -> set[psutil.Process]:
    """Return the processes that the private Ray's own have started."""
    session = ray._private.worker._global_node
    started = (
        [info.process.pid for infos in session.all_processes.values() for info in infos]
        if session
        else []
    )
    ours = []
    for pid in started:
        with suppress(psutil.Error):
            ours += psutil.Process(pid).children(recursive=True)
    return set(ours)


def _shut_down(ray: Any, strangers: set[psutil.Process]) -> None:
    """Stop the private Ray, and then whatever it started and left behind."""
    ours = _offspring(ray)
    ray.shutdown()
    for process in ours - strangers:
        with suppress(psutil.Error):
            process.kill()
