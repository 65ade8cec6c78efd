"""Lowers the baseline's JAX step for CUDA, and partitions it over four devices, allocating nothing.

An all-gather in it would mean that each GPU fetches the others' rows in every step.
"""

import argparse
import collections
import json
import re
from typing import Any

import jax
import numpy as np

from algoray.algorithms.jax_step import Step
from algoray.algorithms.nadamw.definition import ALGORITHM
from algoray.algorithms.nadamw.jax_rule import Rule
from algoray.runner.data import BatchShard, for_device
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.trainers import jax_mesh
from algoray.workloads.registry import build_workload, find_facts

_COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(")
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def shaped(tree: Any, layout: Any, times: int = 1) -> Any:
    def outline(leaf: Any) -> Any:
        shape = (leaf.shape[0] * times, *leaf.shape[1:]) if leaf.shape else ()
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=layout)

    return jax.tree.map(outline, tree)


def measure(name: str, micro_batches: int) -> dict[str, Any]:
    workload = build_workload(find_facts(name), "jax")
    workload.micro_batches = micro_batches
    facts, whole, by_batch = workload.facts, jax_mesh.replicated(), jax_mesh.by_batch()
    few = BatchShard(OFFICIAL_GPUS if facts.divisible else facts.batch_size, 0, 1, OFFICIAL_GPUS)
    sample = for_device(facts.dataset.synthetic().train_batch(0, 0, few))
    times = facts.batch_size // few.size
    raw = {
        key: shaped(value, by_batch, times ** (key != "before")) for key, value in sample.items()
    }
    params, statistics = jax.eval_shape(workload.init, key := np.zeros(2, np.uint32))
    slots = jax.eval_shape(lambda tree: jax.tree.map(lambda w: Rule().init("", w), tree), params)
    step = Step(ALGORITHM, Rule())
    step._begin(workload, None)

    def from_raw(state: Any, batch: Any, *rest: Any) -> Any:
        return step._step(state, workload.finish_batch(batch), *rest)

    numbers = np.zeros(len(step._coefficients(0)), np.float32)
    state, key, numbers = shaped(((slots, params, statistics), key, numbers), whole)
    jitted = jax.jit(from_raw, donate_argnums=0, out_shardings=whole)
    jax.export.export(jitted, platforms=["cuda"])(state, raw, key, numbers)
    compiled = jitted.lower(state, raw, key, numbers).compile(_QUICKLY)
    return {"collectives": collections.Counter(_COLLECTIVE.findall(compiled.as_text()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--micro-batches", type=int, default=1)
    given = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", OFFICIAL_GPUS)
    for name in given.workloads:
        print(json.dumps({"workload": name, **measure(name, given.micro_batches)}), flush=True)


if __name__ == "__main__":
    main()
