"""Using a checkpoint outside its trial: reading it, evaluating it, and starting from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import algoray
from algoray.cli.evaluate import evaluate
from algoray.runner.errors import UsageError
from algoray.trials.outcome import weights_digest
from algoray.trials.saved_weights import load_checkpoint
from tests.launch import interrupted, steps, train
from tests.submitting import rows, submission

RELEASED = Path(__file__).parents[1] / "formats/v1/results"
ODD_STATE = """
import collections

Pair = collections.namedtuple("Pair", "count tag")
plain_init = init_optimizer_state


class Average:
    def read(self):
        return self.seen


def init_optimizer_state(*arguments):
    average = Average()
    average.seen = [1]
    return plain_init(*arguments), average


def update_params(optimizer_state, plain=update_params, **others):
    class Late(dict):
        pass

    own, average = optimizer_state[:2]
    own, *rest = plain(optimizer_state=own, **others)
    return (own, average, Pair(3, "a"), Late(a=1), lambda: average, average.read), *rest
"""


def evaluated(trial, capsys, **options):
    capsys.readouterr()
    evaluate(str(trial), json=True, **options)
    return json.loads(capsys.readouterr().out)


def figures(row):
    return {name: value for name, value in row.items() if "/" in name or name == "global_step"}


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
@pytest.mark.parametrize("shard", [pytest.param("none", marks=pytest.mark.slow), "full"])
def test_a_released_checkpoint_evaluates_to_its_row(framework, shard, capsys):
    trial = RELEASED / f"{shard}/study_0/digits_{framework}/trial_1"
    found = evaluated(trial, capsys)
    stored = algoray.Result.read(trial).model_copy(update={"folder": str(trial)})
    (row,) = (row for row in rows(stored) if row["global_step"] == found["global_step"])
    # Processors round float32 differently, and the samples may be from another kind than this.
    assert found.pop("validation/loss") == pytest.approx(row["validation/loss"], rel=1e-7)
    assert "validation/accuracy" in found and found.items() <= row.items()


def test_a_checkpoint_that_was_cut_short_is_not_evaluated(tmp_path):
    shutil.copytree(RELEASED / "none/study_0/digits_pytorch/trial_1", tmp_path / "trial")
    for contents in tmp_path.glob("trial/*/contents.json"):
        contents.write_bytes(contents.read_bytes()[:50])
    with pytest.raises(UsageError, match="is corrupt"):
        evaluate(str(tmp_path / "trial"))


def case(workload, framework, base, mark=(), **options):
    return pytest.param(workload, framework, base, options, marks=mark, id=f"{workload}-{base}")


@pytest.mark.parametrize(
    ("workload", "framework", "base", "options"),
    [
        case("digits", "pytorch", "pytorch", pytest.mark.slow, shard="full"),
        case("digits", "jax", "jax_pmap", pytest.mark.release, devices_per_worker=2),
        case("cifar", "jax", None, pytest.mark.release, shard="full", size="tiny", synthetic=True),
        case("cifar", "pytorch", None, pytest.mark.release, size="tiny", synthetic=True),
    ],
)
def test_a_finished_trial_evaluates_to_its_last_row_and_starts_another(
    workload, framework, base, options, tmp_path, capsys
):
    path = submission(tmp_path, base) if base else "nadamw"
    first = train(workload, framework, tmp_path, 2, submission=path, **options, **steps(3))
    found = evaluated(first.folder, capsys, split=["train", "validation", "test"])
    assert found == figures(first.metrics)
    idle = submission(tmp_path, "idle", "SHARD_MODES = ['full']", "idle.py")
    style = {"jax_style": "pmap"} if base == "jax_pmap" else {}
    start = {"init_from": first.folder, "submission": idle, "seed": 2, **style}
    second = train(workload, framework, tmp_path, 2, **start, **options, **steps(1))
    assert second.weights_digest == first.weights_digest


@pytest.mark.parametrize("framework", [pytest.param("jax", marks=pytest.mark.slow), "pytorch"])
def test_a_checkpoint_is_read_and_started_from_without_its_submission(framework, tmp_path):
    def run(**options):
        return algoray.run("digits", framework, out=tmp_path, in_process=True, seed=0, **options)

    first = run(submission=submission(tmp_path / "code", framework, ODD_STATE), **steps(2))
    shutil.rmtree(tmp_path / "code")
    saved = load_checkpoint(first.folder)
    _, average, pair, late, *_ = saved.optimizer_state
    assert (saved.step, average.seen, pair.args, late.items) == (2, [1], (3, "a"), {"a": 1})
    named = saved.params.items()
    if framework == "jax":
        named = [(f"{n}/{kind}", array) for n, layer in named for kind, array in layer.items()]
    assert weights_digest((n, np.asarray(v)) for n, v in named) == first.weights_digest
    assert load_checkpoint(Path(first.folder) / "checkpoint_1").step == 1
    with pytest.raises(UsageError, match="Choose from: checkpoint_2, checkpoint_1"):
        load_checkpoint(first.folder, step=7)
    with pytest.raises(UsageError, match="is not a trial's folder"):
        load_checkpoint(tmp_path)

    options = {"submission": submission(tmp_path, "idle", name="idle.py"), **steps(2)}
    with pytest.raises(UsageError, match=r"does not fit: .* there, and .* here"):
        tiny = {"size": "tiny", "synthetic": True, "in_process": True, "out": tmp_path}
        algoray.run("mnist", framework, init_from=first.folder, **tiny, **options)
    with pytest.raises(UsageError, match="own folder"):
        run(init_from=first.folder, name="mine", overwrite=True, **options)
    second = run(init_from=first.folder, **options)
    assert any(text.startswith("init_from") for text in second.departures)
    interrupted(second, after_step=1)
    shutil.rmtree(first.folder)
    resumed = run(init_from=first.folder, resume=True, **options)
    assert resumed.weights_digest == second.weights_digest == first.weights_digest


def test_micro_batches_and_a_step_without_a_row_do_not_hinder_an_evaluation(tmp_path, capsys):
    options = {"micro_batches": 4, "in_process": True, "eval_splits": "none", **steps(2)}
    result = algoray.run("digits", "pytorch", out=tmp_path, quiet=True, **options)
    evaluate(result.folder, json=True)
    printed = capsys.readouterr()
    assert json.loads(printed.out)["global_step"] == 2 and not printed.err


def test_a_state_that_holds_a_sharding_is_read(tmp_path):
    added = """
    from algoperf import jax_sharding_utils

    def init_optimizer_state(*_):
        return {"count": 3, "where": jax_sharding_utils.get_replicate_sharding()}
    """
    path = submission(tmp_path, "idle", added)
    result = algoray.run("digits", "jax", path, out=tmp_path, in_process=True, **steps(1))
    assert load_checkpoint(result.folder).optimizer_state["count"] == 3
