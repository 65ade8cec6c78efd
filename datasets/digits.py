"""The 1,797 handwritten 8x8 digits that ship with scikit-learn."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.rows import ArraySource
from algoray.datasets.synthetic import noisy_classes
from algoray.runner.data import STORED_SPLITS, Source, Split

TRAIN, VALIDATION, TEST = 1_257, 270, 270
_DARKEST = 16


def _load() -> NDArray[np.uint8]:
    """Return a row per digit: 64 pixels, then the label."""
    # Importing scikit-learn takes a second in every worker; its file takes milliseconds.
    package = importlib.util.find_spec("sklearn")
    path = Path(str(package and package.origin)).parent / "datasets/data/digits.csv.gz"
    if path.exists():
        return np.loadtxt(path, delimiter=",").astype(np.uint8)
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True)).astype(np.uint8)


def _source(splits: Mapping[Split, Mapping[str, NDArray[Any]]]) -> Source:
    batches: dict[Split, dict[str, Any]] = {
        split: {
            "inputs": rows["image"].astype(np.float32) / _DARKEST,
            "targets": rows["label"].astype(np.int32),
        }
        for split, rows in splits.items()
    }
    return ArraySource(batches, eval_train=VALIDATION)


@dataclass(frozen=True)
class Digits:
    """The data of the `digits` workload; it needs no preparation."""

    def open(self, data_dir: Path) -> Source:
        rows = _load()
        # The legacy generator never changes, so neither do the splits.
        rows = rows[np.random.RandomState(0).permutation(len(rows))]
        parts = np.split(rows, [TRAIN, TRAIN + VALIDATION])
        source = _source(
            {
                split: {"image": part[:, :-1], "label": part[:, -1]}
                for split, part in zip(STORED_SPLITS, parts, strict=True)
            }
        )
        source.fingerprint = "digits"
        return source

    def synthetic(self) -> Source:
        return _source(noisy_classes((64,), classes=10, top=_DARKEST))
