"""`algoray workloads` and `algoray algorithms`."""

from algoray.algorithms import registry
from algoray.cli.options import Switch
from algoray.cli.tables import print_table
from algoray.runner.system.files import strict_json
from algoray.workloads.custom.loading import installed
from algoray.workloads.registry import all_facts, base_name


def workloads(*, json: Switch = False) -> None:
    """List the workloads, with their targets and budgets under external tuning.

    Parameters
    ----------
    json
        Print JSON, with the variants in full.
    """
    every = all_facts()
    if json:
        plain = ("name", "kind", "summary", "budget_s", "eval_period_s", "step_hint", "batch_size")
        rows = [{**{k: getattr(f, k) for k in plain}, "target": vars(f.target)} for f in every]
        print(strict_json(rows), end="")
        return
    bases = sorted((f for f in every if f.kind != "variant"), key=lambda f: f.kind != "scored")
    print_table(
        ("workload", "scored", "target", "budget, s", "period, s", "step hint", "what"),
        (
            (
                facts.name,
                "yes" if facts.kind == "scored" else "no",
                f"{facts.target.metric} {'>=' if facts.target.higher_is_better else '<='} "
                f"{facts.target.validation:g}",
                *(f"{n:,}" for n in (facts.budget_s, facts.eval_period_s, facts.step_hint)),
                facts.summary,
            )
            for facts in bases
        ),
    )
    print("\nSelf-tuning has 1.5 times the budget. Variants, none of them scored:")
    for base in bases:
        if names := [
            f.name for f in every if f.kind == "variant" and base_name(f.name) == base.name
        ]:
            print(f"  {', '.join(names)}")
    if installed():
        print(f"From installed packages: {', '.join(sorted(installed()))}")


def algorithms(*, json: Switch = False) -> None:
    """List the built-in algorithms; each runs in both frameworks.

    Parameters
    ----------
    json
        Print JSON, with each default point and search space.
    """
    found = {name: registry.find_algorithm(name) for name in registry.names()}
    if json:
        shown = ("summary", "default", "default_origin", "search_space", "space_origin", "entries")
        rows = [{"name": n, **{k: getattr(a, k) for k in shown}} for n, a in found.items()]
        print(strict_json(rows), end="")
        return
    print_table(
        ("algorithm", "default point", "search space", "what"),
        ((name, a.default_origin, a.space_origin, a.summary) for name, a in found.items()),
    )
    print("\nThe leaderboard's entries that they reproduce:")
    for name, algorithm in found.items():
        for framework, entry in algorithm.entries.items():
            print(f"  {name} in {framework} is {entry}")
