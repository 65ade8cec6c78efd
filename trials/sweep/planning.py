"""From a sweep's options to the plans of all its trials."""

import dataclasses
import hashlib
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoray.algorithms.registry import find_algorithm
from algoray.algorithms.starter import SEARCH_SPACE
from algoray.runner.errors import UsageError, require_modules
from algoray.runner.options import search_space
from algoray.runner.options.config import Options, RunConfig
from algoray.runner.options.hyperparameters import Point, overlaid
from algoray.runner.options.search_space import SearchSpace
from algoray.scoring.rank.tuned import point_key
from algoray.trials import varied
from algoray.trials.driver.planning import make_plan, time_scale_of
from algoray.trials.plan import Plan, SubmissionSource
from algoray.trials.sweep import points
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.points import Place
from algoray.workloads.registry import all_facts, distinct_names, find_facts, origin_of

QUALIFICATION = ("criteo1tb", "ogbg", "wmt")
MOST_TRIALS = 10_000


@dataclass(frozen=True)
class SweepPlan:
    """A sweep with its defaults filled in; only the seed may still be open."""

    config: SweepConfig
    submission: SubmissionSource
    workloads: tuple[str, ...]
    studies: int
    trials: int
    space: SearchSpace | None
    # Whether this machine will train, so that what it lacks is an error.
    local: bool

    def outline(self) -> dict[str, Any]:
        """Return what must not change at a resume, besides each trial's own configuration."""
        space = self.space and dataclasses.asdict(self.space)
        return {
            "command": "sweep",
            "studies": self.studies,
            "trials": self.trials,
            "search space": space,
            "grid or seeds": self.config.repeats or None,
            **self.config.ways,
        }

    @property
    def name(self) -> str:
        return self.config.name or self.submission.name

    def run_config(self, workload: str, place: Place, **own: Any) -> RunConfig:
        """Return the sweep's options as those of one trial."""
        given = self.config.model_fields_set & Options.model_fields.keys()
        shared: dict[str, Any] = {name: getattr(self.config, name) for name in given}
        where: dict[str, Any] = {
            "workload": workload,
            "study": place[0],
            "trial": place[1],
            "overwrite": False,
        }
        return RunConfig(**shared | where | own)

    def plan_of(self, config: RunConfig) -> Plan:
        return make_plan(config, self.submission, local=self.local)

    def after(self, earlier: Sequence[Point]) -> "SweepPlan":
        """Return a grid that has gained values with the earlier points first, in their places."""
        if not (self.config.grid and isinstance(self.space, search_space.PointList)):
            return self
        points = {point_key(point): point for point in self.space.points}
        keys = list(map(point_key, earlier))
        if not points.keys() >= set(keys):
            return self
        ordered = [*keys, *(key for key in points if key not in keys)]
        space = search_space.PointList(tuple(points[key] for key in ordered))
        return dataclasses.replace(self, space=space, trials=len(ordered))

    def plans(
        self,
        workload: str,
        seed: int | None = None,
        begun: Mapping[Place, Point] = {},
        varies: bool = True,
    ) -> list[Plan]:
        """Return the workload's trials; `begun` has the points of those that must keep theirs.

        Without `varies`, a point's `batch_size` and model sizes are plain hyperparameters.
        """
        config, shape = self.config, (self.studies, self.trials)
        seed = next(s for s in (seed, config.seed, secrets.randbits(31)) if s is not None)
        chosen: Mapping[Place, Point | None] = {
            (study, 1): config.hparams for study in range(self.studies)
        }
        if self.space:
            chosen = (
                points.repeated(self.space, *shape)
                if config.repeats
                else points.dealt(self.space, *shape, seed, begun)
            )
        ways = {**config.ways, "give_up": config.give_up and f"margin {config.give_up:g}"}
        if config.repeats:
            ways["points"] = "the same in every study"
        elif self.space and len(getattr(self.space, "points", ())) not in range(1, self.trials + 1):
            ways["points"] = "dealt as the rules say; the official runner repeats its first ones"
        departures = tuple(f"{kind}: {name}" for kind, name in ways.items() if name)
        if (
            config.search_space is None
            and self.submission.uses_our_step
            and origin_of(find_facts(workload))
        ):
            # The rates in a built-in algorithm's space were chosen for the benchmark's models.
            chosen = {
                place: point if "dropout_rate" in begun.get(place, ()) else _without_dropout(point)
                for place, point in chosen.items()
            }
        plans = []
        for (study, trial), point in chosen.items():
            run = self.run_config(
                workload,
                (study, trial),
                # Points that are compared see the same weights and batches.
                seed=trial_seed(seed, workload, study, 1 if config.repeats else trial),
                hparams=point if point is None else overlaid(point, config.set),
            )
            plan = self.plan_of(varied.with_conditions(run) if varies else run)
            plans.append(dataclasses.replace(plan, departures=(*plan.departures, *departures)))
        return plans


def _without_dropout(point: Point | None) -> Point | None:
    return point and {name: value for name, value in point.items() if name != "dropout_rate"}


def trial_seed(seed: int, workload: str, study: int, trial: int) -> int:
    """Return a seed of 31 bits, all of which count in both frameworks."""
    digest = hashlib.sha256(f"{seed} {workload} {study} {trial}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def plan_sweep(config: SweepConfig, submission: SubmissionSource, *, local: bool) -> SweepPlan:
    """Check resolved options, and fill in the official counts."""
    implied: dict[str, Any] = {}
    if config.search_space is not None or config.grid:
        implied["ruleset"] = "external"
    if config.objective:
        implied["stop_at_target"] = False  # Values compare only after equally long runs.
        if config.objective.startswith(("train/", "test/")):
            implied["eval_splits"] = "all"
    config = config.changed(**implied | config.given())
    clashes = {("seeds", "studies"), ("grid", "trials"), ("grid", "search"), ("seeds", "search")}
    for one, other in sorted(clashes):
        if getattr(config, one) and getattr(config, other):
            raise UsageError(f"--{one} and --{other} contradict each other. Give one of them.")
    external = config.ruleset == "external"
    searching = {"search-space": config.search_space, "search": config.search}
    searching |= {"grid": config.grid, "set": config.set}
    searching |= {"scheduler": config.scheduler, "trials": config.trials != 1 and config.trials}
    if not external and (flag := next((k for k, v in searching.items() if v), None)):
        raise UsageError(
            f"--{flag} needs --ruleset external: self-tuning has one trial a study, and no "
            "hyperparameters."
        )
    if config.scheduler and config.in_process:
        raise UsageError("--scheduler is Ray Tune's. Leave --in-process out.")
    require_modules({"optuna": "optuna"} if config.search == "optuna" else {}, "--search optuna")
    workloads = expand_workloads(config.workloads)
    if config.give_up and not (
        all(time_scale_of(config, find_facts(name)) != "off" for name in workloads)
        and config.size == "full"
        and not config.synthetic
        and config.target is None
    ):
        raise UsageError(
            "--give-up compares with published trials, so it needs benchmark seconds, the full "
            "size, real data and the official target. Add --time-scale auto, or leave it out."
        )
    space = points.with_fixed(_space(config, submission), config.set) if external else None
    one_study = config.grid or (external and config.workloads == ("qualification",))
    studies = config.studies or config.seeds or (1 if one_study else 3)
    trials = config.trials or (5 if external else 1)
    if space and config.grid:
        space = points.grid(space, MOST_TRIALS)
        trials = len(space.points)
    if (count := len(workloads) * studies * trials) > MOST_TRIALS:
        raise UsageError(f"{count:,} trials are over the limit of {MOST_TRIALS:,}. Ask for fewer.")
    return SweepPlan(config, submission, workloads, studies, trials, space, local)


def expand_workloads(names: Sequence[str]) -> tuple[str, ...]:
    if not names:
        raise UsageError("No workload is given. Name some, or `all` or `qualification`.")
    workloads: list[str] = []
    for name in names:
        if name == "all":
            workloads += (facts.name for facts in all_facts() if facts.kind == "scored")
        else:
            workloads += QUALIFICATION if name == "qualification" else [name]
    return tuple(distinct_names(workloads))


def own_space(submission: SubmissionSource) -> SearchSpace | None:
    """Return the search space that comes with a submission, if one does."""
    if submission.optimizer:
        return None
    if submission.bundle is None:
        return search_space.parse_search_space(find_algorithm(submission.name).search_space)
    beside = submission.bundle.entry.with_name(SEARCH_SPACE)
    return search_space.load_search_space(beside) if beside.exists() else None


def _space(config: SweepConfig, submission: SubmissionSource) -> SearchSpace:
    given = config.search_space
    if config.hparams is not None:
        if given is not None:
            raise UsageError("--hparams and --search-space contradict each other. Give one.")
        return search_space.PointList((config.hparams,))
    if isinstance(given, str | os.PathLike):
        return search_space.load_search_space(Path(given))
    if given is not None:
        return search_space.parse_search_space(given)
    if space := own_space(submission):
        return space
    if config.set:
        return search_space.PointList(({},))
    raise UsageError(
        f"External tuning needs a search space, and {config.submission} has no {SEARCH_SPACE} "
        "beside it. Give --search-space FILE, or use --ruleset self."
    )
