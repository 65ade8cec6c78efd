"""From hyperparameters to an optimizer's arguments."""

import types

import pytest

from algoray.algorithms.step.arguments import OptimizerCall, merged_point
from algoray.algorithms.step.refusal import RefusalError
from algoray.runner.options.config import RunConfig, build_config
from algoray.runner.options.hyperparameters import watched


def torch_like(params, lr=0.3, betas=(0.8, 0.7), eps=0.0): ...


def optax_like(learning_rate, b1=0.9, b2=0.99, **more): ...


def keywords(make, **point):
    call = OptimizerCall(make, merged_point({}, point), takes_parameters=make is not optax_like)
    return call.keywords(call.peak, "the roles", "the names", 50)


def test_the_rate_and_the_betas_go_under_either_librarys_names():
    assert keywords(torch_like, beta2=0.5, eps=1.0, grad_clip=2.0) == {
        "lr": 0.3,
        "betas": (0.8, 0.5),
        "eps": 1.0,
    }
    assert keywords(torch_like, betas=[0.1, 0.2], learning_rate=1) == {"lr": 1, "betas": (0.1, 0.2)}
    found = keywords(optax_like, one_minus_beta1=0.25, beta2=0.5, lr=0.1, eps=1.0)
    assert found == {"learning_rate": 0.1, "b1": 0.75, "b2": 0.5, "eps": 1.0}
    assert keywords(optax_like, betas=[0.1, 0.2]) == {"learning_rate": 1e-3, "b1": 0.1, "b2": 0.2}


def test_a_given_name_replaces_a_default_of_its_other_name():
    defaults = {"learning_rate": 1.0, "one_minus_beta1": 0.1, "beta2": 0.9}
    found = merged_point(defaults, types.SimpleNamespace(lr=2.0, beta1=0.5))
    assert found == {"learning_rate": 2.0, "beta1": 0.5, "beta2": 0.9}
    given = {"workload": "digits", "hparams": {"learning_rate": 1.0}, "set": ["lr=2"]}
    assert build_config(RunConfig, given).hparams == {"learning_rate": 2}
    point, unread = watched({"lr": 0.5})
    assert (point.learning_rate, point._fields, unread) == (0.5, ("lr",), set())


def test_a_function_gets_what_it_asks_for():
    def asking(params, roles, total_steps, names=None, lr=1.0): ...
    def not_asking(params, lr=1.0, total_steps=0): ...

    wanted = {"roles": "the roles", "names": "the names", "total_steps": 50, "lr": 1.0}
    assert (keywords(asking), keywords(not_asking)) == (wanted, {"lr": 1.0})


def test_a_subclass_that_passes_its_arguments_on_keeps_its_parents_rate():
    class Parent:
        def __init__(self, params, lr=0.7, betas=(0.1, 0.2)): ...

    class Child(Parent):
        def __init__(self, *args, pull=0, **kwargs): ...

    assert keywords(Child, beta2=0.3) == {"betas": (0.1, 0.3)}


def test_a_name_that_nothing_takes_is_refused_with_the_nearest():
    with pytest.raises(RefusalError, match=r"hyperparameter warmup_facter\. Did you mean warmup_f"):
        keywords(torch_like, warmup_facter=0.1)
