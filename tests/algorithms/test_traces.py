"""Each built-in algorithm through its real step, on a workload whose gradients are given."""

import types

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from algoray.algorithms.registry import built_in, check_point, find_algorithm, names
from algoray.runner.errors import UsageError
from algoray.runner.options.search_space import deal, parse_search_space
from algoray.runner.spec import ParameterType, TrainingCompleteError
from tests.algorithms.stepping import Stepper

START = [1.0, -2.0, 0.5]
GRADIENTS = [[0.5, -1, 0], [0.4, 0.2, -0.3], [-0.1, 0.6, 0.9], [0.25, -0.75, 0.05], [0, 0.1, -0.2]]
POINT = {
    "learning_rate": 0.1,
    "one_minus_beta1": 0.1,
    "beta2": 0.99,
    "weight_decay": 0.1,
    "warmup_factor": 0.2,
}
SGD_POINT = {name: value for name, value in POINT.items() if name != "beta2"}
BOTH = pytest.mark.parametrize("framework", ["jax", "pytorch"])


class Linear:
    """Its loss is the parameter times the batch, so the batch is the gradient."""

    step_hint = 10
    metrics_logger = None
    default_dropout_rate = 0.0

    def __init__(self, framework, official):
        self.facts = types.SimpleNamespace(differences=() if official else None)
        name = "layer/kernel" if framework == "jax" else "weight"
        self.parameter_roles = {name: "hidden"}
        kind = ParameterType.WEIGHT
        self.model_params_types = (
            {"layer": {"kernel": kind}} if framework == "jax" else {name: kind}
        )

    def model_fn(self, params, batch, *_, **__):
        w = params["layer"]["kernel"] if isinstance(params, dict) else params.weight
        return (w * batch["inputs"]).sum(), None

    def loss_fn(self, logits_batch, **_):
        return {"summed": logits_batch, "n_valid_examples": 1}


def trace(name, framework, point, start=START, gradients=GRADIENTS, official=False):
    """Return the parameter after each step."""
    array = jnp.array if framework == "jax" else torch.tensor
    if framework == "jax":
        params = {"layer": {"kernel": array(start)}}
    else:
        params = torch.nn.ParameterDict({"weight": torch.nn.Parameter(array(start))})
    run, found = Stepper(built_in(name, framework), Linear(framework, official), point, params), []
    for gradient in gradients:
        run.step({"inputs": array(np.float32(gradient)), "targets": None})
        weight = run.params["layer"]["kernel"] if framework == "jax" else run.params.weight
        found.append(weight.tolist())
    return np.array(found)


@BOTH
def test_nadamw_matches_its_five_step_trace(framework):
    published = [
        START,
        [0.9272507, -1.9742713, 0.5680336],
        [0.8686742, -1.9855511, 0.4639653],
        [0.7783776, -1.9085025, 0.4239289],
        [0.7253301, -1.8775775, 0.4145600],
    ]
    np.testing.assert_allclose(trace("nadamw", framework, POINT), published, atol=1e-6, rtol=0)


@BOTH
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("adamw", [0.735048, -1.857245, 0.425212]),
        ("heavy_ball", [0.673060, -1.665944, 0.327515]),
        ("nesterov", [0.648273, -1.652721, 0.268228]),
    ],
)
def test_baselines_end_where_the_published_code_does(name, published, framework):
    point = POINT if name == "adamw" else SGD_POINT
    np.testing.assert_allclose(trace(name, framework, point)[-1], published, atol=1e-6, rtol=0)


@BOTH
def test_schedule_free_matches_its_trace(framework):
    published = [
        [0.949500, -1.949000, 0.499750],
        [0.877713, -1.969040, 0.612040],
        [0.880979, -2.008884, 0.551344],
        [0.859465, -1.989991, 0.524435],
        [0.847631, -1.982715, 0.520759],
    ]
    found = trace("schedule_free_adamw", framework, {**POINT, "warmup_factor": 0.3})
    np.testing.assert_allclose(found, published, atol=1e-6, rtol=0)


@BOTH
def test_muons_natural_rule_orthogonalises_with_a_row_for_each_output_unit(framework):
    # Two inputs and three outputs; Flax stores them this way round, and PyTorch transposed.
    gradient = np.array([[1, 2, 3], [-1, 0.5, 2]])
    published = np.array([[0.642859, 0.588760, 0.534662], [-1.049418, -0.172249, 0.704920]])
    if framework == "pytorch":
        gradient, published = gradient.T, published.T
    point = {"learning_rate": 0.5, "matrix_rate_factor": 2.0, "matrix_weight_decay": 0.25}
    found = trace("muon", framework, point, np.ones(gradient.shape).tolist(), [gradient])
    np.testing.assert_allclose(0.75 - found[0], published, atol=1e-5, rtol=0)


@BOTH
def test_clipping_scales_the_gradient_and_the_cosine_stays_at_zero(framework):
    plain = {"learning_rate": 1.0, "weight_decay": 0.0, "warmup_factor": 0.0, "grad_clip": 1.0}
    found = trace("heavy_ball", framework, plain, [0.0, 0.0], [[3, 4]])
    np.testing.assert_allclose(found, [[-0.6, -0.8]], atol=1e-6)
    found = trace("adamw", framework, POINT, gradients=GRADIENTS * 3)
    assert (found[8] != found[9]).all() and (found[9] == found[14]).all()


@pytest.mark.parametrize("name", names())
def test_every_search_space_gives_points_that_its_algorithm_reads(name):
    algorithm = find_algorithm(name)
    for point in deal(parse_search_space(algorithm.search_space), studies=1, trials=5, seed=0)[0]:
        assert point.items() <= algorithm.point(point, "jax", on_benchmark=True).items()


@pytest.mark.parametrize(
    "point",
    [
        {"learning_rate": "1e-3"},
        {"beta2": 1.0},
        {"weight_decay": -1},
        {"wieght_decay": 0.1},
        {"schedule": "cosin"},
        {"no_decay": ["biases"]},
        {"rule": "other"},
        {"nesterov": 1},
    ],
)
def test_senseless_hyperparameters_are_refused(point):
    with pytest.raises(UsageError, match=next(iter(point))):
        check_point("muon", "jax", point)


MUON_POINT = {"learning_rate": 0.5, "matrix_rate_factor": 2.0, "matrix_weight_decay": 0.0}
U = np.array([[1, 2, 3], [-1, 0.5, 2]])


def published_muon_step(framework, gradient):
    start = np.zeros(gradient.shape).tolist()
    return -trace("muon", framework, MUON_POINT, start, [gradient], official=True)[0]


def test_on_the_benchmark_jax_muon_takes_a_kernels_first_axis_for_its_inputs():
    published = np.array([[0.642859, 0.588760, 0.534662], [-1.049418, -0.172249, 0.704920]])
    found = published_muon_step("jax", U.reshape(2, 3, 1, 1))
    np.testing.assert_allclose(found.reshape(2, 3), published, atol=1e-5, rtol=0)


def test_on_the_benchmark_pytorch_muon_iterates_in_bfloat16_and_scales_by_two_axes():
    published = np.array([[0.539, 0.484, 0.422], [-0.879, -0.157, 0.594]])
    # No momentum, whose share would change what bfloat16 rounds.
    point = {**MUON_POINT, "momentum": 0.0}
    for shape, scale in (((2, 3), 1), ((2, 1, 3, 1), 2**0.5)):
        found = trace("muon", "pytorch", point, np.zeros(shape).tolist(), [U.reshape(shape)], True)
        np.testing.assert_allclose(-found.reshape(2, 3) / scale, published, atol=5e-4, rtol=0)


def test_on_the_benchmark_pytorch_muon_gives_vectors_to_nadam_and_ends_at_the_step_hint():
    weight = torch.nn.Parameter(torch.tensor(START))
    settings = {"betas": (0.96586744, 0.8629173173), "weight_decay": 0.01275028385}
    nadam = torch.optim.NAdam([weight], 0.1, decoupled_weight_decay=True, **settings)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(nadam, Linear.step_hint)
    for gradient in GRADIENTS:
        weight.grad = torch.tensor(gradient, dtype=torch.float32)
        nadam.step()
        cosine.step()
    found = trace("muon", "pytorch", {"learning_rate": 0.1}, official=True)
    np.testing.assert_allclose(found[-1], weight.detach(), atol=1e-6, rtol=0)
    with pytest.raises(TrainingCompleteError):
        trace("muon", "pytorch", {}, gradients=GRADIENTS * 3, official=True)


def test_pytorchs_baseline_starts_at_a_ten_billionth_of_its_peak():
    point = {**SGD_POINT, "learning_rate": 1.0, "weight_decay": 0.0}
    found = {f: trace("heavy_ball", f, point, [0.0], [[1]])[0, 0] for f in ("jax", "pytorch")}
    assert found == {"jax": 0, "pytorch": pytest.approx(-1e-10, rel=1e-6, abs=0)}


@BOTH
@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1, 1, 1, 1, 1, 1]),
        ("wsd", [0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]),
        ("cosine", [0, 0.5, 1, 0.853553, 0.5, 0.146447, 0, 0, 0, 0, 0]),
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0, 0, 0, 0]),
    ],
)
def test_a_baseline_takes_each_schedule(schedule, shares, framework):
    point = {"lr": 1.0, "beta1": 0.0, "weight_decay": 0.0, "warmup_factor": 0.2}
    point["schedule"] = schedule
    if schedule != "constant":
        point |= {"decay_steps_factor": 0.5, "end_factor": 0.0}
    found = trace("heavy_ball", framework, point, [0.0], [[1]] * 11)
    np.testing.assert_allclose(-np.diff(found[:, 0], prepend=0), shares, atol=1e-6)
