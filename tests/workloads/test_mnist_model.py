import pytest

from tests.workloads.parity import FRAMEWORKS, check_parity


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_mnist_is_the_official_model(framework):
    check_parity("mnist", framework)
