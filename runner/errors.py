"""The errors that users see as a message rather than as our traceback."""

import difflib
import importlib.util
from collections.abc import Iterable, Mapping


class AlgorayError(Exception):
    """Anything that algoray explains in its own words."""


class UsageError(AlgorayError):
    """Bad input; the message names the value, the cause and the way out."""


class NewerFormatError(UsageError):
    """A later release wrote the file, so it must not be taken for damaged."""


class NotPreparedError(UsageError):
    """A corpus has no cache in the data folder."""

    def __init__(self, message: str, corpus: str = "") -> None:
        super().__init__(message)
        self.corpus = corpus


class StorageError(AlgorayError):
    """Results or checkpoints could not be written or read."""


class CheckpointWriteError(StorageError):
    """A checkpoint could not be written, and parts of it may be left."""

    def __init__(self, message: str, checkpoint: str = "") -> None:
        super().__init__(message)
        self.checkpoint = checkpoint


class TrialError(AlgorayError):
    """A trial crashed; the message holds the traceback of the code at fault."""


class WorkerLostError(AlgorayError):
    """A worker went away through no fault of the submission, so a restart may succeed."""


class HungError(WorkerLostError):
    """A trial made no progress within the limit of its phase."""


class EditedFileError(WorkerLostError):
    """A file that the user's code reads is not as it was, so the workers must run in a copy."""


class SuspendedError(AlgorayError):
    """A trial was asked to stop early, and can be resumed."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Return the error for a name that is not among the known ones.

    >>> print(unknown("workload", "mnsit", ["mnist", "digits"]))
    Unknown workload 'mnsit'. Did you mean 'mnist'? Choose from: digits, mnist.
    """
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def require_modules(needs: Mapping[str, str], user: str) -> None:
    """Refuse to go on without these modules, each given with the extra that installs it."""
    for module, extra in needs.items():
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"{user} needs the package {module!r}, which is not installed. Install algoray's "
                f"[{extra}] extra: in a checkout, pip install '.[{extra}]'"
            )
