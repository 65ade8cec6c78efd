"""The settings of Schedule-Free AdamW, as in the leaderboard's second PyTorch entry."""

import functools
import itertools

from algoray.algorithms.algorithm import Algorithm, Coefficients, Settings, choice, log_range


def _rate(peak: float, warmup: int, count: int) -> float:
    return max(peak * min(1.0, count / warmup), 1e-8)


@functools.lru_cache(maxsize=1)
def _sums_in_warmup(peak: float, warmup: int) -> list[float]:
    squares = (_rate(peak, warmup, count) ** 2 for count in range(1, warmup + 1))
    return list(itertools.accumulate(squares))


def coefficients(settings: Settings, step: int, step_hint: int) -> Coefficients:
    count, peak = step + 1, settings["learning_rate"]
    # The entry plans for three quarters of the step hint.
    warmup = max(int(settings["warmup_factor"] * step_hint * 0.75), 1)
    rate = _rate(peak, warmup, count)
    squares = _sums_in_warmup(peak, warmup)[min(count, warmup) - 1]
    squares += max(count - warmup, 0) * rate**2
    return {
        "rate": rate * (1 - settings["beta2"] ** count) ** 0.5,
        "decay": settings["weight_decay"],
        "towards_z": settings["one_minus_beta1"],
        "fresh2": 1 - settings["beta2"],
        "averaging": rate**2 / squares,
        "refresh_statistics": step % 3 == 0,
    }


ALGORITHM = Algorithm(
    summary="AdamW with iterate averaging in place of a schedule",
    default={
        "learning_rate": 0.0025,
        "one_minus_beta1": 0.1,
        "beta2": 0.9955159689799007,
        "weight_decay": 0.08121616522670176,
        "warmup_factor": 0.02,
        "label_smoothing": 0.2,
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
    coefficients=coefficients,
    rule="schedule_free_adamw",
    batch_sizes={"fastmri": 16, "librispeech_conformer": 224, "librispeech_deepspeech": 128},
)
