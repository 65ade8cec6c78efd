"""`mnist` with NAdamW at batch 16, written straight in each framework, with its data in memory.

`overhead.py` starts one of these for each rank; rank 0 prints the seconds a step.
"""

import math
import sys
import time
from typing import Any

import numpy as np

BATCH, STEP_HINT = 16, 7813
RATE, FRESH1, BETA2, DECAY = 0.0017486387539278373, 0.06733926164, 0.9955159689799007, 0.0812161652
WARMUP = int(0.02 * STEP_HINT)


def batches(count: int, rank: int, workers: int) -> list[tuple[Any, Any]]:
    from algoray.datasets.mnist import Mnist
    from algoray.runner.data import BatchShard

    source = Mnist().synthetic()
    made = (
        source.train_batch(0, index, BatchShard(BATCH, rank, workers)) for index in range(count)
    )
    return [(batch["inputs"].reshape(-1, 784), batch["targets"]) for batch in made]


def rate(step: int) -> float:
    if step < WARMUP:
        return RATE * step / WARMUP
    return RATE * (1 + math.cos(math.pi * min((step - WARMUP) / (STEP_HINT - WARMUP), 1))) / 2


def in_jax(steps: int, rank: int, workers: int, port: int) -> float:
    import functools

    import jax
    import jax.numpy as jnp
    from jax._src.lib import _jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_platforms", "cpu")
    if workers > 1:
        gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = gloo
        there = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            there,
            workers,
            rank,
            coordinator_bind_address=there,
            cluster_detection_method="deactivate",
        )
    mesh = Mesh(jax.devices(), ("batch",))
    same, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))

    def loss(params: Any, x: Any, y: Any) -> Any:
        logits = jax.nn.sigmoid(x @ params[0] + params[1]) @ params[2] + params[3]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=same)
    def step(state: Any, x: Any, y: Any, numbers: Any) -> Any:
        lr, count, new = numbers[0], numbers[1], []
        for (w, m, v), g in zip(state, jax.grad(loss)([s[0] for s in state], x, y), strict=True):
            m, v = m + FRESH1 * (g - m), BETA2 * v + (1 - BETA2) * g * g
            ahead = (m + FRESH1 * (g - m)) / (1 - (1 - FRESH1) ** count)
            w -= lr * (ahead / (jnp.sqrt(v / (1 - BETA2**count)) + 1e-8) + DECAY * w)
            new.append((w, m, v))
        return new

    rng = np.random.default_rng(0)
    first = [rng.normal(0, n**-0.5, (n, k)) for n, k in ((784, 128), (128, 10))]
    weights = [np.float32(w) for w in (first[0], np.zeros(128), first[1], np.zeros(10))]
    state = jax.jit(lambda ws: [(w, 0 * w, 0 * w) for w in ws], out_shardings=same)(weights)
    data, start = batches(512, rank, workers), 0.0
    for index in range(steps):
        x, y = data[index % len(data)]
        if workers > 1:
            x, y = (jax.make_array_from_process_local_data(split, rows) for rows in (x, y))
        state = step(state, x, y, np.float32([rate(index), index + 1]))
        if index == 0:
            jax.block_until_ready(state)
            start = time.perf_counter()
    jax.block_until_ready(state)
    return (time.perf_counter() - start) / (steps - 1)


def in_pytorch(steps: int, rank: int, workers: int, port: int) -> float:
    import torch
    import torch.distributed as dist
    from torch import nn

    from algoray.trainers.numpy_keys import NumpyKeys

    torch.set_num_threads(1)
    # A CPU takes up to 30 times as long over the square root of a zero or a denormal, so a step's
    # time depends on what has been learnt. Hence the run's own first weights, and all its batches.
    torch.manual_seed(int(NumpyKeys(0, "self").model_init[0]))
    model: Any = nn.Sequential(nn.Linear(784, 128), nn.Sigmoid(), nn.Linear(128, 10))
    if workers > 1:
        import socket

        server = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        store = dist.TCPStore("127.0.0.1", port, workers, rank == 0, master_listen_fd=server)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=workers)
        model = nn.parallel.DistributedDataParallel(model)
    w = list(model.parameters())
    m, v = ([torch.zeros_like(each) for each in w] for _ in range(2))
    made = batches(steps, rank, workers)
    data = [(torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in made]
    mask, start = torch.ones(BATCH // workers, dtype=torch.bool), 0.0
    for index in range(steps):
        x, y = data[index]
        # The benchmark's loss: masked, summed, and divided by the count over all ranks.
        summed = (nn.functional.cross_entropy(model(x), y, reduction="none") * mask).sum()
        count = mask.sum()
        if workers > 1:
            totals = torch.stack([summed.detach(), count.float()])
            dist.all_reduce(totals)
            count = totals[1] / workers
        (summed / count).backward()
        lr, root = rate(index), (1 - BETA2 ** (index + 1)) ** -0.5
        with torch.no_grad():
            g = [each.grad for each in w]
            torch._foreach_lerp_(m, g, FRESH1)
            torch._foreach_mul_(v, BETA2)
            torch._foreach_addcmul_(v, g, g, 1 - BETA2)
            torch._foreach_lerp_(g, m, 1 - FRESH1)
            scale = torch._foreach_sqrt(v)
            torch._foreach_add_(scale, 1e-8 / root)
            torch._foreach_mul_(w, 1 - lr * DECAY)
            torch._foreach_addcdiv_(w, g, scale, -lr / (1 - (1 - FRESH1) ** (index + 1)) / root)
        for each in w:
            each.grad = None
        if index == 0:
            start = time.perf_counter()
    return (time.perf_counter() - start) / (steps - 1)


if __name__ == "__main__":
    loop = {"jax": in_jax, "pytorch": in_pytorch}[sys.argv[1]]
    print(loop(*map(int, sys.argv[2:])))
