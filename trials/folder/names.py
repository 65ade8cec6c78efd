"""The names in a trial's folder, which tell its files from those that others put there."""

import re
from collections.abc import Collection

from algoray.runner.records.history import HISTORY
from algoray.runner.records.result import RESULT
from algoray.runner.system.storage import Store

CONFIG = "config.json"
TRACES = "traces"
# What a submission wrote on a node that does not share its project's folder.
OUTPUTS = "submission_files"

_RECORD = re.compile(
    r"(config|result|hparams|flags_\d+|meta_data_\d+)\.json|(eval_)?measurements\.csv|"
    r"checkpoint_\d+|sweep\.json"
)
# These are ours too, but say nothing of whether a trial has run here.
_COMPANION = re.compile(
    rf"(submission|workload)_code(\.json|\.zip)?|{OUTPUTS}|{HISTORY}|{TRACES}|wandb|"
    r"events\.out\.tfevents\.\d+\..*|(eval_)?measurements\.csv\.\d+\.bak"
)
_LOG = re.compile(r"(ray|worker_\d+)\.log|\.status\.json|\.probe\..*")


def has_records(store: Store) -> bool:
    return any(map(_RECORD.fullmatch, store.names()))


def remove_records(store: Store, *, logs: bool = False, keep: Collection[str] = ()) -> None:
    """Remove what a trial wrote, and nothing that others have put in its folder."""
    patterns = [_RECORD, _COMPANION, _LOG] if logs else [_RECORD, _COMPANION]
    ours = [name for name in store.names() if any(p.fullmatch(name) for p in patterns)]
    # These two go first, so that what a kill leaves is neither a result nor resumed.
    for name in sorted(ours, key=lambda name: (name != RESULT, name != CONFIG)):
        if name not in keep:
            store.remove(name)
