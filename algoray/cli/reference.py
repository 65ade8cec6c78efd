"""The manual's page on the commands and the API: `python -m algoray.cli.reference > FILE`."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import cyclopts

import algoray
from algoray.cli.app import COMMANDS

_HEAD = """# Commands and API

This page is generated from the code. The commands, their flags, their `--json` output and the names
under [Python](#python) are public. Everything else may change.
"""
# These mean the same wherever they appear, in whichever words a command's help says so.
_ALIKE = (
    *("--json", "--set", "--submission", "--optimizer"),
    *("--hparams", "--framework", "--data-dir", "--in-process"),
)


def _commands() -> Iterator[tuple[str, cyclopts.App]]:
    root = cyclopts.App(name="algoray")
    for name, (place, _) in COMMANDS.items():
        root.command(f"algoray.cli.{place}", name=name)
    # The others are described by how they differ from `run`.
    for name in sorted(COMMANDS, key=lambda name: (name != "run", name != "sweep")):
        inner = [each for each in root[name] if not each.startswith("-")]
        yield from ((f"{name} {each}", root[name][each]) for each in inner)
        if not inner:
            yield name, root[name]


def _flags(command: cyclopts.App) -> dict[str, str]:
    """Return the line of each flag."""
    lines = {}
    for argument in command.assemble_argument_collection(parse_docstring=True):
        if argument.field_info.kind != inspect.Parameter.KEYWORD_ONLY or not argument.show:
            continue
        choices = "|".join(argument.get_choices() or ()) or argument.parameter.metavar or ""
        usage = f"{argument.name} {choices}" if "|" in choices else argument.name
        names = [usage, *(name for name in argument.negatives if name.startswith("--no-"))]
        text = " ".join((argument.parameter.help or "").split())
        lines[argument.name] = f"- {_listed(names)}: {text}\n"
    return lines


def _section(name: str, command: cyclopts.App, earlier: dict[str, dict[str, str]]) -> str:
    flags = _flags(command)
    said = {line for lines in earlier.values() for line in lines.values()}
    shared = [flag for flag, line in flags.items() if line in said or (earlier and flag in _ALIKE)]
    summary = (inspect.getdoc(command.default_command) or "").partition("\n")[0]
    nearest = min(earlier, key=lambda other: len(earlier[other].keys() ^ set(shared)), default="")
    lacking = [flag for flag in earlier.get(nearest, ()) if flag not in flags]
    further = [flag for flag in shared if flag not in earlier[nearest]]
    if len(lacking) + len(further) + 4 < len(shared):
        summary += f" It takes the flags of `{nearest}`"
        summary += f" but for {_listed(lacking)}" * bool(lacking)
        summary += f", and also {_listed(further)}." if further else "."
    elif shared:
        summary += f" It takes {_listed(shared)}."
    earlier[name] = flags
    own = "".join(line for flag, line in flags.items() if flag not in shared)
    return f"\n## `{name}`\n\n{summary}\n" + (f"\n{own}" if own else "")


def _listed(flags: list[str]) -> str:
    return ", ".join(f"`{flag}`" for flag in flags)


def _signature(function: Any) -> str:
    def spelt(parameter: inspect.Parameter) -> str:
        return f"**{parameter.name}" if parameter.kind == parameter.VAR_KEYWORD else parameter.name

    return f"({', '.join(map(spelt, inspect.signature(function).parameters.values()))})"


def _api() -> str:
    lines = []
    for name in algoray.__all__:
        member = getattr(algoray, name)
        call = _signature(member) if inspect.isfunction(member) else ""
        summary = (inspect.getdoc(member) or "").partition("\n\n")[0]
        lines.append(f"- `algoray.{name}{call}`: {' '.join(summary.split())}\n")
    return (
        "\n## Python\n\nThe `options` are the command's flags with underscores, and your editor "
        "completes them.\n\n" + "".join(lines)
    )


def page() -> str:
    earlier: dict[str, dict[str, str]] = {}
    return _HEAD + "".join(_section(*each, earlier) for each in _commands()) + _api()


if __name__ == "__main__":
    sys.stdout.write(page())
