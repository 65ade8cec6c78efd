"""The manual's commands parse, those marked to run do run, and its tables match the code."""

import inspect
import os
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import cyclopts
import pytest

import algoray
from algoray.cli import app, official_flags, reference
from algoray.runner.options.config import RunConfig
from algoray.scoring.options import ScoreOptions
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.entrants import NOT_FOR_COMPARE, CompareConfig
from algoray.workloads.registry import base_names, find_facts
from tests.shared_files import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
BLOCK = re.compile(r"(<!-- run -->\n)? *```(\w*)\n(.*?)```", re.DOTALL)
LONG = ("tutorial.md", "sweeps.md")
TAKES_MINUTES = (pytest.mark.release, pytest.mark.timeout(1800))


def commands(page):
    for _, language, code in BLOCK.findall(page.read_text()):
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            words = shlex.split(re.sub(r"[\[\]]| > \S+$", "", line), comments=True)
            if "algoray" in words:
                yield words[words.index("algoray") + 1 :]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(commands(page))], ids=lambda p: p.name
)
def test_every_command_parses(page):
    for words in commands(page):
        if words[0] == "submission-runner":
            assert official_flags.parse(words[1:])[0]["workload"]
            continue
        parser = cyclopts.App()
        parser.command(f"algoray.cli.{app.COMMANDS[words[0]][0]}", name=words[0])
        assert callable(parser.parse_args(app.spelled_out(words), exit_on_error=False)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=TAKES_MINUTES if page.name in LONG else (), id=page.name)
        for page in PAGES
        if "<!-- run -->" in page.read_text()
    ],
)
def test_marked_examples_run(page, tmp_path):
    variables = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    for marked, language, code in BLOCK.findall(page.read_text()):
        if marked:
            program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            assert subprocess.run([*program, code], cwd=tmp_path, env=variables).returncode == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            there = page.parent / target if target else page
            assert there.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", there.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                    page
                )


@pytest.mark.parametrize("name", base_names())
def test_the_table_of_budgets_is_the_codes(name):
    facts, target = find_facts(name), find_facts(name).target
    goal = f"{target.metric} {'>=' if target.higher_is_better else '<='} {target.validation:g}"
    figures = f"| {goal} | {facts.budget_s:,} | {facts.eval_period_s:,} | {facts.step_hint:,} |"
    lines = (ROOT / "docs/workloads.md").read_text().splitlines()
    assert figures in next(line for line in lines if f"`{name}`" in line.partition(" | ")[0])


def test_the_formats_page_names_every_field():
    page = (ROOT / "docs/formats.md").read_text()
    assert not [field for field in algoray.Result.model_fields if f"`{field}`" not in page]


def test_the_page_of_commands_is_the_codes():
    assert (ROOT / "docs/commands.md").read_text() == reference.page(), (
        "Run: python -m algoray.cli.reference > docs/commands.md"
    )


def test_the_guides_and_the_manual_stay_short():
    words = {page.name: len(page.read_text().split()) for page in MANUAL}
    guides = ("README.md", "tutorial.md", "gpu-hours.md", "handing-in.md")
    assert sum(words[name] for name in guides) < 5_000 and sum(words.values()) <= 30_098


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (algoray.run, RunConfig.model_fields.keys() - {"model_sizes"} | {"set"}),
        (algoray.sweep, SweepConfig.model_fields.keys()),
        (algoray.compare, CompareConfig.model_fields.keys() - set(NOT_FOR_COMPARE)),
        (algoray.score, ScoreOptions.model_fields.keys()),
        (algoray.report, ScoreOptions.model_fields.keys()),
    ],
)
def test_an_editor_knows_every_option(function, names):
    parameters = inspect.signature(function).parameters
    (typed,) = typing.get_args(parameters["options"].annotation)
    assert typed.__optional_keys__ == names - parameters.keys()


@pytest.mark.parametrize("command", ["run", "sweep", "compare"])
def test_help_begins_with_one_screen_and_shows_numbers_as_numbers(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    app.dispatch([command, "--help"])
    shown = capsys.readouterr().out
    assert shown.partition("╰")[0].count("\n") < 24
    assert "--batch-size INT" in shown and "--budget FLOAT" in shown and " STR" not in shown
