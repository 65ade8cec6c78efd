"""The one rule for the user's code: what a trial stores, hashes, runs later and exports."""

import builtins
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.compat.code import working_folder
from algoray.compat.code.bundle import gather
from algoray.compat.code.loading import module_of
from algoray.compat.code.project import Project
from algoray.runner.errors import UsageError
from algoray.workloads.custom import loading
from tests.launch import interrupted, steps
from tests.submitting import notes, submission, write

SECRET = "MADE-UP-SECRET"
OPTIMIZER = """
import torch
from {home} import RATE


class Plain(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr=lr, momentum=RATE)
"""
WORKLOAD = """
import json, pathlib
import algoray, numpy as np

WIDTH = json.loads(pathlib.Path(__file__).with_name("sizes.json").read_text())


def data(_):
    inputs = np.random.default_rng(0).normal(size=(64, 4))
    return dict.fromkeys(["train", "validation"], (inputs, (inputs[:, 0] > 0) * 1))


def torch_model():
    from model import make

    return make(WIDTH)


WORKLOAD = algoray.CustomWorkload(
    name={name!r}, data=data, torch_model=torch_model, target=1e-9,
    budget_s=300, eval_period_s=100, step_hint=30, batch_size=16,
)
"""
MODEL = """
from torch import nn

def make(width):
    return nn.Sequential(nn.Linear(4, {times} * width), nn.Linear({times} * width, 2))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_known", {})
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def run(workload="digits", **options):
    usual = {"submission": "mine", "in_process": True, "seed": 0, "quiet": True, **steps(3)}
    return algoray.run(workload, "pytorch", **usual | options)


def mine(added, folder="mine"):
    return submission(Path(folder).absolute(), "idle", added, "submission.py")


def stored(result, role="submission"):
    top = Path(result.folder, f"{role}_code")
    return {path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file()}


def leaks(*tops):
    files = (path for top in tops for path in Path(top).rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def workload(root, name, times=1):
    files = {"workload.py": WORKLOAD.format(name=name), "model.py": MODEL.format(times=times)}
    write(root / name, {**files, "sizes.json": "3"})
    return f"{name}/workload.py"


def test_only_what_is_imported_or_read_is_stored_and_nothing_is_patched(root):
    files = ["table.txt", "RATES", "named.txt", "mine/unused.py", "mine/notes.md", "best.json"]
    write(root, dict.fromkeys(files, "1"))
    path = mine("""
    import builtins, io, numpy, runpy
    runpy.run_path(sys.modules["algoray"].__path__[0] + "/runner/wording.py")
    NAME = "named.txt"
    numpy.loadtxt("table" + ".txt"), os.close(os.open("RATES", os.O_RDONLY))
    Path("best.json").read_text(), Path("draft").write_text("2"), os.replace("draft", "best.json")
    note([type(builtins.open).__name__, io.open is builtins.open])
    """)
    assert stored(run()) == {"mine/submission.py", "table.txt", "RATES"}
    assert notes(path) == [[type(builtins.open).__name__, True]]


@pytest.mark.parametrize("with_git", [True, False])
def test_hidden_and_ignored_files_work_but_reach_no_results(with_git, root, tmp_path, capsys):
    secrets = ["mine/.token", "mine/key.json", ".private/rates.txt", "mine/unread.env"]
    write(root, {**dict.fromkeys(secrets, SECRET), "mine/local.py": f"KEY = {SECRET!r}"})
    write(root, {".gitignore": "key.json\n*.env\nlocal.py\n", "mine/public.txt": ""})
    (root / "mine/linked.txt").symlink_to(root / "mine/.token")
    read = ["mine/public.txt", "mine/linked.txt", *secrets[:3]]
    mine(f"import local\nfor name in {read}: Path(name).read_text()")
    if with_git:
        subprocess.run(["git", "init", "-q"], check=True)
    first = run()
    assert stored(first) == {"mine/submission.py", "mine/public.txt"}
    dispatch(["export", "results", "--out", str(tmp_path / "entry")])
    said = "".join(capsys.readouterr())
    assert all(name in said for name in (".token", "key.json", "rates.txt", "local.py"))
    assert not leaks("results", tmp_path / "entry")

    interrupted(first, after_step=1)
    assert run(resume=True).submission_sha256 == first.submission_sha256
    interrupted(first, after_step=1)
    write(root, {"mine/key.json": "another"})
    with pytest.raises(UsageError, match=r"has changed \(mine/key.json"):
        run(resume=True)
    with pytest.raises(UsageError, match=r"key\.json has changed or is gone"):
        run(stored_code=True)


@pytest.mark.parametrize("pattern", ["*", "scratch/", "scratch/*"])
def test_a_submission_that_git_ignores_as_a_whole_has_no_git(pattern, root):
    write(root, {".gitignore": pattern, "scratch/mine/helper.py": "", "scratch/mine/a.txt": ""})
    write(root, {"scratch/mine/.token": SECRET})
    read = "[Path(__file__).with_name(name).read_text() for name in ('a.txt', '.token')]"
    path = mine(f"import helper\n{read}", "scratch/mine")
    subprocess.run(["git", "init", "-q"], check=True)
    assert path.with_name("a.txt") in gather(path).working_folder.files
    names = {Path(name).name for name in stored(run(submission=path))}
    assert names == {"submission.py", "helper.py", "a.txt"}


def test_a_data_file_that_is_edited_meanwhile_is_read_as_it_was(root):
    write(root, {"rate.txt": "old", ".gitignore": "logs/", "logs/earlier.txt": ""})
    path = mine(f"""
    @before("update_params")
    def _(global_step, **_):
        if global_step == 2 and once("edit"):
            __import__("subprocess").run(["sh", "-c", "echo new > {root}/rate.txt"])
        note(Path("rate.txt").read_text())
        Path("logs/last.txt").write_text(str(global_step))
    """)
    result = run(max_restarts=0)
    assert result.steps == 3 and set(notes(path)) == {"old"}
    assert (root / "logs/last.txt").read_text() == "2"


def test_another_node_gets_the_working_folder_by_rays_rule(root, tmp_path, monkeypatch):
    monkeypatch.setattr(working_folder, "LIMIT_BYTES", 10_000)
    names = ["a/b.txt", ".settings", "key.json", "a/big.log", "logs/old.txt", "venv/x.py"]
    write(root, {**dict.fromkeys(names, "1"), "huge.bin": "1" * 20_000})
    write(root, {".gitignore": "key.json\nlogs/", "a/.rayignore": "*.log"})
    bundle = gather(
        write(root, {"mine.py": "def read(name): return open(name).read()"}) / "mine.py"
    )
    root.rename(tmp_path / "gone")
    (tmp_path / "scratch").mkdir()
    with module_of(Project(bundle, tmp_path / "scratch")) as module:
        sent = {path.as_posix() for path in Path().rglob("*") if path.is_file()}
        assert sent == {"mine.py", "a/b.txt", ".settings", ".gitignore", "a/.rayignore"}
        assert Path("logs").is_dir() and bundle.working_folder.over_limit
        for name in ("key.json", "huge.bin"):
            with pytest.raises(UsageError, match=f"{name}, which this node does not see"):
                module.read(name)


@pytest.mark.parametrize("way", ["PYTHONPATH", "editable"])
@pytest.mark.parametrize("name", ["my_optimizers.Plain", "my_optimizers.plain.Plain"])
def test_an_optimizer_with_a_dotted_name_is_stored_and_hashed(way, name, tmp_path, monkeypatch):
    files = {
        "__init__.py": "from .plain import Plain",
        "plain.py": OPTIMIZER.format(home="my_optimizers.rates"),
        "rates.py": "RATE = 0.5",
    }
    library = write(tmp_path / "src/my_optimizers", files)
    monkeypatch.setattr(sys, "path", [*sys.path, str(library.parent)])
    if way == "editable":
        write(tmp_path, {"user-site/mine.pth": str(library.parent)})
        monkeypatch.setattr("site.USER_SITE", str(tmp_path / "user-site"))
    first = run(submission=name)
    assert stored(first) == set(files) and "my_optimizers" not in sys.modules
    interrupted(first, after_step=1)
    write(library, {"rates.py": "RATE = 0.9"})
    with pytest.raises(UsageError, match=r"has changed \(.*rates.py"):
        run(submission=name, resume=True)
    assert run(submission=name, name="edited").submission_sha256 != first.submission_sha256
    shutil.rmtree(library)
    assert run(submission=name, stored_code=True).weights_digest == first.weights_digest


def test_a_workloads_modules_and_data_are_stored_and_checked(root, say):
    path = str(root / workload(root, "narrow"))
    first = run(path, submission="nadamw")
    assert {Path(name).name for name in stored(first, "workload")} == {
        "workload.py",
        "model.py",
        "sizes.json",
    }
    interrupted(first, after_step=1)
    write(root, {"narrow/sizes.json": "5"})
    with pytest.raises(UsageError, match=r"the workload has changed \(.*sizes.json"):
        run(path, submission="nadamw", resume=True)
    other = run(path, submission="nadamw", study=1)
    assert not {text for text in first.departures if "your own" in text} & {*other.departures}
    shutil.rmtree(root / "narrow")
    loading._known.clear()
    assert run(path, submission="nadamw", stored_code=True).weights_digest == first.weights_digest
    loading._known.clear()
    row = json.loads(say(f"eval {first.folder} --json"))
    assert row["validation/loss"] == pytest.approx(first.metrics["validation/loss"], abs=1e-6)


def test_two_workloads_keep_their_modules_apart_and_an_export_has_all_that_was_used(root):
    write(root, {"mine/settings/narrow.json": "8", "mine/settings/wide.json": "16"})
    mine("def get_batch_size(name): return int(open(f'mine/settings/{name}.json').read())")
    paths = [workload(root, "narrow"), workload(root, "wide", times=4)]
    options = {"in_process": True, "studies": 1, "quiet": True, **steps(2)}
    trials = algoray.sweep(paths, "pytorch", "mine", **options).trials
    widths = [np.size(algoray.load_checkpoint(t.folder).params["0.bias"].numpy()) for t in trials]
    assert widths == [3, 12] and "model" not in sys.modules
    dispatch(["export", "results", "--out", "entry"])
    exported = {path.name for path in Path("entry/submissions").rglob("*.json")}
    assert exported == {"narrow.json", "wide.json"}
    assert "4 * width" in Path("entry/workloads/wide/model.py").read_text()


@pytest.mark.parametrize("pattern", ["private/", "private/*", "private/key.txt"])
def test_an_ignored_folder_is_private_though_it_is_a_repository(pattern, root):
    files = {"private/key.txt": SECRET, "open/a.txt": "", "own.key": SECRET, "mine.py": ""}
    write(root, {**files, ".gitignore": f"{pattern}\n*.key"})
    # A repository of dotfiles ignores all the projects below it.
    write(root.parent, {".gitignore": "*"})
    for folder in ("..", ".", "private", "open"):
        subprocess.run(["git", "init", "-q", folder], check=True)
    found = Project(gather(root / "mine.py")).private_among([root / name for name in files])
    assert found == {root / "private/key.txt", root / "own.key"}


def test_the_data_is_not_stored_when_the_project_is_the_data_dir(root):
    path = Path(workload(root, "blobs"))
    write(root, {"patients.csv": SECRET})
    reads = "def data(folder):\n    (folder / 'patients.csv').read_text()"
    path.write_text(path.read_text().replace("def data(_):", reads))
    result = run(str(path), submission="adamw", data_dir=".")
    assert stored(result, "workload") == {"blobs/workload.py", "blobs/model.py"}
    assert not leaks("results")
    assert root / "patients.csv" not in gather(path).without_unused_secrets(root).files


def test_a_file_opened_for_update_is_input_unless_the_code_changes_it(root):
    write(root, {"rate.txt": "0.1", "count.txt": ""})
    mine("""
    with open("rate.txt", "r+") as file:
        RATE = file.read()
    @before("update_params")
    def _(**_):
        with open("count.txt", "r+") as file:
            file.read(), file.write("x")
    """)
    run(max_steps=2)
    run(resume=True)
    assert (root / "count.txt").read_text() == "xxx"
    write(root, {"rate.txt": "0.5"})
    with pytest.raises(UsageError, match=r"has changed \(rate.txt\)"):
        run(resume=True, max_steps=4)


def test_a_comment_in_a_workload_leaves_its_conditions_alone(root):
    path = Path(workload(root, "blobs"))
    tasks = []
    for name, added in {"first": "", "comment": "# Tuned.\n", "edit": "WIDTH = 5\n"}.items():
        path.write_text(path.read_text() + added)
        tasks.append(run(str(path), submission="adamw", name=name, max_steps=1).conditions.task)
    assert tasks[0] == tasks[1] != tasks[2]
