"""Measuring a step's usual time, and telling whether it has moved.

Steps are timed in blocks, and the median block counts. A block is long enough to average over the
scheduler's slices and a loader's bursts, and a few slow steps spoil only a few blocks.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from algoray.runner.pacing import LAG

_BLOCK_STEPS = 6
_SHORTEST_BLOCK_S = 0.2
_LONGEST_BLOCK_S = 4.0
_BLOCKS, _BLOCKS_TO_CHECK, _FEWEST_BLOCKS = 15, 5, 3
# Slow steps get fewer blocks: after this long, or sooner for a trial that is itself very short.
_ENOUGH_S, _ENOUGH_FOR_A_SHORT_TRIAL_S = 60.0, 15.0
# However quiet or noisy a machine is, a pace within the first has not moved, and one beyond the
# second has.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.03, 0.08


@dataclass(frozen=True)
class Pace:
    step_s: float
    # The blocks' relative standard deviation, estimated from their median deviation.
    noise: float | None
    steps: int


def measure(
    mean_s: Callable[[int], float], expected: Pace | None = None, trial_steps: float = math.inf
) -> Pace:
    """Return the pace; `mean_s` takes so many more steps, and returns their mean time.

    The `expected` pace is returned if it still holds, which a third of the blocks can show.
    """
    mean_s(1)  # It compiles, and in JAX the second step often does so again.
    step_s = mean_s(1)
    # This warms the caches and the loaders, and lets the host get ahead of the devices.
    step_s = max(step_s / 2, mean_s(max(_block_steps(step_s), LAG)))
    is_short = trial_steps < _BLOCKS * _BLOCK_STEPS
    enough_s = _ENOUGH_FOR_A_SHORT_TRIAL_S if is_short else _ENOUGH_S
    blocks: list[float] = []
    steps, spent_s = 0, 0.0
    while len(blocks) < _BLOCKS and (len(blocks) < _FEWEST_BLOCKS or spent_s < enough_s):
        count = _block_steps(step_s)
        step_s = mean_s(count)
        blocks.append(step_s)
        steps, spent_s = steps + count, spent_s + count * step_s
        if expected and len(blocks) == _BLOCKS_TO_CHECK and _agree(expected, blocks):
            break
    if expected and _agree(expected, blocks):
        noise = _noise(blocks) if expected.noise is None else expected.noise
        return Pace(expected.step_s, noise, expected.steps)
    return Pace(statistics.median(blocks), _noise(blocks), steps)


def _block_steps(step_s: float) -> int:
    affordable = min(_BLOCK_STEPS, math.floor(_LONGEST_BLOCK_S / step_s))
    return max(affordable, math.ceil(_SHORTEST_BLOCK_S / step_s))


def _noise(blocks: Sequence[float]) -> float:
    middle = statistics.median(blocks)
    return 1.4826 * statistics.median(abs(block - middle) for block in blocks) / middle


def _agree(expected: Pace, blocks: Sequence[float]) -> bool:
    # Three standard errors of the median of that many blocks.
    tolerance = 3 * 1.25 * (expected.noise or 0.0) / math.sqrt(len(blocks))
    tolerance = min(max(tolerance, _LEAST_TOLERANCE), _MOST_TOLERANCE)
    return abs(math.log(statistics.median(blocks) / expected.step_s)) <= tolerance
