"""A submission in its project: what it can import, and the copy from which it runs."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import algoray
from algoray.compat.code.bundle import gather
from algoray.compat.code.loading import module_of
from algoray.compat.code.project import Project
from algoray.compat.code.traits import read_traits
from algoray.compat.official_workloads import official_names_of_workloads
from algoray.runner.errors import TrialError, UsageError
from algoray.workloads.registry import all_facts
from tests.launch import interrupted, steps
from tests.submitting import notes, submission, write

ENTRY = "entries/mine/submission.py"


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def run(**options):
    defaults = {"submission": "entries/mine", "framework": "pytorch", "seed": 0, "quiet": True}
    return algoray.run("digits", in_process=True, **{**defaults, **steps(3), **options})


HERE = "import importlib.util, os, sys, pathlib; here = os.path.dirname(__file__)\n"
WAYS = {
    "tools/rates.py": [
        "from tools.rates import RATE",
        "import tools.rates; RATE = tools.rates.RATE",
        "from tools import rates; RATE = rates.RATE",
        "from ...tools.rates import RATE",
        "RATE = importlib.import_module('tools.rates').RATE",
        "RATE = importlib.import_module('tools.' + 'rates'.lower()).RATE",
        "sys.path.append('tools'); from rates import RATE",
        "sys.path += [str(pathlib.Path(__file__).parents[2] / 'tools')]; from rates import RATE",
        "for f in ['tools']: sys.path.insert(0, f)\nfrom rates import RATE",
        "s = importlib.util.spec_from_file_location('r', 'tools/rates.py')\n"
        "s.loader.exec_module(r := importlib.util.module_from_spec(s)); RATE = r.RATE",
    ],
    "../lib-1.0/rates.py": [
        "sys.path.insert(0, os.path.join(here, '../../../lib-1.0')); from rates import RATE"
    ],
    "entries/__init__.py": ["from entries import RATE"],
    "algoperf/mine.py": [
        "from algoperf.mine import RATE",
        "from algoperf import mine as m; RATE = m.RATE",
    ],
    **{
        f"{name}/facts.py": [f"from {name}.facts import RATE"]
        for name in ("algorithms", "datasets", "runner")
    },
}


@pytest.mark.parametrize("fate", ["edited", "on another node"])
@pytest.mark.parametrize(("file", "line"), [(f, line) for f in WAYS for line in WAYS[f]])
def test_code_that_is_reached_comes_from_the_copy_and_is_hashed(file, line, fate, root, tmp_path):
    write(root, {ENTRY: HERE + line, file: "RATE = 1", "unrelated.py": "("})
    bundle, path, modules = gather(Path(ENTRY)), sys.path[:], set(sys.modules)
    reached = (root / file).resolve()
    reached.write_text("RATE = 2")
    if fate == "on another node":
        reached.unlink()
        root.rename(tmp_path / "gone")
    (tmp_path / "scratch").mkdir()
    # Python's own loader reads from the disk, so after an edit it needs the copy.
    in_place = fate == "edited" and "spec_from_file" not in line
    project = Project(bundle, None if in_place else tmp_path / "scratch")
    with module_of(project) as module:
        assert module.RATE == 1
    used = bundle.used | project.take_news()
    assert used.code[reached] == b"RATE = 1"
    assert root / "unrelated.py" not in used.code
    assert sys.path == path and not {"tools", "rates", "entries"} & (set(sys.modules) - modules)


@pytest.mark.parametrize("folder", ["'vendor'", "'VENDOR'.lower()"])
@pytest.mark.parametrize(("how", "winner"), [("append(", "root"), ("insert(0, ", "vendor")])
def test_the_order_of_the_path_decides_between_namesakes(folder, how, winner, root):
    source = f"import sys\nsys.path.{how}{folder})\nfrom rates import HOME"
    write(root, {ENTRY: source, "rates.py": "HOME = 'root'", "vendor/rates.py": "HOME = 'vendor'"})
    with module_of(gather(Path(ENTRY))) as module:
        assert winner == module.HOME


def test_code_on_the_path_is_copied_and_tells_the_framework(root, tmp_path, monkeypatch):
    step = "import jax\nget_batch_size = data_selection = update_params = jax.pmap"
    write(tmp_path, {"lib/steps.py": step})
    monkeypatch.syspath_prepend(tmp_path / "lib")
    bundle = gather(write(root, {ENTRY: "from steps import *\nimport numpy"}) / ENTRY)
    assert set(bundle.code) == {root / ENTRY, tmp_path / "lib/steps.py"}
    assert (read_traits(bundle).frameworks, read_traits(bundle).pmap) == (("jax",), True)


def test_a_source_that_leaves_the_framework_open_must_be_told(root):
    submission(root / "entries/mine", "idle", "import jax, torch", "submission.py")
    with pytest.raises(UsageError, match="Give --framework"):
        run(framework=None)


def test_a_fork_adds_modules_but_the_official_ones_are_ours(root):
    files = {
        ENTRY: """
            from algoperf import extra, spec
            from algoperf.workloads.imagenet_resnet.imagenet_pytorch import workload as resnet
            from algoperf.workloads.mnist.mnist_pytorch.workload import MnistWorkload
            from algorithmic_efficiency.workloads.mnist.workload import BaseMnistWorkload
            """,
        "algoperf/__init__.py": "from ._version import version",
        "algoperf/spec.py": "raise SystemExit",
        "algoperf/extra.py": "from . import spec",
        "algoperf/workloads/mnist/mnist_pytorch/models.py": "",
    }
    mnist, vit = (
        algoray.load_workload(n, "pytorch", size="tiny") for n in ("mnist", "imagenet_vit")
    )
    with module_of(gather(write(root, files) / ENTRY)) as module:
        assert module.extra.spec is module.spec is algoray.spec
        assert isinstance(mnist, module.BaseMnistWorkload)
        assert not isinstance(vit, module.BaseMnistWorkload | module.MnistWorkload)
    assert set(official_names_of_workloads()) == {f.name for f in all_facts()} - {"chars", "digits"}
    for line in (
        "from algoperf import halton",
        "import algoperf.workloads.mnist.mnist_pytorch.models",
    ):
        with pytest.raises(UsageError, match="does not have the official runner's algoperf"):
            module_of(gather(write(root, {ENTRY: line}) / ENTRY)).__enter__()


BUSY = """
import logging
from absl import logging as absl_logging
from algoperf.workloads.mnist.mnist_pytorch.workload import MnistWorkload

logging.basicConfig(filename="own.log", level=logging.INFO)


def keep(name, text):
    with open(name, "a") as file:
        file.write(text)


@before("update_params")
def _(global_step, workload, **_):
    assert not isinstance(workload, MnistWorkload)
    logging.info("plain %d", global_step)
    absl_logging.info("absl %d", global_step)
    keep("curve.csv", str(global_step))
    with open(Path(__file__).with_name("beside.txt"), "a") as file:
        file.write("x")
    if global_step:
        from tools import rates

        note([rates.RATE, Path("settings.txt").read_text()])
"""


@pytest.fixture
def busy(root):
    write(root, {"tools/rates.py": "RATE = 1", "settings.txt": "a", "curve.csv": ""})
    return submission(root / "entries/mine", "idle", BUSY, "submission.py")


def test_files_and_log_lines_are_kept_and_only_a_change_of_meaning_is_refused(busy, root, capsys):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for command in ("init -q", "add .", "commit -qm Start"):
        subprocess.run([*git, *command.split()], check=True)
    handlers = logging.getLogger().handlers[:]
    first = run()
    trial = Path(first.folder)
    for text in (capsys.readouterr().err, (trial / "worker_0.log").read_text()):
        assert "plain 2" in text and "absl 2" in text
    assert "plain 2" in (root / "own.log").read_text() and logging.getLogger().handlers == handlers
    assert (root / "curve.csv").read_text() == "012" and busy.with_name("beside.txt").exists()
    assert (trial / "submission_code/tools/rates.py").read_text() == "RATE = 1"
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    stored = json.loads((trial / "submission_code.json").read_text())
    assert stored["git"] == {"commit": commit, "dirty": False}

    interrupted(first, after_step=1)
    write(root, {"tools/rates.py": '"""Rates."""\nRATE = (1)  # Tuned.\n'})
    assert run(resume=True).submission_sha256 == first.submission_sha256

    interrupted(first, after_step=1)
    write(root, {"tools/rates.py": "RATE = 2", "settings.txt": "b"})
    with pytest.raises(UsageError, match=r"\(settings.txt, tools/rates.py\). Add --stored-code"):
        run(resume=True)
    busy.write_text("(")
    shutil.rmtree(root / "tools")
    assert run(stored_code=True).submission_sha256 == first.submission_sha256
    assert notes(busy) == [[1, "a"]] * 6

    write(trial, {"submission_code/tools/rates.py": "RATE = 3"})
    with pytest.raises(UsageError, match="has been edited or deleted"):
        run(stored_code=True)


def test_an_optimizer_resumes_from_its_copy_and_only_as_the_same_class(root):
    source = "import torch\nclass A(torch.optim.SGD): pass\nclass B(torch.optim.Adam): pass\n"
    write(root, {"mine.py": source})
    first = run(submission="mine.py:A", name="same")
    interrupted(first, after_step=1)
    with pytest.raises(UsageError, match=r"the optimizer was mine\.py:A"):
        run(submission="mine.py:B", name="same", resume=True)
    write(root, {"mine.py": source.replace("SGD", "RMSprop")})
    resumed = run(submission="mine.py:A", name="same", stored_code=True)
    assert resumed.weights_digest == first.weights_digest


def test_reading_a_split_that_was_left_out_names_the_flag(root):
    added = "before('update_params')(lambda eval_results, **_: [m{} for _, m in eval_results])"
    submission(root / "entries/mine", "idle", added.format("['train/loss']"), "submission.py")
    with pytest.raises(TrialError, match="needs --eval-splits all"):
        run()
    assert not run(eval_splits="all", overwrite=True).warnings
    submission(root / "entries/mine", "idle", added.format(".get('test/loss')"), "submission.py")
    assert "needs --eval-splits all" in run(overwrite=True).warnings[0]


def test_data_under_a_computed_name_is_stored_and_an_edit_to_it_is_noticed(root):
    write(root, {"settings/digits.txt": "1"})
    reading = 'lambda w, *_: note(open(f"settings/{w.facts.name}.txt").read())'
    path = submission(root, "idle", f'before("init_optimizer_state")({reading})')
    interrupted(run(submission=path), after_step=1)
    write(root, {"settings/digits.txt": "2"})
    with pytest.raises(UsageError, match=r"has changed \(settings/digits.txt"):
        run(submission=path, resume=True)
    run(submission=path, stored_code=True)
    assert notes(path) == ["1", "1"]


def test_the_roots_module_wins_over_a_sibling_of_its_name(root):
    write(root, {"helper.py": "WHOSE = 'root'", "entries/helper.py": "WHOSE = 'sibling'"})
    path = submission(root / "entries", "idle", "import helper\nnote(helper.WHOSE)")
    run(submission=path)
    assert notes(path) == ["root"]


def test_comments_and_files_that_only_some_trials_use_make_no_new_version(root):
    write(root, {"settings/0.txt": "1", "settings/1.txt": "2"})
    reading = """lambda *_: open(f"settings/{os.environ['PART']}.txt").read()"""
    path = submission(root, "idle", f'before("init_optimizer_state")({reading})')

    def names_after(study, part):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PART", part)
            run(submission=path, study=study)
        return list(algoray.score("results")["times"])

    names_after(0, "0")
    path.write_text(path.read_text() + "\n# A comment.\n")
    assert names_after(1, "1") == ["mine"]
    assert "used settings/0.txt" in " ".join(algoray.score("results")["warnings"])
    write(root, {"settings/0.txt": "3"})
    assert len(names_after(2, "0")) == 2
