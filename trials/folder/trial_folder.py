"""The one owner of a trial's files: their names, the lock, fencing, syncing and the result."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from algoray.runner.checkpoint import checkpoints
from algoray.runner.errors import UsageError, WorkerLostError
from algoray.runner.progress import Ending, Progress, Row
from algoray.runner.records.measurements import EVALUATIONS
from algoray.runner.records.result import RESULT, Result
from algoray.runner.system import storage
from algoray.runner.system.files import strict_json, writing
from algoray.trials import outcome
from algoray.trials.folder import lock, names
from algoray.trials.folder.code_copy import CodeCopy
from algoray.trials.folder.records import StartRecord, parse_evaluations
from algoray.trials.messages import Start
from algoray.trials.plan import Plan

# A bucket cannot append, so a file over this size is sent again only now and then.
_SMALL_BYTES = 1 << 17
_SYNC_EVERY_S = 30.0


class TrialFolder:
    """A trial's folder on a disk or in a bucket. Only the attempt that holds it may write."""

    def __init__(self, store: storage.Store, attempt: str = "") -> None:
        self.store = store
        self.location = store.location
        self.attempt = attempt
        # Each file's size when it was last sent to the bucket, and that time.
        self._sent: dict[str, tuple[int, float]] = {}

    @staticmethod
    @contextmanager
    def opened(location: str, attempt: str = "") -> Iterator["TrialFolder"]:
        """Yield the folder to read it, or for a worker to write on behalf of its attempt."""
        with storage.opened(location, known=bool(attempt)) as store:
            yield TrialFolder(store, attempt)

    @staticmethod
    @contextmanager
    def locked(location: str) -> Iterator["LockedFolder"]:
        """Yield the folder, held against other commands."""
        with lock.locked(location) as held:
            yield LockedFolder(held)

    def has_records(self) -> bool:
        return names.has_records(self.store)

    def record(self) -> StartRecord | None:
        """Return what the newest attempt recorded at its start, if there was one."""
        stored = self.store.read(names.CONFIG)
        return None if stored is None else StartRecord.parse(stored, self._where(names.CONFIG))

    def result(self) -> Result | None:
        stored = self.store.read(RESULT)
        return None if stored is None else Result.parse(stored, self._where(RESULT))

    def final_result(self, plan: Plan) -> Result | None:
        """Return the stored result if it is the plan's outcome, so that nothing is left to run."""
        result = self.result()
        if result is None or result.status == "failed":
            return None
        has_more_steps = result.ended_by == "max_steps" and result.steps != plan.schedule.max_steps
        return None if has_more_steps else result

    def evaluations(self, *, whole_lines: bool = False) -> list[Row]:
        """Return the rows that the trial has written; none, if their file cannot be read."""
        return parse_evaluations(self.store.read(EVALUATIONS) or b"", whole_lines=whole_lines)

    def checkpoints(self) -> list[str]:
        """Return the checkpoints that count, newest first."""
        return checkpoints.finished(self.store)

    def progress(self) -> Progress:
        """Return how far the trial had got at its newest readable checkpoint."""
        return checkpoints.saved_progress(self.store)

    def lost_state(self, plan: Plan) -> list[str]:
        """Name the state that the newest checkpoint lacks, if there is training left to do."""
        lost = checkpoints.lost_state(self.store)
        return lost if lost and not plan.schedule.is_over(self.progress()) else []

    def resume_record(self, plan: Plan) -> StartRecord | None:
        """Return the record of the earlier attempts that the plan carries on from, if any."""
        if plan.config.resume:
            return self.record()
        with suppress(UsageError):  # What is to be replaced need not be readable.
            if (record := self.record()) and record.job == plan.job:
                return record
        return None

    def start_for(self, plan: Plan) -> Start:
        """Decide what the plan's next attempt is. The driver asks, and tells the workers."""
        if (record := self.resume_record(plan)) is None:
            return Start("replace" if self.has_records() else "fresh")
        return Start("restart" if self.lost_state(plan) else "resume", record.attempts)

    def is_held(self) -> bool:
        return lock.holds(self.store, self.attempt)

    def fence(self) -> None:
        """Stop a worker that has been given up for lost from writing over its successor."""
        if not self.is_held():
            raise WorkerLostError(f"Another attempt has taken over {self.location}.")

    def begin(self, plan: Plan, start: Start, **seen: Any) -> None:
        """Record an attempt; only now does `--overwrite` remove anything.

        `seen` has the fields of the result that the workers know from the start.
        """
        store = self.store
        self.fence()
        with writing(self.location):
            if start.continues:
                store.remove(RESULT)
            else:
                # The first steps may have been traced already.
                names.remove_records(store, keep=[names.TRACES] if plan.config.profile else [])
            for role, bundle in plan.bundles.items():
                if not CodeCopy(store, role).manifest():
                    CodeCopy(store, role).save(bundle)
            record = StartRecord.of(plan, attempts=start.earlier_attempts + 1, **seen)
            store.write(names.CONFIG, record.to_json())
            if plan.config.hparams is not None:
                store.write("hparams.json", strict_json(plan.config.hparams))
            for stem, content in plan.companions.items():
                store.write(f"{stem}_{start.earlier_attempts}.json", strict_json(content))

    def sync(self, *, last: bool = False) -> None:
        """Send a bucket the files that have grown; large ones only now and then."""
        if not self.store.remote:
            return
        for path in self.store.path.iterdir():
            if not path.is_file():
                continue
            size, now = path.stat().st_size, time.monotonic()
            sent_size, sent_at = self._sent.get(path.name, (-1, -_SYNC_EVERY_S))
            is_due = last or size < _SMALL_BYTES or now - sent_at >= _SYNC_EVERY_S
            if size != sent_size and is_due:
                with writing(self.location):
                    self.store.push(path.name)
                self._sent[path.name] = size, now

    def finish(self, plan: Plan, progress: Progress, **more: Any) -> Result:
        """Write the result, which nothing else does; `more` has its further fields."""
        result = outcome.result_of(plan, progress, **more)
        self.fence()
        with writing(self._where(RESULT)):
            self.store.push(names.TRACES)
            self.store.write(RESULT, result.to_json())
        return result

    def _where(self, name: str) -> str:
        return storage.join(self.location, name)


class LockedFolder(TrialFolder):
    """The folder as the command that holds its lock sees it."""

    def __init__(self, held: lock.FolderLock) -> None:
        super().__init__(held.store, held.attempt)
        self._lock = held

    def new_attempt(self) -> str:
        """Take the right to write from the workers so far, and return the next attempt's name."""
        self.attempt = self._lock.renew(new_attempt=True)
        return self.attempt

    def record_ending(self, plan: Plan, ending: Ending | None, **more: Any) -> Result:
        """Finish a trial that no worker has finished, from its newest checkpoint."""
        if record := self.resume_record(plan):
            plan = record.continued_by(plan)
            more = record.seen() | more
        else:
            self.begin(plan, Start("replace"))
        progress = self.progress()
        # A sweep may take a pruned trial up again, from its checkpoint.
        is_final = ending in (None, "scheduler")
        written = self.evaluations(whole_lines=True) if is_final else []
        if len(written) > len(progress.evaluations):
            progress.advance_to(written)  # A hit counts, also if no checkpoint followed it.
        progress.ending = ending
        progress.preemptions = record.attempts - 1 if record else 0
        return self.finish(plan, progress, **more)

    def discard_unfinished(self, checkpoint: str) -> None:
        """Remove what a failed write has left, so that a full disk has room for the result."""
        self._lock.renew()
        if checkpoint not in self.checkpoints():
            self.store.remove(checkpoint)

    def reopen(self) -> None:
        """Withdraw the result of a pruned trial that is wanted after all."""
        with writing(self.location):
            self.store.remove(RESULT)


def remove_trial(location: str) -> None:
    """Remove a trial's records, and its folder unless others have put files there."""
    with TrialFolder.locked(location) as folder, writing(location):
        names.remove_records(folder.store, logs=True)
    with storage.opened(location) as store, suppress(OSError):
        if not store.remote:
            store.path.rmdir()
        elif not store.names():
            store.remove("")


def trial_folders(location: str) -> list[str]:
    """Return the trials in a workload's folder."""
    with storage.opened(location) as store:
        return [storage.join(location, name) for name in _trial_names(store)]


def _trial_names(store: storage.Store) -> list[str]:
    return [name for name in store.names() if re.fullmatch(r"trial_\d+", name)]


@contextmanager
def next_free_number(location: str) -> Iterator[int]:
    """Yield the number after the highest in a workload's folder; on a disk, it is reserved."""
    with storage.opened(location) as store:
        used = [int(name.removeprefix("trial_")) for name in _trial_names(store)]
        for number in itertools.count(max(used, default=0) + 1):
            try:
                (store.path / f"trial_{number}").mkdir(parents=True)
            except FileExistsError:
                continue
            except (PermissionError, FileNotFoundError, NotADirectoryError):
                pass  # Taking the lock will say what is wrong.
            break
        try:
            yield number
        finally:
            with suppress(OSError):
                (store.path / f"trial_{number}").rmdir()
