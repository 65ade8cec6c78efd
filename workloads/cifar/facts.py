"""The constants of `cifar`."""

from dataclasses import replace

from algoray.datasets import cifar
from algoray.runner.facts import Difference, Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common import differences
from algoray.workloads.common.metrics import Means
from algoray.workloads.common.resnet import Sizes


def _shrink(facts: Facts[Sizes]) -> Facts[Sizes]:
    model = replace(facts.model, blocks_per_stage=(1, 1), width=8)
    clock = replace(facts, budget_s=20, eval_period_s=5, step_hint=200)
    dataset = cifar.Cifar10(eval_train=512)
    return replace(clock, model=model, dataset=dataset, batch_size=8, eval_batch_size=256)


_DIFFERENCES = (
    Difference(
        "training",
        official="the workload cannot run; its JAX code pads crops by 2 pixels and shuffles "
        "through a buffer",
        ours="crops are padded by 4 pixels, and each epoch is a new permutation, as in PyTorch",
        framework="jax",
    ),
    Difference(
        "validation",
        official="the last 5,000 images in TFDS's order are held out",
        ours="the last 5,000 images in the publisher's order are held out, as in PyTorch",
        framework="jax",
    ),
    Difference(
        "training",
        official="the workload cannot run; its PyTorch code drops each epoch's short last batch",
        ours="a batch may span two epochs",
        framework="pytorch",
    ),
    differences.SEEDED_ORDER,
)

FACTS = Facts(
    name="cifar",
    summary="ResNet-18 on CIFAR-10",
    kind="development",
    target=Target("accuracy", validation=0.85, test=0.85, higher_is_better=True),
    budget_s=3_600,
    eval_period_s=600,
    step_hint=4_883,
    batch_size=128,
    eval_batch_size=1_024,
    examples=Examples(train=45_000, eval_train=cifar.EVAL_TRAIN, validation=5_000, test=10_000),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=cifar.Cifar10(),
    metric=Means(),
    model=Sizes(cifar.CLASSES, (2, 2, 2, 2), bottleneck=False, downsampling_stem=False),
    shrink=_shrink,
    differences=_DIFFERENCES,
    kernels=Kernels(compile_model=True),
    supports_bf16=True,
    attributes={
        "train_mean": (0.49139968, 0.48215827, 0.44653124),
        "train_stddev": (0.24703233, 0.24348505, 0.26158768),
        "crop_size": cifar.SIDE,
        "padding_size": cifar.PADDING,
    },
)
WORKLOADS = (FACTS,)
