"""A sweep's folders: one workload's trials start, are replaced and resume together."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json, writing
from algoray.trials import varied
from algoray.trials.driver.resuming import check_resumable, keep_first_weights
from algoray.trials.folder import lock
from algoray.trials.folder.records import StartRecord
from algoray.trials.folder.trial_folder import TrialFolder, remove_trial, trial_folders
from algoray.trials.outcome import conditions_under
from algoray.trials.plan import Plan
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.planning import SweepPlan
from algoray.trials.sweep.points import Place
from algoray.trials.sweep.pruning import PlannedTrial, still_pruned
from algoray.trials.sweep.trial import SweepTrial
from algoray.trials.sweep.usage import DeviceTime

FORMAT_VERSION = 1
_RECORD = "sweep.json"
# It stands while the trials that `--overwrite` was to replace are still there.
_PENDING = "overwrite_pending"


def _record_folder(sweep: SweepPlan, workload: str) -> str:
    # Here, scorers look only at folders that are named like trials.
    name = f"{workload}_{sweep.config.framework}"
    return storage.join(sweep.config.out, sweep.name, "study_0", name, ".sweep")


def was_swept(sweep: SweepPlan, workload: str) -> bool:
    with storage.opened(_record_folder(sweep, workload)) as store:
        return store.read(_RECORD) is not None


class WorkloadFolders:
    """Holds one workload against other sweeps, until the stack is closed."""

    def __init__(
        self,
        sweep: SweepPlan,
        workload: str,
        stack: ExitStack,
        group: str = "",
        like: "WorkloadFolders | None" = None,
    ) -> None:
        """`like` holds another submission's trials, whose weights and batches these are to get."""
        self._sweep, self._workload, self._group = sweep, workload, group
        config = sweep.config
        self._root = storage.join(config.out, sweep.name)
        self._name = f"{workload}_{config.framework}"
        self.store = stack.enter_context(lock.locked(_record_folder(sweep, workload))).store
        if not (config.resume or config.overwrite) and (used := next(self._existing(), None)):
            raise UsageError(
                f"{used} holds results already. Add --resume to carry on, or --overwrite to "
                f"replace all trials of {workload}, or choose another --out."
            )
        if config.resume and _PENDING in self.store.names() and any(self._existing()):
            raise UsageError(
                f"Cannot resume the sweep of {workload}: the last --overwrite stopped before it "
                f"had replaced the trials of {sweep.name}. To replace them, give --overwrite "
                f"again. To keep them, delete {storage.join(self.store.location, _PENDING)}."
            )
        self.seed: int = self._resolve_seed(like.seed if like else secrets.randbits(31))
        # Whether old trials are still there, to be removed once a new one has taken a step.
        self.replaces = False
        for location in self._existing() if config.overwrite else ():
            keep_first_weights(config, location)
            with TrialFolder.locked(location):  # Refuses one that is running.
                self.replaces = True
        begun = self._begun() if config.resume else {}
        self.trials: list[SweepTrial] = [self._read(p, begun) for p in self._plans(begun, like)]
        self._prune_afresh()
        self.device_time = DeviceTime(self.store, 0.0, withheld=self.replaces)
        if config.resume:
            self.device_time = DeviceTime.so_far(self.store, [t for t in self.trials if t.begun])
        stack.callback(self.device_time.close)

    @property
    def name(self) -> str:
        return self._sweep.name

    def _plans(
        self, begun: Mapping[Place, StartRecord], like: "WorkloadFolders | None"
    ) -> list[Plan]:
        points = {
            place: record.config.hparams
            for place, record in begun.items()
            if record.config.hparams is not None
        }
        varies = all(varied.has_conditions(record.config) for record in begun.values())
        plans = self._sweep.plans(self._workload, self.seed, points, varies)
        if sibling := next(iter(begun.values()), None):
            # Trials that have yet to start must train as their siblings did.
            return [sibling.followed_by(plan) for plan in plans]
        if like:
            return [replace(plan, key_ruleset=like.trials[0].plan.key_ruleset) for plan in plans]
        return plans

    def _existing(self) -> Iterator[str]:
        with storage.opened(self._root) as store:
            studies = [name for name in store.names() if re.fullmatch(r"study_\d+", name)]
        for study in studies:
            yield from trial_folders(storage.join(self._root, study, self._name))

    def _resolve_seed(self, otherwise: int) -> int:
        config = self._sweep.config
        if not config.resume or (text := self.store.read(_RECORD)) is None:
            return otherwise if config.seed is None else config.seed
        path = storage.join(self.store.location, _RECORD)
        try:
            before = json.loads(text)
            require_version(before["format_version"], FORMAT_VERSION, path)
            seed = int(before["seed"]) if config.seed is None else config.seed
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{path} cannot be read: {error}. Restore it, or use --overwrite."
            ) from None
        earlier = (before.get("search space") or {}).get("points") or []
        self._sweep = self._sweep.after(earlier)
        now = json.loads(strict_json({"seed": seed, **self._sweep.outline()}))
        before.setdefault("command", "sweep")
        grown = [name for name in ("studies", "trials") if now[name] > before.get(name, 0)]
        if config.grid and earlier and now["search space"]["points"][: len(earlier)] == earlier:
            grown.append("search space")
        if changed := [k for k in now if now[k] != before.get(k) and k not in grown]:
            name = "search space" if "search space" in changed else changed[0]
            how = (
                "has changed, and only a --grid may gain values"
                if name == "search space"
                else f"was {before.get(name)}, not {now[name]}"
            )
            raise UsageError(
                f"Cannot resume the sweep of {self._workload}: {name} {how}. Run it as before, or "
                "start again with --overwrite."
            )
        return seed

    def _begun(self) -> dict[Place, StartRecord]:
        found = {}
        for location in self._existing():
            with TrialFolder.opened(location) as folder:
                if record := folder.record():
                    found[record.config.study, record.config.trial] = record
        return found

    def _read(self, plan: Plan, begun: Collection[Place]) -> SweepTrial:
        """Return the trial, with its result if it is finished; nothing is changed."""
        result, known = None, (plan.config.study, plan.config.trial) in begun
        if self._sweep.config.resume:
            with TrialFolder.opened(plan.folder) as folder:
                plan, result = check_resumable(plan, folder)
        group = varied.group_name(self._group, plan)
        return SweepTrial(plan, result, group, self._sweep.space, begun=known)

    def _prune_afresh(self) -> None:
        """Have pruned trials run on, unless the real outcomes of the others still rule them out."""
        config, ended = self._sweep.config, {t: t.result for t in self.trials if t.result}
        pruned_at_s = {
            t.planned: r.submission_time_s for t, r in ended.items() if r.ended_by == "pruned"
        }
        real = {
            t.planned: r.time_to_target_s
            for t, r in ended.items()
            if r.ended_by != "pruned" and (config.give_up or r.ended_by != "gave_up")
        }
        kept: set[PlannedTrial] = set()
        for group in {trial.group for trial in self.trials} if config.prunes else ():
            planned = [trial.planned for trial in self.trials if trial.group == group]
            kept |= still_pruned(
                planned,
                {each: real[each] for each in planned if each in real},
                {each: pruned_at_s[each] for each in planned if each in pruned_at_s},
            )
        for trial, result in ended.items():
            # The last release recorded a scheduler's stops as pruning too.
            by_scheduler = result.format_version == 1 and config.scheduler and result.steps
            if trial.planned not in real and trial.planned not in kept and not by_scheduler:
                trial.result, trial.was_pruned = None, True

    def announce_overwrite(self) -> None:
        """Keep a later `--resume` from taking the old trials for this sweep's."""
        with writing(self.store.location):
            self.store.write(_PENDING, "")

    def begin(self, keep: SweepTrial | None = None) -> None:
        """Record the sweep, and remove the old trials but for the one that `keep` has replaced."""
        for location in list(self._existing()) if keep else ():
            if keep and location != keep.plan.folder:
                remove_trial(location)
        self.replaces = False
        with writing(self.store.location):
            self.store.write(_RECORD, strict_json(self._record()))
            self.store.remove(_PENDING)
        if not self._sweep.config.resume:
            self.device_time.replace_stored()

    def _record(self) -> dict[str, Any]:
        record = {"format_version": FORMAT_VERSION, "seed": self.seed, **self._sweep.outline()}
        plan = self.trials[0].plan
        record |= {"budget_s": plan.schedule.budget_s, "time_scale": plan.time_scale}
        objective = Objective.of(self._sweep.config, plan).stored
        record["objective"] = objective and asdict(objective)
        record["conditions"] = asdict(conditions_under(plan))
        return record
