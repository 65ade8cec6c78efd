"""The preparation of `imagenet` and `imagenet_v2`."""

import functools
import io
import itertools
import math
import re
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.datasets.imagenet import finding
from algoray.datasets.imagenet.decoding import decode
from algoray.datasets.imagenet.geometry import SIDE
from algoray.datasets.imagenet.labels import OFFICIAL_SIZES
from algoray.datasets.imagenet.originals import Original, Part
from algoray.datasets.imagenet.resizing import v2_crop, validation_crop
from algoray.datasets.imagenet.store import REVISION, WHOLE_VALIDATION, ShardWriter, image_key
from algoray.runner.errors import UsageError

_CROP_BYTES = 3 * SIDE * SIDE
# A job takes about a sixteenth of the source, but no less and no more than this.
_JOB_BYTES = (4 << 20, 512 << 20)
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_UNDECODABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def parse_size(size: str | float) -> int:
    """Return a size in bytes.

    >>> parse_size("1.5 TB"), parse_size("2GiB")
    (1500000000000, 2147483648)
    """
    if not isinstance(size, str):
        return int(size)
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b?\s*", size.lower())):
        raise UsageError(f"--cache-size {size!r} is no size. Give one with a unit, such as 500GB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])


@dataclass(frozen=True)
class _Choices:
    holdout: float = 0.0
    skip_undecodable: bool = False
    # How many bytes decoding may add to each byte of the training files.
    growth: float = 0.0


def _pixels(original: Original, skip: bool) -> NDArray[np.uint8] | None:
    try:
        # A few official files have damaged EXIF data, of which Pillow warns.
        with warnings.catch_warnings(action="ignore"):
            return decode(original.data)
    except _UNDECODABLE as error:
        reason = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        problem = f"{original.name} cannot be decoded ({reason})"
        if not skip:
            raise UsageError(f"{problem}. Replace it, or add --skip-undecodable.") from None
        print(f"Skipped: {problem}.", file=sys.stderr)
        return None


def _run(job: str, parts: Sequence[Part], choices: _Choices, output: Output) -> None:
    writer = ShardWriter(output, job)
    room = choices.growth * sum(part.bytes for part in parts if part.split == "train")
    skipped = []
    for part in parts:
        for original in part.originals():
            if (pixels := _pixels(original, choices.skip_undecodable)) is None:
                skipped.append(original.name)
                continue
            key = image_key(original.name, original.label)
            split = "validation" if key < choices.holdout * 2**64 else part.split
            if split == "validation":
                writer.add(WHOLE_VALIDATION, key, original.label, original.data, pixels, False)
            if split == "train":
                added = pixels.nbytes - len(original.data)
                decoded = choices.growth > 0 and added <= room
                room -= added * decoded
            else:
                pixels, decoded = (v2_crop if split == "test" else validation_crop)(pixels), True
            writer.add(split, key, original.label, original.data, pixels, decoded)
    writer.close()
    if skipped:
        more = f" and {len(skipped) - 3:,} more" if len(skipped) > 3 else ""
        output.departures.append(f"data: skipped the undecodable {', '.join(skipped[:3])}{more}")


def _jobs(splits: finding.Splits, choices: _Choices) -> Iterator[Job]:
    parts = list(itertools.chain(*splits.values()))
    job_bytes = np.clip(sum(part.bytes for part in parts) // 16, *_JOB_BYTES)
    starts = itertools.accumulate((part.bytes for part in parts), initial=0)
    numbered = zip((start // job_bytes for start in starts), parts, strict=False)
    for number, group in itertools.groupby(numbered, key=lambda pair: pair[0]):
        own = [part for _, part in group]
        # The name covers the files' state, so that changed files are never taken for done.
        state = WHOLE_VALIDATION + repr([(part.path, part.bytes, part.stamp) for part in own])
        name = f"{number:05}-{zlib.crc32(state.encode(errors='replace')):08x}"
        yield Job(name, functools.partial(_run, name, own, choices))


def _full_growth(parts: Sequence[Part]) -> float:
    """Estimate from some headers how many bytes decoding adds to each byte."""
    files = pixels = 0
    for part in parts[:: max(len(parts) // 64, 1)]:
        for original in itertools.islice(part.originals(), 16):
            try:
                with warnings.catch_warnings(action="ignore"):
                    pixels += 3 * math.prod(Image.open(io.BytesIO(original.data)).size)
            except _UNDECODABLE:
                continue  # Its job will name it.
            files += len(original.data)
    return max(pixels / max(files, 1) - 1, 0)


def _sizes(splits: finding.Splits, options: Mapping[str, Any]) -> tuple[int, float]:
    """Return the bytes that the cache will take, and the growth that is allowed."""
    train = splits["train"]
    files = max(sum(part.bytes for part in train), 1)
    crops = sum(part.count for part in splits.get("validation", []))
    crops += math.ceil(options.get("holdout", 0) * sum(part.count for part in train))
    parts = itertools.chain(*splits.values())
    least = files + crops * _CROP_BYTES + sum(8_192 + 64 * part.count for part in parts)  # Indexes.
    least += sum(part.bytes for part in splits.get("validation", []))
    if options.get("cache") != "decoded" and "cache_size" not in options:
        return least, 0
    whole = least + int(files * _full_growth(train))
    if "cache_size" not in options:
        return whole, math.inf
    if (limit := parse_size(options["cache_size"])) < least:
        raise UsageError(
            f"--cache-size {options['cache_size']} is too small: with no image decoded the cache "
            f"takes {least / 1e9:,.3f} GB. Give more, or leave it out."
        )
    return min(whole, limit), (limit - least) / files


def _review(splits: Sequence[str], draft: Cache) -> list[str]:
    departures = []
    for split in splits:
        if not (rows := draft.rows(split)):
            raise UsageError(
                f"No {split} image is left. Give --source more images, or change --holdout."
            )
        if rows != OFFICIAL_SIZES[split]:
            departures.append(f"data: {rows:,} {split} images, not {OFFICIAL_SIZES[split]:,}")
    return departures


def _check_options(options: Mapping[str, Any]) -> None:
    if (kind := options.get("cache", "decoded")) not in ("jpeg", "decoded"):
        raise UsageError(f"Unknown --cache {kind!r}. Choose from: jpeg, decoded.")
    if "cache_size" in options:
        parse_size(options["cache_size"])
        if kind == "jpeg":
            raise UsageError("--cache-size limits the decoded cache. Leave out --cache jpeg.")


def _plan_imagenet(request: Request) -> Plan:
    options = request.options
    _check_options(options)
    splits = finding.find_imagenet(request.source, request.scratch)
    holdout = options.get("holdout", 0.0)
    if holdout and "validation" in splits:
        raise UsageError(f"{request.source} has a validation split. Leave out --holdout.")
    if not holdout and "validation" not in splits:
        raise UsageError(
            f"{request.source} has no validation images. Add val/ or ILSVRC2012_img_val.tar, "
            "or set some training images aside with --holdout 0.1."
        )
    bytes_needed, growth = _sizes(splits, options)
    choices = _Choices(holdout, options.get("skip_undecodable", False), growth)
    return Plan(
        list(_jobs(splits, choices)),
        inputs=[],
        bytes_needed=bytes_needed,
        departures=[f"data: validation is {holdout:g} of the training images"] if holdout else [],
        review=functools.partial(_review, ("train", "validation")),
    )


def _plan_v2(request: Request) -> Plan:
    splits = finding.find_v2(request.source, request.scratch)
    choices = _Choices(skip_undecodable=request.options.get("skip_undecodable", False))
    return Plan(
        list(_jobs(splits, choices)),
        inputs=[],
        bytes_needed=sum(part.count for part in splits["test"]) * _CROP_BYTES,
        review=functools.partial(_review, ("test",)),
    )


IMAGENET = Corpus(
    "imagenet",
    REVISION,
    _plan_imagenet,
    sizes=Sizes(source_gb=154, cache_gb=157),
    how_to_get=(
        "Register at image-net.org, and fetch ILSVRC2012_img_train.tar and "
        "ILSVRC2012_img_val.tar into one folder."
    ),
    options=("holdout", "cache", "cache_size", "skip_undecodable"),
)
IMAGENET_V2 = Corpus(
    "imagenet_v2",
    REVISION,
    _plan_v2,
    sizes=Sizes(source_gb=1.3, cache_gb=1.5, unpacked_gb=1.3),
    downloads=[
        Download(
            "https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/"
            "imagenetv2-matched-frequency.tar.gz",
            "sha256:f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c",
        )
    ],
    options=("skip_undecodable",),
)
CORPORA = (IMAGENET, IMAGENET_V2)
