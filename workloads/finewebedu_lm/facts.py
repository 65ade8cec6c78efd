"""The constants of `finewebedu_lm`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.finewebedu.batches import WebText
from algoray.datasets.finewebedu.preparing import LENGTH, TRAIN_SEQUENCES
from algoray.datasets.finewebedu.text import VOCABULARY
from algoray.runner.errors import UsageError
from algoray.runner.facts import Difference, Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common import differences
from algoray.workloads.finewebedu_lm.metrics import Perplexity

EPSILON = 1e-6


@dataclass(frozen=True)
class Decoder:
    """The transformer's dimensions."""

    vocabulary: int = VOCABULARY
    length: int = LENGTH
    width: int = 1_024
    layers: int = 12
    heads: int = 8
    hidden: int = 4_096
    init_std: float = 0.02

    @property
    def residual_std(self) -> float:
        """How the layers that write to the residual stream start."""
        return self.init_std / math.sqrt(2 * self.layers)

    @property
    def attention_scale(self) -> float:
        """The first value of each layer's learned factor on its scores."""
        return math.log2(self.length**2 - self.length)

    def rotations(self) -> NDArray[np.float32]:
        """Return the cosines and sines of the rotary positions: [1, time, 1, pair, 2]."""
        pairs = self.width // self.heads // 2
        angles_TP = np.outer(np.arange(self.length), 500_000.0 ** (-np.arange(pairs) / pairs))
        both_TP2 = np.stack([np.cos(angles_TP), np.sin(angles_TP)], -1).astype(np.float32)
        return both_TP2.reshape(1, self.length, 1, pairs, 2)


def _with_width(model: Decoder, width: int) -> Decoder:
    """Keep the width of a head, and the hidden layer's proportion."""
    head = model.width // model.heads
    if width % head:
        raise UsageError(f"width cannot be {width}: a head has {head}. Give a multiple of that.")
    hidden = model.hidden * width // model.width
    return replace(model, width=width, heads=width // head, hidden=hidden)


SIZES: dict[str, Callable[[Decoder, int], Decoder]] = {
    "width": _with_width,
    "depth": lambda model, layers: replace(model, layers=layers),
}


def _small(facts: Facts[Decoder]) -> Facts[Decoder]:
    """Return 10.6 million parameters besides the embeddings, for ten tokens of each."""
    model = Decoder(length=512, width=384, layers=6, heads=6, hidden=1_024)
    steps, batch_size = 6_500, 32
    return replace(
        facts,
        model=model,
        # One of the publisher's files has enough for a schedule four times as long.
        dataset=WebText(model.length, eval_limit=2_048, train_limit=4 * steps * batch_size),
        # No run has set it; `compare` needs none.
        target=replace(facts.target, validation=100.0),
        batch_size=batch_size,
        eval_batch_size=128,
        budget_s=1_200,
        eval_period_s=60,
        step_hint=steps,
    )


def _shrink(facts: Facts[Decoder]) -> Facts[Decoder]:
    model = Decoder(vocabulary=512, length=32, width=32, layers=2, heads=2, hidden=64)
    return replace(
        facts,
        model=model,
        dataset=WebText(model.length, model.vocabulary, eval_limit=256),
        batch_size=8,
        eval_batch_size=64,
        budget_s=20,
        eval_period_s=5,
        step_hint=200,
    )


_DIFFERENCES = (
    Difference(
        "validation",
        official="four GPUs score the first 25,024 sequences four times",
        ours="all 100,096 sequences are scored once, as in JAX",
        framework="pytorch",
    ),
    Difference(
        "training",
        official="an epoch's last batch is filled up with padding",
        ours="a batch may span two epochs",
    ),
    Difference(
        "training",
        official="epsilon is added to the normalised queries and keys",
        ours="epsilon is added to the norms of queries and keys, which moves logits by about 1e-5",
        framework="pytorch",
    ),
    Difference(
        "training",
        official="a learned attention scale of 0 or less lets future positions through",
        ours="future positions stay masked at any attention scale",
        framework="jax",
    ),
    differences.OUTPUT_LAYER,
)

FACTS = Facts(
    name="finewebedu_lm",
    summary="Transformer language model on FineWeb-Edu",
    target=Target("ppl", validation=22.2995, test=None, higher_is_better=False),
    budget_s=31_967,
    eval_period_s=2_571,
    step_hint=72_000,
    batch_size=64,
    eval_batch_size=256,
    examples=Examples(train=TRAIN_SEQUENCES, eval_train=10_000, validation=100_000, test=0),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=WebText(),
    metric=Perplexity(),
    model=Decoder(),
    shrink=_shrink,
    small=_small,
    sizes=SIZES,
    differences=_DIFFERENCES,
    kernels=Kernels(compile_model=True, compile_loss=True, jax_memory_fraction=0.8),
    supports_bf16=True,
    reference_step_s={"jax": 0.448, "pytorch": 0.409},
    # The official workload shows these, though its model reads none of them.
    attributes={
        "warmup_factor": 0.1,
        "pre_ln": True,
        "attention_temp": 1.0,
        "activation": "silu",
        "glu": True,
    },
)
WORKLOADS = (FACTS,)
