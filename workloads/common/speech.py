"""What the two speech workloads share: the front end's constants, and most of their facts."""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.librispeech.batches import EVAL_TRAIN, Recordings
from algoray.datasets.librispeech.preparing import OFFICIAL_UTTERANCES
from algoray.datasets.librispeech.utterances import RATE_HZ
from algoray.runner.facts import Difference, Examples, Facts, Target
from algoray.runner.spec import LossType
from algoray.workloads.common import differences
from algoray.workloads.common.speech_metrics import WordErrors

FULL_SCALE = 32_768
HOP = 160
WINDOW = 400
# A frame spans one sample more than it uses.
FRAME = WINDOW + 1
PRE_EMPHASIS = 0.97
FFT = 512
BANDS = 80
BAND_FLOOR = 1e-5
TIME_MASK_SHARE = 0.05
FREQUENCY_MASK_BANDS = 27
LAYER_NORM_EPSILON = 1e-6
BATCH_NORM_EPSILON = 1e-3
DIFFERENCES = (
    differences.SEEDED_ORDER,
    Difference(
        "pace",
        official="batches arrive on the CPU as floats, and model_fn moves them",
        ours="batches reach the device ahead of the step",
        framework="pytorch",
    ),
    Difference(
        "validation",
        official="an empty first hypothesis of a batch takes the next one's first token",
        ours="an empty hypothesis stays empty",
        framework="jax",
    ),
    Difference(
        "training",
        official="running statistics move in every training pass, and update_batch_norm turns an"
        " evaluation pass into one",
        ours="running statistics move only in training, and only with update_batch_norm",
        framework="jax",
        only_fixed=True,
    ),
    Difference(
        "training",
        official="with a mask_batch, n_valid_examples counts utterances",
        ours="with a mask_batch, n_valid_examples counts tokens",
        framework="pytorch",
        only_fixed=True,
    ),
    Difference(
        "pace",
        official="running statistics change shape after the first step, which compiles again",
        ours="running statistics keep their shape, which spares one compilation",
        framework="jax",
    ),
)


class FrontEnd(NamedTuple):
    """The front end's tables (W window samples, F frequencies, M mel bands)."""

    window_W: Any
    weights_FM: Any
    mean_M: Any
    std_M: Any


def _mel(hz: Any) -> Any:
    return 1127 * np.log1p(hz / 700)


@functools.cache
def front_end() -> FrontEnd:
    """Return the tables in float64."""
    edges = np.linspace(_mel(125), _mel(7600), BANDS + 2)
    bins_F1 = _mel(np.fft.rfftfreq(FFT, 1 / RATE_HZ))[:, None]
    weights_FM = np.maximum(1 - abs(bins_F1 - edges[1:-1]) / (edges[1] - edges[0]), 0)
    bands = json.loads(Path(__file__).with_name("speech_bands.json").read_bytes())
    window_W = np.hanning(WINDOW + 1)[:-1]
    return FrontEnd(window_W, weights_FM, np.array(bands["mean"]), np.array(bands["std"]))


@functools.cache
def frame_transform() -> NDArray[np.float32]:
    """Return scaling, pre-emphasis, window and Fourier transform as one matrix.

    Its columns give the real parts, and then the imaginary ones.
    """
    emphasis_WW = np.eye(WINDOW) - PRE_EMPHASIS * np.eye(WINDOW, k=1)
    emphasis_WW[0, 0] -= PRE_EMPHASIS
    spectra_WF = np.fft.rfft(emphasis_WW * front_end().window_W / FULL_SCALE, FFT)
    return np.concatenate([spectra_WF.real, spectra_WF.imag], 1).astype(np.float32)


def masked_cells(cells_N: Any, extents_B: Any, widest_B: Any, draws_2BK: Any) -> Any:
    """Return `[B, N]`, true under any of SpecAugment's K masks; for either framework's arrays."""
    widths_BK = widest_B[:, None] * draws_2BK[0] // 1
    starts_BK1 = (draws_2BK[1] * (extents_B[:, None] - widths_BK + 1) // 1)[..., None]
    return ((cells_N >= starts_BK1) & (cells_N < starts_BK1 + widths_BK[..., None])).any(1)


@dataclass(frozen=True)
class SpeechSizes:
    """The dimensions and switches that both models have."""

    width: int = 512
    channels: int = 512
    layers: int = 4
    # Of the subsampling, and of DeepSpeech's feed-forward layers.
    activation: Literal["relu", "tanh"] = "relu"
    time_masks: int = 10
    frequency_masks: int = 2
    # The weight of each new batch in the running statistics.
    momentum: float = 0.001

    @property
    def attributes(self) -> dict[str, Any]:
        """The switches, as the official workload object shows them."""
        return {
            "use_specaug": True,
            "use_post_layer_norm": True,
            "use_gelu": False,
            "attention_temperature": 1.0,
        }


Sizes = TypeVar("Sizes", bound=SpeechSizes)


def _shrink(facts: Facts[Sizes]) -> Facts[Sizes]:
    return replace(
        facts,
        # With the official momentum, the statistics would need 3,000 steps to mean anything.
        model=replace(facts.model, width=32, channels=8, layers=1, momentum=0.1),
        dataset=Recordings(generated_samples=20_480, eval_limit=67),
        batch_size=8,
        eval_batch_size=32,
        budget_s=20,
        eval_period_s=5,
        step_hint=200,
    )


def speech_facts(model: Sizes, targets: tuple[float, float], **own: Any) -> Facts[Sizes]:
    """Return a speech workload's facts, given those in which the two differ."""
    return Facts(
        target=Target("wer", *targets, higher_is_better=False),
        batch_size=256,
        eval_batch_size=256,
        examples=Examples(eval_train=EVAL_TRAIN, **OFFICIAL_UTTERANCES),
        loss_type=LossType.CTC_LOSS,
        dataset=Recordings(),
        metric=WordErrors(),
        model=model,
        shrink=_shrink,
        dropout_rate=0.1,
        attributes=model.attributes,
        needs={"sentencepiece": "librispeech"},
        **own,
    )


def variant(
    base: Facts[Sizes], name: str, summary: str, targets: tuple[float, float], **model: Any
) -> Facts[Sizes]:
    """Return the base workload with other switches, and its own validation and test targets."""
    sizes = replace(base.model, **model)
    return replace(
        base,
        name=f"{base.name}_{name}",
        summary=f"{base.name} with {summary}",
        kind="variant",
        target=Target("wer", *targets, higher_is_better=False),
        model=sizes,
        attributes=sizes.attributes,
    )
