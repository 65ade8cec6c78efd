"""An image folder of any size, made of links to a few real images."""

import argparse
import itertools
import tarfile
from pathlib import Path

from algoray.datasets.imagenet.originals import sort_imagenet

SAMPLE = Path(__file__).resolve().parents[2] / "shared/samples/imagenet/imagenet-sample.tar"


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        type=Path,
        default=SAMPLE if SAMPLE.exists() else None,
        required=not SAMPLE.exists(),
        help="a folder or tar of <synset>/<name>.JPEG, whose images are repeated as needed",
    )


def repeated(source: Path, images: int, work: Path) -> Path:
    """Return a folder with so many images in `train/`, and one in `val/`."""
    if source.is_file():
        with tarfile.open(source) as archive:
            archive.extractall(source := work / "unpacked", filter="data")
    found = sorted(path for path in source.absolute().rglob("*") if sort_imagenet(path))
    if not found:
        raise SystemExit(f"{source} holds no <synset>/<name>.JPEG.")
    found = found[:: max(len(found) // images, 1)]
    tree = work / f"tree-{images}"
    splits = ["val"] + ["train"] * images
    for number, (split, path) in enumerate(zip(splits, itertools.cycle(found))):
        link = tree / split / path.parent.name / f"{number}.JPEG"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return tree
