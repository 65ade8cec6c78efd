"""A Ray cluster of several nodes on this machine, each in network namespaces of its own."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from algoray.cluster.connection import private_settings

HEAD = 1
_BIN = Path(sys.executable).parent


def address(node):
    return f"10.77.0.{node}"


def _ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True)


class Nodes:
    """The namespaces have no route out. `private` is another folder on each node."""

    def __init__(self, root):
        self.root, self.private = root, root / "own"
        self._name = f"ar{secrets.token_hex(3)}"
        self._made, self._running = [], {}
        (root / "home").mkdir()
        # Without this file a head asks the clouds' metadata addresses where it is.
        (root / "home/ray_bootstrap_config.yaml").write_text("{}")
        self.private.mkdir()
        self.variables = {
            **{k: v for k, v in os.environ.items() if "proxy" not in k.lower()},
            **private_settings(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "HOME": str(root / "home"),
            "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.private),
            "TMPDIR": str(self.private),
        }

    def make(self, nodes):
        for node in (0, *nodes):
            _ip("netns", "add", f"{self._name}{node}")
            self._made.append(f"{self._name}{node}")

    def wire(self, nodes):
        switch = "-n", self._made[0], "link"
        _ip(*switch, "add", "name", "br0", "type", "bridge")
        _ip(*switch, "set", "dev", "br0", "up")
        for node, space in zip(nodes, self._made[1:], strict=True):
            (self.root / f"n{node}").mkdir()
            _ip(
                *switch,
                "add",
                "name",
                f"to{node}",
                "type",
                "veth",
                "peer",
                "name",
                "eth0",
                "netns",
                space,
            )
            _ip(*switch, "set", "dev", f"to{node}", "master", "br0", "up")
            _ip("-n", space, "address", "add", f"{address(node)}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                _ip("-n", space, "link", "set", link, "up")

    def on(self, node, *command):
        own = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        inside = "sh", "-c", own, "sh", self.root / f"n{node}", self.private
        # In a process namespace of its own, a node dies whole with its first process.
        alone = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
        return [
            "ip",
            "netns",
            "exec",
            f"{self._name}{node}",
            *alone,
            *map(str, (*inside, *command)),
        ]

    def start(self, node, cpus, *more):
        role = ["--head", "--port=6379"] if node == HEAD else [f"--address={address(HEAD)}:6379"]
        sizes = f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=300000000"
        command = "ray", "start", "--block", f"--node-ip-address={address(node)}", *sizes, *role
        self.run(node, *command, *more, until="--block")

    def run(self, node, *command, until):
        """Start the node's first process, and wait until it has printed that word."""
        log = self.root / f"n{node}.log"
        with log.open("w") as file:
            self._running[node] = subprocess.Popen(
                self.on(node, *command), env=self.variables, stdout=file, stderr=file
            )
        deadline = time.monotonic() + 180
        while until not in log.read_text():
            assert self._running[node].poll() is None and time.monotonic() < deadline, (
                log.read_text()
            )
            time.sleep(0.2)

    def kill(self, node):
        process = self._running.pop(node)
        process.kill()
        process.wait()

    def link(self, node, state):
        """Plug the node in ("master br0") or pull its cable ("nomaster")."""
        _ip("-n", self._made[0], "link", "set", "dev", f"to{node}", *state.split())

    def processes(self, node):
        """Return the command lines of all that runs on the node."""
        pids = subprocess.check_output(["ip", "netns", "pids", f"{self._name}{node}"], text=True)
        found = subprocess.run(["ps", "-o", "args=", *pids.split()], capture_output=True, text=True)
        return found.stdout

    def popen(self, *command, cwd=None, node=HEAD):
        """Start a command on a node, with both its streams in one pipe."""
        variables = {**self.variables, "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265"}
        (first,) = psutil.Process(self._running[node].pid).children()
        beside = f"--target={first.pid}", "--net", "--mount", "--pid", f"--wdns={cwd or self.root}"
        return subprocess.Popen(
            ["nsenter", *beside, *map(str, command)],
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def submit(self, folder, *command, name=None):
        named = [f"--submission-id={name}"] if name else []
        return self.popen(
            "ray", "job", "submit", *named, "--working-dir", ".", "--", *command, cwd=folder
        )

    def close(self):
        for node in list(self._running):
            self.kill(node)
        for space in self._made:
            _ip("netns", "delete", space)


@contextmanager
def network(members):
    """Yield nodes that are wired together, and run nothing yet; skips where they cannot be made."""
    root = Path(tempfile.mkdtemp(prefix="ar", dir="/tmp"))  # Short, for Ray's sockets.
    nodes = Nodes(root)
    try:
        try:
            nodes.make(members)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs root and iproute2, to make network namespaces")
        nodes.wire(members)
        yield nodes
    finally:
        nodes.close()
        shutil.rmtree(root, ignore_errors=True)


@contextmanager
def three_nodes():
    """Yield a head that trains nothing, and nodes 2 and 3."""
    with network([HEAD, 2, 3]) as nodes:
        for node, cpus in ((HEAD, 0), (2, 2), (3, 2)):
            nodes.start(node, cpus)
        yield nodes
