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

Command = TypeVar("Command", bound=Callable[..., None])
Switch = Annotated[bool, Parameter(negative=())]


# The options that a newcomer needs, which help shows first, and then the rest by subject.
FIRST = Group("Start here", sort_key=0)
_SUBJECTS = {
    FIRST: (
        "submission optimizer framework hparams set search_space objective max_steps seed out "
        "in_process resume time_scale baseline"
    ),
    Group("Tuning", sort_key=1): (
        "ruleset studies trials grid seeds objective_at objective_mode prune scheduler search "
        "group_by"
    ),
    Group("Cost", sort_key=2): (
        "dry_run max_concurrent time_limit max_gpu_hours give_up gpus_per_trial micro_batches"
    ),
    Group("The clock and evaluation", sort_key=3): (
        "budget eval_period eval_every_steps eval_splits eval_batch_size step_hint target "
        "stop_at_target"
    ),
    Group("Results and checkpoints", sort_key=4): (
        "name study trial overwrite stored_code init_from keep_checkpoints checkpoint_every "
        "wandb profile config json format pdf"
    ),
    Group("Data", sort_key=5): "data_dir synthetic local_cache loader_workers loader_placement",
    Group("Where it runs", sort_key=6): (
        "workers devices_per_worker device nodes gpus_per_node accelerator address "
        "wait_for_nodes max_restarts frozen_after install_requirements"
    ),
}
_GROUPS = {name: group for group, names in _SUBJECTS.items() for name in names.split()}
_OTHER = Group("What is trained, and how", sort_key=7)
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


def _grouped(parameter: inspect.Parameter) -> inspect.Parameter:
    named = parameter.kind == parameter.KEYWORD_ONLY
    about = Parameter(group=_GROUPS.get(parameter.name, _OTHER) if named else FIRST)
    return parameter.replace(annotation=Annotated[parameter.annotation, about])


def with_options(
    model: type[pydantic.BaseModel], only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command's `**options` a flag for each field; those not given are not passed."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = []
        for name, field in model.model_fields.items():
            if name in signature.parameters or name in without or (only and name not in only):
                continue
            text, kind = field.description or "", _flag_type(field.annotation)
            if field.default not in (None, False) and kind is not bool:
                text += f" Default: {field.default}."
            about = Parameter(
                help=text,
                show_default=False,
                negative=() if field.default is False else None,
                allow_leading_hyphen=name == "seed",
            )
            annotation = Annotated[kind | None, about]  # type: ignore[valid-type]
            keyword = inspect.Parameter.KEYWORD_ONLY
            added.append(inspect.Parameter(name, keyword, default=None, annotation=annotation))
        if not only:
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
