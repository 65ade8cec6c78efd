"""An optimizer, as `--optimizer` names it, in the place of a submission."""

from algoray.algorithms.optimizer import Reference
from algoray.algorithms.optimizer_source import read_source
from algoray.compat.traits import Traits
from algoray.trials.messages import Entry


def optimizer_entry(reference: Reference) -> Entry:
    source = read_source(reference)
    traits = Traits(
        frameworks=(source.framework,) if source.framework else ("jax", "pytorch"),
        pmap=False,
        old=False,
        may_shard=True,
        unclear=source.framework is None,
    )
    return Entry(source.name, source.bundle, traits, reference.attribute)
