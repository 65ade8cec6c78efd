"""`eval` and `--init-from` never take the training weights of an averaging submission."""

import json
from pathlib import Path

import pytest

import algoray
from algoray.runner.errors import TrialError, UsageError
from tests.launch import steps
from tests.submitting import fault, notes, submission

# Its training weights are all 1 more than those that it has evaluated.
AVERAGING = """
def init_optimizer_state(workload, model, *_):
    note(next(model.parameters()).sum().item())
    return {"shifted": False}


def shift(model, state, to):
    for weight in model.parameters() if state["shifted"] != to else ():
        weight.data.add_(1 if to else -1)
    state["shifted"] = to


def update_params(current_param_container, optimizer_state, **_):
    shift(current_param_container, optimizer_state, True)
    return optimizer_state, current_param_container, None


def prepare_for_eval(current_param_container, optimizer_state, **_):
    shift(current_param_container, optimizer_state, False)
    return optimizer_state, current_param_container, None
"""


def run(path, **options):
    usual = {"in_process": True, "quiet": True, "seed": 0, "size": "tiny"}
    return algoray.run("digits", "pytorch", path, **usual | options)


def test_a_trial_that_ends_without_an_evaluation_keeps_the_weights_for_one(say, tmp_path):
    path = submission(tmp_path, "idle", AVERAGING)
    evaluated = run(path, name="evaluated", **steps(3))
    unevaluated = run(path, eval_splits="none", **steps(3))
    row = json.loads(say(f"eval {unevaluated.folder} --json"))
    assert row["global_step"] == 3
    assert row["validation/loss"] == pytest.approx(evaluated.metrics["validation/loss"], abs=1e-5)
    assert algoray.load_checkpoint(unevaluated.folder).optimizer_state == {"shifted": True}
    run(path, name="warm", seed=1, init_from=unevaluated.folder, **steps(1))
    first, _, warm = notes(path)
    assert warm == pytest.approx(first, abs=1e-3)


def test_an_unfinished_trial_gives_its_last_evaluated_weights(say, tmp_path):
    path = submission(tmp_path, "idle", AVERAGING + fault("1 / 0", at_step=8))
    with pytest.raises(TrialError):
        run(path, checkpoint_every=1e-9, eval_every_steps=5, **steps(20))
    trial = Path("results/mine/study_0/digits_pytorch/trial_1")
    assert sorted(path.name[-1] for path in trial.glob("checkpoint_*")) == ["5", "7", "8"]
    assert json.loads(say(f"eval {trial} --json"))["global_step"] == 5
    with pytest.raises(UsageError, match=r"training weights.*--step 5"):
        say(f"eval {trial} --step 8")
    with pytest.raises(UsageError, match="training weights"):
        run(path, name="warm", init_from=trial / "checkpoint_8")
