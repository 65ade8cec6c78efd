import copy
import csv
import re
import shutil

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from algoray.datasets.tfds import records
from algoray.runner.progress import Progress
from algoray.runner.records.measurements import MetricsLogger
from algoray.runner.records.trackers import TensorBoard, WeightsAndBiases
from algoray.runner.system.storage import Store


def table(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def opened(folder, progress, trackers=()):
    """Return a logger on the folder, and the list that its warnings go to."""
    logger, warnings = MetricsLogger(progress, np.array), []
    logger.open(Store(folder), trackers, warnings.append)
    return logger, warnings


def evaluate(logger, progress, step):
    progress.step = step
    progress.evaluations.append({"global_step": step, "score": step / 7})
    logger.log_evaluation(progress.evaluations[-1])


def test_later_columns_go_on_the_right_and_names_stay_text(tmp_path):
    logger, _ = opened(tmp_path, progress := Progress())
    evaluate(logger, progress, 7)
    logger.append_scalar_metrics({'=a,"b"': np.float32(2)}, 8)
    logger.flush()
    assert table(tmp_path / "measurements.csv") == [
        ["global_step", "score", '\'=a,"b"'],
        ["7", "1.0", ""],
        ["8", "", "2.0"],
    ]
    assert len(table(tmp_path / "eval_measurements.csv")) == 2


def test_logging_touches_no_file_until_the_halt(tmp_path):
    logger, _ = opened(tmp_path, progress := Progress(), [TensorBoard(tmp_path, None)])
    before = {path: path.stat().st_size for path in tmp_path.rglob("*")}
    for progress.step in range(2000):
        logger.append_scalar_metrics({"loss": 1.0, "weights": np.ones(2)}, progress.step)
    assert {path: path.stat().st_size for path in tmp_path.rglob("*")} == before
    logger.flush()
    logger.close()
    assert len(table(tmp_path / "measurements.csv")) == 2001


DAMAGE = {
    "none": lambda text: text,
    "semicolons": lambda text: text.replace(b",", b";").replace(b".", b","),
    "rounded": lambda text: re.sub(rb"(\.\d{4})\d+", rb"\1", text),
    "cut": lambda text: text[:700],
    "utf-16": lambda text: text.decode().replace("\n", "\r\n").encode("utf-16"),
    "binary": lambda text: bytes(range(256)),
}


@pytest.mark.parametrize("history", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_resume_keeps_the_rows_up_to_its_checkpoint_or_says_what_is_lost(
    damage, history, tmp_path
):
    logger, _ = opened(tmp_path, progress := Progress())
    file = tmp_path / "measurements.csv"
    for step in range(1, 9):
        for part in range(100):
            logger.append_scalar_metrics({"loss": part / 3}, step)
        evaluate(logger, progress, step)
        if step == 6:
            saved, expected = copy.deepcopy(progress), file.read_bytes()
    file.write_bytes(damaged := DAMAGE[damage](file.read_bytes()))
    if not history:
        shutil.rmtree(tmp_path / "history")  # As in a trial of version 0.1.
    logger, warnings = opened(tmp_path, saved)
    if history or damage in ("none", "utf-16"):
        assert (file.read_bytes(), warnings) == (expected, [])
    else:
        assert "lacks 600 rows" in warnings[0] and len(table(file)) == 1 + 6
        assert (tmp_path / "measurements.csv.1.bak").read_bytes() == damaged
    file.write_text("Saved by a spreadsheet while the trial runs.")
    evaluate(logger, saved, 7)
    assert len(table(file)) == 1 + saved.rows_logged
    assert [row[0] for row in table(tmp_path / "eval_measurements.csv")[1:]] == list("1234567")


def test_text_is_no_metric():
    with pytest.raises(TypeError, match="'loss' must be a number"):
        MetricsLogger(Progress(), np.array).append_scalar_metrics({"loss": "low"}, 0)


def test_arrays_and_histograms_go_to_tensorboard_and_not_to_the_csv(tmp_path):
    logger, _ = opened(tmp_path, Progress(), [TensorBoard(tmp_path, None)])
    values = np.array([[1.0, 2.0], [np.nan, 5.0]])
    logger.append_scalar_metrics({"array": values, "ready": np.histogram([1, 1, 3], 2)}, 4)
    logger.append_scalar_metrics({"loss": 1, "same": np.ones(3), "none": np.ones(0)}, 5)
    logger.flush()
    logger.close()
    events = map(Event.FromString, records(next(tmp_path.glob("events.*"))))
    found = {value.tag: value.histo for event in events for value in event.summary.value}
    assert (found["array"].min, found["array"].max, found["array"].num) == (1, 5, 3)
    assert (found["ready"].bucket_limit, found["ready"].bucket) == ([1, 2, 3], [0, 2, 1])
    assert (found["same"].num, found["none"].num) == (3, 0)
    assert table(tmp_path / "measurements.csv") == [["global_step", "loss"], ["5", "1"]]


@pytest.mark.slow
def test_histograms_reach_wandb(tmp_path):
    tracker = WeightsAndBiases(tmp_path, "name", "histograms", {})
    logger, _ = opened(tmp_path, Progress(), [tracker])
    logger.append_scalar_metrics({"ready": np.histogram([1, 1, 3], 2)}, 4)
    logger.flush()
    logger.close()
    stored = next(tmp_path.glob("wandb/offline*/*.wandb")).read_bytes()
    assert b'"histogram"' in stored and re.search(rb"\[2(\.0)?, ?1(\.0)?\]", stored)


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
