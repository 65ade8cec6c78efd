"""Measuring a model on whole splits, each example once, at any number of workers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from algoray.runner.data import BatchShard, Metric, Source, Split
from algoray.runner.progress import Row
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import Predictor, State, Trainer


@dataclass(frozen=True)
class Evaluator:
    trainer: Trainer
    source: Source
    metric: Metric
    shard: BatchShard
    peers: Peers
    seed: int
    # Called before each batch, which tells a long evaluation from a hung one.
    on_batch: Callable[[], None] = lambda: None

    def __call__(self, state: State, splits: Iterable[Split]) -> Row:
        """Return the splits' metrics under their column names, the same on every rank."""
        row: Row = {}
        with self.trainer.evaluating(state) as predict:
            for split in splits:
                if not (examples := self.source.examples(split)):
                    continue
                figures = self.peers.merge(self._tallies(predict, split), self._report)
                prefix = "train" if split == "eval_train" else split
                row |= {f"{prefix}/{name}": value for name, value in figures.items()}
                if split != "eval_train":
                    row[f"{split}/num_examples"] = examples
        return row

    def _tallies(self, predict: Predictor, split: Split) -> list[Any]:
        tallies, pending = [], []
        for batch in self.source.eval_batches(split, self.seed, self.shard):
            self.on_batch()
            # The devices work on this batch while the host tallies the one before.
            pending.append((predict(batch), batch))
            if len(pending) > 1:
                fetch, earlier = pending.pop(0)
                tallies.append(self.metric.tally(fetch(), earlier, self.source))
        return tallies + [self.metric.tally(fetch(), last, self.source) for fetch, last in pending]

    def _report(self, by_rank: list[list[Any]]) -> dict[str, float]:
        in_order = [tally for batch in zip(*by_rank, strict=True) for tally in batch]
        return {name: float(value) for name, value in self.metric.report(in_order).items()}
