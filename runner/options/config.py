"""One validated, frozen model behind the flags, config files and the Python API."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, Field

from algoray.runner.errors import UsageError, unknown
from algoray.runner.facts import Faults, Framework, Size
from algoray.runner.options.hyperparameters import Point, check_point, overlaid, read_assignments
from algoray.runner.options.user_files import read_document

_UNITS_S = {"d": 86_400, "h": 3_600, "m": 60, "min": 60, "s": 1}
_PIECE = r"(\d+(?:\.\d+)?)\s*(min|[dhms])\s*"


def duration_s(value: Any) -> Any:
    """Return the seconds in a duration; a bare number is seconds already.

    >>> duration_s("1h30m"), duration_s("2:00:00"), duration_s("45")
    (5400.0, 7200.0, 45.0)
    """
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(f"(?:{_PIECE})+", text):
        return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PIECE, text))
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        return float(int(clock[1]) * 3_600 + int(clock[2]) * 60 + int(clock[3]))
    try:
        return float(text)
    except ValueError:
        raise ValueError("give a duration such as 90s, 45m, 1h30m, 2d or 12:00:00") from None


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false")
    return value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Number = BeforeValidator(_no_switch)
Count = Annotated[int, _Number, Field(ge=1)]
Natural = Annotated[int, _Number, Field(ge=0)]
_Positive = Annotated[float, _Number, Field(gt=0, allow_inf_nan=False)]
Seconds = _Positive
Hours = _Positive
TimeScale = _Positive
GpuFraction = Annotated[_Positive, Field(ge=0.01, le=1)]
Margin = Annotated[_Positive, Field(ge=1)]
Seed = Annotated[int, _Number, Field(ge=-(2**63), lt=2**63)]
Duration = Annotated[Seconds, BeforeValidator(duration_s)]
Finite = Annotated[float, _Number, Field(allow_inf_nan=False)]
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


# How long to wait for nodes by default, and for a trial that queues behind its siblings.
WAIT_S = 1800.0
QUEUE_S = 365 * 86_400.0


def cache_home() -> Path:
    """Return the folder for what algoray keeps between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "algoray"


def default_data_dir() -> str:
    return os.environ.get("ALGORAY_DATA_DIR") or str(cache_home() / "data")


class Placement(pydantic.BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    """Where a trial runs and what it leaves; all of this may change at a resume."""

    workers: Count | None = None
    """Training processes. Default: enough for four GPUs, or one on a CPU."""
    devices_per_worker: Count | None = None
    """GPUs or CPU devices in each JAX process."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs if there are any."""
    nodes: Count | None = None
    """Nodes for each trial. Default: as few as it fits on."""
    gpus_per_node: Count | None = None
    """GPUs that a trial takes on each of its nodes."""
    gpus_per_trial: GpuFraction | None = None
    """A share of one GPU, such as 0.25, for small trials whose seconds do not matter."""
    accelerator: str | None = None
    """Only nodes with this kind of GPU, as Ray names it: `A100`."""
    in_process: bool = False
    """Train in this process, without Ray; for debuggers."""
    address: str | None = None
    """A running Ray cluster. Default: `RAY_ADDRESS`, else a private local Ray."""
    wait_for_nodes: Seconds | None = None
    """Seconds to wait for nodes or GPUs. Default: 1800, but none on a cluster that is too small."""
    max_restarts: Natural = 3
    """How often in a row, with no progress between, a trial that loses a worker starts again."""
    frozen_after: Seconds = 60
    """Seconds after which a worker that neither answers nor computes counts as lost."""
    install_requirements: bool = False
    """Install the submission's `requirements.txt` on the workers."""
    data_dir: Location | None = None
    """Prepared data. Default: `ALGORAY_DATA_DIR`, else `~/.cache/algoray/data`."""
    out: Location = "results"
    """The root of the results: a folder, or an `s3://` or `gs://` URI."""
    name: str | None = None
    """The submission's folder in the results. Default: taken from its path."""
    loader_workers: Natural | Literal["auto"] = "auto"
    """Workers that make batches for each trainer; 0 makes them in the trainer."""
    loader_placement: Literal["local", "any"] = "local"
    """`any` lets loader workers run on other nodes than their trainer's."""
    local_cache: Location | None = None
    """A folder on each node's own disk, to which the data is copied once."""
    keep_checkpoints: Natural = 2
    """How many of the newest checkpoints stay; 0 writes none."""
    checkpoint_every: Duration | None = None
    """Save at each evaluation and at least this often, as `10m`. Default: in 3% of the time."""
    wandb: bool = False
    """Also log to Weights & Biases."""
    profile: bool = False
    """Write a trace of a few steps, and print the time by phase."""
    overwrite: bool = False
    """Replace existing results."""
    resume: bool = False
    """Carry on from the newest checkpoint."""
    stored_code: bool = False
    """Resume with the copy of the code in the results, whatever has become of the original."""

    def changed(self, **options: Any) -> Self:
        """Return a copy with these options, checked as if the user had given them."""
        return validated(type(self), self.given() | options)

    def given(self) -> dict[str, Any]:
        """Return the options that are not left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}


class Options(Placement, frozen=True):
    """What `run` and `sweep` have in common."""

    framework: Literal["jax", "pytorch"] | None = None
    """Default: the one that the submission imports, else JAX where it is installed."""
    submission: Location = "nadamw"
    """A built-in algorithm's name, or a submission's file or folder."""
    optimizer: str | None = Field(None, exclude=True)
    """Run it in the built-in step: `my_file.py:MyAdam`, `torch.optim.AdamW` or `optax.lion`."""
    ruleset: Literal["self", "external"] = "self"
    """The tuning ruleset; `self` has 1.5 times the budget."""
    seed: Seed | None = None
    """Any signed 64-bit integer. Default: drawn at random, and recorded."""
    batch_size: Count | None = None
    """The global batch size. Default: the submission's."""
    micro_batches: Count | Literal["auto"] = 1
    """Take each batch in this many parts, to fit fewer GPUs; `auto` fits cards of 40 GB."""
    eval_batch_size: Count | None = None
    """The global batch size in evaluation; it changes no metric."""
    max_steps: Count | None = None
    """End after this many steps, with a last evaluation."""
    budget: Seconds | None = None
    """Seconds on the clock, never multiplied. Default: the workload's, under the ruleset."""
    eval_period: Seconds | None = None
    """Seconds on the clock between evaluations. Default: the workload's."""
    eval_every_steps: Count | None = None
    """Evaluate at multiples of this step instead, so that runs repeat exactly."""
    time_scale: TimeScale | Literal["auto", "off"] | None = None
    """`auto`: benchmark seconds, the default for a scored workload. `off`: raw. Or a factor."""
    step_hint: Count | None = None
    """The steps over which schedules run, and the default of --max-steps."""
    target: Finite | None = None
    """The validation value to reach. Default: the workload's."""
    init_from: Location | None = None
    """Start from the weights of another trial's folder, or of one of its checkpoints."""
    eval_splits: Literal["validation", "all", "none"] = "validation"
    """With `validation`, the other splits are evaluated only at the target or the last step."""
    stop_at_target: bool = True
    """End the trial once the validation target is met."""
    precision: Literal["tf32", "float32", "bf16"] = "tf32"
    """The precision of matrix products."""
    size: Size = "full"
    """`tiny` tries the code in seconds; `small` is for experiments of minutes on one GPU."""
    official_faults: Faults = "keep"
    """`keep` trains as the official runner does, faults included; `fix` mends them."""
    synthetic: bool = False
    """Train on generated data."""
    shard: Literal["none", "optimizer", "full"] = "none"
    """Split optimizer state, or parameters too, over the devices."""
    jax_style: Literal["jit", "pmap"] | None = None
    """Default: detected from the submission's source."""
    torch_compile: bool | None = None
    """Compile what the official runner compiles. Default: on GPUs."""
    compile_cache: bool | None = None
    """Keep compiled code between runs. Default: at the tiny size."""

    @pydantic.model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.overwrite and (self.resume or self.stored_code):
            raise UsageError("--resume and --overwrite contradict each other. Give one of them.")
        if self.eval_every_steps and self.eval_period:
            raise UsageError(
                "--eval-every-steps and --eval-period contradict each other. Give one."
            )
        if not self.in_process:
            return self
        if self.address or max(self.workers or 1, self.nodes or 1) > 1:
            raise UsageError(
                "--in-process trains in this one process, so it takes neither --address nor more "
                "than one of --workers or --nodes. Leave it out to use Ray."
            )
        if self.loader_placement == "any":
            raise UsageError("--loader-placement any needs Ray. Leave it or --in-process out.")
        if self.install_requirements:
            raise UsageError(
                "--install-requirements needs Ray. With --in-process, use pip yourself."
            )
        return self


class RunConfig(Options, frozen=True):
    """Everything that defines one trial."""

    workload: str
    hparams: Point | None = None
    study: Natural = 0
    """The number in the study folder's name."""
    trial: Count | Literal["next"] = 1
    """The number in the trial folder's name; `next` takes the next free one."""
    # What the point's `width` and the like have come to.
    model_sizes: dict[str, Count] = Field(default_factory=dict)
    _only_set: bool = pydantic.PrivateAttr(default=False)

    @property
    def has_point(self) -> bool:
        """Whether all hyperparameters were given, and not just some by `--set`."""
        return self.hparams is not None and not self._only_set

    def changed(self, **options: Any) -> Self:
        config = super().changed(**options)
        config._only_set = self._only_set  # type: ignore[misc]
        return config

    def differences(self, other: "RunConfig") -> list[str]:
        """Name what differs from `other`, apart from what may change at a resume."""
        # The submission is compared by its content, since its path may change.
        fixed = type(self).model_fields.keys() - Placement.model_fields.keys() - {"submission"}
        if (self.max_steps or self.step_hint or math.inf) > (
            other.max_steps or other.step_hint or math.inf
        ):
            fixed.remove("max_steps")  # A trial may be given more steps.
        return [
            f"{name} was {getattr(other, name)!r} and is now {getattr(self, name)!r}"
            for name in sorted(fixed)
            if getattr(self, name) != getattr(other, name)
        ]


class TrialConfig(RunConfig, frozen=True):
    """A trial's options once they are resolved: nothing that it depends on is left open."""

    framework: Framework
    seed: Seed
    data_dir: Location
    time_scale: TimeScale | Literal["auto", "off"]
    trial: Count = 1


Config = TypeVar("Config", bound=Placement)


def validated(model: type[Config], values: Mapping[str, Any]) -> Config:
    try:
        return model(**values)
    except pydantic.ValidationError as error:
        raise explain(error, model) from None


def build_config(
    model: type[Config], given: Mapping[str, Any], file: str | os.PathLike[str] | None = None
) -> Config:
    """Return the options of the file, if any, overridden by those given."""
    stored = read_options(file, model)
    values = stored | dict(given)
    fixed = read_assignments(stored.get("set")) | read_assignments(given.get("set"))
    if (optimizer := values.pop("optimizer", None)) is not None:
        if "submission" in given and "optimizer" in given:
            raise UsageError("--optimizer stands in for a --submission. Give one of them.")
        if not re.fullmatch(r".+[.:](?!py$)\w+", str(optimizer)):
            raise UsageError(
                f"--optimizer cannot be {optimizer!r}. Give my_file.py:MyAdam, or an installed "
                "one such as torch.optim.AdamW. A built-in algorithm is a --submission."
            )
        values["submission"] = given.get("submission", optimizer)
    if isinstance(point := values.get("hparams"), str | os.PathLike):
        document = read_document(Path(point), "hyperparameter file")
        values["hparams"] = check_point(document, f"The hyperparameter file {point}")
    elif point is not None:
        values["hparams"] = check_point(point, "hparams")
    values.pop("set", None)
    if fixed:
        values.setdefault("ruleset", "external")  # Self-tuning has no hyperparameters.
        if "set" in model.model_fields:
            values["set"] = fixed
        else:
            values["hparams"] = overlaid(values.get("hparams") or {}, fixed)
    config = validated(model, values)
    if isinstance(config, RunConfig):
        config._only_set = bool(fixed) and point is None  # type: ignore[misc]
    return config


def explain(error: pydantic.ValidationError, model: type[Placement]) -> UsageError:
    """Return the first complaint in our own words."""
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return unknown("option", name, model.model_fields)
    if problem["type"] == "missing":
        return UsageError(f"No {name} is given. Name one; `algoray workloads` lists them.")
    # An option of several kinds has a complaint for each.
    wants = [p["msg"].removeprefix("Value error, ") for p in error.errors() if p["loc"][0] == name]
    reason = ", or ".join(dict.fromkeys(wants)).replace("Input should", "it must")
    return UsageError(f"--{name.replace('_', '-')} cannot be {problem['input']!r}: {reason}.")


def _choices(annotation: Any) -> list[Any]:
    """Return the words among which an option chooses."""
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(parts)
    return [choice for part in parts for choice in _choices(part)]


def read_options(path: str | os.PathLike[str] | None, model: type[Placement]) -> dict[str, Any]:
    """Return the options in a config file, under the model's names."""
    if path is None:
        return {}
    document = read_document(Path(path), "config file")
    if not isinstance(document, dict):
        raise UsageError(f"The config file {path} must map option names to values: 'seed: 1'.")
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name.removeprefix("no_") in model.model_fields and isinstance(value, bool):
            name, value = name.removeprefix("no_"), value != name.startswith("no_")
        if name == "workload" and name not in model.model_fields:
            name = "workloads"
        if name in values:
            raise UsageError(f"The config file {path} gives {name} twice. Keep one.")
        field = model.model_fields.get(name)
        if field and isinstance(value, str) and value.strip().lower() in _choices(field.annotation):
            value = value.strip().lower()
        values[name] = value
    return values
