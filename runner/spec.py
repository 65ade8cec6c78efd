"""The types that submissions import as `algoperf.spec`, under the benchmark's names."""

import abc
import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias


class LossType(enum.Enum):
    """The family of a workload's loss."""

    SOFTMAX_CROSS_ENTROPY = 0
    SIGMOID_CROSS_ENTROPY = 1
    MEAN_SQUARED_ERROR = 2
    CTC_LOSS = 3
    MEAN_ABSOLUTE_ERROR = 4


class ForwardPassMode(enum.Enum):
    """Whether a forward pass trains or evaluates."""

    TRAIN = 0
    EVAL = 1


class ParameterType(enum.Enum):
    """The role of a parameter, as the benchmark derives it from the name."""

    WEIGHT = 0
    BIAS = 1
    CONV_WEIGHT = 2
    BATCH_NORM_SCALE = 3
    BATCH_NORM_BIAS = 4
    LAYER_NORM_SCALE = 5
    LAYER_NORM_BIAS = 6
    EMBEDDING = 7
    ATTENTION_Q = 8
    ATTENTION_K = 9
    ATTENTION_V = 10
    ATTENTION_OUT = 11
    ATTENTION_QKV = 12
    ATTENTION_KV = 13
    ATTENTION_BIAS = 14


class ShapeTuple:
    """A parameter's shape, wrapped so that JAX takes it for a leaf."""

    def __init__(self, shape_tuple: tuple[int, ...]) -> None:
        self.shape_tuple = shape_tuple

    def __repr__(self) -> str:
        return f"ShapeTuple({self.shape_tuple})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeTuple) and self.shape_tuple == other.shape_tuple

    def __hash__(self) -> int:
        return hash(self.shape_tuple)


class TrainingCompleteError(Exception):
    """Raised by `update_params` to end the trial after one last evaluation."""


Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
ParameterKey: TypeAlias = str
ParameterContainer: TypeAlias = Any
ParameterShapeTree: TypeAlias = dict[str, Any]
ParameterTypeTree: TypeAlias = dict[str, Any]
ModelAuxiliaryState: TypeAlias = Any
ModelInitState: TypeAlias = tuple[ParameterContainer, ModelAuxiliaryState]
OptimizerState: TypeAlias = Any
Hyperparameters: TypeAlias = Any
RandomState: TypeAlias = Any
Timing: TypeAlias = int
Steps: TypeAlias = int
UpdateReturn: TypeAlias = tuple[OptimizerState, ParameterContainer, ModelAuxiliaryState]
InitOptimizerFn: TypeAlias = Callable[..., OptimizerState]
UpdateParamsFn: TypeAlias = Callable[..., UpdateReturn]
PrepareForEvalFn: TypeAlias = Callable[..., UpdateReturn]
DataSelectionFn: TypeAlias = Callable[..., Any]


class Workload(abc.ABC):
    """A model, its loss and its constants, as a submission sees them."""

    target_metric_name: str
    validation_target_value: float
    test_target_value: float | None
    max_allowed_runtime_sec: int
    eval_period_time_sec: int
    step_hint: int
    loss_type: LossType
    eval_batch_size: int
    num_train_examples: int
    num_eval_train_examples: int
    num_validation_examples: int
    num_test_examples: int
    metrics_logger: Any = None

    @property
    @abc.abstractmethod
    def param_shapes(self) -> ParameterShapeTree:
        """The parameters' tree, with a `ShapeTuple` for each."""

    @property
    @abc.abstractmethod
    def model_params_types(self) -> ParameterTypeTree:
        """The parameters' tree, with a `ParameterType` for each."""

    @abc.abstractmethod
    def init_model_fn(
        self,
        rng: RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> ModelInitState:
        """Return new parameters and model state."""

    @abc.abstractmethod
    def model_fn(
        self,
        params: ParameterContainer,
        augmented_and_preprocessed_input_batch: Mapping[str, Tensor],
        model_state: ModelAuxiliaryState,
        mode: ForwardPassMode,
        rng: RandomState,
        update_batch_norm: bool,
        dropout_rate: Tensor = None,
    ) -> tuple[Tensor, ModelAuxiliaryState]:
        """Return the logits and the new model state."""

    @abc.abstractmethod
    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor = None,
        label_smoothing: Tensor = 0.0,
    ) -> dict[str, Tensor]:
        """Return `summed`, `n_valid_examples` and `per_example`."""

    @abc.abstractmethod
    def is_output_params(self, param_key: ParameterKey) -> bool:
        """Say whether the key names the output layer."""

    def attach_metrics_logger(self, metrics_logger: Any) -> None:
        """Set the object behind `metrics_logger`."""
        self.metrics_logger = metrics_logger
