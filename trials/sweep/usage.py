"""The device time that a workload's trials have held, over all commands of their sweep."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.sweep.trial import SweepTrial

FORMAT_VERSION = 1
_FILE = "usage.json"
_WRITE_EVERY_S = 2.0


class DeviceTime:
    """The stored figure runs a moment ahead of the trials, so that a kill forgets nothing."""

    def __init__(self, store: storage.Store, held_s: float, *, withheld: bool = False) -> None:
        """A count that is `withheld` leaves the stored one to the old trials, while they last."""
        self._store, self._withheld = store, withheld
        self.held_s = held_s
        self._stored_s = held_s
        self._written_at = -math.inf

    @classmethod
    def so_far(cls, store: storage.Store, begun: Sequence[SweepTrial]) -> "DeviceTime":
        """Return the time of a sweep's earlier commands, given the trials that they began."""
        if (stored := store.read(_FILE)) is None:
            return cls(store, sum(map(_recorded_s, begun)))  # Earlier releases kept no count.
        path = storage.join(store.location, _FILE)
        try:
            content = json.loads(stored)
            require_version(content["format_version"], FORMAT_VERSION, path)
            return cls(store, float(content["device_s"]))
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{path} is damaged. Restore it, or delete it to count the trials' own times."
            ) from None

    def add(self, devices: float, seconds: float) -> None:
        """Note that so many devices have been held for so long."""
        self.held_s += devices * seconds
        if devices and time.monotonic() - self._written_at >= _WRITE_EVERY_S:
            self._write(self.held_s + devices * _WRITE_EVERY_S)

    def replace_stored(self) -> None:
        """Store this count in the place of an earlier sweep's."""
        self._withheld = False
        self._write(self.held_s)
        self._written_at = -math.inf  # A trial that is running needs the figure ahead of it.

    def close(self) -> None:
        if self._stored_s != self.held_s:
            self._write(self.held_s)

    def _write(self, device_s: float) -> None:
        if self._withheld:
            return
        self._written_at = time.monotonic()
        content = strict_json({"format_version": FORMAT_VERSION, "device_s": device_s})
        # The scheduler must go on steering through an outage, and the next write makes up for it.
        with suppress(OSError), storage.no_retry():
            self._store.write(_FILE, content)
            self._stored_s = device_s


def _recorded_s(trial: SweepTrial) -> float:
    with TrialFolder.opened(trial.plan.folder) as folder:
        record, result = folder.record(), folder.result()
        if result:
            wall_s = result.raw_submission_time_s + result.eval_time_s + result.logging_time_s
        else:
            progress = folder.progress()
            wall_s = progress.raw_submission_s + progress.eval_s + progress.logging_s
    hardware = result.hardware if result else record.hardware if record else {}
    devices = len(hardware.get("devices", ())) or 1
    return wall_s * devices * (trial.plan.config.gpus_per_trial or 1)
