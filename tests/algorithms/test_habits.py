"""The ways in which optimizers expect to be called, each against a loop written out by hand."""

import copy
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import algoray
from algoray.algorithms.registry import built_in
from algoray.algorithms.step.refusal import RefusalError
from algoray.runner.spec import ForwardPassMode
from tests.algorithms.stepping import KEY, Stepper

FLAT = {"schedule": "constant", "warmup_factor": 0.0}
STEPS = 6


def started(make, framework, point=FLAT, name="digits"):
    workload = algoray.load_workload(name, framework, size="tiny")
    workload.step_hint, workload.said = 10, []
    workload.warn = workload.said.append
    return Stepper(built_in("my.optimizer", framework, make), workload, point)


def batches(run, count=STEPS):
    return itertools.islice(run.workload.batches("train", synthetic=True), count)


def trained(make, framework="pytorch", point=FLAT):
    run = started(make, framework, point)
    for batch in batches(run):
        run.step(batch)
    return run


def mean_loss(workload, params, batch):
    logits, _ = workload.model_fn(params, batch, None, ForwardPassMode.TRAIN, None, True)
    found = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
    return found["summed"] / found["n_valid_examples"]


def flat(params):
    if isinstance(params, torch.nn.Module):
        return torch.cat([weight.detach().ravel() for weight in params.parameters()]).numpy()
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def by_hand(make, drive):
    """Return the weights after `drive(optimizer, closure)` in each step, and the passes made."""
    run, passes = started(torch.optim.SGD, "pytorch"), 0
    optimizer = make(list(run.params.parameters()))
    for batch in batches(run):

        def closure(batch=batch, **how):
            nonlocal passes
            passes += 1
            run.params.zero_grad()
            with torch.enable_grad():
                (loss := mean_loss(run.workload, run.params, batch)).backward(**how)
            return loss

        drive(optimizer, closure)
    return flat(run.params), passes


class Sharp(torch.optim.SGD):
    """It climbs through `.data`, which leaves no mark, and does without a closure in silence."""

    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        climbs = [0.3 * w.grad for w in weights if closure and w.grad is not None]
        for w, climb in zip(weights, climbs, strict=False):
            w.data.add_(climb)
        if closure:
            closure()
        for w, climb in zip(weights, climbs, strict=False):
            w.data.sub_(climb)
        super().step()


class SharpAndStrict(Sharp):
    def step(self, closure):
        super().step(closure)


class Centred(torch.optim.SGD):
    """It changes the gradients, and only then passes the closure on."""

    def step(self, closure=None):
        for w in self.param_groups[0]["params"]:
            w.grad -= w.grad.mean()
        return super().step(closure)


class LooksAhead(torch.optim.SGD):
    """In its first step it calls the closure where it stands."""

    steps = 0

    def step(self, closure):
        for w in self.param_groups[0]["params"]:
            w.data.mul_(1 - 0.01 * self.steps)
        self.steps += 1
        super().step(closure)


class LateHessian(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        weights = self.param_groups[0]["params"]
        if self.steps % 4 == 0:
            grads = [w.grad for w in weights]
            products = torch.autograd.grad(grads, weights, [g.detach() for g in grads])
            for w, product in zip(weights, products, strict=True):
                w.grad = w.grad.detach() + product
        super().step()


def gradient_first(optimizer, closure):
    closure()
    optimizer.step(closure)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("make", "drive"),
    [
        (torch.optim.AdamW, lambda optimizer, closure: (closure(), optimizer.step())),
        (Centred, lambda optimizer, closure: (closure(), optimizer.step())),
        (Sharp, gradient_first),
        (SharpAndStrict, gradient_first),
        (LooksAhead, lambda optimizer, closure: optimizer.step(closure)),
        (torch.optim.LBFGS, lambda optimizer, closure: optimizer.step(closure)),
        (LateHessian, lambda optimizer, closure: (closure(create_graph=True), optimizer.step())),
    ],
)
def test_a_pytorch_optimizer_gets_its_own_loops_weights_with_as_many_passes(make, drive):
    run, passes = started(make, "pytorch", {**FLAT, "lr": 0.05}), []
    run.params.register_forward_hook(lambda *_: passes.append(1))
    for batch in batches(run):
        run.step(batch)
    wanted, wanted_passes = by_hand(lambda weights: make(weights, lr=0.05), drive)
    assert np.array_equal(flat(run.params), wanted) and len(passes) == wanted_passes


class OnlyMatrices(torch.optim.SGD):
    def step(self):
        super().step()
        assert all(w.ndim == 2 for w in self.param_groups[0]["params"]), "matrices, please"


@pytest.mark.parametrize("make", [torch.optim.Muon, OnlyMatrices])
def test_adamw_takes_what_an_optimizer_of_matrices_cannot(make):
    def both(weights):
        return make(weights[:1], lr=0.02), torch.optim.AdamW(weights[1:])

    run = trained(make, point={**FLAT, "lr": 0.02})
    wanted, _ = by_hand(both, lambda pair, closure: (closure(), pair[0].step(), pair[1].step()))
    assert np.array_equal(flat(run.params), wanted)
    assert "AdamW takes the other 3 tensors" in run.workload.said[0]


def scheduled(how):
    def make(params, lr=0.1):
        optimizer = torch.optim.SGD(params, lr)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)
        if how == "attached":
            optimizer.scheduler = scheduler
        return (optimizer, scheduler) if how == "returned" else optimizer

    return make


@pytest.mark.parametrize("how", ["attached", "returned"])
def test_an_optimizers_own_scheduler_takes_the_place_of_the_steps(how):
    wanted, _ = by_hand(
        scheduled("returned"), lambda pair, closure: (closure(), pair[0].step(), pair[1].step())
    )
    assert np.array_equal(flat(trained(scheduled(how), point={}).params), wanted)
    with pytest.raises(RefusalError, match="has a scheduler of its own"):
        started(scheduled(how), "pytorch", {"schedule": "wsd"})


def test_a_rate_that_the_step_would_overwrite_is_refused():
    class Halving(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] /= 2

    with pytest.raises(RefusalError, match="return optimizer, scheduler"):
        started(scheduled("dropped"), "pytorch", {})
    with pytest.raises(RefusalError, match="schedule=constant"):
        trained(Halving, point={})
    wanted, _ = by_hand(Halving, lambda optimizer, closure: (closure(), optimizer.step()))
    assert np.array_equal(flat(trained(Halving).params), wanted)


def test_a_name_that_vanishes_into_kwargs_is_named_and_one_that_is_used_is_not():
    class Tolerant(torch.optim.SGD):
        def __init__(self, params, lr=0.1, **kwargs):
            super().__init__(params, lr)
            self.strength = kwargs.get("pull", 0)

    (said,) = started(Tolerant, "pytorch", {"pull": 1, "wieght_decay": 1}).workload.said
    assert "wieght_decay" in said and "pull" not in said


def checked(learning_rate=0.1):
    if learning_rate < 0:
        raise ValueError("negative")
    return optax.scale(-learning_rate)


def wants_a_schedule(learning_rate=0.1):
    return optax.scale_by_schedule(lambda count: -learning_rate(count))


def names_a_schedule(schedule):
    return wants_a_schedule(schedule)


def keeps_the_rate(learning_rate=0.1):
    def update(grads, rate, params=None):
        return jax.tree.map(lambda g: -rate * g, grads), rate

    return optax.GradientTransformation(lambda _: jnp.float32(learning_rate), update)


def injected(learning_rate=0.1):
    return optax.inject_hyperparams(optax.sgd)(learning_rate)


@pytest.fixture(scope="module")
def plain_sgd():
    return flat(trained(optax.sgd, "jax", {"lr": 0.1, "warmup_factor": 0.3}).params)


@pytest.mark.parametrize(
    "make",
    [
        checked,
        injected,
        *(
            pytest.param(make, marks=pytest.mark.slow)
            for make in (wants_a_schedule, names_a_schedule, keeps_the_rate)
        ),
    ],
)
def test_an_optax_function_follows_the_schedule_however_it_takes_its_rate(make, plain_sgd):
    found = flat(trained(make, "jax", {"lr": 0.1, "warmup_factor": 0.3}).params)
    np.testing.assert_allclose(found, plain_sgd, atol=1e-6)


def test_a_rate_that_must_be_a_python_float_is_refused_or_constant():
    def rounded(learning_rate=0.1):
        return optax.sgd(float(learning_rate))

    with pytest.raises(RefusalError, match="must not become a Python float"):
        started(rounded, "jax", {})
    assert started(rounded, "jax", FLAT).state[1].caller.peak == 0.1


@pytest.mark.slow
def test_an_optax_function_with_a_schedule_of_its_own_keeps_it():
    def own(total_steps, learning_rate=0.1):
        return optax.sgd(optax.warmup_cosine_decay_schedule(0.0, learning_rate, 3, total_steps))

    point = {"lr": 0.1, "warmup_factor": 0.3, "warmup_start": 0.0}
    found, wanted = trained(own, "jax", {}).params, trained(optax.sgd, "jax", point).params
    np.testing.assert_allclose(flat(found), flat(wanted), atol=1e-6)


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_the_average_is_evaluated_and_training_goes_on_as_without_it(framework):
    make = optax.sgd if framework == "jax" else torch.optim.SGD
    plain = started(make, framework, {**FLAT, "lr": 0.1})
    averaged = started(make, framework, {**FLAT, "lr": 0.1, "weight_ema_decay": 0.5})
    history = []
    for batch in batches(plain, 3):
        plain.step(batch)
        averaged.step(batch)
        history.append(flat(plain.params).copy())
        assert np.array_equal(flat(averaged.params), history[-1])
        averaged.prepare_for_eval()
        averaged.prepare_for_eval()
    wanted = np.average(history, 0, weights=[1, 2, 4])
    np.testing.assert_allclose(flat(averaged.params), wanted, atol=1e-6)


@pytest.mark.parametrize("name", ["adamw", "library"])
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_chosen_roles_get_no_weight_decay(name, framework):
    point = {**FLAT, "lr": 0.1, "weight_decay": 1.0}
    make = optax.adamw if framework == "jax" else torch.optim.AdamW
    found = []
    for more in ({"no_decay": ["output"]}, {"weight_decay": 0.0}, {}):
        run = started(make, framework, point | more)
        if name != "library":
            run = Stepper(built_in(name, framework), run.workload, point | more)
        run.step(next(batches(run)))
        weights = run.params
        if framework == "jax":
            found.append([weights[layer]["kernel"] for layer in ("Dense_0", "Dense_1")])
        else:
            found.append([w.detach() for w in weights.parameters() if w.ndim == 2])
    (hidden, output), (_, undecayed_output), (decayed_hidden, decayed_output) = found
    assert np.array_equal(hidden, decayed_hidden) and np.array_equal(output, undecayed_output)
    assert not np.allclose(output, decayed_output)


def test_averaged_weights_get_batch_statistics_of_their_own_in_pytorch():
    point = {**FLAT, "lr": 0.1, "weight_ema_decay": 0.9, "refresh_batches": 1}
    run = started(torch.optim.SGD, "pytorch", point, "cifar")
    *earlier, last = batches(run, 3)
    for batch in (*earlier, last):
        run.step(batch)
    in_training = copy.deepcopy(run.params.state_dict())
    run.prepare_for_eval()
    by_itself = copy.deepcopy(run.params)
    torch.optim.swa_utils.update_bn([last["inputs"]], by_itself)
    for (name, found), wanted in zip(run.params.named_buffers(), by_itself.buffers(), strict=True):
        if "running" in name:
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    run.state["step"]._leave_evaluation(run.params)
    assert all(torch.equal(v, in_training[k]) for k, v in run.params.state_dict().items())


@pytest.mark.slow
def test_averaged_weights_get_batch_statistics_of_their_own_in_jax():
    point = {**FLAT, "lr": 0.1, "weight_ema_decay": 0.9, "refresh_batches": 1}
    run = started(optax.sgd, "jax", point, "cifar")
    for batch in batches(run, 3):
        run.step(batch)
    run.prepare_for_eval()

    def logits(mode):
        how = run.model_state, mode, KEY, mode == ForwardPassMode.TRAIN
        return run.workload.model_fn(run.params, batch, *how)[0]

    # With this batch's own statistics, evaluating it is training on it.
    np.testing.assert_allclose(
        logits(ForwardPassMode.EVAL), logits(ForwardPassMode.TRAIN), atol=1e-3
    )


class LateSam(torch.optim.Optimizer):
    """Plain SGD at first, and from its fourth step SAM, which climbs through `.data`."""

    calls_closure_from_the_start = False

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.count = 0

    def step(self, closure=None):
        weights, self.count = self.param_groups[0]["params"], self.count + 1
        climbs = [weight.grad * (self.count > 3) for weight in weights]
        if self.count > 3 or self.calls_closure_from_the_start:
            torch._foreach_add_([weight.data for weight in weights], climbs)
            closure()
            torch._foreach_sub_([weight.data for weight in weights], climbs)
        for weight in weights:
            weight.data.sub_(self.param_groups[0]["lr"] * weight.grad)


def test_a_closure_that_is_first_called_late_takes_a_new_gradient():
    wanted, _ = by_hand(LateSam, lambda optimizer, closure: (closure(), optimizer.step(closure)))
    np.testing.assert_allclose(flat(trained(LateSam).params), wanted, atol=1e-6)


def test_weights_that_are_first_moved_late_and_without_a_trace_are_refused():
    class Hidden(LateSam):
        calls_closure_from_the_start = True

    with pytest.raises(RefusalError, match=r"under torch\.no_grad"):
        trained(Hidden, point=FLAT | {"log_every": 5})


class RateInAttribute(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.lr = lr

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(self.lr * weight.grad)


class AroundSgd(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params := list(params), {"lr": lr})
        self.inner = torch.optim.SGD(params, lr=lr)

    def step(self):
        self.inner.step()


class SFWithOtherDefault(torch.optim.SGD):
    def __init__(self, params, **options):
        super().__init__(params, **{"lr": 0.1} | options)


@pytest.mark.parametrize("make", [RateInAttribute, AroundSgd, SFWithOtherDefault])
def test_the_schedule_and_the_default_rate_hold_wherever_the_rate_is_kept(make):
    wanted = trained(torch.optim.SGD, point={"learning_rate": 0.1})
    np.testing.assert_allclose(flat(trained(make, point={}).params), flat(wanted.params), atol=1e-6)


def test_a_subclass_of_a_schedule_free_optimizer_keeps_its_rate():
    parent = pytest.importorskip("schedulefree").AdamWScheduleFree
    runs = [trained(make, point={}) for make in (parent, type("Mine", (parent,), {}))]
    np.testing.assert_array_equal(*(flat(run.params) for run in runs))


def test_a_default_neither_hides_the_step_hint_nor_is_lost_for_being_a_list():
    seen = {}

    def mine(params, lr=0.1, betas=[0.9, 0.95], total_steps=1000):  # noqa: B006
        seen.update(betas=betas, total_steps=total_steps)
        return torch.optim.SGD(params, lr=lr)

    started(mine, "pytorch", {"beta1": 0.8})
    assert seen == {"betas": (0.8, 0.95), "total_steps": 10}
