"""An emulator of Google Cloud Storage on loopback, for the tests and for chaos."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from algoray.runner.system.network import free_port

# It serves until its input is closed, and then ends the request in hand, so its files stay whole.
_SERVE = """
import json, sys, urllib.request
from gcp_storage_emulator.server import create_server
port, home = int(sys.argv[1]), sys.argv[2]
with create_server("127.0.0.1", port, default_bucket="runs", data_dir=home):
    # It would keep all that is deleted, and get slower with each.
    policy = json.dumps({"softDeletePolicy": {"retentionDurationSeconds": "0"}}).encode()
    url, headers = f"http://127.0.0.1:{port}/b/runs", {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(url, policy, headers, method="PATCH"))
    print("ready", flush=True)
    sys.stdin.read()
"""


class LocalGcs:
    """Holds the bucket `runs`. As `anonymous`, a client looks nowhere for credentials."""

    def __init__(self, home: Path) -> None:
        self._home, self._port = home, free_port("127.0.0.1")
        self.uri = f"gs://anonymous@runs?endpoint_override=127.0.0.1:{self._port}&scheme=http"
        self.variables: dict[str, str] = {}

    def __enter__(self) -> "LocalGcs":
        command = [sys.executable, "-c", _SERVE, str(self._port), str(self._home)]
        self._server: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        if not self._server.stdout.readline():
            raise RuntimeError("The emulator has not come up. Install gcp-storage-emulator.")
        return self

    def __exit__(self, *_: Any) -> None:
        self._server.communicate()
