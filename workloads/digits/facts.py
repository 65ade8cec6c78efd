"""The constants of `digits`."""

from dataclasses import replace

from algoray.datasets import digits
from algoray.runner.facts import Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common.metrics import Means
from algoray.workloads.common.mlp import Sizes

FACTS = Facts(
    name="digits",
    summary="MLP on 8x8 digits; needs no preparation",
    kind="development",
    target=Target("accuracy", validation=0.96, test=0.96, higher_is_better=True),
    budget_s=30,
    eval_period_s=1,
    step_hint=4_000,
    batch_size=64,
    eval_batch_size=1_024,
    examples=Examples(digits.TRAIN, digits.VALIDATION, digits.VALIDATION, digits.TEST),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=digits.Digits(),
    metric=Means(),
    model=Sizes(pixels=64, hidden=128, activation="relu"),
    shrink=lambda facts: replace(facts, model=replace(facts.model, hidden=16), budget_s=10),
    sizes={"width": lambda model, width: replace(model, hidden=width)},
    kernels=Kernels(one_thread=True),
    supports_bf16=True,
)
WORKLOADS = (FACTS,)
