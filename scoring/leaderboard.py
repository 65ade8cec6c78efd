"""The published version 1.0 times, as trials that can be scored beside a user's."""

import json
import math
from pathlib import Path

from algoray.runner.errors import UsageError
from algoray.scoring.group import Group
from algoray.scoring.records import Trial
from algoray.scoring.versions import TARGETS

FIGURES = Path(__file__).with_name("leaderboard.json")


def add_published(group: Group) -> None:
    """Add the published submissions to a group, with the notes that must go with them."""
    if group.version.name != "1.0":
        raise UsageError(
            f"The shipped leaderboard is of version 1.0, and version {group.version.name} used "
            "other hardware and budgets. Leave out --against, or give --benchmark 1.0."
        )
    published = json.loads(FIGURES.read_text(encoding="utf-8"))
    taken = {trial.submission for trial in group.trials}
    for name, workloads in published["submissions"].items():
        for workload, studies in workloads.items():
            group.trials += [
                Trial(
                    submission=f"{name} (published)" if name in taken else name,
                    study=f"study_{number}",
                    workload=workload,
                    framework="",
                    folder=FIGURES,
                    target=TARGETS[workload],
                    time_s=success[0] if success else math.inf,
                    steps=success[1] if success else math.nan,
                    budget_s=group.version.budget_s(workload, "self"),
                    status="published",
                )
                for number, success in enumerate(studies)
            ]
    group.notes.append(
        f"The published times are from the official runner on {group.version.hardware}. Times "
        "from another runner or other hardware are not strictly comparable with them."
    )
    if group.ruleset != "self":
        group.notes.append(
            "The published times are self-tuning and these runs are external tuning. "
            "The benchmark ranks the two apart, so this ranking is only a guide."
        )
    group.notes.append(f"Published times: {published['credit']}")
