"""One trial as scoring sees it, whichever runner wrote it."""

import functools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic

from algoray.runner.records.conditions import ROLES, Conditions, Standing, Target
from algoray.runner.records.liveness import Status
from algoray.runner.records.result import Result
from algoray.scoring.objective import Objective
from algoray.scoring.read.errors import UnreadableError
from algoray.scoring.read.json_files import read_object
from algoray.scoring.read.measurements import Curve, Spent
from algoray.scoring.versions import Measure

# The statuses of a trial without a result.
PENDING = ("waiting", "running", "unfinished")
_SETTINGS = [name for name in ROLES["setting"] if name not in ("hparams", "set")]


class ComparisonRecord(pydantic.BaseModel, frozen=True):
    """What `algoray compare` was asked, and which trials, by study and number, give its figures."""

    baseline: str
    group_by: str | None = None
    # What `--set` held fixed, and the names whose numbers were to be searched.
    fixed: dict[str, Any] = {}
    searched: list[str] = []
    tuning: list[tuple[int, int]] = []
    final: list[tuple[int, int]] = []
    longer: list[tuple[int, int]] = []


@dataclass(eq=False)
class Trial:
    """A trial's first success, if any, and what qualifies it.

    `name` is the path of its folder under the results' root. `status` is that of our result, one
    of `PENDING` before there is one, "published" for a leaderboard figure, and empty for the
    official runner's logs.
    """

    submission: str
    study: str
    # Once trials are grouped, this is the name of the trial's comparison.
    workload: str
    framework: str
    folder: Path
    conditions: Conditions
    name: str = ""
    status: str = ""
    standing: Standing = Standing.COMPLETE
    # Why the trial has no time. Its metrics may still count, unless its standing is void too.
    void_reason: str | None = None
    # Our record of its end, or before that of its start.
    record: Result | None = None
    # Whether it got as far as opening its data and its first weights, and recorded what they were.
    opened: bool = True
    # The first evaluation that met the target, its number, and the one before it.
    hit: Spent | None = None
    evaluations: float = math.inf
    before: Spent = field(default_factory=Spent)
    ran: Spent = field(default_factory=Spent)
    batch_size: int | None = None
    # Whether one batch a step was assumed of code that may have drawn more.
    draws_assumed: bool = False
    budget_s: float | None = None
    # Whether a sweep planned it, and what that sweep ranks by.
    swept: bool = False
    objective: Objective | None = None
    # Under `algoray compare`. A trial is superseded once more tuning has chosen another point.
    comparison: ComparisonRecord | None = None
    purpose: Literal["", "tuning", "final", "longer", "superseded"] = ""
    live: Status | None = None
    has_point: bool = False
    has_checkpoints: bool = False
    curve: Curve | None = None
    spent_s: dict[str, float] = field(default_factory=dict)
    oddities: tuple[str, ...] = ()

    @property
    def target(self) -> Target | None:
        return self.conditions.task.target

    @property
    def ruleset(self) -> str | None:
        return self.conditions.length.ruleset

    @property
    def config(self) -> dict[str, Any]:
        return self.record.config if self.record else {}

    @property
    def ended_by(self) -> str:
        return self.record.ended_by if self.record else ""

    @property
    def departures(self) -> list[str]:
        return self.record.departures if self.record else []

    @property
    def reached(self) -> bool:
        return self.hit is not None

    @property
    def gives_figures(self) -> bool:
        return self.purpose not in ("tuning", "superseded")

    @property
    def time_s(self) -> float:
        return self.hit.seconds if self.hit else math.inf

    @property
    def stopped_early(self) -> bool:
        """Whether a rule that can be wrong stopped it, unlike exact pruning."""
        if self.status != "pruned" or self.record is None:
            return False
        scheduled = self.record.format_version == 1 and "scheduler: asha" in self.departures
        return self.ended_by in ("gave_up", "scheduler") or scheduled

    @property
    def hit_its_limit(self) -> bool:
        """Whether `--max-steps` cut it short."""
        cut_short = self.standing is Standing.CUT_SHORT and self.status != "pruned"
        return cut_short and not self.out_of_time

    @property
    def out_of_time(self) -> bool:
        """Whether its budget ended before the steps into which its schedule was fitted."""
        return self.standing is Standing.CUT_SHORT and self.ended_by == "budget"

    def measured(self, spent: Spent | None, by: Measure) -> float:
        """Return what was spent in one measure: NaN if that is unknown, infinity for None."""
        if spent is None:
            return math.inf
        if by == "examples":
            return spent.batches and spent.batches * (self.batch_size or math.nan)
        return spent.seconds if by == "seconds" else spent.steps

    @property
    def judged_by(self) -> Objective | None:
        """Return the objective of its comparison, or else the best value of the target's metric."""
        if self.objective or self.target is None:
            return self.objective
        return Objective.of_target(self.target)

    def value(self, objective: Objective | None = None) -> float | None:
        """Return its value of an objective, by default the one that it is judged by."""
        objective = objective or self.judged_by
        if self.curve is None or objective is None:
            return None
        return objective.pick(self.curve.recorded(objective.column))

    def hyperparameters(self) -> dict[str, Any]:
        """Return the trial's point, which is empty under self-tuning or if its file is damaged."""
        if not self.has_point:
            return dict(self.config.get("hparams") or {})
        try:
            return read_object(f"{self.folder}/hparams.json")
        except UnreadableError:
            return dict(self.config.get("hparams") or {})

    @functools.cached_property
    def setting(self) -> str:
        """Return a text that is the same for trials that differ only in their seeds."""
        options = [self.config.get(name) for name in _SETTINGS]
        point = self.config.get("hparams") or self.hyperparameters()
        return json.dumps([point, options], sort_keys=True)

    @property
    def seed(self) -> object:
        """Return the seed, or where that is unknown something that no other trial has."""
        seed = self.config.get("seed")
        return self.folder if seed is None else seed
