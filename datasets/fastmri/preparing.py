"""Preparing fastMRI from the publisher's archives, or from folders of HDF5 volumes."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from algoray.datasets import order, unpacking
from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.fastmri import kspace
from algoray.datasets.source_files import walk
from algoray.runner.errors import UsageError

OFFICIAL_SLICES = {"train": 34_742, "validation": 3_554, "test": 3_581}
VALIDATION_VOLUMES = 100


def _part(folder: str) -> str:
    """Return what a folder or archive holds, by its name."""
    name = re.sub(r"\.(tar|tgz)\b.*", "", folder.lower())
    if any(word in name for word in ("multicoil", "_test", "_challenge")) and "coil" in name:
        return "unused"
    return "val" if name.endswith(("_val", "validation")) or name == "val" else "train"


def _is_volume(name: str) -> bool:
    return name.lower().endswith(".h5") and not name.startswith(".")


def _by_part(paths: Iterable[Path]) -> dict[str, dict[str, Path]]:
    parts: dict[str, dict[str, Path]] = {"train": {}, "val": {}, "unused": {}}
    for path in paths:
        if _is_volume(path.name):
            parts[_part(path.parent.name)].setdefault(path.name, path)
    return parts


def _find(request: Request) -> tuple[list[Path], list[Path]]:
    """Return the volumes of the publisher's training and validation parts, sorted by name."""
    files = list(walk(request.source))
    parts = _by_part(files)
    archives = [
        path
        for path in files
        if unpacking.is_archive(path)
        and (path == request.source or "singlecoil" in path.name.lower())
        and (part := _part(path.name)) != "unused"
        # An archive that was unpacked beside itself need not be unpacked again.
        and not parts[part]
    ]
    for folder in unpacking.unpack_all(archives, request, _is_volume, levels=1):
        files += walk(folder)
    parts = _by_part(files)
    train, val = ([parts[part][name] for name in sorted(parts[part])] for part in ("train", "val"))
    return train, val


def _slices(path: Path) -> Iterator[tuple[Any, Any, np.float32]]:
    import h5py

    side = kspace.SIDE
    try:
        with h5py.File(path, "r", locking=False) as volume:
            for name in {"kspace", "reconstruction_esc"} - set(volume):
                raise UsageError(
                    f"{path} has no {name!r}. Give single-coil knee volumes of the training or "
                    "validation part, and move this file away."
                )
            raw, targets = volume["kspace"], volume["reconstruction_esc"]
            fits = raw.ndim == 3 and min(raw.shape[1:]) >= side and raw.dtype.kind == "c"
            if not fits or targets.shape != (len(raw), side, side):
                raise UsageError(
                    f"{path} has {raw.dtype} k-space of shape {raw.shape} and targets of shape "
                    f"{targets.shape}. Wanted are complex [slices, at least {side}, at least "
                    f"{side}] and [slices, {side}, {side}]. Move this file away."
                )
            peak = np.float32(volume.attrs.get("max", 0))
            for index in range(len(raw)):
                yield raw[index].astype(np.complex64), targets[index].astype(np.float32), peak
    except OSError as error:
        raise UsageError(f"{path} is cut off or no HDF5 file ({error}). Copy it again.") from None


def _convert(path: Path, split: str, output: Output) -> None:
    rows = []
    for number, (raw, target, peak) in enumerate(_slices(path), 1):
        columns = kspace.half_transform(raw)
        with np.errstate(all="ignore"):
            row = kspace.example(columns, target, kspace.eval_draws(len(columns)))
        finite = all(np.isfinite(values).all() for values in (columns, target, peak))
        if not (finite and row["std"] > 0):
            raise UsageError(
                f"{path}, slice {number}: it is blank, or holds numbers that are not finite. "
                "Copy the file again, or move it away."
            )
        if split == "train":  # Its mask depends on the trial's seed.
            row = {"columns": columns.view(np.float32).ravel(), "target": target}
        rows.append({**row, "volume_max": peak})
    if rows:
        table: dict[str, Any] = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        if split == "train":  # Volumes differ in width, and a split has one schema.
            flat = table["columns"]
            starts = np.arange(len(flat) + 1) * flat.shape[1]
            table["columns"] = pa.LargeListArray.from_arrays(starts, flat.ravel())
        output.write(split, table)


def _review(cache: Cache) -> list[str]:
    for split in ("train", "validation"):
        if not cache.rows(split):
            raise UsageError(f"The volumes of the {split} split hold no slices. Add others.")
    return [
        f"data: {cache.rows(split):,} {split} slices, not {official:,}"
        for split, official in OFFICIAL_SLICES.items()
        if cache.rows(split) != official
    ]


def _hold_out(volumes: Sequence[Path], fraction: float) -> dict[str, list[Path]]:
    """Split by volume, since neighbouring slices are nearly alike."""
    if len(volumes) < 2:
        raise UsageError("--holdout needs at least two volumes, and there is one. Add another.")
    count = min(max(round(fraction * len(volumes)), 1), len(volumes) - 1)
    held = [volumes[index] for index in order.subset(0, count, len(volumes))]
    return {"train": [path for path in volumes if path not in held], "validation": held}


def _plan(request: Request) -> Plan:
    train, val = _find(request)
    if not train + val:
        raise UsageError(
            f"{request.source} holds no fastMRI volumes. Give --source the folder with "
            "knee_singlecoil_train and knee_singlecoil_val, as .tar.xz archives or unpacked."
        )
    if holdout := request.options.get("holdout"):
        splits = _hold_out(list({path.name: path for path in train + val}.values()), holdout)
    elif train and val:
        cut = VALIDATION_VOLUMES
        splits = {"train": train, "validation": val[:cut], "test": val[cut:]}
    else:
        raise UsageError(
            f"{request.source} has no knee_singlecoil_{'val' if train else 'train'}. Add it, or "
            "add --holdout 0.1 to set a tenth of these volumes aside for validation."
        )
    return Plan(
        [
            Job(f"{split}{number:04}", functools.partial(_convert, path, split))
            for split, paths in splits.items()
            for number, path in enumerate(paths)
        ],
        inputs=train + val,
        bytes_needed=sum(path.stat().st_size for path in train + val) // 2,
        departures=[f"data: {holdout:g} of the volumes held out for validation"] if holdout else [],
        review=_review,
    )


CORPUS = Corpus(
    "fastmri",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=88, cache_gb=53, unpacked_gb=110),
    how_to_get="Apply at https://fastmri.med.nyu.edu for knee_singlecoil_train.tar.xz and "
    "knee_singlecoil_val.tar.xz.",
    options=["holdout"],
    needs={"h5py": "fastmri"},
)
CORPORA = (CORPUS,)
