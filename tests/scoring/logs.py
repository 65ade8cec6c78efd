"""Results folders for the tests: made up, or unpacked from the public leaderboard."""

import atexit
import functools
import json
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

from algoray.runner.records.liveness import STATUS, Status
from algoray.scoring.versions import target_of
from tests.shared_files import shared

DIGITS = target_of("digits")


def official_trial(root, where, time_s, *, evaluations=3, point=None, target=None, end_s=1000.0):
    """Write a trial whose last evaluation reaches the target at `time_s`, or misses for None."""
    folder = root / where
    folder.mkdir(parents=True, exist_ok=True)
    target = target or target_of(folder.parent.name.removesuffix("_jax").removesuffix("_pytorch"))
    lines = [f"accumulated_eval_time,global_step,score,validation/{target.metric}"]
    for count in range(1, evaluations + 1):
        gap = 0.5 * (1 - count / evaluations) ** 2 + (0.02 if time_s is None else 0.0)
        value = target.value * (1 - gap if target.higher_is_better else 1 + gap)
        clock_s = (time_s or end_s) * (count / evaluations)
        lines.append(f"{count * 0.1},{round(clock_s * 10)},{clock_s},{value}")
    (folder / "eval_measurements.csv").write_text("\n".join(lines) + "\n")
    if point:
        (folder / "hparams.json").write_text(json.dumps(point))
    return folder


def official_studies(root, submission, workload, times_s):
    """Write one single-trial study per time."""
    for study, time_s in enumerate(times_s):
        official_trial(root, f"{submission}/study_{study}/{workload}_jax/trial_1", time_s)


def our_trial(root, where, time_s, *, status=None, table=True, target=DIGITS, config=(), **more):
    """Write a trial as algoray leaves it."""
    folder = root / where
    folder.mkdir(parents=True, exist_ok=True)
    departures, budget_s = more.pop("departures", []), more.pop("budget_s", 60.0)
    changes = more.pop("record", {})
    if table:
        official_trial(root, where, time_s, target=target, **{"end_s": budget_s} | more)
    record = {
        "format_version": 2,
        "status": status or ("reached" if time_s else "missed"),
        "time_to_target_s": time_s,
        "steps_to_target": time_s and round(time_s * 10),
        "submission_time_s": time_s or budget_s * table,
        "eval_time_s": 1.5 * table,
        "logging_time_s": 0.2 * table,
        "data_wait_s": 0.4 * table,
        "budget_s": budget_s,
        "batch_size": 64,
        "hardware": {"devices": ["cpu"], "nodes": 1, "processor": "Zen"},
        "submission_sha256": "a" * 64,
        "target": vars(target),
        "departures": departures,
        "config": {"ruleset": "external", "size": "full", "synthetic": False, **dict(config)},
    }
    (folder / "result.json").write_text(json.dumps(record | changes))
    return folder


def pruned_trial(root, where, clock_s, ended_by="pruned"):
    """Write a trial that was stopped at this clock, or skipped at 0."""
    record = {"submission_time_s": clock_s, "steps": round(10 * clock_s), "ended_by": ended_by}
    options = {"table": bool(clock_s), "end_s": clock_s, "record": record}
    return our_trial(root, where, None, status="pruned", **options)


def begun_trial(root, where, time_s=None, *, age_s=None, **more):
    """Write a trial without a result, whose command last showed life `age_s` ago."""
    folder = our_trial(root, where, time_s, **{"end_s": 15.0} | more)
    record = json.loads((folder / "result.json").read_text())
    start = {key: record[key] for key in ("format_version", "config", "target", "budget_s")}
    (folder / "result.json").unlink()
    (folder / "config.json").write_text(json.dumps(start))
    if age_s is not None:
        status = Status(
            unix_s=time.time() - age_s,
            host="node",
            phase="training",
            step=150,
            clock_s=15.0,
            budget_s=60.0,
            max_steps=None,
            evaluation={"validation/accuracy": 0.5},
            time_left_s=45.0,
        )
        (folder / STATUS).write_text(status.model_dump_json())
    return folder


def sweep_record(root, submission, workload, studies, trials, space=None, **more):
    folder = root / submission / "study_0" / workload / ".sweep"
    folder.mkdir(parents=True, exist_ok=True)
    record = {"format_version": 1, "studies": studies, "trials": trials, "search space": space}
    (folder / "sweep.json").write_text(json.dumps(record | more))


@functools.cache
def public(name):
    """Return the folder of a public set of logs, and the results expected of it."""
    expected = json.loads(shared("leaderboard/expected.json").read_text())[name]
    scratch = Path(tempfile.mkdtemp(prefix="algoray-logs-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    with tarfile.open(shared(f"leaderboard/{expected['archive']}")) as archive:
        archive.extractall(scratch, filter="data")
    return scratch / expected["root"], expected
