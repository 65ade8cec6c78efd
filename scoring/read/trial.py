"""One trial as scoring sees it, whichever runner wrote it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.records.liveness import Status
from algoray.scoring.read.csv_files import UnreadableError
from algoray.scoring.read.json_files import read_object
from algoray.scoring.read.measurements import Curve
from algoray.scoring.versions import Measure, Target

# The statuses of a trial without a result.
PENDING = ("waiting", "running", "unfinished")


@dataclass(frozen=True)
class Conditions:
    """What must be alike for trials to be compared; empty where it was not recorded.

    `clock` is "raw" or "benchmark". `code` is the hash of all files' bytes, and `digests` has one
    for the meaning of each file.
    """

    clock: str = ""
    time_scale: float | None = None
    scale_by_hand: bool = False
    devices: str = ""
    processor: str = ""
    shared_card: bool = False
    faults: str = ""
    code: str = ""
    digests: tuple[tuple[str, str], ...] = ()
    record_version: int = 0

    @property
    def hardware(self) -> str:
        return self.devices + f" ({self.processor})" * bool(self.processor)


@dataclass(eq=False)
class Trial:
    """A trial's first success, if any, and what qualifies it.

    `name` is the path of its folder under the results' root. `status` is that of our result, one
    of `PENDING` before there is one, "published" for a leaderboard figure, and empty for the
    official runner's logs. `stand_in` names what keeps a time from meaning what the benchmark's
    does: "tiny", "synthetic" or "own target". Pairs hold seconds and steps: `before` those of the
    evaluation before the success, and `ran` how far the trial got.
    """

    submission: str
    study: str
    workload: str
    framework: str
    folder: Path
    target: Target | None
    name: str = ""
    time_s: float = math.inf
    steps: float = math.nan
    evaluations: float = math.inf
    before: tuple[float, float] = (0.0, 0.0)
    ran: tuple[float, float] = (0.0, 0.0)
    batch_size: int | None = None
    budget_s: float | None = None
    status: str = ""
    ended_by: str = ""
    ruleset: str | None = None
    stand_in: str = ""
    departures: tuple[str, ...] = ()
    conditions: Conditions = Conditions()
    config: dict[str, Any] = field(default_factory=dict)
    live: Status | None = None
    has_point: bool = False
    curve: Curve | None = None
    spent_s: dict[str, float] = field(default_factory=dict)
    oddities: tuple[str, ...] = ()

    @property
    def reached(self) -> bool:
        return self.time_s < math.inf

    @property
    def stopped_early(self) -> bool:
        """Whether a rule that can be wrong stopped it, unlike exact pruning."""
        scheduled = self.conditions.record_version == 1 and "scheduler: asha" in self.departures
        return self.status == "pruned" and (self.ended_by in ("gave_up", "scheduler") or scheduled)

    def measured(self, point: tuple[float, float], by: Measure) -> float:
        """Return a pair of seconds and steps in one measure; NaN if that is unknown."""
        seconds, steps = point
        if by == "examples":
            return steps and steps * (self.batch_size or math.nan)
        return seconds if by == "seconds" else steps

    def best_value(self) -> float:
        """Return the best value of the target's metric, or NaN if there is none."""
        if not self.curve or not self.target:
            return math.nan
        best = np.fmax if self.target.higher_is_better else np.fmin
        return float(best.reduce(self.curve.values))

    def hyperparameters(self) -> dict[str, Any]:
        """Return the trial's point, which is empty under self-tuning or if its file is damaged."""
        try:
            return read_object(f"{self.folder}/hparams.json") if self.has_point else {}
        except UnreadableError:
            return {}
