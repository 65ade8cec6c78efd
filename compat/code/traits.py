"""What a submission's source tells without being run, and so before any GPU is taken."""

import ast
import builtins
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from algoray.compat.code.bundle import Bundle
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework

REQUIRED = ("get_batch_size", "init_optimizer_state", "data_selection", "update_params")
_SIGNS: dict[Framework, set[str]] = {
    "jax": {"jax", "flax", "optax", "jax_sharding_utils"},
    "pytorch": {"torch", "pytorch_utils"},
}
_HARMLESS = ("ValueError", "KeyError", "NotImplementedError", "dict", "int", "str", "min", "max")


@dataclass(frozen=True)
class Traits:
    # Those that it imports; the likeliest comes first.
    frameworks: tuple[Framework, ...]
    pmap: bool
    # Whether it dates from when the runner, not the submission, passed on the dropout rate.
    old: bool
    may_shard: bool
    # Whether it uses both frameworks so evenly that its user must say which is meant.
    unclear: bool = False
    # Whether it would crash if it were given None for its hyperparameters.
    needs_hyperparameters: bool = False


def _imports(trees: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add((node.module or "").partition(".")[0])
            names |= {a.name for a in node.names if a.name.endswith("_utils")}
    return names


def _words(trees: Iterable[ast.AST]) -> set[str]:
    """Return the identifiers in the code; comments and strings do not count."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {getattr(node, fields[type(node)]) for node in nodes if type(node) in fields}


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def missing_function(path: object, names: Iterable[str]) -> UsageError:
    return UsageError(
        f"{path} does not define {', '.join(names)}. A submission needs {', '.join(REQUIRED)}; "
        "`algoray new NAME` writes one to start from."
    )


def read_traits(bundle: Bundle) -> Traits:
    """Return the submission's traits, or refuse one that plainly lacks a function."""
    trees = bundle.trees()
    entry, every = [trees[bundle.entry]], list(trees.values())
    defined = set(_bound(entry[0]))
    dynamic = "*" in defined or {"globals", "exec", "setattr"} & _words(entry)
    if not dynamic and (absent := [name for name in REQUIRED if name not in defined]):
        raise missing_function(bundle.entry, absent)

    found = [name for name, signs in _SIGNS.items() if signs & _imports(every)]
    likeliest = _likeliest(entry, every) if len(found) > 1 else None
    found.sort(key=lambda name: name != likeliest)
    own_shardings = bool({"jax_sharding_utils", "NamedSharding"} & _words(entry))
    pmap = "pmap" in _words(entry) or (not own_shardings and "pmap" in _words(every))
    pmap = pmap and "get_batch_dim_sharding" not in _words(entry)
    return Traits(
        frameworks=tuple(found),
        pmap=pmap,
        old="algorithmic_efficiency" in _imports(every),
        may_shard=bool(dynamic) or "SHARD_MODES" in defined,
        unclear=len(found) > 1 and likeliest is None,
        needs_hyperparameters=any(map(_needs_hyperparameters, every)),
    )


def _needs_hyperparameters(tree: ast.Module) -> bool:
    """Say whether a step reads a hyperparameter without first looking whether there are any."""
    for function in tree.body:
        if getattr(function, "name", None) in ("init_optimizer_state", "update_params"):
            uses = {
                (type(parent), type(node.ctx))
                for parent in ast.walk(function)
                for node in ast.iter_child_nodes(parent)
                if isinstance(node, ast.Name) and node.id == "hyperparameters"
            }
            tests = (ast.Compare, ast.BoolOp, ast.If, ast.IfExp, ast.UnaryOp)
            guarded = any(parent in tests or use is ast.Store for parent, use in uses)
            if (ast.Attribute, ast.Load) in uses and not guarded:
                return True
    return False


def _likeliest(entry: list[ast.Module], every: list[ast.Module]) -> Framework | None:
    """Return the framework that the first telling kind of evidence points to."""
    for trees in (entry, every):
        for read, jax, pytorch in (
            (_words, {"value_and_grad", "pmap", "apply_updates"}, {"backward", "autograd"}),
            (_imports, {"jax_sharding_utils"}, {"pytorch_utils"}),
            # Optax alone tells nothing, since its schedules serve any framework.
            (_imports, {"jax", "flax"}, {"torch"}),
        ):
            if (in_jax := bool(jax & read(trees))) != bool(pytorch & read(trees)):
                return "jax" if in_jax else "pytorch"
    return None


def plain_batch_size(bundle: Bundle, workload: str) -> int | None:
    """Return `get_batch_size(workload)` if that function needs nothing outside itself."""
    tree = bundle.trees()[bundle.entry]
    found = [n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name == "get_batch_size"]
    if len(found) != 1 or list(_bound(tree)).count("get_batch_size") != 1:
        return None
    space: dict[str, Any] = {"__builtins__": {name: getattr(builtins, name) for name in _HARMLESS}}
    try:
        exec(compile(ast.Module([*found], []), bundle.entry, "exec"), space)
        size = space["get_batch_size"](workload)
    except Exception:
        return None  # The worker will ask the real function.
    return size if type(size) is int and size > 0 else None
