"""Learning-rate schedules, as shares of the peak rate."""

import math

from algoray.algorithms.algorithm import Settings


def cosine(settings: Settings, step: int, step_hint: int) -> float:
    """Rise from 0, fall along half a cosine, and stay at 0.

    >>> [round(cosine({"warmup_factor": 0.2}, step, 10), 2) for step in (0, 1, 2, 6, 10, 15)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    warmup = int(settings["warmup_factor"] * step_hint)
    if step < warmup:
        return step / warmup
    return (1 + math.cos(math.pi * min((step - warmup) / max(step_hint - warmup, 1), 1))) / 2


def linear_then_flat(settings: Settings, step: int, step_hint: int) -> float:
    """Rise from 0, fall in a line to `end_factor`, and stay there."""
    warmup = int(settings["warmup_factor"] * step_hint)
    if step < warmup:
        return step / warmup
    falling = max(int((step_hint - warmup) * settings["decay_steps_factor"]), 1)
    return float(1 + (settings["end_factor"] - 1) * min((step - warmup) / falling, 1))
