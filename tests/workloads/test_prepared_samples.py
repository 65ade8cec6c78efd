"""From a publisher's files to a metric, on two workers."""

import csv
import math

import pytest

from algoray.datasets.corpus import find_corpus
from algoray.datasets.preparation import prepare
from algoray.workloads.registry import find_facts
from tests.launch import steps, train
from tests.shared_files import shared
from tests.workloads.parity import FRAMEWORKS


@pytest.mark.release
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("workload", "corpus", "sample", "options"),
    [
        ("criteo1tb", "criteo1tb", "criteo", {"holdout": 0.1}),
        ("fastmri", "fastmri", "fastmri", {}),
        ("ogbg", "ogbg", "ogbg/ogbg_molbbbp", {}),
        ("finewebedu_lm", "finewebedu", "fineweb_edu", {}),
    ],
)
def test_a_sample_trains_and_evaluates(tmp_path, workload, corpus, sample, options, framework):
    prepare(find_corpus(corpus), tmp_path / "data", shared(f"samples/{sample}"), options)
    run = {"size": "tiny", "eval_splits": "all", "data_dir": str(tmp_path / "data"), **steps(60)}
    train(workload, framework, str(tmp_path / "out"), workers=2, **run)
    (log,) = (tmp_path / "out").rglob("eval_measurements.csv")
    first, *_, last = csv.DictReader(log.read_text().splitlines())
    assert float(last["train/loss"]) < float(first["train/loss"])
    assert math.isfinite(float(last[f"validation/{find_facts(workload).target.metric}"]))
