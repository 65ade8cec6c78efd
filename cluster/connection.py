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
from algoray.runner.errors import UsageError
from algoray.runner.system.environment import environment
from algoray.runner.system.machine import local_cpus
from algoray.runner.system.signals import SCHEDULER_SIGNALS

# Ray's sockets lie this deep below its folder, and their paths may have about 100 bytes.
_LONGEST_FOLDER = 30
# Train would look for a dashboard for 12 s at the end of each trial. Ray takes this scheme
# for a module's name, and gives up before it tries any network.
_NO_DASHBOARD = {"RAY_API_SERVER_ADDRESS": "no-dashboard://here"}
# Ray Train reads these in the process that calls `fit()`.
_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": 0.5,
    # Freezes are for `Health` to judge; Train would take a long compilation for one.
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": 31_536_000,
    # If the nodes that were free a moment ago are gone, the driver takes over the wait.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": 20,
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": 0,
    "RAY_TRAIN_ENABLE_PRINT_PATCH": 0,
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": 0,
    "RAY_TRAIN_METRICS_ENABLED": 0,
}


def is_local(address: str | None) -> bool:
    """Say whether a private Ray would be started, and so this machine is all there is."""
    joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not joined and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextmanager
def connected(address: str | None = None, log: Path | None = None) -> Iterator[None]:
    """Be connected to Ray within the block; its messages go to the log, if one is given."""
    if "ray" not in sys.modules and importlib.util.find_spec("ray") is None:
        raise UsageError(
            "Ray is not installed. Install algoray's dependencies, or add --in-process."
        )
    with ExitStack() as stack:
        if is_local(address):
            stack.enter_context(private_ray(log))
        else:
            stack.enter_context(_joined(address or os.environ.get("RAY_ADDRESS") or "auto", log))
        yield


@contextmanager
def _prepared(log: Path | None) -> Iterator[None]:
    from algoray.cluster.logs import logs_to

    unset = {name: value for name, value in _TRAIN_SETTINGS.items() if name not in os.environ}
    with environment(unset), logs_to(log):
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
def _joined(address: str, log: Path | None) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        with _prepared(log):
            yield
        return
    if "://" in address:
        raise UsageError(
            f"The address {address} is not a Ray head's. Give HOST:PORT (6379 by default) from one "
            "of its nodes, or send the command with `ray job submit`."
        )
    _require_listener(address)
    with _prepared(log):
        try:
            _init(address=address)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise UsageError(
                f"Cannot join the Ray cluster at {address}: {str(error).splitlines()[0]} Check the "
                "address and RAY_AUTH_TOKEN, or leave --address and RAY_ADDRESS out for a local "
                "Ray."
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
        stack.enter_context(environment(private_settings() | _around_proxies()))
        stack.enter_context(_prepared(log))
        from algoray.cluster.internals import kept_local

        stack.enter_context(kept_local())
        # Were its dashboard started after all, this file would keep it from the metadata addresses.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        here = str(Path(algoray.__file__).parents[1])
        path = {} if "site-packages" in here else {"PYTHONPATH": _on_path(here)}
        for_workers, strangers = {"HOME": str(Path.home())}, set(psutil.Process().children())
        started: set[psutil.Process] = set()
        stack.callback(_shut_down, started)
        with (
            environment(
                {**_NO_DASHBOARD, "HOME": folder, "PYTHONUSERBASE": site.getuserbase(), **path}
            ),
            _deaf_to_termination(),
        ):
            _init(
                address="local",
                num_cpus=local_cpus(),
                include_dashboard=False,
                _temp_dir=str(folder),
                runtime_env={"env_vars": for_workers},
                **resources,
            )
            started |= set(psutil.Process().children()) - strangers
            stack.enter_context(cleanup.watching(folder, _offspring(started)))
        yield


@contextmanager
def _deaf_to_termination() -> Iterator[None]:
    """Have the processes that are started in the block inherit a mask against these signals.

    A scheduler signals all of a job at once, and Ray must live until there is a checkpoint.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*SCHEDULER_SIGNALS, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _around_proxies() -> dict[str, str]:
    """Return the variables that keep Ray's own loopback traffic from a site's web proxy."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "grpc_proxy") for name in os.environ):
        return {}
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return dict.fromkeys(
        ("no_proxy", "NO_PROXY"), ",".join(filter(None, [direct, "127.0.0.1,localhost"]))
    )


def _on_path(folder: str) -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))


def _offspring(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def _shut_down(started: set[psutil.Process]) -> None:
    """Stop the private Ray, and then whatever it started and left behind."""
    import ray

    ours = _offspring(started)
    ray.shutdown()
    for process in ours:
        with suppress(psutil.Error):
            process.kill()
