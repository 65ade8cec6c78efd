"""From options to a plan: all that can be checked before any worker starts is checked here."""

import re
import sys
import types
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from algoray.algorithms import registry as algorithms
from algoray.algorithms.optimizer import parse_reference
from algoray.algorithms.starter import SEARCH_SPACE
from algoray.compat.bundle import ENTRY, absolute, gather, name_of
from algoray.compat.traits import read_traits
from algoray.runner import frameworks
from algoray.runner.errors import UsageError, require_modules, unknown
from algoray.runner.facts import Framework
from algoray.runner.options import search_space
from algoray.runner.options.config import Options, RunConfig, default_data_dir
from algoray.runner.options.hyperparameters import Point
from algoray.runner.system import storage
from algoray.trials import saved, stored_code
from algoray.trials.driver.optimizers import optimizer_entry
from algoray.trials.messages import Entry, Plan
from algoray.trials.requirements import cannot_shard
from algoray.workloads.registry import find_facts, origin_of

Settled = TypeVar("Settled", bound=Options)


def read_entry(submission: str) -> Entry:
    """Return a built-in algorithm by its name, or else the submission at that path."""
    path = Path(submission).expanduser()
    if submission in algorithms.names():
        if (path / "submission.py").exists():
            raise UsageError(
                f"{submission!r} names a built-in algorithm and a folder here. Give "
                f"./{submission} for the folder, or run from elsewhere for the algorithm."
            )
        return Entry(submission)
    if not path.exists():
        if reference := parse_reference(submission):
            return optimizer_entry(reference)
        if path.suffix or len(path.parts) > 1:
            raise UsageError(f"The submission {submission} does not exist. Check the path.")
        raise unknown("submission", submission, algorithms.names())
    bundle = gather(path)
    return Entry(bundle.name, bundle, read_traits(bundle))


def find_entry(options: Options) -> Entry:
    """Return the submission to run; under `--stored-code` the original need not exist."""
    is_path = not (options.submission in algorithms.names() or parse_reference(options.submission))
    if options.stored_code and is_path:
        path = absolute(options.submission)
        path = path if path.suffix == ".py" else path / ENTRY
        root = storage.lasting(storage.settle(options.out, "--out"))
        for trial in _trials_of(options, storage.join(root, options.name or name_of(path))):
            with storage.opened(trial) as store:
                if manifest := stored_code.manifest_of(store):
                    bundle = stored_code.bundle_at(store, manifest, path)
                    bundle = stored_code.with_spare(store, bundle)
                    return Entry(bundle.name, bundle, read_traits(bundle))
    return read_entry(options.submission)


def _trials_of(options: Options, location: str, depth: int = 0) -> Iterator[str]:
    """Yield the existing trials that the options of a run or a sweep stand for."""
    if depth == 3:
        yield location
        return
    study, workload, trial = (
        re.escape(str(getattr(options, name))) if hasattr(options, name) else ".+"
        for name in ("study", "workload", "trial")
    )
    framework = options.framework or "(jax|pytorch)"
    pattern = (f"study_{study}", f"{workload}_{framework}", f"trial_{trial}")[depth]
    with storage.opened(location) as store:
        names = [name for name in store.names() if re.fullmatch(pattern, name)]
    asked = tuple(getattr(options, "workloads", ()))
    for name in sorted(names, key=lambda name: name.rpartition("_")[0] not in asked):
        yield from _trials_of(options, storage.join(location, name), depth + 1)


def settle(options: Settled, entry: Entry, *, local: bool) -> Settled:
    """Return the options with defaults filled in; `local` says that this machine will train."""
    if options.stored_code:
        options = options.model_copy(update={"resume": True})
    if options.resume and options.overwrite:
        raise UsageError("--resume and --overwrite contradict each other. Give one of them.")
    if options.in_process and (
        options.address or max(options.workers or 1, options.nodes or 1) > 1
    ):
        raise UsageError(
            "--in-process trains in this one process, so it takes neither --address nor more than "
            "one of --workers or --nodes. Leave it out to use Ray."
        )
    if options.eval_every_steps and options.eval_period:
        raise UsageError("--eval-every-steps and --eval-period contradict each other. Give one.")
    if options.in_process and options.loader_placement == "any":
        raise UsageError("--loader-placement any needs Ray. Leave it or --in-process out.")
    if options.in_process and options.install_requirements:
        raise UsageError("--install-requirements needs Ray. With --in-process, use pip yourself.")
    name = options.name or entry.name
    if not name or name.startswith(".") or "/" in name or "\\" in name:
        raise UsageError(f"{name!r} cannot name the results' folder. Give --name a plain word.")
    framework = _framework(options, entry)
    if local:
        frameworks.require_framework(framework)
        require_modules({"wandb": "wandb"} if options.wandb else {}, "--wandb")
    cache = options.local_cache
    out = storage.lasting(storage.settle(options.out, "--out"))
    if options.wandb:
        _check_for_wandb(out, name, *sys.argv)
    return options.model_copy(
        update={
            "framework": framework,
            "out": out,
            "data_dir": storage.as_prepared(
                storage.settle(options.data_dir or default_data_dir(), "--data-dir")
            ),
            "init_from": options.init_from and _first_weights(options, framework, local),
            "local_cache": cache and storage.settle(cache, "--local-cache"),
        }
    )


def _check_for_wandb(*texts: str) -> None:
    for text in texts:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"{text!a} is not UTF-8, and Weights & Biases takes no such folder or argument. "
                "Rename it, or leave --wandb out."
            ) from None


def _first_weights(options: Options, framework: Framework, local: bool) -> str:
    location = storage.settle(options.init_from or "", "--init-from")
    if options.resume or not (local or storage.is_remote(location)):
        return location  # The workers will look, if they need it.
    with saved.found_at(location) as found:
        if found.framework != framework:
            raise UsageError(
                f"--init-from {location} was trained in {found.framework}, not in {framework}. "
                f"Use --framework {found.framework}."
            )
    return location


def _framework(options: Options, entry: Entry) -> Framework:
    imported = entry.traits.frameworks
    if options.framework is None:
        if entry.traits.unclear and entry.optimizer:
            raise UsageError(
                f"It is unclear which framework {options.submission} is for. Add --framework."
            )
        if entry.traits.unclear:
            raise UsageError(
                f"{options.submission} uses both JAX and PyTorch, and its source does not show "
                "which of them trains. Give --framework jax or --framework pytorch."
            )
        return (
            imported[0]
            if (entry.bundle or entry.optimizer) and imported
            else frameworks.default_framework()
        )
    if imported and options.framework not in imported:
        raise UsageError(
            f"{options.submission} is written for {imported[0]}, not --framework "
            f"{options.framework}. Use --framework {imported[0]}."
        )
    return options.framework


def first_point(space_file: Path) -> Point:
    space = search_space.load_search_space(space_file)
    if isinstance(space, search_space.PointList):
        return space.points[0]
    return search_space.quasi_random_points(space, 1)[0]


def _with_a_point(plan: Plan) -> Plan:
    """Give a submission that cannot run without hyperparameters those that come with it."""
    config, bundle = plan.config, plan.entry.bundle
    self_tuning = config.ruleset == "self" and "ruleset" in config.model_fields_set
    if self_tuning or config.has_point or not plan.entry.traits.needs_hyperparameters:
        return plan
    if not bundle or not (beside := bundle.entry.with_name(SEARCH_SPACE)).exists():
        return plan
    note = (
        f"No --hparams were given, so the first point of {SEARCH_SPACE} is used, under "
        "--ruleset external."
    )
    point = first_point(beside) | (config.hparams or {})
    return replace(plan.changed(ruleset="external", hparams=point), notes=(note,))


def make_plan(config: RunConfig, entry: Entry, *, local: bool) -> Plan:
    """Return the plan of a settled configuration."""
    found = find_facts(config.workload)
    config = config.model_copy(update={"workload": found.name})  # It may have been a file.
    parts = f"study_{config.study}", f"{config.workload}_{config.framework}"
    name = config.name or entry.name
    plan = Plan(config, entry, storage.join(config.out, name, *parts, f"trial_{config.trial}"))
    plan = _with_a_point(plan)
    plan = replace(plan, origin=origin_of(found))
    facts = plan.facts
    if local:
        require_modules(facts.needs, f"The workload {facts.name}")
    if config.precision == "bf16" and not facts.supports_bf16:
        raise UsageError(f"{facts.name} has no --precision bf16. Use tf32 or float32.")
    if config.jax_style == "pmap" and (plan.framework != "jax" or entry.uses_our_step):
        raise UsageError("--jax-style pmap is for a JAX submission of your own. Leave it out.")
    if config.shard != "none" and (plan.pmap or not entry.traits.may_shard):
        raise cannot_shard(plan)
    code = [] if entry.uses_our_step or not entry.bundle else entry.bundle.code.values()
    if (
        config.micro_batches != 1
        and code
        and (plan.pmap or not any(b"micro_batches" in text for text in code))
    ):
        raise UsageError(
            f"{entry.name} does not support --micro-batches: a submission opts in by using "
            "algoray.micro_batches (docs/algorithms.md), without pmap. Leave the flag out."
        )
    if entry.uses_our_step:
        algorithms.find_algorithm(entry.name).settings(
            types.SimpleNamespace(**config.hparams or {})
        )
    return plan
