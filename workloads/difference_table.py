"""The tables of `docs/differences.md`, made from the workloads' own declarations."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from algoray.runner.facts import Difference
from algoray.workloads.common.differences import RUNNER
from algoray.workloads.registry import all_facts, base_name, find_facts

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end of generated -->)", re.DOTALL)
_FRAMEWORKS = {"jax": " in JAX", "pytorch": " in PyTorch", None: ""}


def _row(workloads: list[str], difference: Difference) -> tuple[str, ...]:
    changes = difference.kind + _FRAMEWORKS[difference.framework]
    names = ", ".join(f"`{name}`" for name in workloads) or "all"
    return names, changes, difference.official, difference.ours


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    header = [("workloads", "changes", "official runner", "algoray"), ("---",) * 4]
    return "\n" + "".join(f"| {' | '.join(row)} |\n" for row in [*header, *rows])


def tables() -> str:
    """Return a table of the default's differences, and one of those that `fix` adds."""
    workloads: dict[Difference, list[str]] = {difference: [] for difference in RUNNER}
    for facts in all_facts():
        base = find_facts(base_name(facts.name)) if facts.kind == "variant" else None
        for difference in facts.differences or ():
            if difference not in ((base and base.differences) or ()):
                workloads.setdefault(difference, []).append(facts.name)
    kept, fixed = (
        _table(_row(names, each) for each, names in workloads.items() if each.only_fixed is wanted)
        for wanted in (False, True)
    )
    return f"{kept}\n### With `--official-faults fix`\n{fixed}\n"


def refreshed(page: str) -> str:
    """Return the page with its generated part made anew."""
    return _GENERATED.sub(lambda _: tables(), page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
