"""The constants of `librispeech_conformer` and its variants."""

import functools
from dataclasses import dataclass
from typing import Any

from algoray.runner.facts import Difference, Kernels
from algoray.workloads.common import speech

MLP_RATIO = 4
CONVOLUTION_WIDTH = 5
# With this factor, the softplus of a scale that starts at 0 is 1.
QUERY_GAIN = 1.442695041


@dataclass(frozen=True)
class Conformer(speech.SpeechSizes):
    """The network, and the switches of its variants."""

    # It scales the attention's output, and not its scores.
    attention_temperature: float = 1.0
    use_post_layer_norm: bool = True
    use_gelu: bool = False

    @property
    def heads(self) -> int:
        return max(self.width // 64, 2)

    @property
    def attributes(self) -> dict[str, Any]:
        return super().attributes | {
            "use_post_layer_norm": self.use_post_layer_norm,
            "use_gelu": self.use_gelu,
            "attention_temperature": self.attention_temperature,
        }


_DIFFERENCES = (
    *speech.DIFFERENCES,
    Difference(
        "pace",
        official="only the plain attention kernel is allowed",
        ours="fused attention kernels are allowed",
        framework="pytorch",
        only_fixed=True,
    ),
    Difference(
        "pace",
        official="the front end takes an FFT, and the depthwise convolution is a library call",
        ours="the front end is a matrix product, and the depthwise convolution is shifted products",
        framework="jax",
    ),
)

FACTS = speech.speech_facts(
    Conformer(),
    name="librispeech_conformer",
    summary="Conformer on LibriSpeech",
    targets=(0.085884, 0.052981),
    budget_s=43_680,
    eval_period_s=1_747,
    step_hint=76_000,
    differences=_DIFFERENCES,
    kernels=Kernels(cudnn_benchmark=False, expandable_segments=True, jax_memory_fraction=0.8),
    reference_step_s={"jax": 0.599, "pytorch": 0.418},
)
_variant = functools.partial(speech.variant, FACTS)
WORKLOADS = (
    FACTS,
    _variant(
        "attention_temperature",
        "a scaled attention output",
        (0.109977, 0.068065),
        attention_temperature=1.6,
    ),
    _variant("layernorm", "no norm after a block", (0.09731, 0.05996), use_post_layer_norm=False),
    _variant("gelu", "GELU for swish", (0.094114, 0.056629), use_gelu=True),
)
