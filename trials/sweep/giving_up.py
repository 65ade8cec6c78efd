"""Giving up on a trial that is far behind every published trial that reached the target."""

import bisect
import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from algoray.scoring.versions import Target, target_of

FIGURES = Path(__file__).with_name("envelopes.json")
DEFAULT_MARGIN = 2.0
# Early values say little, since schedules warm up at different speeds.
_SHARE_OF_BUDGET = 0.1


@dataclass(frozen=True)
class Envelope:
    """The value that every trial which went on to reach the target had by each time.

    `values[i]` holds from `times_s[i]` on; times are in benchmark seconds and start at 0.
    """

    target: Target
    times_s: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def of_hits(cls, target: Target, hits: Sequence[Sequence[tuple[float, float]]]) -> "Envelope":
        """Return the envelope of trials, each given as its evaluations' clocks and values."""
        sign = 1 if target.higher_is_better else -1
        # Until its first evaluation, a trial is credited with that evaluation's value.
        best = [sign * hit[0][1] for hit in hits]
        steps = {0.0: min(best)}
        for clock_s, index, value in sorted(
            (clock_s, index, value) for index, hit in enumerate(hits) for clock_s, value in hit
        ):
            best[index] = max(best[index], sign * value)
            if min(best) > steps[next(reversed(steps))]:
                steps[clock_s] = min(best)
        return cls(target, tuple(steps), tuple(sign * value for value in steps.values()))

    def gives_up(
        self, rows: Iterable[Mapping[str, float]], budget_s: float, margin: float = DEFAULT_MARGIN
    ) -> bool:
        """Say whether to stop a trial, given the rows of all its evaluations so far.

        >>> envelope = Envelope(Target("loss", 0.1, False), (0.0, 20.0), (0.9, 0.4))
        >>> [envelope.gives_up([{"score": t, "validation/loss": 0.5}], 100.0) for t in (39, 40)]
        [False, True]
        """
        sign = 1 if self.target.higher_is_better else -1
        clock_s, best = 0.0, -math.inf
        for row in rows:
            # `max` keeps its first argument beside a NaN.
            clock_s, best = row["score"], max(best, sign * row[f"validation/{self.target.metric}"])
        if clock_s < _SHARE_OF_BUDGET * budget_s or best >= sign * self.target.value:
            return False
        return best < sign * self.values[bisect.bisect_right(self.times_s, clock_s / margin) - 1]


@functools.cache
def published_envelope(workload: str) -> Envelope | None:
    """Return the envelope of a full-size workload, or None if no published trial reached it."""
    steps = json.loads(FIGURES.read_text(encoding="utf-8"))["workloads"].get(workload)
    target = target_of(workload)
    return Envelope(target, *zip(*steps, strict=True)) if steps and target else None
