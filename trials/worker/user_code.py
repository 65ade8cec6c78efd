"""The user's project in a worker: its stored copy, its log, and the files that it writes."""

import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from algoray.compat.code import logs
from algoray.compat.code.bundle import LIMIT_BYTES
from algoray.compat.code.project import Project
from algoray.runner.errors import AlgorayError
from algoray.runner.system import storage
from algoray.runner.system.files import writing
from algoray.trials.folder import code_copy
from algoray.trials.folder.names import OUTPUTS
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.messages import Start
from algoray.trials.plan import Plan
from algoray.trials.worker.context import WorkerContext


class UserCode:
    """Does nothing for a built-in algorithm. Every rank makes the same calls."""

    def __init__(
        self,
        plan: Plan,
        start: Start,
        context: WorkerContext,
        folder: TrialFolder,
        stack: ExitStack,
    ) -> None:
        store = folder.store
        self._plan, self._context, self._folder, self._store = plan, context, folder, store
        self._lines: list[str] = []
        self._stored: tuple[set[Path], set[Path]] | None = None
        self._begun = False
        self.project: Project | None = None
        if (bundle := plan.submission.bundle) is None:
            return
        if start.continues and (manifest := code_copy.manifest_of(store)):
            bundle = code_copy.restored(store, manifest, bundle)
        for path in bundle.left_out:
            context.warn(
                f"{path} is not copied or hashed: the limit is {LIMIT_BYTES >> 20} MiB in all. "
                "It is read where it lies, which every node must be able to reach."
            )
        node = context.rank_info.node_rank
        self._outputs = f"{OUTPUTS}/node_{node}" if node else OUTPUTS
        # The worker's temporary folder belongs to this attempt on this node.
        self.project = Project(bundle, Path(tempfile.gettempdir()), context.warn)
        if start.continues:
            self._put_back(self.project)
        context.peers.barrier()  # Nobody imports before the files are in place.
        stack.callback(self._finish)
        stack.enter_context(logs.shown(self.project.is_theirs, self._say))

    def _say(self, text: str, is_theirs: bool) -> None:
        if self._context.own_process:
            # Both lead to the worker's log, and the first also to the console.
            (sys.stdout if is_theirs else sys.stderr).write(text)
        else:
            sys.stderr.write(text)
            self._lines.append(text)

    def _put_back(self, project: Project) -> None:
        """Let a submission go on with the files that it wrote in a folder that is gone."""
        if project.apart and self._context.rank_info.local_rank == 0:
            self._store.pull(self._outputs)
            if (folder := self._store.path / self._outputs).is_dir():
                others = shutil.ignore_patterns("node_[0-9]*")
                shutil.copytree(folder, project.bundle.root, ignore=others, dirs_exist_ok=True)
                project.outputs()

    def as_run(self) -> Plan:
        """Return the plan with all code that has run so far."""
        if self.project is None:
            return self._plan
        return replace(
            self._plan, submission=replace(self._plan.submission, bundle=self.project.as_run())
        )

    def save(self) -> None:
        """Bring the trial's folder up to date; call this off the clock."""
        if self.project is None:
            return
        self._begun = True
        bundle = self.project.as_run()
        if self._context.peers.leads and self._stored != (now := ({*bundle.code}, {*bundle.data})):
            code_copy.save(self._store, bundle)
            self._stored = now
        self._send(self.project)

    def _send(self, project: Project) -> None:
        store = self._store
        with writing(store.location):
            if self._lines:
                if not (path := store.path / "worker_0.log").exists():
                    store.pull(path.name)  # A bucket may hold an earlier attempt's lines.
                with path.open("a", errors="replace") as log:
                    log.writelines(self._lines)
                self._lines.clear()
            outputs = project.outputs() if self._begun else {}
            for name, path in outputs.items() if self._context.rank_info.local_rank == 0 else ():
                copy = store.path / self._outputs / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    shutil.copyfile(path, copy)
                    store.push(f"{self._outputs}/{name}")

    def _finish(self) -> None:
        # After a crash too, but not in place of its error, nor over another attempt's files.
        with suppress(OSError, AlgorayError), storage.no_retry():
            if self.project and self._folder.is_held():
                self._send(self.project)
