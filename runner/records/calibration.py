"""Calibrations: how a machine's pace compares with the official one, kept with the results."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import pydantic

from algoray.runner.errors import UsageError
from algoray.runner.options.config import Seconds
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json, writing

FORMAT_VERSION = 1
FOLDER = ".calibration"
# The options that change the baseline's pace.
OPTIONS = {
    "gpus_per_trial",
    "size",
    "synthetic",
    "precision",
    "torch_compile",
    "official_faults",
    "loader_workers",
    "loader_placement",
    "micro_batches",
}


class Calibration(pydantic.BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    # The workload with its data, the hardware and the options for which the figure holds.
    setting: dict[str, Any]
    framework: str
    official_step_s: Seconds
    step_s: Seconds
    steps: int
    # The relative spread of the step's time while it was measured. Release 0.2 lacks it, and
    # never checked a calibration.
    noise: float | None = None

    @property
    def scale(self) -> float:
        """The benchmark seconds in a real one."""
        return self.official_step_s / self.step_s

    def holds_for(self, setting: Mapping[str, Any]) -> bool:
        """Say whether it was measured in this setting, as far as its release recorded that."""
        return {"framework": self.framework, **self.setting}.items() <= setting.items()


def _name(setting: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(setting, sort_keys=True).encode()).hexdigest()[:12]
    return f"{setting['workload']}-{digest}.json"


def _read(store: storage.Store, name: str) -> Calibration | None:
    if (stored := store.read(name)) is None:
        return None
    path = storage.join(store.location, name)
    try:
        require_version(json.loads(stored)["format_version"], FORMAT_VERSION, path)
        return Calibration.model_validate_json(stored)
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} is damaged. Restore it, or delete it to calibrate again."
        ) from None


def find(root: str, setting: Mapping[str, Any]) -> Calibration | None:
    """Return the calibration that the results' root holds for this setting."""
    with storage.opened(storage.join(root, FOLDER)) as store:
        if found := _read(store, _name(setting)):
            return found
        names = (name for name in _names(store) if name.startswith(f"{setting['workload']}-"))
        older = (found for name in names if (found := _read(store, name)))
        return next((found for found in older if found.holds_for(setting)), None)


def _names(store: storage.Store) -> list[str]:
    return [name for name in store.names() if re.fullmatch(r"\w.*-[0-9a-f]{12}\.json", name)]


def every(root: str) -> list[Calibration]:
    with storage.opened(storage.join(root, FOLDER)) as store:
        return [found for name in _names(store) if (found := _read(store, name))]


def keep(root: str, calibration: Calibration) -> None:
    """Store the calibration in the place of any earlier one for its setting."""
    with storage.opened(storage.join(root, FOLDER)) as store, writing(store.location):
        store.path.mkdir(parents=True, exist_ok=True)
        store.write(_name(calibration.setting), strict_json(calibration.model_dump()))
