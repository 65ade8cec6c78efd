"""The constants of `librispeech_deepspeech` and its variants."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from algoray.runner.facts import Difference, Kernels
from algoray.workloads.common import speech


@dataclass(frozen=True)
class DeepSpeech(speech.SpeechSizes):
    """The network; `layers` counts the recurrent ones."""

    layers: int = 6
    residual: bool = True
    # Layer norms stand for the batch norms, and the head has none.
    layer_norm_inside: bool = False

    @property
    def feed_forward_layers(self) -> int:
        return -(-self.layers // 2)

    @property
    def attributes(self) -> dict[str, Any]:
        return super().attributes | {
            "use_tanh": self.activation == "tanh",
            "enable_residual_connections": self.residual,
            "enable_decoder_layer_norm": not self.layer_norm_inside,
            "layernorm_everywhere": self.layer_norm_inside,
            "freq_mask_count": self.frequency_masks,
            "time_mask_count": self.time_masks,
        }


_DIFFERENCES = (
    *speech.DIFFERENCES,
    Difference(
        "training",
        official="with residual connections, the feed-forward layers drop 0.1 whatever "
        "dropout_rate says",
        ours="the feed-forward layers drop dropout_rate",
        framework="jax",
        only_fixed=True,
    ),
    Difference(
        "pace",
        official="the front end takes an FFT, and each direction of an LSTM has its own loop",
        ours="the front end is a matrix product, and both directions of an LSTM share one loop",
        framework="jax",
    ),
    Difference(
        "pace",
        official="the lengths go to the host in every LSTM layer",
        ours="the lengths go to the host once a step",
        framework="pytorch",
    ),
)

FACTS = speech.speech_facts(
    DeepSpeech(),
    name="librispeech_deepspeech",
    summary="DeepSpeech on LibriSpeech",
    targets=(0.119936, 0.074143),
    budget_s=36_949,
    eval_period_s=1_447,
    step_hint=38_400,
    differences=_DIFFERENCES,
    kernels=Kernels(compile_loss=True, jax_memory_fraction=0.8),
    reference_step_s={"jax": 0.981, "pytorch": 0.557},
)
_variant = functools.partial(speech.variant, FACTS)
WORKLOADS = (
    FACTS,
    _variant("tanh", "tanh for ReLU", (0.150883, 0.098613), activation="tanh"),
    _variant("no_resnet", "no residual connections", (0.131564, 0.079297), residual=False),
    replace(
        _variant(
            "norm_and_spec_aug",
            "layer norms and more SpecAugment",
            (0.14342, 0.090976),
            layer_norm_inside=True,
            time_masks=15,
            frequency_masks=4,
        ),
        eval_batch_size=128,
    ),
)
