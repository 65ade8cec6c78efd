"""An optimizer, as `--optimizer` names it, in the place of a submission."""

from algoray.algorithms.optimizer import Reference
from algoray.algorithms.optimizer_source import read_source
from algoray.compat.code.bundle import Bundle
from algoray.compat.code.traits import Traits
from algoray.trials.plan import SubmissionSource


def read_optimizer(reference: Reference, stored: Bundle | None = None) -> SubmissionSource:
    source = read_source(reference, stored)
    traits = Traits(
        frameworks=(source.framework,) if source.framework else ("jax", "pytorch"),
        pmap=False,
        old=False,
        may_shard=True,
        unclear=source.framework is None,
    )
    return SubmissionSource(source.name, source.bundle, traits, reference.attribute)
