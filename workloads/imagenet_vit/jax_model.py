"""`imagenet_vit` in JAX."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from algoray.datasets.imagenet.labels import CLASSES
from algoray.workloads.common.jax_images import JaxImageClassifier
from algoray.workloads.common.jax_layers import Dropout
from algoray.workloads.common.workload import Pass
from algoray.workloads.imagenet_vit.facts import EPSILON, Sizes

_XAVIER = nn.initializers.xavier_uniform()


class _Layer(nn.Module):
    sizes: Sizes
    dtype: Any

    @nn.nowrap
    def norm(self, name: str) -> nn.Module:
        return nn.LayerNorm(EPSILON, name=name)

    @nn.nowrap
    def attention(self, name: str) -> nn.Module:
        return nn.MultiHeadDotProductAttention(
            self.sizes.heads, dtype=self.dtype, kernel_init=_XAVIER, name=name
        )

    @nn.nowrap
    def drop(self, x: Any, how: Pass) -> Any:
        return Dropout()(x, deterministic=not how.train, rate=how.dropout_rate)


class MlpBlock(_Layer):
    @nn.compact
    def __call__(self, x: Any, how: Pass) -> Any:
        dense = functools.partial(
            nn.Dense, dtype=self.dtype, kernel_init=_XAVIER, bias_init=nn.initializers.normal(1e-6)
        )
        hidden = nn.gelu(dense(self.sizes.mlp_width)(x))
        if self.sizes.use_glu:
            hidden = hidden * dense(self.sizes.mlp_width)(hidden)
        return dense(self.sizes.width)(self.drop(hidden, how))


class EncoderBlock(_Layer):
    @nn.compact
    def __call__(self, x: Any, how: Pass) -> Any:
        mlp = functools.partial(MlpBlock(self.sizes, self.dtype, name="MlpBlock_3"), how=how)
        halves: list[tuple[nn.Module, Callable[[Any], Any]]] = [
            (self.norm("LayerNorm_0"), self.attention("MultiHeadDotProductAttention_1")),
            (self.norm("LayerNorm_2"), mlp),
        ]
        for norm, branch in halves:
            if self.sizes.use_post_layer_norm:
                x = norm(x + self.drop(branch(x), how))
            else:
                x = x + self.drop(branch(norm(x)), how)
        return x


class Encoder(_Layer):
    @nn.compact
    def __call__(self, x: Any, how: Pass) -> Any:
        for k in range(self.sizes.depth):
            x = EncoderBlock(self.sizes, self.dtype, name=f"encoderblock_{k}")(x, how)
        return x if self.sizes.use_post_layer_norm else self.norm("encoder_layernorm")(x)


class MAPHead(_Layer):
    @nn.compact
    def __call__(self, x_BTD: Any) -> Any:
        probe = self.param("probe", _XAVIER, (1, 1, self.sizes.width))
        probes_B1D = jnp.tile(probe, (len(x_BTD), 1, 1))
        x_BD = self.attention("MultiHeadDotProductAttention_0")(probes_B1D, x_BTD)[:, 0]
        return x_BD + MlpBlock(self.sizes, self.dtype)(self.norm("LayerNorm_0")(x_BD), Pass())


class ViT(_Layer):
    @nn.compact
    def __call__(self, x_BHWC: Any, how: Pass) -> Any:
        width, patch = self.sizes.width, self.sizes.patch
        patches = nn.Conv(
            width, (patch, patch), patch, "VALID", dtype=self.dtype, name="conv_patch_extract"
        )(x_BHWC)
        x_BTD = self.drop(patches.reshape(len(x_BHWC), -1, width) + self.sizes.positions(), how)
        x_BTD = Encoder(self.sizes, self.dtype, name="Transformer")(x_BTD, how)
        x_BD = MAPHead(self.sizes, self.dtype)(x_BTD) if self.sizes.use_map else x_BTD.mean(1)
        x_BD = nn.tanh(nn.Dense(width, dtype=self.dtype, name="pre_logits")(x_BD))
        head = nn.Dense(CLASSES, dtype=self.dtype, kernel_init=nn.initializers.zeros, name="head")
        return head(x_BD).astype(jnp.float32)


class Workload(JaxImageClassifier[Sizes]):
    output_key = "head"
    classes = CLASSES

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        sizes = self.facts.model
        blank = jnp.zeros((1, sizes.side, sizes.side, 3))
        return ViT(sizes, self.dtype).init(jax.random.split(rng)[0], blank, Pass())["params"], {}

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        rngs = {"dropout": how.rng} if how.train else {}
        model = ViT(self.facts.model, self.dtype)
        return model.apply({"params": params}, batch["inputs"], how, rngs=rngs), None
