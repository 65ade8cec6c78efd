"""`wmt` in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from algoray.runner.data import Batch
from algoray.runner.facts import Facts, Setup
from algoray.trainers import torch_sharding
from algoray.workloads.common.positions import sinusoids
from algoray.workloads.common.torch_workload import TorchWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.wmt.facts import BEAMS, BIAS_STD, EPSILON, Sizes
from algoray.workloads.wmt.masks import visible
from algoray.workloads.wmt.torch_search import beam_search

# Compiled code compiles again for each new float, so `--official-faults fix` gives it a tensor.
Rate: TypeAlias = float | Tensor
# Finite, so that a query with no key to see averages the values and makes no NaN.
_FORBIDDEN = -1e10


def _dropout(x: Tensor, rate: Rate) -> Tensor:
    if not isinstance(rate, Tensor):
        return functional.dropout(x, rate)
    kept = torch.rand_like(x, dtype=torch.float32) >= rate
    return torch.where(kept, x / torch.where(rate < 1, 1 - rate, 1), 0)


def _bias(seen: Tensor) -> Tensor:
    return torch.where(seen, 0.0, _FORBIDDEN)


def _linear(width_in: int, width: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(width_in, width, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.normal_(layer.bias, std=BIAS_STD)
    return layer


class _Attention(nn.Module):
    out_proj: nn.Linear

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    def _split(self, stacked_BTD: Tensor) -> Tensor:
        """Return stacked projections as `[projection, B, H, T, E]`."""
        shape = (-1, self.sizes.heads, self.sizes.head_width)
        return stacked_BTD.unflatten(-1, shape).permute(2, 0, 3, 1, 4)  # type: ignore[no-any-return]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rate: Rate) -> Any:
        scale = self.sizes.score_scale
        if isinstance(rate, Tensor):  # The fused kernels take only a float.
            weights = (query * scale @ key.mT + bias).softmax(-1)
            mixed = _dropout(weights, rate) @ value
        else:
            mixed = functional.scaled_dot_product_attention(
                query, key, value, bias, rate, scale=scale
            )
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class SelfAttention(_Attention):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.in_proj = _linear(sizes.width, 3 * sizes.width)
        self.out_proj = _linear(sizes.width, sizes.width)

    def forward(self, x: Tensor, bias: Tensor, rate: Rate, cache: Tensor | None) -> Any:
        """Attend within `x` or, given a cache whose last slots are for `x`, within that."""
        projected = self._split(self.in_proj(x))
        query, key, value = projected.unbind()
        if cache is not None:
            cache[..., -x.shape[1] :, :] = projected[1:]
            key, value = cache.unbind()
        return self._attend(query, key, value, bias, rate)


class CrossAttention(_Attention):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.q_proj = _linear(sizes.width, sizes.width)
        self.kv_proj = _linear(sizes.width, 2 * sizes.width)
        self.out_proj = _linear(sizes.width, sizes.width)

    def remember(self, source_BTD: Tensor) -> Tensor:
        return self._split(self.kv_proj(source_BTD))

    def forward(self, x: Tensor, source: Tensor, bias: Tensor, rate: Rate) -> Any:
        """Attend to the encoder's output, or to what `remember` has made of it."""
        key, value = (self.remember(source) if source.ndim == 3 else source).unbind()
        return self._attend(self._split(self.q_proj(x)).squeeze(0), key, value, bias, rate)


class Layer(nn.Module):
    """An encoder layer or, with `cross`, a decoder layer."""

    def __init__(self, sizes: Sizes, cross: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.self_attn = SelfAttention(sizes)
        self.multihead_attn: Any = CrossAttention(sizes) if cross else None
        self.linear1 = _linear(sizes.width, sizes.mlp_width, bias=True)
        self.linear_glu = _linear(sizes.width, sizes.mlp_width, bias=True) if sizes.glu else None
        self.linear2 = _linear(sizes.mlp_width, sizes.width, bias=True)
        self.norm1 = nn.LayerNorm(sizes.width, EPSILON)
        self.norm2 = nn.LayerNorm(sizes.width, EPSILON)
        self.norm3 = nn.LayerNorm(sizes.width, EPSILON) if cross else None

    def _mlp(self, x: Tensor, rate: Rate) -> Any:
        hidden = getattr(torch, self.sizes.activation)(self.linear1(x))
        if self.linear_glu is not None:
            hidden = hidden * self.linear_glu(x)
        return self.linear2(_dropout(hidden, rate))

    def forward(
        self,
        x: Tensor,
        bias: Tensor,
        rate: Rate,
        source: Tensor | None = None,
        source_bias: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> Any:
        def residual(x: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]) -> Any:
            if self.sizes.pre_ln:
                return x + _dropout(branch(norm(x)), rate)
            return norm(x + _dropout(branch(x), rate))

        x = residual(x, self.norm1, lambda y: self.self_attn(y, bias, rate, cache))
        if self.norm3 is None:
            return residual(x, self.norm2, lambda y: self._mlp(y, rate))
        x = residual(x, self.norm2, lambda y: self.multihead_attn(y, source, source_bias, rate))
        return residual(x, self.norm3, lambda y: self._mlp(y, rate))


class Stack(nn.Module):
    def __init__(self, sizes: Sizes, cross: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(sizes, cross) for _ in range(sizes.layers))
        self.norm = nn.LayerNorm(sizes.width, EPSILON) if sizes.pre_ln else nn.Identity()

    def forward(self, x: Tensor, bias: Tensor, rate: Rate, *source: Tensor) -> Any:
        x = _dropout(x, rate)
        for layer in self.layers:
            x = layer(x, bias, rate, *source)
        return self.norm(x)


class Transformer(nn.Module):
    positions: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.shared_embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        # The official names repeat these words.
        self.encoder = nn.ModuleDict({"encoder": Stack(sizes, cross=False)})
        self.decoder = nn.ModuleDict({"decoder": Stack(sizes, cross=True)})
        table = torch.from_numpy(sinusoids(sizes.length, sizes.width))
        self.register_buffer("positions", table, persistent=False)

    def _embed(self, ids_BT: Tensor, positions: Tensor | int | None) -> Any:
        table = self.positions
        added = table[: ids_BT.shape[1]] if positions is None else table[positions]
        return self.shared_embedding(ids_BT) + added

    def _logits(self, x: Tensor) -> Tensor:
        return functional.linear(x * self.sizes.width**-0.5, self.shared_embedding.weight)

    def _encode(self, batch: Mapping[str, Tensor], rate: Rate) -> Any:
        x = self._embed(batch["inputs"], batch.get("inputs_position"))
        return self.encoder["encoder"](x, _bias(visible(batch, "inputs", "inputs")), rate)

    def forward(self, batch: Mapping[str, Tensor], dropout_rate: Rate = 0.0) -> Tensor:
        rate = dropout_rate if self.training else 0.0
        source = self._encode(batch, rate), _bias(visible(batch, "targets", "inputs"))
        # The whole row is shifted, so a packed sentence starts from the EOS before it.
        shifted_BT = functional.pad(batch["targets"], (1, -1))
        x = self._embed(shifted_BT, batch.get("targets_position"))
        bias = _bias(visible(batch, "targets", "targets").tril())
        return self._logits(self.decoder["decoder"](x, bias, rate, *source))

    @torch.no_grad()
    def translate(self, inputs_BT: Tensor) -> Tensor:
        """Return the best translation of each row; the beams are one row's queries."""
        sizes, rows = self.sizes, len(inputs_BT)
        decoder: Any = self.decoder["decoder"]
        encoded = self._encode({"inputs": inputs_BT}, 0.0)
        source_bias = _bias(inputs_BT > 0)[:, None, None]
        sources = [layer.multihead_attn.remember(encoded) for layer in decoder.layers]
        shape = (sizes.layers, 2, rows, sizes.heads, sizes.length * BEAMS, sizes.head_width)
        caches = sources[0].new_empty(shape)

        def step(last_BK: Tensor, position: int, slots_BKS: Tensor) -> Tensor:
            x, bias = self._embed(last_BK, position), _bias(slots_BKS)[:, None]
            written = caches[..., : slots_BKS.shape[-1], :]
            for layer, source, cache in zip(decoder.layers, sources, written, strict=True):
                x = layer(x, bias, 0.0, source, source_bias, cache)
            return self._logits(decoder.norm(x))

        return beam_search(step, rows, sizes.length, inputs_BT.device)[0]


def _trimmed(ids_BT: Tensor) -> Tensor:
    """Drop the columns that are padding in every row, on which no real position depends."""
    columns_T = torch.arange(ids_BT.shape[1], device=ids_BT.device)
    return ids_BT[:, : int((ids_BT.any(0) * columns_T).max()) + 1]


class Workload(TorchWorkload[Sizes]):
    output_names = ("shared_embedding.weight",)

    def __init__(self, facts: Facts[Sizes], setup: Setup) -> None:
        super().__init__(facts, setup)
        self.stays_in_eval_mode = facts.keeps_faults

    @property
    def activation(self) -> Any:
        return getattr(functional, self.facts.model.activation)

    def build(self) -> nn.Module:
        return Transformer(self.facts.model)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, Layer)]

    def finish_batch(self, batch: Batch) -> Batch:
        return {key: value.long() for key, value in batch.items()}

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        rate = how.dropout_rate if how.train else 0.0
        compiled = hasattr(model, "_orig_mod")
        if self.facts.keeps_faults:
            if not torch_sharding.bare(model).training:
                self.warn_of_dropout(
                    "wmt in PyTorch trains without dropout, since the submission does not call "
                    "train() on the model after an evaluation",
                    how,
                )
        elif how.train and compiled and not isinstance(rate, Tensor):
            rate = torch.full((), float(rate), device=batch["inputs"].device)
        return model({key: value for key, value in batch.items() if key != "weights"}, rate)

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        losses_BT = functional.cross_entropy(
            logits_batch.flatten(0, -2).float(),
            label_batch.flatten().long(),
            reduction="none",
            label_smoothing=label_smoothing,
        ).view(label_batch.shape)
        mask_BT = torch.ones_like(label_batch) if mask_batch is None else mask_batch
        losses_BT = torch.where(mask_BT != 0, losses_BT, 0)
        count = mask_BT.sum()
        return {"summed": losses_BT.sum(), "n_valid_examples": count, "per_example": losses_BT}

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        inputs_BT, targets_BT = _trimmed(batch["inputs"]), _trimmed(batch["targets"])
        real_BT = batch["weights"][:, : targets_BT.shape[1]]
        logits_BTV = self.eval_logits(params, {"inputs": inputs_BT, "targets": targets_BT})
        # The class's function is never the compiled one, which each new width would compile again.
        losses_BT = Workload.loss_fn(self, targets_BT, logits_BTV, real_BT)["per_example"]
        with torch.autocast(inputs_BT.device.type, torch.bfloat16, self.setup.precision == "bf16"):
            decoded = params.translate(inputs_BT)
        return {
            "loss": losses_BT.sum(1),
            "correct": ((logits_BTV.argmax(-1) == targets_BT) * real_BT).sum(1),
            "decoded": decoded,
        }
