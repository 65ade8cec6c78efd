"""Small submissions for tests: one of `tests/submissions`, with code added at its end."""

import csv
import json
import textwrap
from pathlib import Path

FRAMEWORKS = ("jax", "pytorch")
_HERE = Path(__file__).parent / "submissions"
# `before(name)` runs a function ahead of the submission's own, with the same arguments; `note`
# appends to a file of this rank's; `once` says yes the first time, across restarts too.
_HELPERS = """

import functools as _functools, json as _json, os, signal, sys, time
from pathlib import Path

NOTES = Path({notes!r})


def rank():
    return int(os.environ["RANK"]) if "RANK" in os.environ else sys.modules["jax"].process_index()


def before(name):
    def add(hook):
        own = globals()[name]

        @_functools.wraps(own)
        def both(*args, **kwargs):
            hook(*args, **kwargs)
            return own(*args, **kwargs)

        globals()[name] = both

    return add


def note(value):
    with (NOTES / f"notes_{{rank()}}.jsonl").open("a") as file:
        file.write(_json.dumps(value) + "\\n")


def once(name):
    first = not (NOTES / name).exists()
    (NOTES / name).touch()
    return first

"""


def submission(folder, base, added="", name="mine.py"):
    """Write the submission `base` (a file's stem, or a framework for its sharded one)."""
    folder.mkdir(parents=True, exist_ok=True)
    source = (_HERE / f"{base}{'_sharded' if base in FRAMEWORKS else ''}.py").read_text()
    path = folder / name
    path.write_text(source + _HELPERS.format(notes=str(folder)) + textwrap.dedent(added))
    return path


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))
    return root


def notes(path, rank=0):
    """Return and remove what the submission at this path has noted."""
    file = path.with_name(f"notes_{rank}.jsonl")
    noted = [json.loads(line) for line in file.read_text().splitlines()]
    file.unlink()
    return noted


def rows(result, name="eval_measurements.csv"):
    with (Path(result.folder) / name).open(newline="") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def fault(what, at_step=11, on_rank=0):
    """Return code that does `what` in one step of one rank, the first time that it is reached."""
    return f"""
@before("update_params")
def _(global_step, **_):
    if global_step == {at_step} and rank() == {on_rank} and once("fault"):
        {what}
"""


KILL = "os.kill(os.getpid(), signal.SIGKILL)"
FREEZE = "os.kill(os.getpid(), signal.SIGSTOP)"


# It reaches the target at the step that its point names, so times are under the test's control.
SCRIPTED = """
def update_params(workload, hyperparameters, global_step, current_param_container, **_):
    time.sleep(0.01)
    if hyperparameters.steps < 0:
        raise RuntimeError("a bad point")
    if global_step == 0:
        note(hyperparameters.steps)
    right = global_step + 1 >= hyperparameters.steps
    workload.predict = lambda _, __, b: {"accuracy": b["weights"] * right, "loss": b["weights"]}
    return {}, current_param_container, None
"""
