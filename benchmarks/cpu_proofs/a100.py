"""Compiles the baseline's JAX step and evaluation with XLA's real compiler for A100s, on a CPU.

It reports the memory of each card and what passes between the cards: an
all-gather would mean that each card fetches the others' rows in every step. The compiler comes with
JAX's CUDA plugin, which `make a100` installs in a folder of its own.
"""

import argparse
import collections
import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from algoray.algorithms.registry import built_in
from algoray.algorithms.splitting import micro_batch_count
from algoray.runner.data import BatchShard, for_device
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.system.patches import patched
from algoray.trainers import jax_mesh
from algoray.workloads.registry import all_facts, build_workload, find_facts

CARD_BYTES = 42_331_013_120
# The share of a card that JAX takes for its pool, unless the workload sets another.
DEFAULT_POOL_FRACTION = 0.75
_DEVICE = {
    "device_memory_size": CARD_BYTES,
    "memory_bandwidth": 1_555_200_000_000,
    "l2_cache_size": 40 << 20,
    "clock_rate_ghz": 1.41,
    "core_count": 108,
    "fpus_per_core": 64,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65_536,
    "registers_per_core_limit": 65_536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 163 << 10,
    "shared_memory_per_core": 164 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "cuda_compute_capability": "{ major: 8 }",
}
_TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA A100-SXM4-40GB"
dnn_version_info {{ major: 9 minor: 24 }}
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _DEVICE.items())} }}
"""
_COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(")


def start_compiler() -> None:
    """Load the CUDA plugin, without letting it look for a card."""
    import nvidia

    folders = (Path(root, "cu13") for root in nvidia.__path__)
    cuda = next(folder for folder in folders if (folder / "nvvm").exists())
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    # The first flag is the official runner's. Autotuning would run kernels.
    os.environ["XLA_FLAGS"] = (
        "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0 "
        f"--xla_gpu_cuda_data_dir={cuda}"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", "tensorfloat32")
    jax.devices()


@contextlib.contextmanager
def on_a100s(cards: int) -> Iterator[None]:
    """Have algoray's mesh made of so many cards, on which arrays can be traced but not placed."""
    machine = topologies.get_topology_desc(
        "a100", "cuda", target_config=_TARGET, topology=f"1x1x{cards}"
    )
    jax_mesh.forget()
    with (
        patched(jax, "devices", lambda: machine.devices),
        patched(jax, "device_count", lambda: cards),
        patched(jax, "default_backend", lambda: "gpu"),
        patched(jax_mesh, "on_mesh", lambda leaf: leaf),
    ):
        yield
    jax_mesh.forget()


def outline(tree: Any, layout: Any, times: int = 1) -> Any:
    """Return the tree's shapes in that layout, with so many times the rows."""

    def of_leaf(leaf: Any) -> Any:
        shape = (leaf.shape[0] * times, *leaf.shape[1:]) if leaf.shape else ()
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=layout)

    return jax.tree.map(of_leaf, tree)


def batch_outline(draw: Callable[[BatchShard], Any], rows: int, divisible: bool, cards: int) -> Any:
    """Return the shapes of a global batch, from a few rows unless it is one packed graph."""
    sample = BatchShard(OFFICIAL_GPUS if divisible else rows, 0, 1, cards)
    times = rows // sample.size
    # Mixup's partners are a few for each device, whatever the batch's size.
    return {
        key: outline(value, jax_mesh.by_batch(), 1 if key == "before" else times)
        for key, value in for_device(draw(sample)).items()
    }


def figures(compiled: Any, beside_bytes: int = 0) -> dict[str, Any]:
    memory = compiled.memory_analysis()
    peak_bytes = (
        memory.argument_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
    )
    return {
        "gib": round((peak_bytes + beside_bytes) / 2**30, 2),
        "collectives": collections.Counter(_COLLECTIVE.findall(compiled.as_text())),
    }


def first_state(workload: Any, submission: Any) -> tuple[Any, Any]:
    """Return the shapes of the training state, and the step's functions that go with it.

    It is made on the CPU, since `init_optimizer_state` may read values.
    """
    key = np.zeros(2, np.uint32)
    zeros = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(workload.init, key))
    arrays, functions = submission.init_optimizer_state(workload, *zeros, None, key)
    return outline((arrays, *zeros), None), functions


def measure(name: str, cards: int) -> dict[str, Any]:
    """Return the figures of a step and an evaluation at the official batch."""
    workload = build_workload(find_facts(name), "jax")
    facts = workload.facts
    workload.metrics_logger = None
    workload.micro_batches = micro_batch_count("auto", facts, facts.batch_size // cards, print)
    submission = built_in("nadamw", "jax")
    state, functions = first_state(workload, submission)
    with on_a100s(cards):
        return compile_both(workload, submission, state, functions)


def compile_both(workload: Any, submission: Any, state: Any, functions: Any) -> dict[str, Any]:
    facts, source = workload.facts, workload.facts.dataset.synthetic()
    cards, whole = jax.device_count(), jax_mesh.replicated()
    state, key = outline((state, np.zeros(2, np.uint32)), whole)

    def step(state: Any, batch: Any, key: Any) -> Any:
        (arrays, _), params, model_state = submission.update_params(
            workload=workload,
            current_param_container=state[1],
            current_params_types=workload.model_params_types,
            model_state=state[2],
            hyperparameters=None,
            batch=batch,
            loss_type=workload.loss_type,
            optimizer_state=(state[0], functions),
            eval_results=[],
            global_step=1,
            rng=key,
        )
        return arrays, params, model_state

    def evaluate(params: Any, model_state: Any, batch: Any) -> Any:
        return workload.predict(params, model_state, workload.finish_batch(batch))

    drawn = batch_outline(
        lambda shard: source.train_batch(0, 0, shard), facts.batch_size, facts.divisible, cards
    )
    batch = outline(jax.eval_shape(workload.finish_batch, drawn), jax_mesh.by_batch())
    stepping = jax.jit(step, donate_argnums=0, out_shardings=whole).lower(state, batch, key)

    eval_rows = facts.eval_batch_size // OFFICIAL_GPUS * cards
    eval_batch = batch_outline(
        lambda shard: next(source.eval_batches("validation", 0, shard)),
        eval_rows,
        facts.divisible,
        cards,
    )
    evaluating = jax.jit(evaluate, out_shardings=jax_mesh.by_batch()).lower(*state[1:], eval_batch)
    optimizer_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state[0]))

    pool_fraction = facts.kernels.jax_memory_fraction or DEFAULT_POOL_FRACTION
    return {
        "micro_batches": workload.micro_batches,
        "pool_gib": round(pool_fraction * CARD_BYTES / 2**30, 2),
        "step": figures(stepping.compile()),
        "evaluation": figures(evaluating.compile(), beside_bytes=optimizer_bytes),
    }


def main() -> None:
    scored = [facts.name for facts in all_facts() if facts.kind == "scored"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=scored, help="default: the scored ones")
    parser.add_argument("--cards", type=int, nargs="+", default=[OFFICIAL_GPUS, 1])
    given = parser.parse_args()
    start_compiler()
    for cards in given.cards:
        for name in given.workloads:
            found = measure(name, cards)
            print(json.dumps({"workload": name, "cards": cards, **found}), flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main()
