"""The manual's commands parse, those marked to run do run, and its tables match the code."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import cyclopts
import pytest

import algoray
from algoray.cli import app, official_flags
from algoray.workloads.registry import base_names, find_facts
from tests.shared_files import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- run -->\n)? *```(\w*)\n(.*?)```", re.DOTALL)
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
        parser.command(f"algoray.cli.{app._COMMANDS[words[0]][0]}", name=words[0])
        assert callable(parser.parse_args(app.spelled_out(words), exit_on_error=False)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=TAKES_MINUTES if page.name == "tutorial.md" else (), id=page.name)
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


def test_the_formats_page_names_every_field_and_public_name():
    page = (ROOT / "docs/formats.md").read_text()
    names = [f"`{field}`" for field in algoray.Result.model_fields] + algoray.__all__
    assert not [name for name in names if name not in page]
