"""`algoray bench data`: what a workload's batches cost, and how fast loaders bring them."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from algoray.datasets.imagenet.source import ImageSource
from algoray.runner.data import BatchShard
from algoray.runner.facts import OFFICIAL_GPUS, Facts
from algoray.runner.system.machine import local_cpus
from algoray.trials.plan import MEASURING_SEED
from algoray.trials.sources import Opener
from algoray.trials.worker import loader_rates
from algoray.trials.worker.loader_counts import fewest, most_loaders
from algoray.trials.worker.loaders import BatchMaker, LoaderPool
from algoray.workloads.registry import base_name, find_facts


@dataclass(frozen=True)
class Loading:
    """The figures of one form of the data."""

    cache: str
    # By the number of loader workers; with 0 the trainer makes the batches.
    examples_per_s: dict[int, float]
    cpu_ms_per_example: float
    # By framework, the cores that four A100s keep busy.
    cores_for_four_a100s: dict[str, float]
    # What `auto` takes here for one trainer that draws at the quickest reference rate.
    auto: int
    auto_keeps_up: bool | None


def a100_examples_per_s(facts: Facts[Any]) -> dict[str, float]:
    """Return by framework how many examples four A100s take a second, where that is known."""
    base = find_facts(base_name(facts.name))
    steps = base.reference_step_s if facts.budget_s == base.budget_s else {}  # Not the tiny size.
    return {framework: base.batch_size / step_s for framework, step_s in steps.items()}


def default_counts(costly: bool) -> list[int]:
    """Return 0, the powers of two below the number of cores, and that number."""
    cores = local_cpus() if costly else 0
    return sorted({0, cores, *(2**power for power in range(cores.bit_length()))})


def forms_of(reopen: Opener) -> dict[str, Opener]:
    """Return the data by the name of its cache and, for JPEGs, a stand-in for the other cache."""
    source = reopen()
    forms = {getattr(source, "form", "prepared"): reopen}
    if isinstance(source, ImageSource) and source.form != "decoded":
        forms["decoded (a sample)"] = functools.partial(_decoded_sample, reopen)
    return forms


def _decoded_sample(reopen: Opener) -> ImageSource:
    source = reopen()
    assert isinstance(source, ImageSource)
    return source.decoded_sample()


@dataclass(frozen=True)
class Bench:
    facts: Facts[Any]
    batch_size: int
    counts: list[int]
    at_least_s: float
    pool: LoaderPool
    say: Callable[[str], None]

    def measure(self, cache: str, reopen: Opener) -> Loading:
        # One GPU's part of each batch, which is what a PyTorch trainer draws.
        shard = BatchShard(self.batch_size, 0, math.gcd(self.batch_size, OFFICIAL_GPUS))
        source, seed = reopen(), MEASURING_SEED
        cpu_s = loader_rates.batch_cpu_s(source, shard, self.at_least_s)

        @functools.cache
        def rate(count: int) -> float:
            self.say(f"Timing {self.facts.name} ({cache}) with --loader-workers {count}.")
            if count:
                maker = BatchMaker(reopen, source.fingerprint, seed, shard, 0)
                return shard.size * loader_rates.loaders_per_s(
                    maker, count, self.pool, self.at_least_s
                )
            batches = (source.train_batch(seed - 1, index, shard) for index in itertools.count())
            return shard.size * loader_rates.batches_per_s(batches, 0, self.at_least_s)

        rates, example_s = {count: rate(count) for count in self.counts}, cpu_s / shard.size
        needed, auto = a100_examples_per_s(self.facts), 0
        if needed and source.costly:
            size = self.batch_size
            step_s = size / max(needed.values())
            auto = fewest(
                example_s * size, step_s, most_loaders(1), lambda n: rate(n) / size
            ).loaders
        return Loading(
            cache,
            rates,
            1e3 * example_s,
            {framework: per_s * example_s for framework, per_s in needed.items()},
            auto,
            rate(auto) >= max(needed.values()) if needed else None,
        )
