"""Putting a tiny workload through its paces in this process, without a trainer."""

import numpy as np

from algoray.runner.data import BatchShard, for_device
from algoray.runner.spec import ForwardPassMode
from algoray.workloads.registry import build_workload, find_facts


class Tiny:
    """A tiny workload with fresh weights, and its generated data."""

    def __init__(self, name, framework, setup=None, faults="keep"):
        import jax

        self.jax = framework == "jax"
        self.facts = find_facts(name, "tiny", faults, framework)
        self.workload = build_workload(self.facts, framework, setup)
        self.source = self.facts.dataset.synthetic()
        self.key = jax.random.PRNGKey(0) if self.jax else np.array([0, 0], np.uint32)
        self.params, _ = self.workload.init_model_fn(self.key)
        self._predict = jax.jit(self.workload.predict) if self.jax else self.workload.predict

    def place(self, batch):
        """Return the batch as submissions see it."""
        import jax
        import torch

        convert = jax.numpy.asarray if self.jax else lambda array: torch.tensor(array)
        return self.workload.finish_batch(jax.tree.map(convert, for_device(batch)))

    def train_batch(self):
        return self.place(self.source.train_batch(0, 0, BatchShard(self.facts.batch_size)))

    def logits(self, params, batch, mode="TRAIN", rate=0.0):
        mode = ForwardPassMode[mode]
        return self.workload.model_fn(params, batch, None, mode, self.key, True, rate)[0]

    def report(self, batches):
        """Return the metric's figures over these host batches."""
        tallies = []
        for batch in batches:
            predictions = self._predict(self.params, None, self.place(batch))
            on_host = {name: np.asarray(values) for name, values in predictions.items()}
            tallies.append(self.facts.metric.tally(on_host, batch, self.source))
        return self.facts.metric.report(tallies)

    def evaluate(self, batch_size, workers=1, split="validation"):
        shares = [BatchShard(batch_size, rank, workers) for rank in range(workers)]
        by_rank = [self.source.eval_batches(split, 0, shard) for shard in shares]
        return self.report(part for parts in zip(*by_rank, strict=True) for part in parts)

    def overfit(self, examples, steps, learning_rate):
        """Return the figures on a few examples before and after training on them with Adam."""
        host = next(self.source.eval_batches("validation", 0, BatchShard(examples)))
        before, batch = self.report([host]), self.place(host)

        def loss(params):
            logits = self.logits(params, batch)
            losses = self.workload.loss_fn(batch["targets"], logits, batch["weights"])
            return losses["summed"] / losses["n_valid_examples"]

        (self._fit_jax if self.jax else self._fit_torch)(loss, steps, learning_rate)
        return before, self.report([host])

    def _fit_jax(self, loss, steps, learning_rate):
        import jax
        import optax

        adam = optax.adam(learning_rate)

        @jax.jit
        def step(params, state):
            updates, state = adam.update(jax.grad(loss)(params), state)
            return optax.apply_updates(params, updates), state

        state = adam.init(self.params)
        for _ in range(steps):
            self.params, state = step(self.params, state)

    def _fit_torch(self, loss, steps, learning_rate):
        import torch

        adam = torch.optim.Adam(self.params.parameters(), learning_rate)
        for _ in range(steps):
            adam.zero_grad()
            loss(self.params).backward()
            adam.step()


def check_dropout(name, framework):
    """Assert that the rate of each call acts in training only, and compiles nothing anew."""
    tiny = Tiny(name, framework, faults="fix")
    batch, compilations = tiny.train_batch(), []
    if tiny.jax:
        import jax

        @jax.jit
        def forward(rate):
            compilations.append(rate)
            return tiny.logits(tiny.params, batch, rate=rate)

    else:
        import torch

        model = tiny.params
        if tiny.facts.kernels.compile_model:
            model = torch.compile(model, backend=lambda graph, _: compilations.append(1) or graph)

        def forward(rate):
            return tiny.logits(model, batch, rate=rate).detach()

    plain = np.asarray(forward(0.0))
    first = len(compilations)
    for rate in (0.25, 0.5):
        assert not np.allclose(forward(rate), plain, atol=1e-3)
    assert len(compilations) == first
    np.testing.assert_allclose(tiny.logits(tiny.params, batch, "EVAL", 0.5), plain, atol=1e-4)
