"""The dimensions of a classifier with one hidden layer."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Sizes:
    pixels: int
    hidden: int
    activation: Literal["relu", "sigmoid"]
    classes: int = 10
