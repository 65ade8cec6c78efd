"""What a plan must meet, checked by the driver where it can be and again by the workers."""

import math

from algoray.runner.errors import UsageError
from algoray.trials.plan import Plan


def cannot_shard(plan: Plan) -> UsageError:
    shard = plan.config.shard
    return UsageError(
        f"{plan.submission.name} does not support --shard {shard}: a submission opts in by listing "
        f"{shard!r} in SHARD_MODES and using algoray.sharding (docs/frameworks.md), without pmap. "
        "Use --shard none."
    )


def check_batch(batch_size: int, devices: int, what: str = "batch size") -> None:
    """Refuse a global batch that the devices cannot share equally."""
    if batch_size % devices:
        flag = what.replace("evaluation", "eval").replace(" ", "-")
        raise UsageError(
            f"The {what} {batch_size} does not divide over {devices} devices. Use "
            f"{math.gcd(batch_size, devices)} (--workers, --devices-per-worker), or "
            f"--{flag} {devices * math.ceil(batch_size / devices)}."
        )
