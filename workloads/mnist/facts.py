"""The constants of `mnist`."""

from dataclasses import replace

from algoray.datasets import mnist
from algoray.runner.facts import Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common import differences
from algoray.workloads.common.metrics import Means
from algoray.workloads.common.mlp import Sizes


def _shrink(facts: Facts[Sizes]) -> Facts[Sizes]:
    return replace(
        facts, model=replace(facts.model, hidden=16), budget_s=10, eval_period_s=1, step_hint=200
    )


_DIFFERENCES = (
    differences.SHUFFLE_BUFFER,
    replace(differences.OUTPUT_LAYER, framework="pytorch"),
)

FACTS = Facts(
    name="mnist",
    summary="MLP on MNIST",
    kind="development",
    target=Target("accuracy", validation=0.97, test=0.97, higher_is_better=True),
    budget_s=60,
    eval_period_s=10,
    step_hint=7_813,
    batch_size=16,
    eval_batch_size=10_000,
    examples=Examples(train=50_000, eval_train=mnist.EVAL_TRAIN, validation=10_000, test=10_000),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=mnist.Mnist(),
    metric=Means(),
    model=Sizes(pixels=mnist.SIDE**2, hidden=128, activation="sigmoid"),
    shrink=_shrink,
    differences=_DIFFERENCES,
    kernels=Kernels(compile_model=True, one_thread=True),
    supports_bf16=True,
    attributes={"train_mean": mnist.MEAN, "train_stddev": mnist.STDDEV},
)
WORKLOADS = (FACTS,)
