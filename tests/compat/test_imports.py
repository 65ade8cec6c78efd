"""Submissions of several files, with the imports that published ones have."""

import shutil
import sys
from dataclasses import replace

import pytest

from algoray.compat.code.bundle import gather
from algoray.compat.code.loading import module_of
from algoray.compat.code.traits import plain_batch_size, read_traits
from algoray.compat.official_names import official_names
from algoray.runner.errors import EditedFileError, UsageError
from tests.submitting import write

FUNCTIONS = "\nget_batch_size = init_optimizer_state = data_selection = update_params = None\n"


@pytest.mark.parametrize(
    "line",
    [
        "from .muon import Muon",
        "from . import muon; Muon = muon.Muon",
        "from muon import Muon",
        "from submissions.self_tuning.mine.muon import Muon",
        "from submissions.self_tuning.mine import muon; Muon = muon.Muon",
        "from submissions_algorithms.submissions.self_tuning.another.muon import Muon",
        "from submissions.v0_5.AlgoPerf_Team_7.external_tuning.mine.muon import Muon",
        "import submissions.mine.muon; Muon = submissions.mine.muon.Muon",
        "import submissions.mine.muon as m; Muon = m.Muon",
    ],
)
def test_each_style_reaches_the_one_module(line, tmp_path):
    entry = f"{line}\nfrom .muon import Muon as Same"
    folder = write(tmp_path / "mine", {"submission.py": entry, "muon.py": "class Muon: pass"})
    bundle = gather(folder)
    assert set(bundle.code) == {folder / "submission.py", folder / "muon.py"}
    with module_of(bundle) as module:
        assert module.Muon is module.Same
    assert "submissions" not in sys.modules and "muon" not in sys.modules


def test_three_roots_at_once_give_one_class(tmp_path):
    files = {
        "submission.py": (
            "from optimizers.shampoo.main import Config as A, B, C\n"
            "from repo.leaderboard.shampoo_submission.optimizers.shampoo.kinds import Config as D"
        ),
        "optimizers/shampoo/__init__.py": "",
        "optimizers/shampoo/kinds.py": "class Config: pass",
        "optimizers/shampoo/main.py": (
            "from .kinds import Config\nfrom kinds import Config as B\nfrom utils.blocks import C"
        ),
        "optimizers/shampoo/utils/blocks.py": "import logging\nfrom kinds import Config as C",
        "optimizers/shampoo/logging.py": "raise SystemExit('the standard library was meant')",
    }
    with module_of(gather(write(tmp_path, files))) as module:
        assert module.A is module.B is module.C is module.D


def test_another_folder_that_exists_is_the_one_meant(tmp_path):
    files = {
        "entries/mine/submission.py": "from entries.other.muon import WHOSE",
        "entries/mine/muon.py": "WHOSE = 'mine'",
        "entries/other/muon.py": "WHOSE = 'other'",
    }
    bundle = gather(write(tmp_path / "clone", files) / "entries/mine")
    shutil.rmtree(tmp_path / "clone")
    with module_of(bundle) as module:
        assert module.WHOSE == "other"


def test_libraries_are_not_taken_for_siblings(tmp_path):
    files = {
        "submission.py": "from numpy.linalg import norm\nfrom absent_library.utils import x",
        "linalg.py": "raise SystemExit",
        "numpy/notes.txt": "",
        "utils.py": "x = 1",
        "requirements.txt": "absent-library==1.0\r\n",
    }
    with pytest.raises(UsageError, match="absent_library"):
        module_of(gather(write(tmp_path, files))).__enter__()


def test_a_copy_gives_the_data_as_it_was(tmp_path):
    source = "from pathlib import Path\nTEXT = Path(__file__).with_name('weights.txt').read_text()"
    folder = write(
        tmp_path / "a b", {"my-opt.v2.py": source, "weights.txt": "old", "other.py": "("}
    )
    bundle = gather(folder / "my-opt.v2.py")
    (folder / "weights.txt").write_text("new")
    with pytest.raises(EditedFileError, match=r"weights\.txt has changed"):
        module_of(bundle).__enter__()
    with module_of(replace(bundle, from_copy=True)) as module:
        assert module.TEXT == "old"


def test_a_bom_and_crlf_are_fine_and_a_siblings_syntax_error_is_named(tmp_path):
    (tmp_path / "a.py").write_bytes(b"\xef\xbb\xbfimport helper\r\n")
    (tmp_path / "helper.py").write_text("x = 1\ndef f(:\n")
    with pytest.raises(UsageError, match=r"helper\.py has a syntax error.*line 2"):
        gather(tmp_path / "a.py")


def test_both_official_names_give_the_same_objects_and_only_for_a_while():
    with official_names():
        import algoperf.spec
        from algorithmic_efficiency import spec

        assert spec is algoperf.spec
    with pytest.raises(ModuleNotFoundError):
        import algoperf.spec


@pytest.mark.parametrize(
    ("source", "framework", "pmap"),
    [
        ("import jax\nstep = jax.pmap(abs)", "jax", True),
        ("from jax import pmap", "jax", True),
        ("import jax\n# pmap\ndef pmapped_step(): 'jax.pmap'", "jax", False),
        ("import jax, torch\nfrom algoperf import pytorch_utils", "pytorch", False),
        ("import optax, torch\nrate = optax.linear_schedule(0, 1, 9)", "pytorch", False),
        ("import jax, torch\ndef step(loss): loss.backward()", "pytorch", False),
        ("import jax, torch\nstep = jax.value_and_grad(abs)", "jax", False),
    ],
)
def test_framework_and_style_are_read_from_the_source(source, framework, pmap, tmp_path):
    traits = read_traits(gather(write(tmp_path, {"a.py": source + FUNCTIONS}) / "a.py"))
    assert (traits.frameworks[0], traits.pmap) == (framework, pmap)


def test_batch_size_is_read_early_only_from_a_function_without_side_effects(tmp_path):
    plain = "def get_batch_size(name):\n    return {'mnist': 16}[name]"
    busy = f"def get_batch_size(name):\n    open({str(tmp_path / 'ran')!r}, 'w')\n    return 8"
    write(tmp_path, {"plain.py": plain, "busy.py": busy})
    assert plain_batch_size(gather(tmp_path / "plain.py"), "mnist") == 16
    assert plain_batch_size(gather(tmp_path / "busy.py"), "mnist") is None
    assert not (tmp_path / "ran").exists()
