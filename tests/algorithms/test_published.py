"""Other people's optimizers, from their own packages, against loops that follow their manuals."""

import importlib
import inspect
import math
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import algoray
from algoray.cli.new import new
from algoray.runner.spec import ForwardPassMode
from tests.launch import interrupted
from tests.shared_files import ROOT

pytestmark = pytest.mark.release
STEPS, WARMUP, EVALUATED = 12, 3, (1, 6, 12)


@dataclass
class Case:
    name: str
    set: dict = field(default_factory=dict)
    # How its manual calls it.
    habit: str = "plain"
    # For one that cannot simply be named, a function `mine` that makes it.
    source: str | None = None


def around(name, call, habit="plain", rate="lr=0.05", **set):
    package = name.partition(".")[0]
    first = "params, " if rate.startswith("lr") else ""
    imports = f"import {package}\nimport {'torch' if first else 'optax'}"
    return Case(name, set, habit, f"{imports}\n\n\ndef mine({first}{rate}):\n    return {call}\n")


def named(package, names, **options):
    return [Case(f"{package}.{name}", **options) for name in names.split()]


IN_PYTORCH = [
    *named("torch.optim", "Adadelta Adafactor Adagrad AdamW Adamax ASGD NAdam RAdam RMSprop Rprop"),
    Case("torch.optim.SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    Case("torch.optim.LBFGS", {"lr": 0.5, "max_iter": 3}, "closure"),
    Case("torch.optim.Muon", {"lr": 0.02}, "matrices"),
    *named("schedulefree", "AdamWScheduleFree SGDScheduleFree RAdamScheduleFree", habit="averages"),
    Case("schedulefree.AdamWScheduleFreeClosure", habit="free closure"),
    Case("prodigyopt.Prodigy"),
    *named("dadaptation", "DAdaptAdam DAdaptSGD DAdaptLion"),
    *named("pytorch_optimizer", "Lion AdaBelief Adan AdEMAMix SOAP Shampoo MARS StableAdamW"),
    Case("pytorch_optimizer.ScheduleFreeAdamW", habit="averages"),
    Case("pytorch_optimizer.Muon", habit="muon groups"),
    Case("pytorch_optimizer.AdamMini", habit="model"),
    Case("pytorch_optimizer.AliG", {"max_lr": 0.1}, "loss closure"),
    Case("pytorch_optimizer.Ranger21", habit="length"),
    *named("pytorch_optimizer", "SophiaH AdaHessian", habit="second order"),
    around(
        "pytorch_optimizer.SAM",
        "pytorch_optimizer.SAM(params, torch.optim.SGD, lr=lr)",
        "sharpness",
    ),
    around(
        "pytorch_optimizer.Lookahead", "pytorch_optimizer.Lookahead(torch.optim.SGD(params, lr))"
    ),
    *named("heavyball", "AdamW LaProp SOAP Muon"),
    Case("heavyball.SFAdamW", habit="averages"),
    *named("timm.optim", "AdamP Lamb Adopt MADGRAD Mars Muon"),
    Case("timm.optim.Adahessian", habit="second order"),
]
RATE = "learning_rate=0.05"
IN_JAX = [
    *named("optax", "adabelief adafactor adamw adan lamb lion nadamw radam sgd yogi"),
    *named("optax", "rprop", habit="fixed rate"),
    *named("optax", "lbfgs", habit="line search"),
    *named("optax", "polyak_sgd", habit="value"),
    *named("optax.contrib", "ademamix dadapt_adamw dog muon prodigy"),
    *named("optax.contrib", "momo_adam", habit="rate and value"),
    *named("optax.contrib", "sophia", habit="second order"),
    *named("optax.contrib", "schedule_free_adamw", habit="averages"),
    around("optax.lookahead", "optax.lookahead(optax.sgd(learning_rate), 5, 0.5)", "pair", RATE),
    around(
        "optax.inject_hyperparams", "optax.inject_hyperparams(optax.adam)(learning_rate)", rate=RATE
    ),
    around(
        "optax.contrib.sam",
        "optax.contrib.sam(optax.sgd(learning_rate), optax.sgd(0.01), opaque_mode=True)",
        "sharpness",
        RATE,
    ),
]
REFUSED = {"pytorch_optimizer.LOMO": "class Mine", "torch.optim.SparseAdam": "class Mine"}


def share(step, decays=True):
    """The schedule as the manual gives it."""
    if step < WARMUP:
        return max(step, 1) / WARMUP
    return (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2 if decays else 1.0


def maker(case):
    if case.source:
        exec(case.source, scope := {})
        return scope["mine"]
    module, _, name = case.name.rpartition(".")
    return getattr(importlib.import_module(module), name)


def start_of(framework):
    """Return the workload, the first weights and the batches of seed 0."""
    workload = algoray.load_workload("digits", framework)
    if framework == "jax":
        key = jax.random.split(jax.random.PRNGKey(0), 4)[2]
    else:
        from algoray.trainers.numpy_keys import PRNGKey, split

        key = split(PRNGKey(0), 4)[2]
    return workload, workload.init_model_fn(key)[0], workload.batches("train", seed=0)


def mean_loss(workload, params, batch):
    logits, _ = workload.model_fn(params, batch, None, ForwardPassMode.TRAIN, None, True)
    found = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
    return found["summed"] / found["n_valid_examples"]


def plain_pytorch(case):
    workload, model, batches = start_of("pytorch")
    make, habit = maker(case), case.habit
    hidden, *rest = model.parameters()
    if habit == "matrices":
        optimizers = [make([hidden], **case.set), torch.optim.AdamW(rest)]
    elif habit == "muon groups":
        groups = [{"params": [hidden], "use_muon": True}, {"params": rest, "use_muon": False}]
        optimizers = [make(groups)]
    else:
        more = {"num_iterations": STEPS} if habit == "length" else {}
        optimizers = [make(model if habit == "model" else [hidden, *rest], **case.set, **more)]
    first, decays = optimizers[0], habit not in ("averages", "free closure")
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: share(step, decays))
        for optimizer in optimizers
        if habit != "loss closure"
    ]
    for step, batch in zip(range(1, STEPS + 1), batches, strict=False):

        def closure(batch=batch):
            model.zero_grad()
            with torch.enable_grad():
                loss = mean_loss(workload, model, batch)
                loss.backward(create_graph=habit == "second order")
            return loss

        if habit == "averages":
            first.train()
        if habit in ("closure", "free closure"):
            first.step(closure)
        elif habit == "loss closure":
            loss = closure()
            first.step(lambda loss=loss: loss)
        elif habit == "sharpness":
            closure()
            first.first_step(zero_grad=True)
            closure()
            first.second_step(zero_grad=True)
        else:
            closure()
            for optimizer in optimizers:
                optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        if habit == "averages" and step in EVALUATED:
            first.eval()
    return {name: weight.detach().numpy() for name, weight in model.named_parameters()}


def plain_jax(case):
    workload, params, batches = start_of("jax")
    make, habit = maker(case), case.habit
    rate = getattr(inspect.signature(make).parameters.get("learning_rate"), "default", None)
    peak = rate if isinstance(rate, float) else 1e-3
    rates = jnp.array([peak * share(step, habit != "averages") for step in range(STEPS + 1)])
    if habit in ("line search", "value"):
        optimizer = make()
    elif habit == "averages":
        # Its own example gives the schedule to a base optimizer and to the wrapper, which counts
        # from 1.
        base = optax.chain(
            optax.scale_by_rms(0.999, eps_in_sqrt=False, bias_correction=True),
            optax.scale_by_learning_rate(lambda count: rates[count]),
        )
        optimizer = optax.contrib.schedule_free(base, lambda count: rates[count - 1])
    else:
        optimizer = make(peak if habit == "fixed rate" else lambda count: rates[count])
    params = optax.LookaheadParams.init_synced(params) if habit == "pair" else params
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, batch):
        def loss_at(point):
            return mean_loss(workload, point, batch)

        loss, grads = jax.value_and_grad(loss_at)(params.fast if habit == "pair" else params)
        extras = {
            "line search": {"value": loss, "grad": grads, "value_fn": loss_at},
            "value": {"value": loss},
            "rate and value": {"value": loss},
            "second order": {"obj_fn": loss_at},
            "sharpness": {"grad_fn": lambda point, _: jax.grad(loss_at)(point)},
        }
        updates, state = optimizer.update(grads, state, params, **extras.get(habit, {}))
        return optax.apply_updates(params, updates), state

    for _, batch in zip(range(STEPS), batches, strict=False):
        params, state = step(params, state, batch)
    if habit == "averages":
        params = optax.contrib.schedule_free_eval_params(state, params)
    return params.slow if habit == "pair" else params


def flat(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


@pytest.fixture(autouse=True)
def eager_heavyball(monkeypatch):
    """It would compile each of its kernels for a minute."""
    monkeypatch.setattr("heavyball.utils.compile_mode", None)


@pytest.mark.parametrize("case", [*IN_PYTORCH, *IN_JAX], ids=lambda case: case.name)
def test_a_published_optimizer_trains_as_its_manual_says(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    framework = "jax" if case in IN_JAX else "pytorch"
    reference = "mine.py:mine" if case.source else case.name
    Path("mine.py").write_text(case.source or "")
    has_no_rate = case.habit in ("line search", "value", "loss closure")
    point = case.set | ({} if has_no_rate else {"warmup_factor": WARMUP / STEPS})
    options = {"in_process": True, "seed": 0, "step_hint": STEPS, "eval_every_steps": 6}
    options |= {"stop_at_target": False, "quiet": True, "keep_checkpoints": 3, "budget": 3600}
    options |= {"framework": framework}
    direct = algoray.run("digits", optimizer=reference, set=point, out="direct", **options)
    assert direct.status != "diverged"

    start = start_of(framework)[1]
    start = start if framework == "jax" else {n: w.detach() for n, w in start.named_parameters()}
    wanted = flat((plain_jax if framework == "jax" else plain_pytorch)(case))
    found = flat(algoray.load_checkpoint(direct.folder).params)
    moved = np.linalg.norm(wanted - flat(start))
    # The two JAX programs are compiled apart, and so round apart.
    assert (
        moved > 0 and np.linalg.norm(found - wanted) <= (1e-3 if framework == "jax" else 0) * moved
    )

    assignments = [f"{name}={value}" for name, value in point.items()]
    new(Path("written"), from_optimizer=reference, framework=framework, set=assignments)
    written = algoray.run("digits", submission="written", out="written_out", **options)
    assert written.weights_digest == direct.weights_digest

    for result, more in ((direct, {"optimizer": reference, "set": point}), (written, {})):
        interrupted(result, after_step=6)
        more = more or {"submission": "written"}
        out = Path(result.folder).parents[3]
        resumed = algoray.run("digits", out=out, resume=True, **more, **options)
        assert (resumed.preemption_count, resumed.weights_digest) == (1, direct.weights_digest)


@pytest.mark.parametrize("name", REFUSED)
def test_the_few_that_cannot_run_are_refused_with_lines_to_write(name, tmp_path):
    with pytest.raises(algoray.UsageError, match=REFUSED[name]):
        algoray.run("digits", "pytorch", optimizer=name, in_process=True, out=tmp_path, max_steps=2)


def test_the_manual_lists_them_all():
    table = (ROOT / "docs/algorithms.md").read_text()
    names = [*(case.name for case in (*IN_PYTORCH, *IN_JAX)), *REFUSED]
    assert len(names) >= 40
    for name in names:
        package, _, optimizer = name.rpartition(".")
        rows = [line for line in table.splitlines() if line.startswith(f"| `{package}` |")]
        assert any(f"`{optimizer}`" in row for row in rows), name
