"""Running a corpus's jobs so that an interruption loses little and a cache appears whole."""

import dataclasses
import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from algoray.datasets.cache import MANIFEST, Cache, Entry, cache_folder
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.download import fetch
from algoray.runner.errors import NewerFormatError, StorageError, UsageError, require_modules
from algoray.runner.system.files import exclusive, require_writable, write_atomically
from algoray.runner.system.meter import meter

# A task returns its complaint, if any, so that no executor can wrap it in a traceback.
Task: TypeAlias = Callable[[], str | None]
Executor: TypeAlias = Callable[[Sequence[Task]], Iterable[str | None]]


def one_by_one(tasks: Sequence[Task]) -> Iterator[str | None]:
    """Run the tasks in this process."""
    return (task() for task in tasks)


def prepare(
    corpus: Corpus,
    data_dir: Path,
    source: Path | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    execute: Executor = one_by_one,
) -> Cache:
    """Return the corpus's cache, making it unless the same request has made it already."""
    options = dict(options or {})
    _check_request(corpus, source, options)
    require_writable(data_dir, "--data-dir")
    folder = cache_folder(data_dir, corpus.name)
    asked = {"source": source and str(source), **{k: str(v) for k, v in options.items()}}
    with exclusive(folder, "preparation"):
        if folder.exists() and not overwrite and (cache := _reuse(corpus, data_dir, asked)):
            return cache
        work = folder.with_name(f"{folder.name}.partial")
        scratch = folder.with_name(f"{folder.name}.scratch")
        if source is None:
            source = data_dir / "downloads" / corpus.name
            for download in corpus.downloads:
                fetch(download, source)
        _claim(scratch, [corpus.revision, asked])
        plan = corpus.plan(Request(source, scratch, options))
        _claim(work, [corpus.revision, asked, _stamps(plan)])
        _run_jobs(corpus, plan, work, execute)
        _publish(corpus, plan, asked, work, folder)
        shutil.rmtree(scratch)
        return Cache.read(folder)


def _check_request(corpus: Corpus, source: Path | None, options: Mapping[str, Any]) -> None:
    require_modules(corpus.needs, f"Preparing {corpus.name}")
    for option in options.keys() - set(corpus.options):
        flag = "--" + option.replace("_", "-")
        raise UsageError(f"{flag} does not apply to {corpus.name}. Leave it out.")
    if not 0 < options.get("holdout", 0.5) < 1:
        raise UsageError(f"--holdout {options['holdout']} is no fraction. Give one such as 0.1.")
    if source is None and not corpus.downloads:
        raise UsageError(
            f"{corpus.name} cannot be downloaded for you. {corpus.how_to_get} "
            "Then give the files as --source."
        )
    if source is not None and not source.exists():
        raise UsageError(f"--source {source} does not exist. Check the path.")


def _reuse(corpus: Corpus, data_dir: Path, asked: Mapping[str, Any]) -> Cache | None:
    try:
        cache = Cache.open(data_dir, corpus.name, corpus.revision)
    except NewerFormatError:
        raise
    except UsageError:
        return None  # A damaged cache is worth nothing, and stays until its successor is whole.
    if asked != {"source": None} and cache.details["request"] != asked:
        raise UsageError(
            f"{cache.folder} was prepared from another request ({cache.details['request']}). "
            "Add --overwrite to replace it, or choose another --data-dir."
        )
    return cache


def _stamps(plan: Plan) -> list[Any]:
    stats = ((str(path), path.stat()) for path in plan.inputs)
    files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    return [files, [job.name for job in plan.jobs]]


def _claim(folder: Path, purpose: object) -> None:
    """Keep what an interrupted preparation left in the folder only if it had the same purpose."""
    mark = folder / f".{hashlib.sha256(json.dumps(purpose).encode()).hexdigest()[:16]}.claim"
    if not mark.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        mark.touch()


def _receipt(work: Path, job: Job) -> Path:
    return work / f".{job.name}.done"


def _entries(work: Path, job: Job) -> list[Entry] | None:
    """Return the files of a finished job, or None if it must be done (again)."""
    try:
        entries = [Entry(**e) for e in json.loads(_receipt(work, job).read_bytes())["entries"]]
        stats = [(work / entry.name).stat() for entry in entries]
    except (OSError, ValueError):
        return None
    found = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return entries if found == [(entry.bytes, entry.mtime_ns) for entry in entries] else None


def _run_job(work: Path, job: Job) -> str | None:
    output = Output(work, job.name)
    try:
        job.run(output)
        entries = [dataclasses.asdict(entry) for entry in output.close()]
        receipt = {"entries": entries, "departures": output.departures}
        write_atomically(_receipt(work, job), json.dumps(receipt))
    except UsageError as error:
        return str(error)
    except OSError as error:
        return f"Preparing {job.name} failed: {error}. Mend that and run the command again."
    return None


def _run_jobs(corpus: Corpus, plan: Plan, work: Path, execute: Executor) -> None:
    left = [job for job in plan.jobs if _entries(work, job) is None]
    needed = plan.bytes_needed * len(left) // max(len(plan.jobs), 1)
    if needed > (free := shutil.disk_usage(work).free):
        raise UsageError(
            f"Preparing {corpus.name} needs about {needed / 1e9:,.1f} GB, and {work.parent} has "
            f"{free / 1e9:,.1f} GB free. Free some space, or choose another --data-dir."
        )
    if not left:
        return
    tasks = [functools.partial(_run_job, work, job) for job in left]
    with meter(f"Preparing {corpus.name}", len(plan.jobs), len(plan.jobs) - len(left)) as advance:
        for complaint in execute(tasks):
            if complaint:
                raise UsageError(complaint)
            advance(1)


def _publish(
    corpus: Corpus, plan: Plan, asked: Mapping[str, Any], work: Path, folder: Path
) -> None:
    entries, departures = [], list(plan.departures)
    for job in plan.jobs:
        if (done := _entries(work, job)) is None:
            raise StorageError(
                f"The files of job {job.name} are not in {work}. On a cluster, --data-dir must "
                "be a folder that all nodes share."
            )
        entries += done
        departures += json.loads(_receipt(work, job).read_bytes())["departures"]
    details = {**plan.details, "request": asked}
    draft = Cache(work, corpus.name, corpus.revision, tuple(entries), (), details)
    departures += plan.review(draft) if plan.review else ()
    dataclasses.replace(draft, departures=tuple(dict.fromkeys(departures))).write_manifest()
    replaced = folder.with_name(f"{folder.name}.replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    if folder.exists():
        folder.rename(replaced)
    work.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)
    wanted = {MANIFEST, *(entry.name for entry in entries)}
    for path in folder.iterdir():
        if path.name not in wanted:
            path.unlink()
