import ast
import doctest
import importlib
import re
import subprocess
import sys
import tomllib

import pytest

import algoray
from tests.shared_files import ROOT

FOLDERS = sorted(path.name for path in (ROOT / "algoray").iterdir() if path.is_symlink())
FILES = [
    path
    for top in (*FOLDERS, "algoray/cli", "algoray/launch")
    for path in (ROOT / top).rglob("*.py")
]
BLOCKING = """
import importlib, sys

sys.modules.update(dict.fromkeys({blocked!r}))  # As if they were not installed.
for name in {modules!r}:
    importlib.import_module(name)
"""


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("algoray", *parts[parts[0] == "algoray" :])).removesuffix(".__init__")


def family_of(path):
    return next((name for name in ("jax", "torch") if path.name.startswith(f"{name}_")), None)


def test_each_folder_is_linked_built_and_layered():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    layers = " ".join(project["importlinter"]["contracts"][0]["layers"])
    sources = {p.parent.name for p in ROOT.glob("[a-z]*/*.py")} - {
        "algoray",
        "tests",
        "benchmarks",
        "docs",
    }
    assert sources == set(FOLDERS)
    for name in FOLDERS:
        assert (ROOT / "algoray" / name).resolve() == ROOT / name
        assert name in project["hatch"]["build"]["only-include"]
        assert project["hatch"]["build"]["targets"]["wheel"]["sources"][name] == f"algoray/{name}"
        assert f"algoray.{name}" in layers


def test_datasets_does_not_hide_the_package_of_that_name():
    assert not (ROOT / "datasets/__init__.py").exists()


@pytest.mark.parametrize(
    ("family", "blocked"),
    [
        (None, {"jax", "flax", "optax", "torch"}),
        ("jax", {"torch", "ray"}),
        ("torch", {"jax", "ray"}),
    ],
)
def test_a_file_imports_only_the_framework_in_its_name(family, blocked):
    modules = [module_of(path) for path in FILES if family_of(path) == family]
    code = BLOCKING.format(blocked={*blocked, "tensorflow"}, modules=modules)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert modules and done.returncode == 0, done.stderr


def test_help_imports_nothing_heavy():
    code = "import sys, algoray.cli.app as app; app.dispatch(['--help']); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "sweep" in printed
    assert not {"ray", "jax", "torch", "numpy", "pydantic"} & set(printed)


def test_every_public_name_exists():
    assert all(getattr(algoray, name) is not None for name in algoray.__all__)


@pytest.mark.parametrize("name", [module_of(path) for path in FILES if ">>> " in path.read_text()])
def test_docstring_examples_run(name):
    outcome = doctest.testmod(importlib.import_module(name))
    assert outcome.attempted and not outcome.failed


def names_of_rays(tree):
    """Yield each dotted name that the code imports from Ray, or reaches through such an import."""
    known = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                known[alias.asname or alias.name.partition(".")[0]] = (
                    name if alias.asname or "." not in alias.name else alias.name.partition(".")[0]
                )
                yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            yield f"{known.get(first, first)}.{rest}"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def private_parts(path):
    private = re.compile(r"ray(\.\w+)*\.(_(?!_version__)|experimental)")
    return [name for name in names_of_rays(ast.parse(path.read_text())) if private.match(name)]


def test_only_one_short_file_reaches_rays_private_parts():
    internals = ROOT / "cluster/internals.py"
    assert [path for path in FILES if private_parts(path)] == [internals]
    assert len(internals.read_text().splitlines()) < 100


def test_no_test_imports_another():
    importing = re.compile(r"^\s*(from|import) tests[\w.]*[. ](import )?test_", re.MULTILINE)
    assert not [
        path for path in (ROOT / "tests").rglob("*.py") if importing.search(path.read_text())
    ]
