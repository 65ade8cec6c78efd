"""`wmt` in JAX."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from algoray.runner.data import Batch
from algoray.trainers import jax_mesh
from algoray.workloads.common.jax_classifier import cross_entropy
from algoray.workloads.common.jax_layers import Dropout
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.positions import sinusoids
from algoray.workloads.common.workload import Pass
from algoray.workloads.wmt.facts import BEAMS, BIAS_STD, EPSILON, Sizes
from algoray.workloads.wmt.jax_search import beam_search
from algoray.workloads.wmt.masks import visible

_XAVIER = nn.initializers.xavier_uniform()


@dataclass(frozen=True)
class _Run:
    """What all layers of one pass share."""

    sizes: Sizes
    dtype: Any
    how: Pass


class _Layer(nn.Module):
    run: _Run

    def _norm(self, name: str | None = None) -> nn.Module:
        return nn.LayerNorm(EPSILON, self.run.dtype, name=name)

    def _dropout(self) -> Dropout:
        return Dropout(self.run.how.dropout_rate, deterministic=not self.run.how.train)


class Attention(_Layer):
    def setup(self) -> None:
        sizes = self.run.sizes
        dense = functools.partial(
            nn.DenseGeneral, use_bias=False, dtype=self.run.dtype, kernel_init=_XAVIER
        )
        self.query, self.key, self.value = (
            dense((sizes.heads, sizes.head_width)) for _ in range(3)
        )
        self.out = dense(sizes.width, (-2, -1))

    def remember(self, x_BTD: Any) -> tuple[Any, Any]:
        """Return the keys and the values, each `[B, H, T, E]`."""
        return self.key(x_BTD).swapaxes(1, 2), self.value(x_BTD).swapaxes(1, 2)

    def __call__(self, x_BQD: Any, memory: tuple[Any, Any], seen_B1QT: Any) -> Any:
        keys_BHTE, values_BHTE = memory
        queries_BQHE = self.query(x_BQD) * self.run.sizes.score_scale
        scores = jnp.einsum("bqhe,bhte->bhqt", queries_BQHE, keys_BHTE).astype(jnp.float32)
        weights = jax.nn.softmax(jnp.where(seen_B1QT, scores, np.finfo(np.float32).min))
        return self.out(jnp.einsum("bhqt,bhte->bqhe", weights.astype(self.run.dtype), values_BHTE))


class MlpBlock(_Layer):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        sizes = self.run.sizes
        bias_init = nn.initializers.normal(BIAS_STD)
        dense = functools.partial(
            nn.Dense, dtype=self.run.dtype, kernel_init=_XAVIER, bias_init=bias_init
        )
        hidden = getattr(nn, sizes.activation)(dense(sizes.mlp_width)(x))
        if sizes.glu:
            hidden = hidden * dense(sizes.mlp_width)(x)
        return dense(sizes.width)(self._dropout()(hidden))


class Block(_Layer):
    """An encoder layer or, with two attentions, a decoder layer."""

    attentions: int

    def setup(self) -> None:
        self.LayerNorm = [self._norm() for _ in range(self.attentions + 1)]
        self.MultiHeadDotProductAttention = [Attention(self.run) for _ in range(self.attentions)]
        self.MlpBlock_0 = MlpBlock(self.run)
        self.drop = self._dropout()

    def _residual(self, number: int, x: Any, branch: Callable[[Any], Any]) -> Any:
        norm = self.LayerNorm[number]
        if self.run.sizes.pre_ln:
            return x + self.drop(branch(norm(x)))
        return norm(x + self.drop(branch(x)))

    def __call__(
        self, x: Any, seen: Any, source: Any = None, cache: Any = None, slot: Any = None
    ) -> tuple[Any, Any]:
        """Return the output and the new cache; `source` is a memory with its mask."""
        own, *cross = self.MultiHeadDotProductAttention

        def attend_to_self(y: Any) -> Any:
            nonlocal cache
            memory = own.remember(y)
            if cache is not None:
                write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2)
                memory = cache = jax.tree.map(lambda a, b: write(a, b, slot), cache, memory)
            return own(y, memory, seen)

        x = self._residual(0, x, attend_to_self)
        if cross:
            x = self._residual(1, x, lambda y: cross[0](y, *source))
        return self._residual(-1, x, self.MlpBlock_0), cache


class Stack(_Layer):
    """The encoder or the decoder, by its `prefix`."""

    prefix: str
    attentions: int

    def setup(self) -> None:
        self.blocks = [
            Block(self.run, self.attentions, name=f"{self.prefix}block_{number}")
            for number in range(self.run.sizes.layers)
        ]
        self.norm = self._norm(f"{self.prefix}_layernorm")
        self.drop = self._dropout()

    def __call__(
        self, x: Any, seen: Any, sources: Any = None, caches: Any = None, slot: Any = None
    ) -> tuple[Any, Any]:
        x, written = self.drop(x), []
        for n, block in enumerate(self.blocks):
            x, cache = block(x, seen, sources and sources[n], caches and caches[n], slot)
            written.append(cache)
        return self.norm(x) if self.run.sizes.pre_ln else x, written


class Transformer(_Layer):
    def setup(self) -> None:
        sizes = self.run.sizes
        self.shared_embedding = nn.Embed(
            sizes.vocabulary, sizes.width, self.run.dtype, embedding_init=nn.initializers.normal(1)
        )
        self.encoder = Stack(self.run, "encoder", attentions=1)
        self.decoder = Stack(self.run, "encoderdecoder", attentions=2)

    def _embed(self, ids_BT: Any, positions: Any) -> Any:
        table = jnp.asarray(sinusoids(self.run.sizes.length, self.run.sizes.width), self.run.dtype)
        added = table[: ids_BT.shape[1]] if positions is None else table[positions]
        return self.shared_embedding(ids_BT) + added

    def _logits(self, x: Any) -> Any:
        return self.shared_embedding.attend(x * self.run.sizes.width**-0.5).astype(jnp.float32)

    def encode(self, batch: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Return the source's keys and values for each decoder layer."""
        x = self._embed(batch["inputs"], batch.get("inputs_position"))
        x, _ = self.encoder(x, visible(batch, "inputs", "inputs"))
        return [block.MultiHeadDotProductAttention[1].remember(x) for block in self.decoder.blocks]

    def __call__(self, batch: Mapping[str, Any], memories: Any = None) -> Any:
        # The whole row is shifted, so a packed sentence starts from the EOS before it.
        shifted_BT = jnp.pad(batch["targets"], ((0, 0), (1, 0)))[:, :-1]
        source_seen = visible(batch, "targets", "inputs")
        x, _ = self.decoder(
            self._embed(shifted_BT, batch.get("targets_position")),
            jnp.tril(visible(batch, "targets", "targets")),
            [(memory, source_seen) for memory in memories or self.encode(batch)],
        )
        return self._logits(x)

    def step(self, sources: Any, caches: Any, last_BK: Any, position: Any, slots_BKS: Any) -> Any:
        """Return the next logits and the new caches; the beams are one row's queries."""
        x = self._embed(last_BK, position)
        x, caches = self.decoder(x, slots_BKS[:, None], sources, caches, position * BEAMS)
        return self._logits(x), caches


class Workload(JaxWorkload[Sizes]):
    output_key = "shared_embedding"

    @property
    def activation(self) -> Any:
        return getattr(nn, self.facts.model.activation)

    def _model(self, how: Pass) -> Transformer:
        return Transformer(_Run(self.facts.model, self.dtype, how))

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        ids = jnp.ones((1, 2), jnp.int32)
        return self._model(Pass()).init(rng, {"inputs": ids, "targets": ids})["params"], None

    def finish_batch(self, batch: Batch) -> Batch:
        return {key: value.astype(jnp.int32) for key, value in batch.items()}

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        rngs = {"dropout": how.rng} if how.train else None
        return self._model(how).apply({"params": params}, batch, rngs=rngs), None

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        losses_BT = cross_entropy(label_batch, logits_batch, label_smoothing)
        mask_BT = jnp.ones(losses_BT.shape, jnp.int32) if mask_batch is None else mask_batch
        losses_BT = jnp.where(mask_BT != 0, losses_BT, 0)
        count = mask_BT.sum()
        return {"summed": losses_BT.sum(), "n_valid_examples": count, "per_example": losses_BT}

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        # Each device searches alone: the compiler would gather all scores at every step.
        whole, rows = jax_mesh.replicated().spec, jax_mesh.by_batch().spec
        on_each_device = jax.shard_map(
            self._predict_rows,
            mesh=jax_mesh.mesh(),
            in_specs=(whole, rows),
            out_specs=rows,
            check_vma=False,
        )
        return dict(on_each_device(params, batch))

    def _predict_rows(self, params: Any, batch: Batch) -> dict[str, Any]:
        sizes, rows = self.facts.model, len(batch["inputs"])
        apply: Any = functools.partial(self._model(Pass()).apply, {"params": params})
        memories = apply(batch, method="encode")
        logits_BTV, targets_BT, real_BT = apply(batch, memories), batch["targets"], batch["weights"]

        sources = [(memory, (batch["inputs"] > 0)[:, None, None]) for memory in memories]
        empty = jnp.zeros((rows, sizes.heads, sizes.length * BEAMS, sizes.head_width), self.dtype)
        step = functools.partial(apply, sources, method="step")
        return {
            "loss": self.loss_fn(targets_BT, logits_BTV, real_BT)["per_example"].sum(1),
            "correct": ((logits_BTV.argmax(-1) == targets_BT) * real_BT).sum(1),
            "decoded": beam_search(step, [(empty, empty)] * sizes.layers, rows, sizes.length)[0],
        }
