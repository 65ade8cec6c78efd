"""A seed means the same first weights and batches whatever the ruleset."""

import pytest

from tests.launch import steps, train
from tests.submitting import FRAMEWORKS, submission


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_ruleset_changes_no_weights(framework, tmp_path):
    options = {"submission": submission(tmp_path, framework), "size": "tiny", **steps(2)}
    plain = train("digits", framework, tmp_path / "plain", **options)
    tuned = train("digits", framework, tmp_path / "tuned", set=["unused=1"], **options)
    assert (plain.config["ruleset"], tuned.config["ruleset"]) == ("self", "external")
    assert plain.weights_digest == tuned.weights_digest
