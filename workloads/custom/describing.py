"""From a user's definition to the facts that every workload has."""

from algoray.runner.facts import Examples, Facts, Target
from algoray.runner.spec import LossType
from algoray.workloads.common.metrics import Means
from algoray.workloads.custom.data import CustomData
from algoray.workloads.custom.definition import LOSS_TYPES
from algoray.workloads.custom.loading import Origin


def facts_of(origin: Origin) -> Facts[Origin]:
    """Return the facts; the splits' sizes are unknown until the data is opened."""
    own = origin.definition
    rises = (
        own.target_metric == "accuracy" if own.higher_is_better is None else own.higher_is_better
    )
    return Facts(
        name=own.name,
        summary=f"from {origin.place}",
        kind="development",
        target=Target(own.target_metric, float(own.target), None, rises),
        budget_s=own.budget_s,
        eval_period_s=own.eval_period_s,
        step_hint=own.step_hint,
        batch_size=own.batch_size,
        eval_batch_size=4 * own.batch_size,
        examples=Examples(0, 0, 0, 0),
        loss_type=LossType.MEAN_SQUARED_ERROR if callable(own.loss) else LOSS_TYPES[own.loss],
        dataset=CustomData(origin),
        metric=Means(),
        model=origin,
        shrink=lambda facts: facts,
    )
