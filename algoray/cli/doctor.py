"""`algoray doctor`."""

import collections
import dataclasses
from typing import Any

from algoray.cli.options import Notes, Switch, with_options
from algoray.cli.tables import print_table
from algoray.cluster.connection import connected
from algoray.runner.errors import AlgorayError
from algoray.runner.options.config import Options, build_config, default_data_dir
from algoray.runner.system import storage
from algoray.runner.system.files import strict_json

_SHOWN = ("python", "algoray", "ray", "jax", "torch")


@with_options(
    Options,
    only=("address", "out", "data_dir", "framework", "device", "accelerator", "wait_for_nodes"),
)
def doctor(*, json: Switch = False, **options: Any) -> None:
    """Check that all nodes see the same storage, data and versions, and that collectives work.

    Parameters
    ----------
    json
        Print JSON instead of tables.
    """
    given = build_config(Options, options)
    places = {
        "out": storage.lasting(storage.resolve(given.out, "--out")),
        "data_dir": storage.as_prepared(
            storage.resolve(given.data_dir or default_data_dir(), "--data-dir")
        ),
    }
    with connected(given.address):
        from algoray.cluster.doctor import examine

        findings = examine(given.changed(**places), Notes())
    if json:
        print(strict_json(dataclasses.asdict(findings)), end="")
    else:
        print_table(("node", "CPUs", "GPUs", *_SHOWN, "storage", "data"), map(_row, findings.nodes))
        print()
        print_table(
            ("collective", "tried on", "bandwidth of a 16 MiB all-reduce"),
            (
                (name, tried["layout"], f"{speed:,.0f} MB/s" if speed else "one device")
                for name, tried in findings.collectives.items()
                for speed in [tried["megabytes_per_s"]]
            ),
        )
    if findings.failures:
        raise AlgorayError("\n  - ".join(["Some checks failed:", *findings.failures]))
    if not json:
        print("\nAll checks passed.")


def _row(node: dict[str, Any]) -> list[object]:
    gpus = ", ".join(f"{n} x {name}" for name, n in collections.Counter(node["gpus"]).items())
    versions = [node["versions"].get(name, "-") for name in _SHOWN]
    place = f"{node['host']} ({node['address']})"
    return [
        place,
        node["cpus"],
        gpus or "none",
        *versions,
        node["storage"],
        ", ".join(node["data"]),
    ]
