"""Which weight is which."""

import numpy as np
import pytest

import algoray
from algoray.algorithms.step.roles import weight_roles
from algoray.workloads.common.jax_roles import by_name
from algoray.workloads.registry import all_facts

# Every name misleads, and the output layer is made first.
MISLEADING = """
import numpy as np
import algoray

def data(data_dir):
    x = np.random.default_rng(0).integers(0, 20, (600, 3))
    return {"train": (x[:400], x[:400, 0]), "validation": (x[400:], x[400:, 0])}

def torch_model():
    import torch
    from torch import nn

    class OwnNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x * self.conv

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(8, 20), nn.Embedding(20, 8)
            self.embedding, self.bias = nn.Linear(8, 8), OwnNorm()
            self.frozen = nn.Linear(8, 8, bias=False).requires_grad_(False)

        def forward(self, x):
            return self.first(self.bias(self.embedding(self.frozen(self.norm(x)[:, 0]))))

    return Net()

def jax_model():
    import jax
    from flax import linen as nn

    class OwnNorm(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("conv", nn.initializers.ones, 8)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            first, x = nn.Dense(20, name="first"), nn.Embed(20, 8, name="norm")(x)[:, 0]
            x = x + jax.lax.stop_gradient(nn.Dense(8, use_bias=False, name="frozen")(x))
            return first(OwnNorm(name="bias")(nn.Dense(8, name="embedding")(x)))

    return Net()

WORKLOAD = algoray.CustomWorkload(
    name="misleading", data=data, torch_model=torch_model, jax_model=jax_model, target=0.01,
    budget_s=300, eval_period_s=100, step_hint=10, batch_size=32,
)
"""
both = pytest.mark.parametrize("framework", ["jax", "pytorch"])


@pytest.fixture
def misleading(tmp_path):
    (tmp_path / "misleading.py").write_text(MISLEADING)
    return str(tmp_path / "misleading.py")


@both
def test_roles_come_from_the_layers_classes(framework, misleading):
    roles = algoray.load_workload(misleading, framework).parameter_roles
    layers = [(name.replace("/", ".").split(".")[0], role) for name, role in roles.items()]
    assert sorted(layers) == [
        ("bias", "norm"),
        ("embedding", "bias"),
        ("embedding", "hidden"),
        ("first", "bias"),
        ("first", "output"),
        ("frozen", "hidden"),
        ("norm", "embedding"),
    ]


@both
def test_a_baseline_leaves_frozen_weights_as_they_are(framework, misleading, tmp_path):
    options = {"in_process": True, "seed": 0, "out": tmp_path / "out", "quiet": True}
    options |= {"set": {"weight_decay": 5.0}, "step_hint": 6, "keep_checkpoints": 5}
    folder = algoray.run(misleading, framework, "adamw", **options).folder
    first, last = (algoray.load_checkpoint(f"{folder}/checkpoint_{n}").params for n in (1, 6))
    if framework == "jax":
        first, last = by_name(first), by_name(last)
    assert [name[:6] for name in first if np.array_equal(first[name], last[name])] == ["frozen"]


@both
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(facts.name, marks=() if facts.kind == "scored" else pytest.mark.release)
        for facts in all_facts()
        if facts.differences is not None
    ],
)
def test_the_official_runners_view_gives_the_same_roles(name, framework):
    workload = algoray.load_workload(name, framework, size="tiny")
    shapes, types = workload.param_shapes, workload.model_params_types
    if framework == "jax":
        shapes, types = by_name(shapes), by_name(types)
    shapes = {name: shape.shape_tuple for name, shape in shapes.items()}
    found = weight_roles(None, shapes, {name: kind.name for name, kind in types.items()})
    assert found == workload.parameter_roles
    assert {"output", "embedding"} & set(found.values()) and "hidden" in found.values()
