"""The constants of `wmt` and its variants."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from algoray.datasets.wmt.batches import EVAL_TRAIN, Translations
from algoray.datasets.wmt.preparing import LENGTH, OFFICIAL_PAIRS, VOCABULARY
from algoray.runner.facts import Difference, Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.wmt.metrics import Bleu

EPSILON = 1e-6
BIAS_STD = 1e-6
BEAMS = 4
# The score of a hypothesis that does not exist.
NO_SCORE = -1e7


def length_penalty(tokens: Any) -> Any:
    """Return what a finished hypothesis's log-probability is divided by."""
    return ((5 + tokens) / 6) ** 0.6


@dataclass(frozen=True)
class Sizes:
    """The Transformer, and the switches of its variants."""

    vocabulary: int = VOCABULARY
    length: int = LENGTH
    width: int = 1_024
    mlp_width: int = 1_024
    heads: int = 16
    layers: int = 6
    pre_ln: bool = True
    attention_temp: float = 1.0
    activation: Literal["relu", "tanh"] = "relu"
    glu: bool = False

    @property
    def attributes(self) -> dict[str, Any]:
        """The switches, as the official workload object shows them; each model adds its own."""
        return {"pre_ln": self.pre_ln, "attention_temp": self.attention_temp, "glu": self.glu}

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def score_scale(self) -> float:
        return float(self.attention_temp * self.head_width**-0.5)


def _shrink(facts: Facts[Sizes]) -> Facts[Sizes]:
    data = Translations(vocabulary=512, length=32, eval_limit=101)
    model = replace(facts.model, width=32, mlp_width=64, heads=2, layers=1)
    return replace(
        facts,
        model=replace(model, vocabulary=data.vocabulary, length=data.length),
        dataset=data,
        batch_size=8,
        eval_batch_size=64,
        budget_s=20,
        eval_period_s=5,
        step_hint=200,
    )


_DIFFERENCES = (
    Difference(
        "training",
        official="after an evaluation the module stays in evaluation mode, without dropout, "
        "until the submission calls train()",
        ours="model_fn turns dropout back on after an evaluation",
        framework="pytorch",
        only_fixed=True,
    ),
    Difference(
        "pace",
        official="compiled training uses the fused attention kernels",
        ours="compiled training uses the plain attention formula",
        framework="pytorch",
        only_fixed=True,
    ),
)

FACTS = Facts(
    name="wmt",
    summary="Transformer on WMT German to English",
    target=Target("bleu", validation=30.8491, test=30.7219, higher_is_better=True),
    budget_s=16_114,
    eval_period_s=644,
    step_hint=120_000,
    batch_size=128,
    eval_batch_size=128,
    examples=Examples(eval_train=EVAL_TRAIN, **OFFICIAL_PAIRS),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=Translations(),
    metric=Bleu(),
    model=Sizes(),
    attributes=Sizes().attributes,
    shrink=_shrink,
    differences=_DIFFERENCES,
    dropout_rate=0.1,
    kernels=Kernels(compile_model=True, compile_loss=True),
    supports_bf16=True,
    reference_step_s={"jax": 0.139, "pytorch": 0.155},
    needs={"sentencepiece": "wmt", "sacrebleu": "wmt"},
)


def _variant(name: str, summary: str, targets: tuple[float, float], model: Sizes) -> Facts[Sizes]:
    return replace(
        FACTS,
        name=f"wmt_{name}",
        summary=f"wmt with {summary}",
        kind="variant",
        target=Target("bleu", *targets, higher_is_better=True),
        model=model,
        attributes=model.attributes,
    )


WORKLOADS = (
    FACTS,
    _variant("post_ln", "norms after the residuals", (30.0779, 29.8982), Sizes(pre_ln=False)),
    _variant("attention_temp", "sharper attention", (29.3379, 29.4143), Sizes(attention_temp=4.0)),
    _variant("glu_tanh", "gated tanh MLPs", (29.5779, 29.0515), Sizes(activation="tanh", glu=True)),
)
