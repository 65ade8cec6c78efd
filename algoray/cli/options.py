"""Flags made from a configuration model, so that each option is described once."""

import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from cyclopts import Group, Parameter

from algoray.runner.control import Control
from algoray.runner.options.config import Placement

Command = TypeVar("Command", bound=Callable[..., None])
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


# The options that a newcomer needs, which help shows first, and then the rest by subject.
FIRST = Group("Start here", sort_key=0)
_SUBJECTS = {
    FIRST: "submission optimizer baseline set out in_process resume dry_run",
    Group("Hyperparameters and tuning", sort_key=1): (
        "hparams search_space ruleset studies trials grid seeds group_by objective objective_at "
        "objective_mode scheduler search"
    ),
    Group("What is trained, and how", sort_key=2): (
        "framework size seed batch_size init_from precision official_faults jax_style "
        "torch_compile compile_cache"
    ),
    Group("Length, clock and evaluation", sort_key=3): (
        "step_hint max_steps budget target stop_at_target time_scale eval_period eval_every_steps "
        "eval_splits eval_batch_size"
    ),
    Group("Spending fewer hours", sort_key=4): "max_gpu_hours time_limit prune give_up",
    Group("Results and checkpoints", sort_key=5): (
        "name study trial overwrite stored_code keep_checkpoints checkpoint_every wandb profile"
    ),
    Group("This command's input and output", sort_key=6): "config json format pdf",
    Group("Data", sort_key=7): "data_dir synthetic local_cache loader_workers loader_placement",
    Group("Devices and machines", sort_key=8): (
        "workers devices_per_worker device micro_batches shard gpus_per_trial max_concurrent nodes "
        "gpus_per_node accelerator address wait_for_nodes max_restarts frozen_after "
        "install_requirements"
    ),
}
_GROUPS = {name: group for group, names in _SUBJECTS.items() for name in names.split()}
# What stands for a flag's value, where its type does not tell.
_PLACEHOLDERS = {
    "DURATION": "checkpoint_every time_limit",
    "FILE": "search_space config hparams",
    "PATH": "out data_dir local_cache init_from pdf",
    "NAME=VALUE": "set",
    "HOST:PORT": "address",
    "METRIC": "objective",
    "A,B": "workloads submissions",
    "[FLOAT]": "give_up",
}
_PLACEHOLDER_OF = {name: word for word, names in _PLACEHOLDERS.items() for name in names.split()}
Repeated = Annotated[list[str] | None, Parameter(negative=())]


def _flag_type(annotation: Any) -> Any:
    """Return the type to parse; all but switches and choices are left to the model, as text."""
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = [
        k for k in (typing.get_args(annotation) if union else [annotation]) if k is not type(None)
    ]
    if kinds == [bool] or (len(kinds) == 1 and typing.get_origin(kinds[0]) is Literal):
        return kinds[0]
    return str


def _kinds(annotation: Any) -> Iterator[str]:
    """Yield a word for each kind of value that the model takes."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        yield from map(str, parts)
    elif origin is Annotated:
        yield from _kinds(parts[0])
    elif origin in (typing.Union, types.UnionType):
        yield from (word for part in parts for word in _kinds(part))
    elif annotation is not type(None):
        yield {int: "INT", float: "FLOAT"}.get(annotation, "NAME")


def _grouped(parameter: inspect.Parameter) -> inspect.Parameter:
    if parameter.kind != parameter.KEYWORD_ONLY:
        return parameter.replace(annotation=Annotated[parameter.annotation, Parameter(group=FIRST)])
    about = Parameter(group=_GROUPS[parameter.name])
    return parameter.replace(annotation=Annotated[parameter.annotation, about])


def _with_placeholder(parameter: inspect.Parameter) -> inspect.Parameter:
    word = _PLACEHOLDER_OF.get(parameter.name, "NAME" if parameter.annotation == Repeated else None)
    if word is None or parameter.kind != parameter.KEYWORD_ONLY:
        return parameter
    return parameter.replace(annotation=Annotated[parameter.annotation, Parameter(metavar=word)])


def with_options(
    model: type[pydantic.BaseModel], only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command's `**options` a flag for each field; those not given are not passed."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [
            _with_placeholder(p) for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD
        ]
        added = []
        for name, field in model.model_fields.items():
            if name in signature.parameters or name in without or (only and name not in only):
                continue
            text, kind = field.description or "", _flag_type(field.annotation)
            if field.default not in (None, False) and kind is not bool:
                text += f" Default: {field.default}."
            about = Parameter(
                help=text,
                metavar=_PLACEHOLDER_OF.get(name) or "|".join(_kinds(field.annotation)),
                show_choices=False,
                show_default=False,
                negative=() if field.default is False else None,
                allow_leading_hyphen=name == "seed",
            )
            annotation = Annotated[kind | None, about]  # type: ignore[valid-type]
            keyword = inspect.Parameter.KEYWORD_ONLY
            added.append(inspect.Parameter(name, keyword, default=None, annotation=annotation))
        if issubclass(model, Placement) and not only:
            own, added = ([_grouped(parameter) for parameter in some] for some in (own, added))
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return command

    return decorate


@contextmanager
def output_kept_for_json(wanted: bool) -> Iterator[None]:
    """Send whatever is printed to standard error, by libraries written in C too."""
    if not wanted:
        yield
        return
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


class Notes:
    """Tells of a job's progress on standard error."""

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def on_status(self, news: Any) -> Control:
        return Control()
