"""A workload's constants, written once for both frameworks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from algoray.runner.data import Dataset, Metric
from algoray.runner.spec import LossType

Framework: TypeAlias = Literal["jax", "pytorch"]
Ruleset: TypeAlias = Literal["self", "external"]
# Whether the official runner's faults that shape training are kept or mended.
Faults: TypeAlias = Literal["keep", "fix"]
Size: TypeAlias = Literal["full", "small", "tiny"]
Model = TypeVar("Model")

OFFICIAL_GPUS = 4


def budget_s(base_s: float, ruleset: Ruleset) -> float:
    """Return the seconds a trial may spend.

    >>> budget_s(1000, "self")
    1500.0
    """
    return base_s * (1.5 if ruleset == "self" else 1.0)


@dataclass(frozen=True)
class Target:
    """The metric that ends a trial, and the values it must reach."""

    metric: str
    validation: float
    test: float | None
    higher_is_better: bool

    def met(self, value: float, split: Literal["validation", "test"] = "validation") -> bool:
        """Say whether the value reaches the target; equality counts, as it does for the scorer.

        >>> Target("accuracy", 0.9, None, higher_is_better=True).met(0.9)
        True
        """
        goal = self.validation if split == "validation" else self.test
        if goal is None:
            return True
        return value >= goal if self.higher_is_better else value <= goal


@dataclass(frozen=True)
class Examples:
    """The official size of each split."""

    train: int
    eval_train: int
    validation: int
    test: int


@dataclass(frozen=True)
class Kernels:
    """The compiler and allocator settings that the official runner uses on GPUs."""

    compile_model: bool = False
    compile_loss: bool = False
    cudnn_benchmark: bool = True
    expandable_segments: bool = False
    jax_memory_fraction: float | None = None
    # Ours, for CPUs: on very small matrices, threads cost more than they gain.
    one_thread: bool = False


@dataclass(frozen=True)
class Difference:
    """A way in which a trial's training, validation or pace is not the official runner's."""

    kind: Literal["training", "validation", "pace"]
    official: str
    # A clause that stands alone, since it is what a result records.
    ours: str
    # None for both.
    framework: Framework | None = None
    # Whether it takes `--official-faults fix` to make this difference.
    only_fixed: bool = False

    def touches(self, framework: Framework, faults: Faults) -> bool:
        return self.framework in (None, framework) and (faults == "fix" or not self.only_fixed)

    def __str__(self) -> str:
        return f"{self.kind}: {self.ours}"


@dataclass(frozen=True, eq=False)
class Facts(Generic[Model]):
    """One workload. A variant, or the tiny size, is a copy made with `dataclasses.replace`."""

    name: str
    summary: str
    target: Target
    budget_s: int
    eval_period_s: int
    step_hint: int
    batch_size: int
    # Over the official four devices; fewer devices take a part of it at a time.
    eval_batch_size: int
    examples: Examples
    loss_type: LossType
    dataset: Dataset
    metric: Metric
    # The model's dimensions and switches, in a frozen dataclass of the workload's own.
    model: Model
    # Makes the tiny size from the full one.
    shrink: Callable[["Facts[Model]"], "Facts[Model]"]
    # Makes a size between the two, where there is one.
    small: Callable[["Facts[Model]"], "Facts[Model]"] | None = None
    # The model's sizes that a search space may vary, each with what gives the model of a value.
    sizes: Mapping[str, Callable[[Model, int], Model]] = field(default_factory=dict)
    kind: Literal["scored", "variant", "development"] = "scored"
    official_faults: Faults = "keep"
    # None where the official runner has no such workload.
    differences: tuple[Difference, ...] | None = None
    # Where the official frameworks are fed differently: from `dataset` to one framework's own.
    official_dataset: Callable[[Any, Framework], Dataset] | None = None
    dropout_rate: float = 0.0
    kernels: Kernels = Kernels()
    supports_bf16: bool = False
    # Whether a batch can be cut along its first axis into micro-batches.
    divisible: bool = True
    # Seconds a step on four A100s, as measured by the benchmark's maintainers.
    reference_step_s: Mapping[Framework, float] = field(default_factory=dict)
    # Further public attributes of the official workload, such as `train_mean`.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    # Modules that the workload imports and our extra of that name installs: module to extra.
    needs: Mapping[str, str] = field(default_factory=dict)

    @property
    def official_step_s(self) -> float:
        """The pace at which the budget was set."""
        return self.budget_s / self.step_hint

    @property
    def keeps_faults(self) -> bool:
        return self.official_faults == "keep"

    def resized(self, sizes: Mapping[str, int]) -> "Facts[Model]":
        model = self.model
        for name, value in sizes.items():
            model = self.sizes[name](model, value)
        return replace(self, model=model) if sizes else self

    def in_framework(self, framework: Framework | None) -> "Facts[Model]":
        """Return the facts with the data that this framework trains on."""
        if framework and self.official_dataset and self.keeps_faults:
            return replace(self, dataset=self.official_dataset(self.dataset, framework))
        return self


@dataclass(frozen=True)
class Setup:
    """The choices of one run that shape the object a submission sees."""

    precision: Literal["tf32", "float32", "bf16"] = "tf32"
    pmap: bool = False
    torch_compile: bool = False
