"""The CPU time of an image in each ImageNet pipeline, and the cores that four A100s need."""

import argparse
import tempfile
import time
from pathlib import Path

from imagenet_images import add_source, repeated

from algoray.datasets.imagenet.preparing import IMAGENET
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.workloads.registry import find_facts

BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_source(parser)
    parser.add_argument("--batches", type=int, default=12)
    given = parser.parse_args()
    print("| workload | pipeline | CPU ms an image | cores at the official pace |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        prepare(
            IMAGENET, data_dir := Path(scratch, "data"), repeated(given.source, 256, Path(scratch))
        )
        for name in ("imagenet_resnet", "imagenet_vit"):
            for framework in ("jax", "pytorch"):
                facts = find_facts(name, framework=framework)
                source = facts.dataset.open(data_dir)
                # The first batches import, and fill the caches of resizing weights.
                for index in range(given.batches):
                    source.train_batch(1, index, BatchShard(BATCH))
                start_s = time.process_time()
                for index in range(given.batches):
                    source.train_batch(0, index, BatchShard(BATCH))
                image_s = (time.process_time() - start_s) / (given.batches * BATCH)
                cores = image_s * facts.batch_size / facts.official_step_s
                print(f"| `{name}` | {framework} | {1e3 * image_s:.2f} | {cores:.1f} |", flush=True)


if __name__ == "__main__":
    main()
