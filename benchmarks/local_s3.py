"""A real S3 server on loopback, for the tests and for chaos."""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from algoray.runner.system.network import free_port

PROGRAM = shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix) / "s3/bin")
_MAKE_BUCKET = """
import sys, time
from pyarrow import fs
uri = sys.argv[1] + "&allow_bucket_creation=1"
for _ in range(100):
    try:
        sys.exit(fs.FileSystem.from_uri(uri)[0].create_dir("runs"))
    except OSError:
        time.sleep(0.3)
sys.exit("The S3 server has not come up.")
"""


class LocalS3:
    """Holds the bucket `runs`. `inside` wraps a command, to run it in a network namespace."""

    def __init__(
        self, home: Path, inside: Callable[..., list[str]] = lambda *words: [*words]
    ) -> None:
        self._home, self._inside = home, inside
        self._ports = free_port("127.0.0.1"), free_port("127.0.0.1")
        self.query = f"?endpoint_override=127.0.0.1:{self._ports[0]}&scheme=http&region=us-east-1"
        self.uri = f"s3://runs{self.query}"
        self.variables = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(8),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self) -> "LocalS3":
        own = {
            "MINIO_ROOT_USER": "tester",
            "MINIO_ROOT_PASSWORD": self.variables["AWS_SECRET_ACCESS_KEY"],
        }
        own |= {
            "HOME": str(self._home),
            "PATH": os.environ["PATH"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        places = (
            f"--{name}=127.0.0.1:{port}"
            for name, port in zip(("address", "console-address"), self._ports, strict=True)
        )
        command = self._inside(PROGRAM, "server", "--quiet", *places, str(self._home / "data"))
        self._server = subprocess.Popen(command, env=own, stdout=subprocess.DEVNULL)
        making = self._inside(sys.executable, "-c", _MAKE_BUCKET, self.uri)
        if subprocess.run(making, env={**os.environ, **self.variables}).returncode:
            self.__exit__()
            raise RuntimeError("The S3 server has not come up.")
        return self

    def __exit__(self, *_: Any) -> None:
        self._server.kill()
        self._server.wait()
