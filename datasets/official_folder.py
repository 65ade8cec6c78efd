"""Using a folder of the official runner's data, which may be shared and read-only."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from algoray.datasets.cache import cache_folder
from algoray.runner.errors import UsageError
from algoray.runner.options.config import default_data_dir
from algoray.runner.system.files import require_writable


def place_for_caches(official: Path, corpora: Sequence[str]) -> Path:
    """Return the folder itself if it can be written, else one of the user's that stands for it."""
    with suppress(UsageError):
        require_writable(official, "--data_dir")
        return official
    digest = hashlib.sha256(os.fsencode(official)).hexdigest()[:12]
    own = Path(default_data_dir()).absolute() / f"for-{official.name}-{digest}"
    require_writable(own, "ALGORAY_DATA_DIR")
    for corpus in corpora:
        if (theirs := cache_folder(official, corpus)).exists():
            with suppress(FileExistsError):
                cache_folder(own, corpus).symlink_to(theirs)
    return own
