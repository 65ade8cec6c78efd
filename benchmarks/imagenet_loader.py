"""Images a second: algoray's Ray Data feed against the official PyTorch loader.

Both read the same images from the page cache, on the same cores, and end with a batch in this
process. Each side is timed at its best worker count, and the sides take turns.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from imagenet_images import add_source, repeated

from algoray.cluster.connection import connected
from algoray.cluster.feed import on_ray_data
from algoray.datasets.imagenet.preparing import IMAGENET
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.system.machine import local_cpus
from algoray.trials.worker.loader_rates import batches_per_s
from algoray.trials.worker.loaders import BatchMaker, loaded
from algoray.workloads.registry import find_facts


class Timing(NamedTuple):
    images_per_s: float
    # Of all processes, Ray's own included. Other load on the machine disturbs it far less.
    cpu_ms_per_image: float


def cpu_s() -> dict[int, float]:
    used = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


def drain(batches: Iterator[object], batch_size: int, workers: int, seconds: float) -> Timing:
    for _ in range(2 * workers):
        next(batches)
    drawn, before = itertools.count(), cpu_s()
    rate = batches_per_s(zip(batches, drawn, strict=False), workers, seconds)
    used_s = sum(now - before.get(pid, 0) for pid, now in cpu_s().items())
    return Timing(batch_size * rate, 1e3 * used_s / (batch_size * next(drawn)))


def official(tree: Path, batch_size: int, seconds: float, workers: int) -> Timing:
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(224, scale=(0.08, 1.0), ratio=(0.75, 4 / 3)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    folder = datasets.ImageFolder(tree / "train", transforms.Compose(steps))
    # An endless epoch, so that torchvision is not charged for the pause at the end of one.
    sampler = RandomSampler(folder, num_samples=10**9)
    with warnings.catch_warnings(action="ignore"):  # Of more workers than cores.
        batches = iter(DataLoader(folder, batch_size, sampler=sampler, num_workers=workers))
    return drain(batches, batch_size, workers, seconds)


def ours(data_dir: Path, batch_size: int, seconds: float, workers: int) -> Timing:
    reopen = functools.partial(find_facts("imagenet_resnet").dataset.open, data_dir)
    maker = BatchMaker(reopen, reopen().fingerprint, 0, BatchShard(batch_size), 0)
    with loaded(maker, workers, on_ray_data) as fed:
        return drain(fed, batch_size, workers, seconds)


def compare(
    sides: dict[str, Callable[[int], Timing]], counts: list[int], rounds: int
) -> dict[str, object]:
    def timed(name: str, workers: int) -> Timing:
        timing = sides[name](workers)
        print(f"{name}, {workers} workers: {timing.images_per_s:,.0f} images/s", file=sys.stderr)
        return timing

    best = dict.fromkeys(sides, counts[0])
    if len(counts) > 1:
        best = {name: max(counts, key=functools.partial(timed, name)) for name in sides}
    turns = [{name: timed(name, best[name]) for name in sides} for _ in range(rounds)]
    figures: dict[str, object] = {"cores": local_cpus(), "workers": best}
    for k, field in enumerate(Timing._fields):
        figures[field] = {
            name: round(statistics.median(turn[name][k] for turn in turns), 2) for name in sides
        }
    for name in ("jpeg", "decoded"):
        ratios = [turn[name].images_per_s / turn["torchvision"].images_per_s for turn in turns]
        figures[f"{name}_speedup"] = round(statistics.median(ratios), 2)
        figures[f"{name}_rounds"] = [round(ratio, 2) for ratio in ratios]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_source(parser)
    parser.add_argument("--images", type=int, default=2_300)
    parser.add_argument("--batch-size", type=int, default=256, help="one GPU's share")
    parser.add_argument("--seconds", type=float, default=3.0, help="the length of one timing")
    parser.add_argument("--rounds", type=int, default=5)
    cores = local_cpus()
    counts = sorted({max(cores // 2, 1), cores, cores + 1, 2 * cores})
    parser.add_argument("--workers", type=int, nargs="+", default=counts, help="the counts to try")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, how = Path(scratch), (given.batch_size, given.seconds)
        tree = repeated(given.source, given.images, work)
        sides = {"torchvision": functools.partial(official, tree, *how)}
        for cache in ("jpeg", "decoded"):
            prepare(IMAGENET, work / cache, tree, {"cache": cache})
            sides[cache] = functools.partial(ours, work / cache, *how)
        with connected(None):
            figures = compare(sides, given.workers, given.rounds)
    lines = (f"{name}: {value}" for name, value in figures.items())
    print(json.dumps(figures, indent=2) if given.json else "\n".join(lines))


if __name__ == "__main__":
    main()
