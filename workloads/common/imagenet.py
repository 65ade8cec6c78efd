"""What the facts of the two ImageNet workloads have in common."""

from dataclasses import replace

from algoray.datasets.imagenet import geometry
from algoray.datasets.imagenet.source import ImageNet
from algoray.runner.facts import Difference, Facts, Framework, Model, Target
from algoray.workloads.common import differences

TINY_SIDE = 32
ATTRIBUTES = {
    "train_mean": (0.485 * 255, 0.456 * 255, 0.406 * 255),
    "train_stddev": (0.229 * 255, 0.224 * 255, 0.225 * 255),
    "center_crop_size": geometry.SIDE,
    "resize_size": geometry.RESIZED_SIDE,
    "scale_ratio_range": geometry.AREAS,
    "aspect_ratio_range": geometry.ASPECTS,
}
DIFFERENCES = (
    Difference(
        "training",
        official="TensorFlow's JPEG decoder is used, and pixels are float32",
        ours="JPEGs are decoded by libjpeg-turbo's exact method, about 1 of 255 levels from "
        "TensorFlow's, and pixels travel as float16",
        framework="jax",
    ),
    Difference(
        "validation",
        official="TensorFlow's JPEG decoder is used",
        ours="validation JPEGs are decoded by libjpeg-turbo's exact method",
        framework="jax",
    ),
    replace(differences.SHUFFLE_BUFFER, framework="jax"),
    differences.SEEDED_ORDER,
    Difference(
        "training",
        official="Pillow resizes the crops",
        ours="a quicker resizer moves training pixels by 0.03 of 255 levels on average",
        framework="pytorch",
    ),
    Difference(
        "training",
        official="crops follow TensorFlow's distribution, are resized bicubically and pass "
        "through a shuffle buffer",
        ours="crops, resizing and order are those of the PyTorch pipeline",
        framework="jax",
        only_fixed=True,
    ),
    Difference(
        "validation",
        official="the central square is resized bicubically, without antialiasing",
        ours="validation crops are those of the PyTorch pipeline",
        framework="jax",
        only_fixed=True,
    ),
    Difference(
        "training",
        official="each epoch's short last batch is dropped",
        ours="a batch may span two epochs",
        framework="pytorch",
        only_fixed=True,
    ),
)


def official_dataset(dataset: ImageNet, framework: Framework) -> ImageNet:
    """Return the data as this framework's official pipeline makes it."""
    return replace(dataset, pipeline=framework)


def accuracy(validation: float, test: float) -> Target:
    """Return a target of top-1 accuracy."""
    return Target("accuracy", validation, test, higher_is_better=True)


def tiny(facts: Facts[Model], model: Model) -> Facts[Model]:
    """Return the tiny size: this model, on small crops of the same images."""
    assert isinstance(facts.dataset, ImageNet)
    return replace(
        facts,
        model=model,
        dataset=replace(facts.dataset, side=TINY_SIDE, eval_train=256),
        batch_size=8,
        eval_batch_size=128,
        budget_s=20,
        eval_period_s=5,
        step_hint=200,
    )
