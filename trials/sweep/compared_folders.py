"""One entrant's trials on one workload in `algoray compare`, which are added as it goes on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from algoray.runner.options.config import RunConfig
from algoray.runner.options.hyperparameters import Point
from algoray.scoring.rank.tuned import point_key
from algoray.trials import varied
from algoray.trials.folder.records import StartRecord
from algoray.trials.plan import Plan
from algoray.trials.sweep.folders import WorkloadFolders
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.planning import SweepPlan, trial_seed
from algoray.trials.sweep.points import Place
from algoray.trials.sweep.trial import SweepTrial
from algoray.workloads.registry import find_facts

# Each fresh seed has a study of its own after this one.
TUNING_STUDY = 0
_EVALUATIONS = 10
# A trial must reach the end of its schedule, however slow the machine.
_BUDGET_FACTOR = 100
_SET_BY_THE_POINT = (
    "hparams",
    "seed",
    "step_hint",
    "eval_every_steps",
    "batch_size",
    "model_sizes",
)


@dataclass(frozen=True)
class ComparedPlan(SweepPlan):
    baseline: str = ""
    group_by: str | None = None

    def outline(self) -> dict[str, Any]:
        # The search space may change, since each choice follows from the trials that there are.
        kept = {"studies": self.studies, "trials": 1, "search space": None, "grid or seeds": True}
        given = {"--step-hint": self.config.step_hint, "--batch-size": self.config.batch_size}
        return {"command": "compare", **kept, **given}

    def config_of(
        self, workload: str, place: Place, point: Point, seed: int, length: float = 1.0
    ) -> RunConfig:
        """Return the options of a trial whose schedule is so many times as long as the usual."""
        config = self.config
        facts = find_facts(workload, config.size)
        steps = round((config.step_hint or facts.step_hint) * length)
        own = {
            "hparams": point,
            "seed": seed,
            "step_hint": steps,
            "eval_every_steps": config.eval_every_steps or max(steps // _EVALUATIONS, 1),
            # Equal steps are equal work only at one batch size.
            "batch_size": config.batch_size or facts.batch_size,
            "budget": config.budget or _BUDGET_FACTOR * facts.budget_s,
        }
        return varied.with_conditions(self.run_config(workload, place, **own))


class ComparedFolders(WorkloadFolders):
    _sweep: ComparedPlan

    @property
    def workload(self) -> str:
        return self._workload

    def _plans(
        self, begun: Mapping[Place, StartRecord], like: WorkloadFolders | None
    ) -> list[Plan]:
        """Return the trials that earlier commands began; the planner adds all others."""
        self._purposes: dict[str, Any] = {}
        plans = []
        for place, record in sorted(begun.items()):
            config = self._sweep.config_of(self._workload, place, {}, 0)
            stored = {name: getattr(record.config, name) for name in _SET_BY_THE_POINT}
            plans.append(self._sweep.plan_of(config.changed(**stored)))
        return plans

    def tuning_trial(self, point: Point, repeat: int) -> SweepTrial:
        seed = trial_seed(self.seed, self._workload, TUNING_STUDY, repeat + 1)
        return self._trial(TUNING_STUDY, point, seed, 1.0)

    def fresh_trial(self, point: Point, number: int, length: float) -> SweepTrial:
        study = TUNING_STUDY + number
        return self._trial(study, point, trial_seed(self.seed, self._workload, study, 1), length)

    def _trial(self, study: int, point: Point, seed: int, length: float) -> SweepTrial:
        """Return the trial, which is added unless it is there already."""

        def identity(config: RunConfig) -> tuple[object, ...]:
            return config.seed, config.step_hint, point_key(config.hparams or {})

        siblings = [trial for trial in self.trials if trial.planned.study == study]
        taken = {trial.planned.trial for trial in siblings}
        number = min(set(range(1, len(taken) + 2)) - taken)
        config = self._sweep.config_of(self._workload, (study, number), point, seed, length)
        for trial in siblings:
            if identity(trial.plan.config) == identity(config):
                return trial
        self.trials.append(self._read(self._sweep.plan_of(config), ()))
        return self.trials[-1]

    def _read(self, plan: Plan, begun: Any) -> SweepTrial:
        trial = super()._read(plan, begun)
        config = plan.config
        point = " ".join(f"{name}={value}" for name, value in (config.hparams or {}).items())
        what = "tuning" if config.study == TUNING_STUDY else f"seed {config.study}"
        trial.label = f"{self._group}, {what}, {config.step_hint:,} steps, {point}".rstrip(", ")
        trial.judged_by = Objective.of(self._sweep.config, plan).column
        return trial

    def note_purposes(self, counted: Mapping[SweepTrial, str], searched: list[str]) -> None:
        """Record which trials give the figures, so that no reader takes others for them."""
        purposes: dict[str, list[Place]] = {"tuning": [], "final": [], "longer": []}
        for trial in (trial for trial in self.trials if trial in counted):
            purposes[counted[trial]].append((trial.planned.study, trial.planned.trial))
        self._purposes = {**purposes, "searched": searched}
        if self.trials and not self.replaces:
            self.begin()

    def _record(self) -> dict[str, Any]:
        asked = {"baseline": self._sweep.baseline, "group_by": self._sweep.group_by}
        fixed = {"fixed": self._sweep.config.set}
        return super()._record() | {"comparison": asked | fixed | self._purposes}
