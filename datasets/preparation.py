"""Running a corpus's jobs so that an interruption loses little and a cache appears whole."""

import dataclasses
import functools
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeAlias

import filelock

from algoray.datasets.bucket_source import BucketSource
from algoray.datasets.cache import Cache, Entry, cache_folder
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.destinations import InBucket, InFolder
from algoray.datasets.disk import bytes_in, require_room
from algoray.datasets.download import fetch
from algoray.datasets.source_files import is_compressed
from algoray.runner.errors import NewerFormatError, StorageError, UsageError, require_modules
from algoray.runner.system import storage
from algoray.runner.system.children import call_in_child
from algoray.runner.system.files import require_writable, write_atomically
from algoray.runner.system.machine import local_cpus
from algoray.runner.system.meter import meter

# A task returns its complaint, if any, so that no executor can wrap it in a traceback.
Task: TypeAlias = Callable[[], str | None]
Executor: TypeAlias = Callable[[Sequence[Task]], Iterable[str | None]]


def one_by_one(tasks: Sequence[Task]) -> Iterator[str | None]:
    """Run the tasks in this process."""
    return (task() for task in tasks)


def side_by_side(tasks: Sequence[Task]) -> Iterator[str | None]:
    """Run the tasks in a process for each of this machine's cores."""
    with ThreadPool(local_cpus()) as threads:
        yield from threads.imap_unordered(call_in_child, tasks)


def prepare(
    corpus: Corpus,
    data_dir: Path,
    source: Path | str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    execute: Executor = one_by_one,
    bucket: str | None = None,
) -> Cache:
    """Return the corpus's cache, making it unless the same request has made it already.

    A `source` may be a bucket's URI. With a `bucket`, the cache is made there, and `data_dir`
    holds only the work in progress.
    """
    options = dict(options or {})
    _check_request(corpus, source, options)
    require_writable(data_dir, "--data-dir")
    folder = cache_folder(data_dir, corpus.name)
    target = InBucket(folder, storage.join(bucket, folder.name)) if bucket else InFolder(folder)
    asked = {"source": source and str(source), **{k: str(v) for k, v in options.items()}}
    with _in_turn(folder):
        if (
            folder.exists()
            and not (overwrite or bucket)
            and (cache := _reuse(corpus, data_dir, asked))
        ):
            return cache
        scratch = folder.with_name(f"{folder.name}.scratch")
        _claim(scratch, [corpus.revision, asked])
        files = _on_disk(corpus, source, scratch, target)
        require_room_for = functools.partial(_require_room_to_unpack, corpus, scratch, target)
        plan = corpus.plan(Request(files, scratch, options, require_room_for))
        _claim(target.work, [corpus.revision, asked, _stamps(plan)])
        _run_jobs(corpus, plan, target, execute)
        cache = target.publish(_reviewed(corpus, plan, asked, target))
        shutil.rmtree(scratch)
        shutil.rmtree(_source_copy(data_dir, corpus), ignore_errors=True)
        if bucket:
            shutil.rmtree(data_dir / "downloads" / corpus.name, ignore_errors=True)
        return cache


def _source_copy(data_dir: Path, corpus: Corpus) -> Path:
    """Return where a bucket's files are copied to; unlike scratch, it outlasts a changed flag."""
    return data_dir / "downloads" / f"{corpus.name}-from-bucket"


def _on_disk(corpus: Corpus, source: Path | str | None, scratch: Path, target: InFolder) -> Path:
    """Return the source as a file or folder, fetching it only if all the work will fit the disk."""
    sizes = corpus.sizes
    if source is None:
        downloads = scratch.parent / "downloads" / corpus.name
        fetched_gb = bytes_in(downloads) / 1e9
        needed_gb = sizes.source_gb - fetched_gb + sizes.unpacked_gb + target.kept(sizes.cache_gb)
        _require_room(corpus, target, 1e9 * needed_gb - bytes_in(scratch, target.work))
        for download in corpus.downloads:
            fetch(download, downloads)
        return downloads
    if not storage.is_remote(str(source)):
        return Path(source)
    copy = _source_copy(scratch.parent, corpus)
    remote = BucketSource(str(source), copy)
    # Folders from the official preparation are larger than the publisher's files.
    share = min(remote.bytes / 1e9 / sizes.source_gb, 1)
    needed = remote.bytes + 1e9 * share * target.kept(sizes.cache_gb)
    _require_room(corpus, target, needed - bytes_in(copy, target.work))
    return remote.copy()


def _require_room_to_unpack(
    corpus: Corpus, scratch: Path, target: InFolder, archives: Sequence[Path]
) -> None:
    sizes = corpus.sizes
    share = sum(
        path.stat().st_size / 1e9 / (sizes.source_gb if is_compressed(path) else sizes.unpacked_gb)
        for path in archives
    )
    needed = 1e9 * share * (sizes.unpacked_gb + target.kept(sizes.cache_gb))
    _require_room(corpus, target, needed - bytes_in(scratch, target.work))


def _require_room(corpus: Corpus, target: InFolder, needed_bytes: float) -> None:
    require_room(target.work.parent, needed_bytes, f"Preparing {corpus.name}", target.disk_option)


@contextmanager
def _in_turn(folder: Path) -> Iterator[None]:
    """Wait for any other preparation, such as that of a job array's first task."""
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for another command that is preparing {folder}.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _check_request(corpus: Corpus, source: Path | str | None, options: Mapping[str, Any]) -> None:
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
    if source and not storage.is_remote(str(source)) and not Path(source).exists():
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


def _finished(plan: Plan, target: InFolder) -> dict[str, tuple[list[Entry], list[str]]]:
    """Return the files and departures of each job that need not be done (again)."""
    receipts = {}
    for job in plan.jobs:
        with suppress(OSError, ValueError):
            stored = json.loads(_receipt(target.work, job).read_bytes())
            receipts[job.name] = [Entry(**e) for e in stored["entries"]], stored["departures"]
    intact = target.intact([entry for entries, _ in receipts.values() for entry in entries])
    return {name: receipt for name, receipt in receipts.items() if intact.issuperset(receipt[0])}


def _run_job(target: InFolder, job: Job) -> str | None:
    output = Output(target.work, job.name)
    try:
        job.run(output)
        target.take(entries := output.close())
        receipt = {
            "entries": [dataclasses.asdict(e) for e in entries],
            "departures": output.departures,
        }
        write_atomically(_receipt(target.work, job), json.dumps(receipt))
    except UsageError as error:
        return str(error)
    except OSError as error:
        return f"Preparing {job.name} failed: {error}. Mend that and run the command again."
    return None


def _run_jobs(corpus: Corpus, plan: Plan, target: InFolder, execute: Executor) -> None:
    finished = _finished(plan, target)
    left = [job for job in plan.jobs if job.name not in finished]
    needed = plan.bytes_needed * target.jobs_on_disk(len(left)) // max(len(plan.jobs), 1)
    _require_room(corpus, target, needed)
    if not left:
        return
    target.begin()
    tasks = [functools.partial(_run_job, target, job) for job in left]
    with meter(f"Preparing {corpus.name}", len(plan.jobs), len(finished)) as advance:
        for complaint in execute(tasks):
            if complaint:
                raise UsageError(complaint)
            advance(1)


def _reviewed(corpus: Corpus, plan: Plan, asked: Mapping[str, Any], target: InFolder) -> Cache:
    """Return the draft of the cache, with all its departures."""
    entries, departures, finished = [], list(plan.departures), _finished(plan, target)
    for job in plan.jobs:
        if job.name not in finished:
            raise StorageError(
                f"The files of job {job.name} are not in {target.work}. On a cluster, --data-dir "
                "must be a folder that all nodes share."
            )
        entries += finished[job.name][0]
        departures += finished[job.name][1]
    details = {**plan.details, "request": asked}
    draft = Cache(target.work, corpus.name, corpus.revision, tuple(entries), (), details)
    departures += plan.review(target.readable(draft)) if plan.review else ()
    return dataclasses.replace(draft, departures=tuple(dict.fromkeys(departures)))
