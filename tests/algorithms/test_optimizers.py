"""`--optimizer`, and the submission that `algoray new --from-optimizer` writes."""

from pathlib import Path

import pytest

import algoray
from algoray.cli.new import new
from tests.launch import interrupted, steps, train
from tests.submitting import write

OWN = {
    "pytorch": """
import torch

class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5, pull=0.0):
        super().__init__(params, {"lr": lr, "pull": pull})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                m = self.state[w].setdefault("m", torch.zeros_like(w)).lerp_(w.grad, 0.1)
                w -= group["lr"] * (m + group["pull"] * w)
""",
    "jax": """
import optax

def Mine(learning_rate=0.5, pull=0.0):
    smooth = optax.ema(0.9, debias=False)
    return optax.chain(smooth, optax.add_decayed_weights(pull), optax.scale(-learning_rate))
""",
}
POINT = {"warmup_factor": 0.0, "label_smoothing": 0.1, "grad_clip": 0.3}
ADAMW = {"pytorch": "torch.optim.AdamW", "jax": "optax.adamw"}
both = pytest.mark.parametrize("framework", ["jax", "pytorch"])


def run(out, **options):
    return algoray.run(
        "digits", in_process=True, out=out, seed=0, quiet=True, **steps(20), **options
    )


def loss(result):
    return result.metrics["validation/loss"]


@pytest.mark.parametrize("framework", [pytest.param("jax", marks=pytest.mark.slow), "pytorch"])
def test_a_librarys_adamw_takes_the_steps_of_the_built_in_one(framework, tmp_path):
    point = {
        **POINT,
        "learning_rate": 0.01,
        "one_minus_beta1": 0.2,
        "beta2": 0.9,
        "weight_decay": 1,
    }
    theirs = run(tmp_path, optimizer=ADAMW[framework], hparams=point, ruleset="external")
    assert (theirs.framework, theirs.submission, theirs.warnings) == (
        framework,
        ADAMW[framework],
        [],
    )
    ours = run(tmp_path, submission="adamw", framework=framework, hparams=point, ruleset="external")
    assert loss(theirs) == pytest.approx(loss(ours), rel=1e-4)


@pytest.mark.slow
@both
def test_a_written_out_optimizer_trains_as_it_did_in_the_step(framework, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(OWN[framework])
    options = {"hparams": {**POINT, "pull": 0.01}, "ruleset": "external"}
    direct = run("out", optimizer="mine.py:Mine", **options)
    assert direct.submission == "mine.Mine" and loss(direct) < 2.2
    new(Path("written"), from_optimizer="mine.py:Mine")
    assert "algoray" not in Path("written/submission.py").read_text()
    assert run("out", submission="written", **options).weights_digest == direct.weights_digest


@pytest.mark.release
@both
@pytest.mark.parametrize("shard", ["none", "optimizer", "full"])
def test_an_optimizer_shards_splits_its_batches_and_resumes(framework, shard, tmp_path):
    options = {"optimizer": ADAMW[framework], "hparams": POINT, **steps(6)}
    alone = train("digits", framework, tmp_path / "alone", **options)
    options |= {"shard": shard, "micro_batches": 2, "eval_period": 3600}
    unbroken = train("digits", framework, tmp_path / "two", 2, **options)
    assert loss(unbroken) == pytest.approx(loss(alone), abs=1e-5)
    interrupted(unbroken, after_step=1)
    resumed = train("digits", framework, tmp_path / "two", 2, resume=True, **options)
    assert resumed.weights_digest == unbroken.weights_digest


def test_writing_an_optimizer_out_names_the_files_that_stay_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"ideas/mine.py": "import rates" + OWN["pytorch"], "ideas/rates.py": "A = 1"})
    new(Path("written"), from_optimizer="ideas/mine.py:Mine")
    assert "imports them: ideas/rates.py." in capsys.readouterr().out


def test_an_optimizer_that_hides_its_rate_from_the_schedule_is_explained(tmp_path):
    (tmp_path / "mine.py").write_text(OWN["pytorch"].replace('"lr": lr, ', ""))
    with pytest.raises(algoray.UsageError, match="no lr in its param_groups"):
        run(tmp_path / "out", optimizer=f"{tmp_path}/mine.py:Mine")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"optimizer": "adamw"}, "--optimizer cannot be 'adamw'"),
        ({"optimizer": "absent.py:Adam"}, "absent.py does not exist"),
        ({"optimizer": "optax.lion", "submission": "muon"}, "Give one"),
        ({"optimizer": "optax.lion", "framework": "pytorch"}, "Use --framework jax"),
        ({"optimizer": "some_library.Adam"}, "Add --framework"),
        ({"optimizer": "some_library.Adam", "framework": "pytorch"}, "needs the module"),
        ({"optimizer": "torch.optim.Adamw"}, "Did you mean AdamW"),
        ({"optimizer": "torch.nn.ReLU"}, "cannot be called"),
        ({"optimizer": "optax.lion", "hparams": {"learning_rate": -1}}, "cannot be -1"),
        ({"optimizer": "torch.optim.SGD", "hparams": {"lr": 1, "learning_rate": 2}}, "both lr"),
        ({"optimizer": "torch.optim.Adam", "hparams": {"betas": 0.9}}, "betas cannot be 0.9"),
        ({"optimizer": "torch.optim.Adam", "set": {"esp": 1}}, "takes the hyperparameter esp"),
        ({"optimizer": "optax.sgd", "set": {"no_decay": "bias"}}, "has no `mask`"),
        ({"optimizer": "torch.optim.Rprop", "set": {"no_decay": "bias"}}, "no weight_decay"),
        ({"optimizer": "torch.optim.SGD", "set": {"adamw_weight_decay": -1}}, "cannot be -1"),
        ({"optimizer": "torch.optim.SGD", "set": {"momentum": -1}}, "Invalid momentum"),
        ({"optimizer": "optax.lookahead"}, "without fast_optimizer(.|\n)*def mine"),
        ({"optimizer": "torch.optim.SparseAdam"}, "first step(.|\n)*class Mine"),
        ({"submission": "adamw", "set": {"schedule": "constant", "end_factor": 1}}, "is constant"),
    ],
)
def test_a_bad_optimizer_is_explained(tmp_path, options, complaint):
    with pytest.raises(algoray.UsageError, match=complaint):
        run(tmp_path, **options)


def test_writing_an_optimizer_out_never_redefines_a_name_that_it_uses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unused = "DEFAULTS = {'pull': 0.5}\ndef update_params(): pass" + OWN["pytorch"]
    write(tmp_path, {"fine.py": unused, "clash.py": unused.replace('group["pull"]', "DEFAULTS")})
    new(Path("first"), from_optimizer="fine.py:Mine")
    with pytest.raises(algoray.UsageError, match=r"clash\.py uses DEFAULTS, which"):
        new(Path("second"), from_optimizer="clash.py:Mine")
    assert Path("first").exists() and not Path("second").exists()


# It needs a closure, and is evaluated elsewhere than it trains.
SWAPPING = """
import torch

class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5):
        super().__init__(params, {"lr": lr, "factor": 1.0})

    @torch.no_grad()
    def scale(self, factor):
        for group in self.param_groups:
            for w in group["params"]:
                w *= factor / group["factor"]
            group["factor"] = factor

    def train(self):
        self.scale(1.0)

    def eval(self):
        self.scale(2.0)

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            for w in (w for w in group["params"] if w.grad is not None):
                with torch.no_grad():
                    w -= group["lr"] * w.grad
        return loss
"""


@pytest.mark.slow
def test_an_optimizer_with_a_closure_and_an_average_shards(tmp_path):
    (tmp_path / "mine.py").write_text(SWAPPING)
    options = {"optimizer": f"{tmp_path}/mine.py:Mine", "hparams": POINT, **steps(8)}
    options |= {"eval_every_steps": 4}
    alone = train("digits", "pytorch", tmp_path / "alone", **options)
    sharded = train("digits", "pytorch", tmp_path / "two", 2, shard="optimizer", **options)
    assert loss(sharded) == pytest.approx(loss(alone), abs=1e-5)
