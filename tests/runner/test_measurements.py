import csv

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from algoray.datasets.tfds import records
from algoray.runner.progress import Progress
from algoray.runner.records.measurements import MetricsLogger
from algoray.runner.records.trackers import TensorBoard


def table(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_later_columns_go_on_the_right_and_names_stay_text(tmp_path):
    logger = MetricsLogger(tmp_path, Progress(), np.array, [])
    logger.log_evaluation({"validation/loss": 0.5, "global_step": 1})
    logger.append_scalar_metrics({'=a,"b"': np.float32(2)}, 2)
    logger.flush()
    assert table(tmp_path / "measurements.csv") == [
        ["global_step", "validation/loss", '\'=a,"b"'],
        ["1", "0.5", ""],
        ["2", "", "2.0"],
    ]
    assert len(table(tmp_path / "eval_measurements.csv")) == 2


def test_a_resume_drops_the_rows_after_its_checkpoint(tmp_path):
    progress = Progress()
    logger = MetricsLogger(tmp_path, progress, np.array, [])
    logger.log_evaluation({"global_step": 1})
    saved = Progress(evaluations=[{"global_step": 1}], rows_logged=progress.rows_logged)
    logger.log_evaluation({"global_step": 2})
    MetricsLogger(tmp_path, saved, np.array, [])
    for name in ("measurements.csv", "eval_measurements.csv"):
        assert table(tmp_path / name) == [["global_step"], ["1"]]


def test_a_metric_must_be_one_number(tmp_path):
    with pytest.raises(TypeError, match="'loss' must be one number"):
        MetricsLogger(tmp_path, Progress(), np.array, []).append_scalar_metrics({"loss": [1, 2]}, 0)


def test_tensorboard_reads_our_events(tmp_path):
    tracker = TensorBoard(tmp_path, resumed_at=299)
    tracker.log(300, {"validation/größe": 0.25, "huge": 1e300})
    tracker.close()
    opening, restart, first, second = map(Event.FromString, records(next(tmp_path.iterdir())))
    assert opening.file_version == "brain.Event:2"
    assert (restart.step, restart.session_log.status) == (300, SessionLog.START)
    (value,) = first.summary.value
    assert (first.step, value.tag, value.simple_value) == (300, "validation/größe", 0.25)
    assert second.summary.value[0].simple_value == float("inf")
