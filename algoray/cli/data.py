"""`algoray data prepare` and `algoray data status`."""

import functools
from typing import Literal

import cyclopts

from algoray.cli.options import Switch
from algoray.cli.tables import print_table
from algoray.runner.errors import UsageError
from algoray.runner.options.config import default_data_dir
from algoray.runner.system import storage
from algoray.runner.system.files import strict_json

app = cyclopts.App(name="data", help="Prepare data sets, and see which are ready.")


@app.command
def prepare(
    dataset: str,
    *,
    source: str | None = None,
    data_dir: str | None = None,
    holdout: float | None = None,
    validation_split: Literal["official", "clean"] | None = None,
    cache: Literal["jpeg", "decoded"] | None = None,
    cache_size: str | None = None,
    skip_undecodable: Switch = False,
    tokenizer: str | None = None,
    overwrite: Switch = False,
    in_process: Switch = False,
    address: str | None = None,
) -> None:
    """Turn a data set into the cache that training reads; interrupted, it carries on.

    Parameters
    ----------
    dataset
        One of `algoray data status`, or a workload's name.
    source
        The publisher's files, or a folder from the official preparation; a path, or an s3:// or
        gs:// URI. Default: download.
    data_dir
        A folder, or an s3:// or gs:// URI. Default: ALGORAY_DATA_DIR, else ~/.cache/algoray/data.
    holdout
        The fraction of the training data to validate on, where the source has no such split.
    validation_split
        FineWeb-Edu: `official` (default) overlaps the training set, as when the target was set.
    cache
        ImageNet: keep the JPEG bytes, or decoded pixels.
    cache_size
        ImageNet: decode only as much as fits this size, such as 500GB.
    skip_undecodable
        Leave out images that cannot be decoded, instead of stopping.
    tokenizer
        A tokenizer of your own, for text and speech.
    overwrite
        Replace an existing cache.
    in_process
        Work in this process, without Ray.
    address
        A running Ray cluster whose nodes all see the source and the data folder. For a bucket,
        this machine does the work.
    """
    from algoray.cluster.preparing import on_ray_data
    from algoray.datasets import catalogue
    from algoray.datasets.preparation import Executor, one_by_one, side_by_side

    if dataset == "digits":
        print("digits is built in, and needs no preparation.")
        return
    given = {
        "holdout": holdout,
        "validation_split": validation_split,
        "cache": cache,
        "cache_size": cache_size,
        "skip_undecodable": skip_undecodable or None,
        "tokenizer": tokenizer and storage.resolve(tokenizer, "--tokenizer"),
    }
    location = storage.lasting(storage.resolve(data_dir or default_data_dir(), "--data-dir"))
    # Only this machine is known to see the source, and Ray's head may offer it no CPUs.
    parallel: Executor = (
        side_by_side if storage.is_remote(location) else functools.partial(on_ray_data, address)
    )
    prepared = catalogue.prepare_in(
        location,
        dataset,
        source and storage.resolve(source, "--source"),
        {name: value for name, value in given.items() if value is not None},
        overwrite=overwrite,
        execute=one_by_one if in_process else parallel,
    )
    print(f"{prepared.corpus} is ready in {location}: {catalogue.describe(prepared)}.")
    for departure in prepared.departures:
        print(f"Departure: {departure}")


@app.command
def status(*, data_dir: str | None = None, verify: Switch = False, json: Switch = False) -> None:
    """Show which data sets are prepared, and the sizes of those that are not.

    Parameters
    ----------
    data_dir
        A folder, or an s3:// or gs:// URI. Default: ALGORAY_DATA_DIR, else ~/.cache/algoray/data.
    verify
        Read every byte of a folder's caches, and fail if one is damaged.
    json
        Print JSON instead of a table.
    """
    from algoray.datasets import catalogue

    location = storage.as_prepared(storage.resolve(data_dir or default_data_dir(), "--data-dir"))
    states = catalogue.survey(location, every_byte=verify)
    if json:
        print(strict_json([state._asdict() for state in states]), end="")
    else:
        print(f"Data in {location}")
        print_table(("data set", "state", "details"), states)
    if verify and (damaged := [state.name for state in states if state.state == "damaged"]):
        raise UsageError(f"Damaged: {', '.join(damaged)}. Prepare again, with --overwrite.")
