"""`algoray check`: a few steps, an evaluation and a resume, on a tiny workload."""

import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from algoray.compat.code.portability import obstacles
from algoray.compat.official_workloads import official_names_of_workloads
from algoray.runner.errors import AlgorayError, UsageError, require_modules
from algoray.runner.records.result import RESULT, Result
from algoray.trials.driver.console import Quiet
from algoray.trials.in_process import InProcess
from algoray.trials.plan import Plan
from algoray.trials.run import run_trial

# With no period to speak of, only the first step and the last are evaluated.
SETTINGS = {
    "size": "tiny",
    "synthetic": True,
    "in_process": True,
    "max_steps": 3,
    "stop_at_target": False,
    "budget": 86_400,
    "eval_period": 86_400,
    "loader_workers": 0,
    "max_restarts": 0,
}


@dataclass(frozen=True)
class Verdict:
    workload: str
    status: Literal["ok", "failed", "skipped"]
    seconds: float = 0.0
    loss: float | None = None
    note: str = ""
    error: str | None = None


def keep_quiet() -> None:
    """Start a checking process; what it prints would break up the table."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


def _run(plan: Plan) -> Result:
    return run_trial(plan, lambda *_: nullcontext(InProcess()), Quiet())


def check_workload(plan: Plan, run: Callable[[Plan], Result] = _run) -> Verdict:
    workload, start, stage = plan.config.workload, time.monotonic(), "training"
    try:
        require_modules(plan.facts.needs, "It")
    except UsageError as error:
        return Verdict(workload, "skipped", note=str(error))
    try:
        unbroken = run(plan)
        trial, stage = Path(plan.folder), "after a resume"
        (trial / RESULT).unlink()
        if unbroken.steps > 1:
            shutil.rmtree(trial / f"checkpoint_{unbroken.steps}")
        resumed = run(plan.changed(resume=True))
    except AlgorayError as error:
        note = f"{stage}: {str(error).splitlines()[-1][:120]}"
        return Verdict(workload, "failed", time.monotonic() - start, note=note, error=str(error))
    losses = (v for k, v in unbroken.metrics.items() if k.startswith("val") and k.endswith("loss"))
    # Three steps say nothing about the loaders' pace.
    notes = [text for text in unbroken.warnings if "--loader-workers" not in text]
    if unbroken.status == "diverged":
        notes.insert(0, "The loss became NaN.")
    elif (
        resumed.weights_digest != unbroken.weights_digest
        and unbroken.hardware["devices"][0] == "cpu"
    ):
        notes.insert(0, "A resume gives other weights: keep all state in optimizer_state.")
    loss = next(losses, math.nan)
    return Verdict(workload, "ok", time.monotonic() - start, loss, " ".join(notes))


def check_official(plan: Plan, verdicts: Sequence[Verdict]) -> Verdict:
    """Say what would not run under the official runner, given how the workloads have fared."""
    if plan.submission.bundle is None:
        found = [
            f"{plan.submission.name} is built into algoray. `algoray new` writes a submission."
        ]
    else:
        found = list(dict.fromkeys(obstacles(plan.submission.bundle, plan.submission.traits)))
    # The official runner has no default batch size. No published submission knows `cifar`.
    official = set(official_names_of_workloads()) - {"cifar"}
    unsized = (v.workload for v in verdicts if "get_batch_size does not know" in v.note)
    if names := [name for name in unsized if name in official]:
        found.append(f"get_batch_size does not know {', '.join(names)}.")
    if not found:
        return Verdict("official runner", "ok")
    return Verdict("official runner", "failed", note=" ".join(found), error="\n".join(found))
