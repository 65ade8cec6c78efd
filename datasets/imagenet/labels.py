"""ImageNet's classes and sizes. The lists are those that TensorFlow Datasets ships."""

import functools
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

CLASSES = 1_000
OFFICIAL_SIZES = {"train": 1_281_167, "validation": 50_000, "test": 10_000}


def _shipped(name: str) -> list[str]:
    # Finding the package takes no time, where importing it takes seconds.
    package = importlib.util.find_spec("tensorflow_datasets")
    assert package is not None and package.origin is not None
    return (Path(package.origin).parent / "datasets/imagenet2012" / name).read_text().split()


@functools.cache
def synset_labels() -> Mapping[str, int]:
    """Return each synset's label, which is its rank among all 1,000.

    >>> synset_labels()["n01440764"]
    0
    """
    return {synset: label for label, synset in enumerate(sorted(_shipped("labels.txt")))}


@functools.cache
def validation_labels() -> Sequence[int]:
    """Return the labels of the validation images, in the order of their numbers."""
    return [synset_labels()[synset] for synset in _shipped("validation_labels.txt")]
