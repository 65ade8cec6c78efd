"""ResNets in Flax, under the official parameter names."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from algoray.workloads.common.jax_images import JaxImageClassifier
from algoray.workloads.common.resnet import EPSILON, MOMENTUM, Sizes
from algoray.workloads.common.workload import Pass

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"relu": nn.relu, "silu": nn.silu, "gelu": nn.gelu}


class Block(nn.Module):
    sizes: Sizes
    convolutions: Sequence[tuple[int, int, int]]
    conv: Callable[..., Any]
    norm: Callable[..., Any]

    @nn.compact
    def __call__(self, x: Any) -> Any:
        act = _ACTIVATIONS[self.sizes.activation]
        *inner, (channels, last_kernel, _) = self.convolutions
        y = x
        for width, kernel, stride in inner:
            y = act(self.norm()(self.conv(width, (kernel, kernel), stride)(y)))
        y = self.conv(channels, (last_kernel, last_kernel))(y)
        y = self.norm(scale_init=nn.initializers.constant(self.sizes.bn_init_scale))(y)
        stride = max(stride for _, _, stride in inner)
        if stride > 1 or x.shape[-1] != channels:
            x = self.conv(channels, (1, 1), stride, name="Conv_proj")(x)
            x = self.norm(name="BatchNorm_proj")(x)
        return act(x + y)


class ResNet(nn.Module):
    sizes: Sizes
    dtype: Any

    @nn.compact
    def __call__(self, x: Any, use_running_average: bool) -> Any:
        sizes = self.sizes
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        norm = functools.partial(
            nn.BatchNorm,
            use_running_average=use_running_average,
            momentum=1 - MOMENTUM,
            epsilon=EPSILON,
            dtype=self.dtype,
        )
        kernel, stride = (7, 2) if sizes.downsampling_stem else (3, 1)
        x = conv(sizes.width, (kernel, kernel), stride, padding=kernel // 2, name="Conv_init")(x)
        x = _ACTIVATIONS[sizes.activation](norm(name="BatchNorm_init")(x))
        if sizes.downsampling_stem:
            x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        kind = "BottleneckResNetBlock" if sizes.bottleneck else "ResNetBlock"
        for k, convolutions in enumerate(itertools.chain(*sizes.stages())):
            x = Block(sizes, convolutions, conv, norm, name=f"{kind}_{k}")(x)
        head = nn.Dense(sizes.classes, kernel_init=nn.initializers.normal(0.01), dtype=self.dtype)
        return head(x.mean((1, 2))).astype(jnp.float32)


class JaxResNet(JaxImageClassifier[Sizes]):
    """A ResNet whose batch statistics span all that one program sees."""

    output_key = "Dense_0"

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        made = ResNet(self.facts.model, self.dtype).init(rng, jnp.zeros((1, 32, 32, 3)), True)
        return made["params"], {"batch_stats": made["batch_stats"]}

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        frozen = how.use_running_average_bn
        logits_BC, updated = ResNet(self.facts.model, self.dtype).apply(
            {"params": params, **model_state},
            batch["inputs"],
            not how.update_batch_norm if frozen is None else frozen,
            mutable=["batch_stats"],
        )
        return logits_BC, updated if how.update_batch_norm else model_state
