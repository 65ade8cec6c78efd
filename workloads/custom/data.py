"""The arrays of a workload of the user's own, checked."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.rows import ArraySource
from algoray.runner.data import STORED_SPLITS, Source, Split
from algoray.runner.errors import UsageError
from algoray.workloads.custom.loading import Origin, users_code


class CustomSource(ArraySource):
    # Under cross-entropy, the outputs that the targets need.
    classes = 0
    # The fingerprint, which checkpoints hold, covers the workload's file too, comments and all.
    arrays_digest = ""

    @property
    def content_digest(self) -> str:
        return self.arrays_digest


@dataclass(frozen=True)
class CustomData:
    origin: Origin

    def open(self, data_dir: Path) -> Source:
        definition = self.origin.definition
        with self.origin.in_project(), users_code(f"The data function of {definition.name}"):
            given = definition.data(data_dir)
        if not isinstance(given, Mapping) or not (
            {"train", "validation"} <= given.keys() <= set(STORED_SPLITS)
        ):
            found = (
                f"the keys {list(given)}" if isinstance(given, Mapping) else type(given).__name__
            )
            raise UsageError(
                f"The data function of {definition.name} returned {found}. Return a dict with "
                "train, validation and perhaps test."
            )
        splits: dict[Split, dict[str, NDArray[Any]]] = {
            split: _arrays(f"The {split} split of {definition.name}", given[split])
            for split in STORED_SPLITS
            if split in given
        }
        digest = hashlib.sha256(self.origin.file_sha256.encode())
        of_arrays = hashlib.sha256()
        for arrays in splits.values():
            for array in arrays.values():
                digest.update(array.data)
                of_arrays.update(array.data)
            if definition.loss == "cross_entropy":
                _require_classes(definition.name, arrays["targets"])
                # A narrow type would wrap where a framework counts the classes in it.
                arrays["targets"] = arrays["targets"].astype(np.int32, copy=False)
        source = CustomSource(splits, eval_train=len(splits["validation"]["inputs"]))
        if definition.loss == "cross_entropy":
            source.classes = 1 + max(int(arrays["targets"].max()) for arrays in splits.values())
        source.fingerprint = digest.hexdigest()[:16]
        source.arrays_digest = of_arrays.hexdigest()[:16]
        return source

    def synthetic(self) -> Source:
        name = self.origin.definition.name
        raise UsageError(f"{name} has no generated data. Leave --synthetic out.")


def _arrays(what: str, pair: Any) -> dict[str, NDArray[Any]]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"{what} is a {type(pair).__name__}. Give the pair (inputs, targets).")
    arrays = {}
    for key, values in zip(("inputs", "targets"), pair, strict=True):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise UsageError(
                f"{what} has {key} of the type {array.dtype} and the shape {array.shape}. Give "
                "an array of numbers with a row for each example."
            )
        arrays[key] = _in_32_bits(f"{what} has {key}", array)
    if len(arrays["inputs"]) != len(arrays["targets"]):
        raise UsageError(
            f"{what} has {len(arrays['inputs']):,} inputs and {len(arrays['targets']):,} targets. "
            "Give as many of each."
        )
    return arrays


def _in_32_bits(what: str, array: NDArray[Any]) -> NDArray[Any]:
    """Return the values in a type on which both frameworks compute, if that can hold them."""
    kind, dtype = array.dtype.kind, array.dtype.newbyteorder("=")
    if kind == "f" and not np.isfinite(array).all():
        raise UsageError(f"{what} that are NaN or infinite. Remove or replace them.")
    if kind == "f" and dtype.itemsize > 4:
        dtype, most = np.dtype(np.float32), float(np.finfo(np.float32).max)
        least = -most
    elif kind in "iu" and dtype not in (np.int8, np.uint8, np.int16):
        dtype, least, most = np.dtype(np.int32), -(2**31), 2**31 - 1
    else:
        return np.ascontiguousarray(array, dtype)
    if array.min().item() < least or array.max().item() > most:
        raise UsageError(
            f"{what} from {array.min()} to {array.max()}, which {dtype} cannot hold, and models "
            "compute in 32 bits. Number such ids from 0, as numpy.unique does, or scale them down."
        )
    return np.ascontiguousarray(array, dtype)


def _require_classes(name: str, targets: NDArray[Any]) -> None:
    if targets.dtype.kind not in "iu" or targets.min() < 0:
        raise UsageError(
            f"The targets of {name} are {targets.dtype} from {targets.min()}. Give cross_entropy "
            "integer classes counted from 0, or choose another loss."
        )
