"""What the facts of the two ImageNet workloads have in common."""

from dataclasses import replace

from algoray.datasets.imagenet import geometry
from algoray.datasets.imagenet.source import ImageNet
from algoray.runner.facts import Facts, Model, Target

TINY_SIDE = 32
ATTRIBUTES = {
    "train_mean": (0.485 * 255, 0.456 * 255, 0.406 * 255),
    "train_stddev": (0.229 * 255, 0.224 * 255, 0.225 * 255),
    "center_crop_size": geometry.SIDE,
    "resize_size": geometry.RESIZED_SIDE,
    "scale_ratio_range": geometry.AREAS,
    "aspect_ratio_range": geometry.ASPECTS,
}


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
