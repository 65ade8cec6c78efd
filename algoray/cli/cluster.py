"""`algoray cluster init`."""

from importlib import resources
from pathlib import Path
from typing import Literal

import cyclopts

from algoray.runner.errors import UsageError

app = cyclopts.App(name="cluster", help="Write the files that launch a cluster.")
_IMAGE = ("Dockerfile", "Dockerfile.dockerignore")
_FILES = {
    "aws": ("aws.yaml", *_IMAGE),
    "gcp": ("gcp.yaml", *_IMAGE),
    "kuberay": ("rayjob.yaml", *_IMAGE),
    "slurm": ("algoray.sbatch",),
    "docker": _IMAGE,
}


@app.command
def init(kind: Literal["aws", "gcp", "kuberay", "slurm", "docker"], *, out: Path = Path()) -> None:
    """Write the launch files of one kind of cluster, to be filled in where they say CHANGE.

    Parameters
    ----------
    kind
        Where the cluster is to run.
    out
        The folder to write to.
    """
    deploy = resources.files("algoray.cluster") / "deploy"
    texts = {out.expanduser() / name: (deploy / name).read_text() for name in _FILES[kind]}
    for path, text in texts.items():
        if path.exists() and path.read_text(errors="replace") != text:
            raise UsageError(f"{path} exists already. Move it away, or choose another --out.")
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            print(f"Wrote {path}")
    except OSError as error:
        raise UsageError(
            f"Cannot write to {out}: {error.strerror}. Choose another --out."
        ) from None
