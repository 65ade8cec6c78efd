"""The user's code in a worker: its stored copy, its log, and the files that it writes."""

import functools
import operator
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from algoray.compat.code import logs, working_folder
from algoray.compat.code.bundle import Bundle
from algoray.compat.code.outputs import Outputs
from algoray.compat.code.project import Project, runs_in_place
from algoray.runner.errors import AlgorayError
from algoray.runner.options.config import cache_home
from algoray.runner.system import storage
from algoray.runner.system.files import writing
from algoray.trials.folder.code_copy import CodeCopy
from algoray.trials.folder.names import OUTPUTS
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.plan import Plan, Role
from algoray.trials.worker.context import WorkerContext


class UserCode:
    """Does nothing for a built-in algorithm and workload. Every rank makes the same calls."""

    def __init__(
        self,
        plan: Plan,
        continues: bool,
        context: WorkerContext,
        folder: TrialFolder,
        stack: ExitStack,
    ) -> None:
        self._plan, self._context, self._folder = plan, context, folder
        self._lines: list[str] = []
        self._saved: dict[Role, Bundle] = {}
        self._bundles = plan.bundles
        self._projects = _projects(plan, context)
        self._outputs: Outputs | None = None
        node = context.rank_info.node_rank
        self._outputs_name = f"{OUTPUTS}/node_{node}" if node else OUTPUTS
        if not self._projects:
            return
        main = next(iter(self._projects.values()))
        if context.rank_info.local_rank == 0:
            self._outputs = Outputs(main, context.warn)
            if continues and self._outputs.apart:
                self._put_back(main, self._outputs)
        context.peers.barrier()  # Nobody imports before the files are in place.
        stack.callback(self._finish)
        stack.enter_context(logs.shown(self._is_theirs, self._say))
        if plan.origin and (project := self._projects.get("workload")):
            stack.enter_context(plan.origin.run_in(project))

    @property
    def project(self) -> Project | None:
        """That of the submission or the optimizer."""
        return self._projects.get("submission")

    def _is_theirs(self, file: str) -> bool:
        return any(project.is_theirs(file) for project in self._projects.values())

    def _say(self, text: str, is_theirs: bool) -> None:
        if self._context.own_process:
            # Both lead to the worker's log, and the first also to the console.
            (sys.stdout if is_theirs else sys.stderr).write(text)
        else:
            sys.stderr.write(text)
            self._lines.append(text)

    def _put_back(self, project: Project, outputs: Outputs) -> None:
        """Let the code go on with the files that it wrote in a folder that is gone."""
        store, root = self._folder.store, project.here(project.bundle.root)
        store.pull(self._outputs_name)
        if (folder := store.path / self._outputs_name).is_dir():
            others = shutil.ignore_patterns("node_[0-9]*")
            shutil.copytree(folder, root, ignore=others, copy_function=_put, dirs_exist_ok=True)
            outputs.take_new()

    def as_run(self) -> Plan:
        """Return the plan with all that the code had used when stock was last taken."""
        return self._plan.with_bundles(self._bundles)

    def take_stock(self) -> None:
        """Learn what the code has used on any rank."""
        peers = self._context.peers
        for role, project in self._projects.items():
            bundle = self._bundles[role]
            used = functools.reduce(operator.or_, peers.gather(project.take_news()), bundle.used)
            if used != bundle.used:
                self._bundles[role] = replace(bundle, used=used)

    def save(self) -> None:
        """Bring the trial's folder up to date; call this off the clock."""
        self.take_stock()
        for role, bundle in self._bundles.items():
            if self._context.peers.leads and bundle is not self._saved.get(role):
                CodeCopy(self._folder.store, role).save(bundle)
            self._saved[role] = bundle
        self._send()

    def _send(self) -> None:
        store = self._folder.store
        with writing(store.location):
            if self._lines:
                if not (path := store.path / "worker_0.log").exists():
                    store.pull(path.name)  # A bucket may hold an earlier attempt's lines.
                with path.open("a", errors="replace") as log:
                    log.writelines(self._lines)
                self._lines.clear()
            if not (self._outputs and self._saved):
                return  # Until its first save, the folder may hold what the trial is to replace.
            for name, path in self._outputs.take_new().items():
                copy = store.path / self._outputs_name / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    shutil.copyfile(path, copy)
                    store.push(f"{self._outputs_name}/{name}")

    def _finish(self) -> None:
        # After a crash too, but not in place of its error, nor over another attempt's files.
        with suppress(OSError, AlgorayError), storage.no_retry():
            if self._folder.is_held():
                self._send()


def _put(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)  # It may be a link to the user's own file.
    shutil.copyfile(source, target)


def _projects(plan: Plan, context: WorkerContext) -> dict[Role, Project]:
    bundles: dict[Role, Bundle] = plan.bundles
    # The worker's temporary folder belongs to this attempt on this node.
    scratch = Path(tempfile.gettempdir())
    # A submission and a workload have one working folder, so both use the copy or neither does.
    copy_in = None if all(map(runs_in_place, bundles.values())) else scratch
    if copy_in and any(bundle.working_folder.over_limit for bundle in bundles.values()):
        context.warn(
            f"The project has over {working_folder.LIMIT_BYTES >> 20} MiB or "
            f"{working_folder.LIMIT_FILES:,} files, so the copy on {context.node} lacks some. "
            "List what the code does not need in .gitignore or .rayignore."
        )
    foreign = [scratch, cache_home(), Path(plan.config.out)]
    return {
        role: Project(bundle, copy_in, context.warn, foreign, Path(plan.config.data_dir))
        for role, bundle in bundles.items()
    }
