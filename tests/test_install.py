"""Installed for real, outside the checkout, with one framework each."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.shared_files import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    # By way of the source distribution, which must therefore be whole too.
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_has_one_package_with_every_source_file(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"algoray"}
    for folder, _, files in os.walk(ROOT / "algoray", followlinks=True):
        if (place := Path(folder).relative_to(ROOT)).name != "__pycache__":
            assert {(place / name).as_posix() for name in files} <= names


@pytest.mark.release
@pytest.mark.parametrize(
    ("origin", "extra", "absent"), [("wheel", "jax", "torch"), ("git", "torch", "jax")]
)
def test_digits_runs_in_a_new_environment(origin, extra, absent, wheel, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "new"], check=True)
    programs = tmp_path / "new/bin"
    # An older pip refuses a named requirement whose URL has no host.
    cloned = f"algoray[{extra}] @ git+file://localhost{ROOT}"
    wanted = f"{wheel}[{extra}]" if origin == "wheel" else cloned
    clean = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    subprocess.run(
        [programs / "pip", "install", "--quiet", "--no-compile", wanted], check=True, **clean
    )
    assert subprocess.run([programs / "python", "-c", f"import {absent}"], **clean).returncode
    printed = subprocess.check_output(
        [programs / "algoray", "run", "digits", "--device=cpu", "--json"], **clean
    )
    result = json.loads(printed)
    assert result["status"] == "reached" and extra in result["framework"]
