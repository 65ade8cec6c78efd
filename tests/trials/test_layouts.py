import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algoray.runner.errors import UsageError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node, choose_layout, side_by_side

HEAD, A100, PAIR = Node(8), Node(48, 8, "A100"), Node(16, 2, "T4")


@pytest.mark.parametrize(
    ("options", "nodes", "jax", "pytorch"),
    [
        ({}, [HEAD], ((1,), 1), ((1,), 1)),
        ({}, [HEAD, A100], ((1,), 4), ((4,), 1)),
        ({}, [PAIR], ((1,), 2), ((2,), 1)),
        ({}, [PAIR] * 3, ((1, 1), 2), ((2, 2), 1)),
        ({}, [PAIR, PAIR, A100], ((1,), 4), ((4,), 1)),
        ({"nodes": 2, "gpus_per_node": 8}, [A100] * 3, ((1, 1), 8), ((8, 8), 1)),
        ({"nodes": 2}, [A100] * 2, ((1, 1), 2), ((2, 2), 1)),
        ({"accelerator": "t4"}, [A100, PAIR], ((1,), 2), ((2,), 1)),
        ({"workers": 12}, [A100] * 3, ((8, 4), 1), ((8, 4), 1)),
        ({"workers": 4, "nodes": 2, "device": "cpu"}, [A100] * 2, ((2, 2), 1), ((2, 2), 1)),
    ],
)
def test_layouts(options, nodes, jax, pytorch):
    for framework, wanted in {"jax": jax, "pytorch": pytorch}.items():
        layout = choose_layout(Options(framework=framework, **options), nodes)
        assert (layout.per_node, layout.devices_per_worker) == wanted


@pytest.mark.parametrize(
    ("options", "nodes", "complaint"),
    [
        ({"workers": 9}, [HEAD], "9 workers.*only 8 CPUs"),
        ({"nodes": 2, "gpus_per_node": 8}, [HEAD, A100], "16 GPUs.*only 8 GPUs"),
        ({"nodes": 3}, [HEAD, HEAD], "on 3 nodes.*on 2 nodes"),
        ({"device": "gpu"}, [HEAD], "1 GPU.*only 0 GPUs"),
        ({"accelerator": "H100"}, [A100], "its GPUs: A100"),
        ({"workers": 3, "nodes": 2}, [HEAD] * 2, "do not split"),
        ({"workers": 3, "gpus_per_node": 4}, [A100], "do not give 3 workers"),
        ({"devices_per_worker": 2}, [HEAD], "is for JAX"),
    ],
)
def test_what_does_not_fit_is_refused_with_both_numbers(options, nodes, complaint):
    with pytest.raises(UsageError, match=complaint):
        choose_layout(Options(framework="pytorch", **options), nodes)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 12))
def test_a_trial_takes_as_few_nodes_as_it_fits_on(sizes, workers):
    nodes, workers = [Node(8, size) for size in sizes], min(workers, sum(sizes))
    layout = choose_layout(Options(framework="pytorch", workers=workers), nodes)
    largest = sorted(sizes, reverse=True)
    assert layout.workers == workers > sum(largest[: len(layout.per_node) - 1])
    assert 1 <= side_by_side(layout, nodes) <= sum(sizes) // workers


def test_nodes_that_may_come_never_change_a_trial_on_those_that_are_there():
    nodes = [Node(8, 1), *[Node(8, 1, assumed=True)] * 2]
    layout = choose_layout(Options(framework="pytorch"), nodes)
    assert (layout.devices, side_by_side(layout, nodes)) == (1, 3)
