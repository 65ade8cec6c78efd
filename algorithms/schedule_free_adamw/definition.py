"""The settings of Schedule-Free AdamW, as in the leaderboard's second PyTorch entry."""

from collections.abc import Callable
from typing import Any

from algoray.algorithms.algorithm import Algorithm, choice, log_range

LEAST_RATE = 1e-8


def warmup_of(warmup_factor: float, total_steps: int) -> int:
    # The entry plans for three quarters of the step hint.
    return max(int(warmup_factor * total_steps * 0.75), 1)


def warmed_up(count: Any, warmup: int, minimum: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Return the share of the rate in the step of this count, and its weight in the average.

    That weight goes by the squares of the shares, whose sum float32 could not add up exactly.

    >>> warmed_up(1, 2, min), warmed_up(3, 2, min)
    ((0.5, 1.0), (1.0, 0.4444444444444444))
    """
    rising = minimum(count, warmup)
    share = rising / warmup
    squares = share * (rising + 1) / warmup * (2 * rising + 1) / 6 + (count - rising)
    return share, share**2 / squares


ALGORITHM = Algorithm(
    summary="AdamW with iterate averaging in place of a schedule",
    default={
        "learning_rate": 0.0025,
        "one_minus_beta1": 0.1,
        "beta2": 0.9955159689799007,
        "weight_decay": 0.08121616522670176,
        "warmup_factor": 0.02,
        "label_smoothing": 0.2,
        "schedule": "constant",
        # Batch statistics belong to the average, which the model holds between steps.
        "refresh_every": 3,
    },
    search_space={
        "learning_rate": log_range(5e-4, 1e-2),
        "one_minus_beta1": log_range(0.02, 0.2),
        "weight_decay": log_range(0.005, 0.5),
        "warmup_factor": choice(0.02, 0.05),
        "label_smoothing": choice(0.0, 0.1, 0.2),
    },
    default_origin="published",
    space_origin="ours",
    optimizer="schedule_free_adamw.schedule_free_adamw",
    entries={"pytorch": "schedule_free_adamw_v2"},
    batch_sizes={"fastmri": 16, "librispeech_conformer": 224, "librispeech_deepspeech": 128},
)
