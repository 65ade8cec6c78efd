"""Each built-in algorithm through its real step, on a workload whose gradients are given."""

import types

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from algoray.algorithms.registry import built_in, find_algorithm, names
from algoray.runner.errors import UsageError
from algoray.runner.options.search_space import deal, parse_search_space

START = [1.0, -2.0, 0.5]
GRADIENTS = [[0.5, -1, 0], [0.4, 0.2, -0.3], [-0.1, 0.6, 0.9], [0.25, -0.75, 0.05], [0, 0.1, -0.2]]
POINT = {
    "learning_rate": 0.1,
    "one_minus_beta1": 0.1,
    "beta2": 0.99,
    "weight_decay": 0.1,
    "warmup_factor": 0.2,
    "decay_steps_factor": 0.9,
    "end_factor": 0.01,
}
BOTH = pytest.mark.parametrize("framework", ["jax", "pytorch"])


class Linear:
    """Its loss is the parameter times the batch, so the batch is the gradient."""

    step_hint = 10
    metrics_logger = None
    micro_batches = 1

    def model_fn(self, params, batch, *_):
        w = params["layer"]["kernel"] if isinstance(params, dict) else params.weight
        return (w * batch["inputs"]).sum(), None

    def loss_fn(self, labels, logits, *_):
        return {"summed": logits, "n_valid_examples": 1}


def trace(name, framework, point, start=START, gradients=GRADIENTS):
    """Return the parameter after each step."""
    functions, workload, found = built_in(name, framework), Linear(), []
    array = jnp.array if framework == "jax" else torch.tensor
    if framework == "jax":
        params = {"layer": {"kernel": array(start)}}
    else:
        params = torch.nn.ParameterDict({"weight": torch.nn.Parameter(array(start))})
    state = functions.init_optimizer_state(
        workload, params, None, types.SimpleNamespace(**point), None
    )
    for step, gradient in enumerate(gradients):
        state, params, _ = functions.update_params(
            current_param_container=params,
            model_state=None,
            optimizer_state=state,
            batch={"inputs": array(np.float32(gradient)), "targets": None},
            global_step=step,
            rng=None,
        )
        found.append((params["layer"]["kernel"] if framework == "jax" else params.weight).tolist())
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
    np.testing.assert_allclose(trace(name, framework, POINT)[-1], published, atol=1e-6, rtol=0)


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
def test_muon_orthogonalises_with_a_row_for_each_output_unit(framework):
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
        assert point.items() <= algorithm.settings(types.SimpleNamespace(**point)).items()


@pytest.mark.parametrize("point", [{"learning_rate": "1e-3"}, {"beta2": 1.0}, {"weight_decay": -1}])
def test_senseless_hyperparameters_are_refused(point):
    with pytest.raises(UsageError, match=next(iter(point))):
        find_algorithm("nadamw").settings(types.SimpleNamespace(**point))
