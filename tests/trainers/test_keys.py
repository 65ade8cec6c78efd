import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algoray.trainers.jax_keys import JaxKeys
from algoray.trainers.numpy_keys import NumpyKeys, PRNGKey, fold_in, split


@pytest.mark.parametrize(
    ("keys", "published"),
    [
        (
            lambda: JaxKeys(7, "external", pmap=False),
            [
                [533473832, 2443621858],
                [3268250483, 2289441561],
                [545285538, 943794323],
                [3867807221, 3430449508],
            ],
        ),
        (
            lambda: NumpyKeys(7, "external"),
            [
                [1325645463, 1860839062],
                [1346643128, 340836259],
                [1511461319, 1550771570],
                [122747937, 1425209335],
            ],
        ),
    ],
)
def test_keys_are_the_official_ones_to_the_digit(keys, published):
    made = keys()
    found = [made.optimizer_init, *made.for_step(0), made.for_step(1)[1]]
    assert [np.asarray(key).tolist() for key in found] == published


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 300_000))
def test_keys_follow_the_official_derivation_at_any_seed_and_step(seed, step):
    for keys, (key_of, split_in, fold) in (
        (JaxKeys(seed, "self", False), (jax.random.PRNGKey, jax.random.split, jax.random.fold_in)),
        (NumpyKeys(seed, "self"), (PRNGKey, split, fold_in)),
    ):
        _, optimizer, model, loop = split_in(key_of(seed), 4)
        wanted = [optimizer, model, *split_in(fold(loop, step), 4)[:3]]
        found = [keys.optimizer_init, keys.model_init, *keys.for_step(step), keys.for_prepare(step)]
        np.testing.assert_array_equal(found, wanted)
        assert all(key.dtype == np.uint32 for key in found)
