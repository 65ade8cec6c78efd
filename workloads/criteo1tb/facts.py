"""The constants of `criteo1tb` and its variants."""

from dataclasses import dataclass, replace
from typing import Any

from algoray.datasets.criteo import lines
from algoray.datasets.criteo.batches import ClickLogs
from algoray.datasets.criteo.preparing import OFFICIAL_ROWS
from algoray.runner.facts import Difference, Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common import differences
from algoray.workloads.common.metrics import Means

EVAL_TRAIN_ROWS = 83_361_792


@dataclass(frozen=True)
class Dlrm:
    """The network, under the names of the official workload's attributes."""

    vocab_size: int = 4_194_304
    num_dense_features: int = lines.DENSE
    embed_dim: int = 128
    mlp_bottom_dims: tuple[int, ...] = (512, 256, 128)
    mlp_top_dims: tuple[int, ...] = (1024, 1024, 512, 256, 1)
    use_layer_norm: bool = False
    use_resnet: bool = False
    embedding_init_multiplier: float | None = None

    @property
    def table_scale(self) -> float:
        return self.embedding_init_multiplier or float(self.vocab_size**-0.5)

    @property
    def joined_width(self) -> int:
        """The width of what enters the top layers."""
        tokens = len(lines.BUCKETS)
        rest = tokens * self.embed_dim if self.use_resnet else (tokens + 1) * (tokens + 2) // 2
        return self.mlp_bottom_dims[-1] + rest


def _with_model(facts: Facts[Dlrm], **changes: Any) -> Facts[Dlrm]:
    model = replace(facts.model, **changes)
    return replace(facts, model=model, attributes=vars(model))


def _shrink(facts: Facts[Dlrm]) -> Facts[Dlrm]:
    model = facts.model
    return replace(
        _with_model(
            facts,
            vocab_size=4096,
            embed_dim=model.embed_dim // 16,
            mlp_bottom_dims=tuple(width // 16 for width in model.mlp_bottom_dims),
            mlp_top_dims=tuple(max(width // 16, 1) for width in model.mlp_top_dims),
        ),
        dataset=ClickLogs(EVAL_TRAIN_ROWS, eval_limit=4096),
        batch_size=8,
        eval_batch_size=256,
        budget_s=20,
        eval_period_s=5,
        step_hint=200,
    )


_DIFFERENCES = (
    Difference(
        "training",
        official="the seed does not fix the order of the files",
        ours="the order of the files follows the seed",
    ),
    replace(differences.OUTPUT_LAYER, framework="pytorch"),
    differences.LOADING_IS_THE_STEP,
)

FACTS = Facts(
    name="criteo1tb",
    summary="DLRM-small on Criteo's click logs",
    target=Target("loss", validation=0.123735, test=0.126041, higher_is_better=False),
    budget_s=8_915,
    eval_period_s=356,
    step_hint=10_666,
    batch_size=262_144,
    eval_batch_size=131_072,
    examples=Examples(eval_train=EVAL_TRAIN_ROWS, **OFFICIAL_ROWS),
    loss_type=LossType.SIGMOID_CROSS_ENTROPY,
    dataset=ClickLogs(EVAL_TRAIN_ROWS),
    metric=Means(),
    model=Dlrm(),
    shrink=_shrink,
    differences=_DIFFERENCES,
    kernels=Kernels(cudnn_benchmark=False, jax_memory_fraction=0.8),
    reference_step_s={"jax": 0.835, "pytorch": 0.942},
    attributes=vars(Dlrm()),
)


def _variant(name: str, summary: str, validation: float, test: float, **model: Any) -> Facts[Dlrm]:
    return replace(
        _with_model(FACTS, **model),
        name=f"criteo1tb_{name}",
        summary=f"criteo1tb with {summary}",
        kind="variant",
        target=replace(FACTS.target, validation=validation, test=test),
    )


WORKLOADS = (
    FACTS,
    _variant("test", "a small table", 0.123735, 0.126041, vocab_size=65_536),
    _variant("embed_init", "an unscaled table", 0.129657, 0.131967, embedding_init_multiplier=1.0),
    _variant("layernorm", "layer norms", 0.123757, 0.126152, use_layer_norm=True),
    _variant(
        "resnet",
        "residual layers and no products",
        0.12415,
        0.12648,
        use_resnet=True,
        mlp_bottom_dims=(256, 256, 256),
        mlp_top_dims=(256, 256, 256, 256, 1),
    ),
)
