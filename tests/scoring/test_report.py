import html
import json
import os
import re
import shutil
import subprocess
from itertools import product

import numpy as np
import pytest

import algoray
from algoray.cli.report import report
from algoray.runner.errors import UsageError
from algoray.scoring.show.tuning_figures import is_log_spaced
from algoray.scoring.versions import Target
from tests.scoring.logs import official_trial, our_trial, public

MARKUP_NAME = "_<img src=x onerror=document.title=1> & $a_$"
# Runs in the page once it has loaded, and leaves what it measured in the DOM.
PROBE = """<script>
let errors = [];
addEventListener("error", event => errors.push(event.message));
addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const shown = () => all("figure[id]").filter(f => f.offsetHeight > 50).map(f => f.id);
  const isCurves = id => id.startsWith("curves");
  const outside = all("figure svg").filter(svg => svg.checkVisibility()).flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    return [...svg.querySelectorAll("text")].filter(text => {
      const box = text.getBoundingClientRect();
      return box.left < frame.left - 1 || box.right > frame.right + 1
        || box.top < frame.top - 1 || box.bottom > frame.bottom + 1;
    });
  });
  all("tr[data-pen]")[0].dispatchEvent(new Event("mouseenter"));
  const found = {
    errors,
    names: all("#ranking tbody .name").map(cell => cell.childNodes[1].textContent),
    figures: shown(),
    switched: all("#curves input").map(input => (input.click(), shown()).filter(isCurves)),
    bands: all("#curves-steps [id$=-band]").length,
    labels: all("figure svg text").map(text => text.textContent),
    outside: outside.map(text => text.textContent),
    overflowing: [document.documentElement, ...all(".scroll")]
      .filter(box => box.scrollWidth > box.clientWidth).length,
    fetched: performance.getEntriesByType("resource").length + all("img, script[src]").length,
    dimmed: all("#profiles .dim[id$=-profile]").length,
  };
  document.body.innerHTML = "<pre id=found></pre>";
  document.getElementById("found").textContent = JSON.stringify(found);
});
</script>"""


def browse(page):
    browser = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    probed = page.with_name("probed.html")
    probed.write_bytes(page.read_bytes().replace(b"<head>", b"<head>" + PROBE.encode(), 1))
    command = [
        browser,
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent / 'profile'}",
        *("--window-size=1200,900", "--dump-dom", probed.as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.S)[1]))


def assert_sound(found, submissions):
    assert found["errors"] == found["outside"] == []
    assert found["overflowing"] == found["fetched"] == 0
    assert len(found["names"]) == submissions
    assert found["figures"] == ["profiles", "curves-seconds", "time"]
    assert found["switched"][:2] == [["curves-seconds"], ["curves-steps"]]
    assert found["dimmed"] == submissions - 1


def test_a_sweep_gets_a_page_and_its_figures_as_pdf(tmp_path, capsys):
    root = tmp_path / "results"
    for trial, time_s in enumerate([2.0, None, 3.0], 1):
        point = {"rate": 10.0**-trial, "style": f"<b>{trial}", "fixed": 1}
        our_trial(root, f"a/study_0/digits_jax/trial_{trial}", time_s, point=point)
    our_trial(root, "a/study_0/digits_jax/trial_4", None, status="pruned", table=False)
    (root / "notes.txt").touch()
    report(str(root), pdf=tmp_path / "figures")
    page = (root / "report.html").read_text()
    assert "report.html" in capsys.readouterr().out
    assert all(part in page for part in ("≥ 0.96", "budget", "&lt;b&gt;1", "pruned", "notes.txt"))
    assert "<b>1" not in page
    assert str(tmp_path) not in page
    assert {path.stem: path.read_bytes()[:4] for path in (tmp_path / "figures").iterdir()} == (
        dict.fromkeys(["curves", "time_spent", "hyperparameters_a"], b"%PDF")
    )


def test_a_sweep_in_which_nothing_ran_still_gets_a_page(tmp_path):
    our_trial(tmp_path, "a/study_0/digits_jax/trial_1", None, status="failed", table=False)
    report(str(tmp_path), out=tmp_path / "page.html")
    assert "1 failed" in (tmp_path / "page.html").read_text()
    with pytest.raises(UsageError, match="Give --pdf a folder"):
        report(str(tmp_path), pdf=tmp_path / "page.html")


@pytest.mark.slow
def test_the_page_works_offline_in_a_browser(tmp_path):
    count = 17
    names = [MARKUP_NAME, *(f"optimizer_with_a_rather_long_name_{n}" for n in range(1, count))]
    for number, name in enumerate(names):
        for workload in ("ogbg", "wmt", "criteo1tb", "librispeech_deepspeech"):
            where = f"{name}/study_0/{workload}_jax/trial_1"
            official_trial(tmp_path / "logs", where, 2000.0 + 300 * number, evaluations=12)
    report(str(tmp_path / "logs"), out=tmp_path)
    found = browse(tmp_path / "report.html")
    assert_sound(found, count)
    assert found["names"][0].strip() == MARKUP_NAME
    assert any(label.startswith("_<img") and label.endswith("$a_$") for label in found["labels"])


def short_runs(root, names, seeds, points):
    """Write runs on a workload of the user's own that end far from its target."""
    rng, target = np.random.default_rng(0), Target("loss", 0.01, False)
    for (number, name), seed, trial in product(enumerate(names), range(seeds), range(points)):
        rate = 10 ** (-4 + 3 * (trial + 0.5) / points)
        where, point = f"{name}/study_{seed}/shapes_jax/trial_{trial + 1}", {"rate": rate}
        point["decay"] = round(0.1 * (trial * 7 % 10), 1)
        folder = our_trial(root, where, None, target=target, point=point, end_s=2.0)
        steps = np.arange(1, 400, 20)
        speed = 0.02 / (1 + number / 2 + (np.log10(rate) + 2.5) ** 2) * rng.uniform(0.85, 1.15)
        losses = 0.6 + 1.7 * np.exp(-speed * steps)
        rows = [f"{s},{s / 200},{loss}" for s, loss in zip(steps, losses, strict=True)]
        header = "global_step,score,validation/loss"
        (folder / "eval_measurements.csv").write_text("\n".join([header, *rows, ""]))
        rows = [f"{row},{(loss - 0.6) * 3}" for row, loss in zip(rows, losses, strict=True)]
        (folder / "measurements.csv").write_text("\n".join([f"{header},<i>norm", *rows, ""]))


@pytest.mark.slow
def test_short_runs_are_compared_by_their_curves(tmp_path):
    short_runs(tmp_path, ["mine"], seeds=2, points=3)
    page = algoray.report(tmp_path, x_axis="steps", pdf=tmp_path / ".figures").read_text()
    assert all(
        part in page for part in ("best loss", "&lt;i&gt;norm", '"x-steps" checked', "-band")
    )
    assert "leaderboard" not in page.lower() and "<i>norm" not in page
    assert {path.stem for path in (tmp_path / ".figures").iterdir()} == {
        *("curves", "logged", "time_spent"),
        "hyperparameters_mine_shapes",
    }


@pytest.mark.parametrize(
    ("values", "log"),
    [([1e-3, 3e-3, 1e-2], True), ([1e-4, 0.1], True), ([0.01, 0.1, 0.2, 0.3, 0.4, 0.5], False)],
)
def test_log_spaced_values_get_a_log_axis(values, log):
    assert is_log_spaced(values) == log


@pytest.mark.slow
@pytest.mark.parametrize(("names", "seeds", "points"), [("a", 1, 1), ("ab", 5, 50)])
def test_one_and_five_hundred_short_runs_make_a_sound_page(tmp_path, names, seeds, points):
    short_runs(tmp_path / "runs", names, seeds, points)
    found = browse(algoray.report(tmp_path / "runs", out=tmp_path))
    assert found["errors"] == found["outside"] == []
    assert found["overflowing"] == found["fetched"] == 0
    assert found["figures"] == ["curves-seconds", "logged", "time"]
    assert found["switched"] == [["curves-seconds"], ["curves-steps"], ["curves-examples"]]
    assert found["bands"] == len(names) * (seeds > 1)


@pytest.mark.release
@pytest.mark.parametrize("name", ["v0.5_external_tuning", "a100_self_tuning"])
def test_the_public_logs_make_a_sound_page(tmp_path, name):
    root, expected = public(name)
    report(str(root), out=tmp_path, reference=expected["reference"])
    assert_sound(browse(tmp_path / "report.html"), len(expected["submissions"]))
