"""A trial's conditions, which say what it may be compared with, and its standing."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal

# What each option of `run` and `sweep` means for a comparison. Trials that differ in a condition
# are never compared. Those that differ in a setting are compared, but are no repeats of each other.
ROLES: dict[Literal["condition", "setting", "neither"], tuple[str, ...]] = {
    "condition": (
        *("workload", "workloads", "size", "synthetic", "target", "official_faults", "data_dir"),
        *("ruleset", "budget", "step_hint", "max_steps", "init_from", "model_sizes"),
        # These make up the clock, in part through the devices that they lead to.
        *("time_scale", "gpus_per_trial", "device", "accelerator", "workers"),
        *("devices_per_worker", "nodes", "gpus_per_node"),
    ),
    "setting": ("hparams", "set", "batch_size", "micro_batches", "precision", "stop_at_target"),
    "neither": (
        *("submission", "optimizer", "framework", "name", "seed", "study", "trial"),
        *("eval_batch_size", "eval_period", "eval_every_steps", "eval_splits"),
        *("shard", "jax_style", "torch_compile", "compile_cache"),
        *("in_process", "address", "wait_for_nodes", "max_restarts", "frozen_after"),
        *("install_requirements", "out", "loader_workers", "loader_placement", "local_cache"),
        *("keep_checkpoints", "checkpoint_every", "wandb", "profile"),
        *("overwrite", "resume", "stored_code"),
        *("search_space", "studies", "trials", "grid", "seeds", "scheduler", "search"),
        *("objective", "objective_at", "objective_mode", "prune", "give_up"),
        *("max_concurrent", "time_limit", "max_gpu_hours", "dry_run", "baseline", "group_by"),
    ),
}
# No score reads the test split, and the official preparation trains its own tokenizer too.
_HARMLESS_DATA = re.compile(r"\btest\b|a tokenizer trained here")
_OWN_CODE = re.compile(r"workload: your own, with the code (\w+)")


@dataclass(frozen=True)
class Target:
    """A value of a validation metric; equality reaches it."""

    metric: str
    value: float
    higher_is_better: bool


@dataclass(frozen=True)
class Task:
    """What is to be learnt. A digest is empty where it does not apply, or was not recorded."""

    workload: str
    target: Target | None = None
    size: str = "full"
    faults: str = "keep"
    # The digest of the code of a workload of the user's own.
    code: str = ""
    # `own` is the whole data that the workload is defined on.
    data: Literal["own", "synthetic", "other"] = "own"
    data_digest: str = ""
    # Where they are not the workload's own, as in "width 128".
    model_sizes: str = ""


@dataclass(frozen=True)
class Length:
    """How long a trial may train; None is the workload's own value."""

    ruleset: str | None = None
    budget_s: float | None = None
    # The steps into which the whole schedule is fitted.
    step_hint: int | None = None
    # A limit that schedules know nothing of.
    max_steps: int | None = None
    # Only where a point has set it, and the steps with it.
    batch_size: int | None = None


@dataclass(frozen=True)
class ClockKind:
    """What a second of the trial's means."""

    kind: Literal["official", "raw", "calibrated", "given"] = "official"
    scale: float | None = None
    # Whether the calibration was checked when each attempt began.
    checked: bool = False
    devices: str = ""
    # Only for CPU runs: nodes with the same GPUs often differ in it, where it matters little.
    processor: str = ""
    shared_card: bool = False

    @property
    def hardware(self) -> str:
        return f"{self.devices} ({self.processor})" if self.processor else self.devices


@dataclass(frozen=True)
class Conditions:
    """All that two trials must share before their figures may be compared."""

    task: Task
    length: Length = Length()
    # The digest of a warm start.
    first_weights: str | None = None
    # Counts only where seconds are compared.
    clock: ClockKind = ClockKind()


class Standing(StrEnum):
    """Whether a trial's figures are its last word."""

    COMPLETE = auto()
    # It may yet be run on; a target that it has met counts already.
    UNFINISHED = auto()
    # It was stopped before its length, so it shows only that the target takes longer.
    CUT_SHORT = auto()
    VOID = auto()


def conditions_of(
    record: Mapping[str, Any],
    *,
    data_digest: str = "",
    first_weights: str | None = None,
    checked: bool = False,
) -> Conditions:
    """Return the conditions in the fields of a result, of any version of the format.

    The further arguments are what only a running trial knows.
    """
    config, departures = record["config"], record.get("departures") or ()
    step_hint, max_steps = config.get("step_hint"), config.get("max_steps")
    if origin := config.get("init_from"):
        first_weights = first_weights or _digest([origin])
    return Conditions(
        task=_task(record, departures, data_digest),
        length=Length(
            ruleset=config.get("ruleset"),
            budget_s=config.get("budget"),
            step_hint=step_hint,
            max_steps=None if max_steps == step_hint else max_steps,
            batch_size=config["batch_size"] if _point_sets_batch(config) else None,
        ),
        first_weights=first_weights,
        clock=_clock(record, departures, checked),
    )


def _point_sets_batch(config: Mapping[str, Any]) -> bool:
    size = config.get("batch_size")
    return bool(size) and (config.get("hparams") or {}).get("batch_size") == size


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(sorted(texts)).encode()).hexdigest()[:16]


def _task(record: Mapping[str, Any], departures: Iterable[str], data_digest: str) -> Task:
    config, target = record["config"], None
    if given := record.get("target"):
        metric = str(given["metric"]).removeprefix("validation/")
        target = Target(metric, float(given["value"]), bool(given["higher_is_better"]))
    code = next((found[1] for text in departures if (found := _OWN_CODE.match(text))), "")
    changes = [t for t in departures if t.startswith("data:") and not _HARMLESS_DATA.search(t)]
    data: Literal["own", "synthetic", "other"]
    if config.get("synthetic"):
        data, data_digest = "synthetic", ""
    elif changes:
        # Without a fingerprint, the sizes that the departures name must tell the data apart.
        data, data_digest = "other", f"{_digest(changes)}:{data_digest}"
    else:
        # The official data is the same from whichever source it was prepared.
        # The text of `chars` is that of the installed Python.
        may_differ = code or record["workload"] == "chars"
        data, data_digest = "own", data_digest if may_differ else ""
    # Version 1 had no such option, and always mended the faults.
    faults = config.get("official_faults") or ("fix" if record["format_version"] == 1 else "keep")
    size = config.get("size") or "full"
    sizes = ", ".join(f"{k} {v}" for k, v in sorted((config.get("model_sizes") or {}).items()))
    return Task(record["workload"], target, size, faults, code, data, data_digest, sizes)


def _counted(devices: Iterable[object]) -> str:
    return ", ".join(f"{n} x {name}" for name, n in sorted(Counter(map(str, devices)).items()))


def _clock(record: Mapping[str, Any], departures: Iterable[str], checked: bool) -> ClockKind:
    hardware = record.get("hardware") or {}
    names = hardware.get("devices") or ()
    devices = _counted(names)
    if (nodes := int(hardware.get("nodes") or 1)) > 1:
        devices += f" on {nodes} nodes"
    if earlier := hardware.get("earlier_devices"):
        devices += f" after {' and '.join(map(_counted, earlier))}"
    asked, scale = record["config"].get("time_scale"), record.get("time_scale")
    kind: Literal["raw", "calibrated", "given"]
    if isinstance(asked, int | float):
        kind, scale = "given", float(asked)
    else:
        kind = "calibrated" if asked == "auto" or scale else "raw"
    return ClockKind(
        kind=kind,
        scale=scale,
        checked=checked,
        devices=devices,
        processor=str(hardware.get("processor") or "") if set(names) == {"cpu"} else "",
        shared_card=any(text.startswith("shared_gpu:") for text in departures),
    )


def standing_of(
    status: str, ended_by: str, length: Length, hit_batches: float | None, evaluates: bool = True
) -> tuple[Standing, str | None]:
    """Return a trial's standing, and for a void one the reason.

    `hit_batches` is the number of batches that it had drawn when it met the target, if it did.

    >>> standing_of("missed", "max_steps", Length(max_steps=5), None)
    (<Standing.CUT_SHORT: 'cut_short'>, None)
    """
    if not evaluates:
        return Standing.VOID, "it was never evaluated"
    if status in ("waiting", "running", "unfinished", "failed"):
        return Standing.UNFINISHED, None
    if is_untrained(hit_batches) and ended_by in ("target", ""):
        return Standing.VOID, UNTRAINED
    limited = ended_by == "max_steps" and length.max_steps is not None
    schedule_done = (length.max_steps or 0) >= (length.step_hint or float("inf"))
    out_of_time = ended_by == "budget" and length.step_hint is not None
    if status == "pruned" or (limited and not schedule_done) or out_of_time:
        return Standing.CUT_SHORT, None
    return Standing.COMPLETE, None


UNTRAINED = "the model met the target before it was trained, at its first batch"


def is_untrained(batches: float | None) -> bool:
    """Say whether a model is still as it began; the first evaluation follows the first step."""
    return batches is not None and batches <= 1
