"""The constants of `ogbg` and its variants."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from algoray.datasets.ogbg.batches import EVAL_BATCH, EVAL_TRAIN, MoleculeGraphs
from algoray.datasets.ogbg.preparing import OFFICIAL_GRAPHS
from algoray.runner.facts import Difference, Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common import differences
from algoray.workloads.ogbg.metrics import AveragePrecision


@dataclass(frozen=True)
class GraphNetwork:
    """The network, under the names of the official workload's attributes."""

    activation_fn_name: Literal["relu", "gelu", "silu"] = "relu"
    hidden_dims: tuple[int, ...] = (256,)
    latent_dim: int = 256
    num_message_passing_steps: int = 5


def _with_model(facts: Facts[GraphNetwork], **changes: Any) -> Facts[GraphNetwork]:
    model = replace(facts.model, **changes)
    return replace(facts, model=model, attributes=vars(model))


def _shrink(facts: Facts[GraphNetwork]) -> Facts[GraphNetwork]:
    return replace(
        _with_model(
            facts,
            hidden_dims=tuple(width // 8 for width in facts.model.hidden_dims),
            latent_dim=facts.model.latent_dim // 8,
            num_message_passing_steps=2,
        ),
        dataset=MoleculeGraphs(eval_limit=1024),
        # A quarter of the batch has room for a real molecule of 208 atoms.
        batch_size=32,
        eval_batch_size=64,
        budget_s=20,
        eval_period_s=5,
        step_hint=200,
    )


_DIFFERENCES = (
    replace(differences.OUTPUT_LAYER, framework="jax"),
    differences.LOADING_IS_THE_STEP,
    Difference(
        "pace",
        official="nodes are looked up across the whole batch, so the devices exchange them",
        ours="each device looks nodes up in its own pack",
        framework="jax",
    ),
)

FACTS = Facts(
    name="ogbg",
    summary="Graph network on ogbg-molpcba's molecules",
    target=Target(
        "mean_average_precision", validation=0.28098, test=0.268729, higher_is_better=True
    ),
    budget_s=11_303,
    eval_period_s=452,
    step_hint=52_000,
    batch_size=512,
    eval_batch_size=EVAL_BATCH,
    examples=Examples(eval_train=EVAL_TRAIN, **OFFICIAL_GRAPHS),
    # What the official workload reports, though its loss is a sigmoid's for each task.
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=MoleculeGraphs(),
    metric=AveragePrecision(),
    model=GraphNetwork(),
    shrink=_shrink,
    differences=_DIFFERENCES,
    dropout_rate=0.1,
    divisible=False,
    kernels=Kernels(compile_loss=True),
    reference_step_s={"jax": 0.220, "pytorch": 0.238},
    attributes=vars(GraphNetwork()),
)


def _variant(
    name: str, summary: str, validation: float, test: float, **model: Any
) -> Facts[GraphNetwork]:
    return replace(
        _with_model(FACTS, **model),
        name=f"ogbg_{name}",
        summary=f"ogbg with {summary}",
        kind="variant",
        target=replace(FACTS.target, validation=validation, test=test),
    )


WORKLOADS = (
    FACTS,
    _variant("gelu", "GELU", 0.27771, 0.262926, activation_fn_name="gelu"),
    _variant("silu", "SiLU", 0.282178, 0.272144, activation_fn_name="silu"),
    _variant(
        "model_size",
        "fewer, deeper rounds",
        0.269446,
        0.253051,
        hidden_dims=(256, 256),
        latent_dim=128,
        num_message_passing_steps=3,
    ),
)


def require_alike(*arrays: Any) -> None:
    """Refuse labels, logits and a mask that would be broadcast against each other."""
    shapes = [tuple(array.shape) for array in arrays if array is not None]
    if len(shapes[0]) != 2 or len(set(shapes)) > 1:
        raise ValueError(f"Labels, logits and mask need one shape of two axes, not {shapes}.")


def require_stateless(model_state: Any) -> None:
    """Refuse a model state, as the official workload does."""
    if model_state is not None:
        raise ValueError(f"ogbg has no model state, so pass None, not {model_state!r}.")
