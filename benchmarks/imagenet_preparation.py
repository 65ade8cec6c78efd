"""Time and peak memory of `algoray data prepare imagenet`, at growing numbers of images."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from imagenet_images import add_source, repeated


def watched(command: list[str]) -> dict[str, float]:
    """Return what the command and all its processes took."""
    start, cpu_s, peak = time.perf_counter(), {}, 0
    with subprocess.Popen(command, stdout=sys.stderr) as running:
        top = psutil.Process(running.pid)
        while running.poll() is None:
            held = 0
            with suppress(psutil.Error):
                for process in (top, *top.children(recursive=True)):
                    with suppress(psutil.Error):
                        memory = process.memory_info()
                        # Mapped files are left out: libraries, and pages that the system can drop.
                        held += memory.rss - getattr(memory, "shared", 0)
                        cpu_s[process.pid] = sum(process.cpu_times()[:2])
            peak = max(peak, held)
            time.sleep(0.2)
    if running.returncode:
        raise SystemExit(running.returncode)
    figures = {"wall_s": time.perf_counter() - start, "cpu_s": sum(cpu_s.values())}
    return {name: round(value, 1) for name, value in (figures | {"peak_mb": peak / 1e6}).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_source(parser)
    parser.add_argument("--images", type=int, nargs="+", default=[2_000, 10_000, 20_000])
    parser.add_argument("--json", action="store_true")
    given, passed_on = parser.parse_known_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        data_dir = Path(scratch) / "data"
        for images in given.images:
            tree = repeated(given.source, images, Path(scratch))
            where = ["--source", str(tree), "--data-dir", str(data_dir)]
            command = [sys.executable, "-m", "algoray", "data", "prepare", "imagenet", *where]
            rows.append({"images": images, **watched(command + passed_on)})
            shutil.rmtree(data_dir)
    print(json.dumps(rows, indent=2) if given.json else "\n".join(map(str, rows)))


if __name__ == "__main__":
    main()
