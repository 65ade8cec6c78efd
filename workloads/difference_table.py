"""The tables of `docs/differences.md`, made from the workloads' own declarations."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from algoray.runner.facts import Difference
from algoray.workloads.common.differences import RUNNER
from algoray.workloads.registry import all_facts, base_name, find_facts

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end of generated -->)", re.DOTALL)
_FRAMEWORKS = {"jax": "JAX", "pytorch": "PyTorch", None: "both"}


def _table(title: str, differences: Iterable[Difference]) -> str:
    rows = [
        ("changes", "framework", "official faults", "official runner", "algoray"),
        ("---",) * 5,
        *(
            (
                d.kind,
                _FRAMEWORKS[d.framework],
                "`fix`" if d.only_fixed else "any",
                d.official,
                d.ours,
            )
            for d in sorted(differences, key=lambda d: d.only_fixed)
        ),
    ]
    return f"\n### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def tables() -> str:
    """Return a table for the runner, for each workload, and for what a variant adds."""
    made = [_table("Every official workload", RUNNER)]
    for facts in all_facts():
        base = find_facts(base_name(facts.name)) if facts.kind == "variant" else None
        inherited = (base and base.differences) or ()
        if own := [d for d in facts.differences or () if d not in inherited]:
            made.append(_table(facts.name, own))
    return "".join(made) + "\n"


def refreshed(page: str) -> str:
    """Return the page with its generated part made anew."""
    return _GENERATED.sub(lambda _: tables(), page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
