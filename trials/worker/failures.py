"""Turning whatever a worker raised into the one message that its user needs."""

import os
import re
import traceback

from algoray.runner.checkpoint.snapshot import SUBMISSION_PACKAGE
from algoray.runner.errors import AlgorayError, TrialError, UsageError, WorkerLostError

# A dead peer shows as a plain RuntimeError or ValueError, so only the text tells it from a bug.
_CUT_OFF = re.compile(
    r"(gloo|nccl|coordination service|tcpstore|c10d).*"
    r"(connection|closed by peer|broken pipe|timed out|timeout|remote process|unavailable|abort)"
    r"|(connection (closed|reset)|unavailable|broken pipe).*(gloo|nccl|coordination)",
    re.IGNORECASE | re.DOTALL,
)
_OUT_OF_MEMORY = re.compile(r"out of memory|RESOURCE_EXHAUSTED|can't allocate memory", re.I)
OUT_OF_MEMORY = (
    "The trial ran out of memory. Use --micro-batches auto or a larger count, more devices, a "
    "smaller --batch-size or --eval-batch-size, --shard optimizer or full, or fewer "
    "--loader-workers."
)


def explain(error: BaseException) -> AlgorayError:
    if isinstance(error, AlgorayError):
        return error
    if getattr(error, "is_refusal", False):
        return UsageError(str(error))  # From the one step, or from a copy of it.
    if isinstance(error, RuntimeError | ValueError) and _CUT_OFF.search(str(error)):
        traceback.print_exception(error)  # For the worker's log.
        return WorkerLostError("A worker died or was cut off during a collective.")
    text = _traceback(error)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return TrialError(f"{text}\n{OUT_OF_MEMORY}")
    return TrialError(text)


def _traceback(error: BaseException) -> str:
    """Return the traceback from the submission's first frame on; without one, all of it."""
    start = error.__traceback__
    while start and not start.tb_frame.f_globals.get("__name__", "").startswith(SUBMISSION_PACKAGE):
        start = start.tb_next
    shown = traceback.TracebackException(type(error), error, start or error.__traceback__)
    if start:
        importing = f"{os.sep}code{os.sep}importing.py"
        shown.stack[:] = [
            frame
            for frame in shown.stack
            if not frame.filename.endswith(importing) and "importlib" not in frame.filename
        ]
    if "JaxStackTraceBeforeTransformation" in repr(
        error.__cause__
    ) or "SimplifiedTraceback" in repr(error.__cause__):
        shown.__cause__ = None
    return "".join(shown.format()).rstrip()
