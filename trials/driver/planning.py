"""From options to a plan: all that can be checked before any worker starts is checked here."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from algoray.algorithms import registry as algorithms
from algoray.algorithms.optimizer import parse_reference
from algoray.algorithms.optimizer_source import name_of_optimizer
from algoray.algorithms.splitting import cannot_split
from algoray.algorithms.starter import SEARCH_SPACE
from algoray.compat.code.bundle import ENTRY, gather, name_of
from algoray.compat.code.import_resolver import absolute
from algoray.compat.code.traits import read_traits
from algoray.runner import frameworks
from algoray.runner.errors import UsageError, require_modules, unknown
from algoray.runner.facts import Facts, Framework
from algoray.runner.options import search_space
from algoray.runner.options.config import (
    Options,
    RunConfig,
    TrialConfig,
    default_data_dir,
    validated,
)
from algoray.runner.options.hyperparameters import Point, overlaid
from algoray.runner.system import storage
from algoray.trials import saved_weights, varied
from algoray.trials.driver import stored_code
from algoray.trials.driver.optimizers import read_optimizer
from algoray.trials.plan import Plan, SubmissionSource, has_official_pace
from algoray.trials.requirements import cannot_shard
from algoray.workloads.registry import find_facts, origin_of

Resolved = TypeVar("Resolved", bound=Options)
# A resume takes these from the trial's first attempt, unless the user gives them.
_INHERITED = ("seed", "official_faults", "time_scale")
_FIRST_POINT = (
    f"No --hparams were given, so the first point of {SEARCH_SPACE} is used, under --ruleset "
    "external."
)


def read_submission(given: str) -> SubmissionSource:
    """Return a built-in algorithm by its name, or else the submission at that path."""
    path = Path(given).expanduser()
    if given in algorithms.names():
        if (path / "submission.py").exists():
            raise UsageError(
                f"{given!r} names a built-in algorithm and a folder here. Give "
                f"./{given} for the folder, or run from elsewhere for the algorithm."
            )
        return SubmissionSource(given)
    if not path.exists():
        if reference := parse_reference(given):
            return read_optimizer(reference)
        if path.suffix or len(path.parts) > 1:
            raise UsageError(f"The submission {given} does not exist. Check the path.")
        raise unknown("submission", given, algorithms.names())
    bundle = gather(path)
    return SubmissionSource(bundle.name, bundle, read_traits(bundle))


def find_submission(options: Options) -> SubmissionSource:
    """Return the submission to run; under `--stored-code` the original need not exist."""
    given = options.submission
    if not options.stored_code or given in algorithms.names():
        return read_submission(given)
    if reference := parse_reference(given):
        entry = absolute(reference.home) if reference.in_file else None
        trials = stored_code.trials_of(options, name_of_optimizer(reference))
        return read_optimizer(reference, stored_code.stored_bundle(trials, "submission", entry))
    path = absolute(given)
    entry = path if path.suffix == ".py" else path / ENTRY
    trials = stored_code.trials_of(options, name_of(entry))
    if bundle := stored_code.stored_bundle(trials, "submission", entry):
        return SubmissionSource(bundle.name, bundle, read_traits(bundle))
    return read_submission(given)


def _with_stored_workloads(options: Resolved, name: str) -> Resolved:
    """Name the workloads whose files the trials have stored, so that their copies are found."""
    given, trials = options.given(), stored_code.trials_of(options, name)
    if "workload" in given:
        return options.changed(workload=stored_code.stored_workload(given["workload"], trials))
    names = [stored_code.stored_workload(each, trials) for each in given["workloads"]]
    return options.changed(workloads=tuple(names))


def resolve_options(options: Resolved, submission: SubmissionSource, *, local: bool) -> Resolved:
    """Return the options with defaults filled in; `local` says that this machine will train."""
    if options.stored_code:
        options = _with_stored_workloads(options.changed(resume=True), submission.name)
    name = options.name or submission.name
    if not name or name.startswith(".") or "/" in name or "\\" in name:
        raise UsageError(f"{name!r} cannot name the results' folder. Give --name a plain word.")
    framework = _framework(options, submission)
    if local:
        frameworks.require_framework(framework)
        require_modules({"wandb": "wandb"} if options.wandb else {}, "--wandb")
    cache = options.local_cache
    out = storage.lasting(storage.resolve(options.out, "--out"))
    if options.wandb:
        _check_for_wandb(out, name, *sys.argv)
    data_dir = storage.resolve(options.data_dir or default_data_dir(), "--data-dir")
    return options.changed(
        framework=framework,
        out=out,
        data_dir=storage.as_prepared(data_dir),
        init_from=options.init_from and _first_weights(options, framework, local),
        local_cache=cache and storage.resolve(cache, "--local-cache"),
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
    location = storage.resolve(options.init_from or "", "--init-from")
    if options.resume or not (local or storage.is_remote(location)):
        return location  # The workers will look, if they need it.
    with saved_weights.found_at(location, to_evaluate=True) as found:
        if found.framework != framework:
            raise UsageError(
                f"--init-from {location} was trained in {found.framework}, not in {framework}. "
                f"Use --framework {found.framework}."
            )
    return location


def _framework(options: Options, submission: SubmissionSource) -> Framework:
    imported = submission.traits.frameworks
    if options.framework is None:
        if submission.traits.unclear and submission.optimizer:
            raise UsageError(
                f"It is unclear which framework {options.submission} is for. Add --framework."
            )
        if submission.traits.unclear:
            raise UsageError(
                f"{options.submission} uses both JAX and PyTorch, and its source does not show "
                "which of them trains. Give --framework jax or --framework pytorch."
            )
        return (
            imported[0]
            if (submission.bundle or submission.optimizer) and imported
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


def _with_a_point(config: RunConfig, submission: SubmissionSource) -> RunConfig | None:
    """Give a submission that cannot run without hyperparameters those that come with it."""
    bundle = submission.bundle
    self_tuning = config.ruleset == "self" and "ruleset" in config.model_fields_set
    if self_tuning or config.has_point or not submission.traits.needs_hyperparameters:
        return None
    if not bundle or not (beside := bundle.entry.with_name(SEARCH_SPACE)).exists():
        return None
    return config.changed(
        ruleset="external", hparams=overlaid(first_point(beside), config.hparams or {})
    )


def workload_folder(config: TrialConfig, name: str) -> str:
    """Return the folder that holds the trial beside the others of its study."""
    study, workload = f"study_{config.study}", f"{config.workload}_{config.framework}"
    return storage.join(config.out, name, study, workload)


def numbered(plan: Plan, number: int) -> Plan:
    folder = storage.join(workload_folder(plan.config, plan.name), f"trial_{number}")
    return replace(plan.changed(trial=number), folder=folder)


def time_scale_of(options: Options, facts: Facts[Any]) -> float | str:
    """Return the clock; raw seconds would be wrong for a budget that was set on other hardware."""
    return options.time_scale or ("auto" if has_official_pace(options, facts) else "off")


def make_plan(given: RunConfig, submission: SubmissionSource, *, local: bool) -> Plan:
    """Return the plan of options that `resolve_options` has seen."""
    found = find_facts(given.workload)
    with_a_point = _with_a_point(given, submission)
    resolved = {
        "workload": found.name,  # It may have been a file.
        "time_scale": time_scale_of(given, found),
        "seed": secrets.randbits(31) if given.seed is None else given.seed,
        "trial": 1 if given.trial == "next" else given.trial,  # It is renumbered as it starts.
    }
    config = validated(TrialConfig, (with_a_point or given).given() | resolved)
    folder = workload_folder(config, config.name or submission.name)
    plan = Plan(
        config,
        submission,
        storage.join(folder, f"trial_{config.trial}"),
        inherits=frozenset(name for name in _INHERITED if given.given().get(name) is None),
        notes=(_FIRST_POINT,) if with_a_point else (),
        origin=origin_of(found),
    )
    facts = plan.facts
    if local:
        require_modules(facts.needs, f"The workload {facts.name}")
    if config.precision == "bf16" and not facts.supports_bf16:
        raise UsageError(f"{facts.name} has no --precision bf16. Use tf32 or float32.")
    if config.jax_style == "pmap" and (plan.framework != "jax" or submission.uses_our_step):
        raise UsageError("--jax-style pmap is for a JAX submission of your own. Leave it out.")
    if config.shard != "none" and (plan.pmap or not submission.traits.may_shard):
        raise cannot_shard(plan)
    own_step = None if submission.uses_our_step else submission.bundle
    # The workers see whether it really splits them; this only saves starting them.
    may_split = not own_step or any(b"micro_batches" in text for text in own_step.code.values())
    if config.micro_batches != 1 and (plan.pmap or not may_split):
        raise cannot_split(submission.name)
    if submission.uses_our_step:
        ours = varied.condition_names(facts)
        point = {name: value for name, value in (config.hparams or {}).items() if name not in ours}
        algorithms.check_point(submission.name, plan.framework, point)
    return plan
