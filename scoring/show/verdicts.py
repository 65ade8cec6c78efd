"""Experiments in words, as JSON and as tables."""

import math
import statistics
from dataclasses import asdict
from typing import Any

from algoray.runner.errors import unknown
from algoray.runner.wording import counted
from algoray.scoring.rank.differences import LEVEL, StepRatio
from algoray.scoring.rank.experiments import Experiment, Findings, Verdict
from algoray.scoring.rank.rows import Row, step_cost_s
from algoray.scoring.read.layout import printable
from algoray.scoring.show.tables import TextTable, as_latex, as_markdown

FORMAT_VERSION = 1


def _signed(experiment: Experiment, badness: float) -> float:
    """Return the objective's own value; adding zero turns a negative zero into a plain one."""
    return (badness if experiment.objective.mode == "min" else -badness) + 0.0


def interval(experiment: Experiment, verdict: Verdict) -> dict[str, float | None]:
    """Return the entrant's objective less the baseline's."""
    if (found := verdict.difference) is None:
        return dict.fromkeys(("mean", "low", "high"))
    mean = _signed(experiment, found.mean)
    if found.margin is None:
        return {"mean": mean, "low": None, "high": None}
    return {"mean": mean, "low": mean - found.margin, "high": mean + found.margin}


def _decimals(experiment: Experiment) -> int:
    """Return enough decimals to show the narrowest margin with two digits."""
    margins = [v.difference.margin for v in experiment.verdicts if v.difference]
    least = min((margin for margin in margins if margin), default=1e-3)
    return min(max(1 - math.floor(math.log10(least)), 1), 6)


def _metric(experiment: Experiment) -> str:
    return experiment.objective.column.replace("/", " ").replace("_", " ")


def spell_ratio(ratio: StepRatio | None) -> str:
    """Return a ratio, or the bound on it, which is rounded outwards."""
    if ratio is None:
        return ""
    if ratio.value is not None:
        return f"{ratio.value:.2f}"
    if ratio.at_least is not None:
        return f"> {math.floor(100 * ratio.at_least) / 100:.2f}"
    return f"< {math.ceil(100 * (ratio.at_most or 0)) / 100:.2f}"


def sentence(experiment: Experiment, verdict: Verdict) -> str:
    name, baseline, found = verdict.row.name, experiment.baseline.name, verdict.difference
    if not (verdict.row.is_complete and experiment.baseline.is_complete):
        return f"There is no verdict yet on {name}: trials are unfinished. Carry on with --resume."
    if found is None:
        rows = (verdict.row, experiment.baseline)
        lost = [
            f"{row.name} diverged on {row.diverged} of {counted(len(row.finals), 'seed')}"
            if row.finals
            else f"no trial of {row.name} ran to its end"
            for row in rows
            if row.diverged or not row.finals
        ]
        return f"No difference between {name} and {baseline} can be given: {' and '.join(lost)}."
    digits, metric = _decimals(experiment), _metric(experiment)
    mean = f"{_signed(experiment, found.mean):+.{digits}f}"
    if found.margin is None:
        return (
            f"No difference between {name} and {baseline} was shown: one seed gives {mean} in "
            f"{metric}, and cannot say how much of that is chance."
        )
    low, high = (_signed(experiment, found.mean) + side * found.margin for side in (-1, 1))
    seeds = counted(found.seeds, "paired seed" if found.paired else "seed")
    figures = f"{mean} in {metric} ({LEVEL:.0%} interval {low:+.{digits}f} to {high:+.{digits}f}"
    figures += f", {seeds})"
    if found.is_shown:
        return f"{name} is {'better' if found.mean < 0 else 'worse'} than {baseline}: {figures}."
    gain, loss = found.margin - found.mean, found.margin + found.mean
    return (
        f"No difference between {name} and {baseline} was shown: {figures}, so a gain of up to "
        f"{gain:.{digits}f} or a loss of up to {loss:.{digits}f} could have been missed."
    )


def speedup_sentence(experiment: Experiment, verdict: Verdict) -> str | None:
    ratio, baseline = verdict.in_steps, experiment.baseline.name
    if ratio is None or (ratio.value is None and 1 in (ratio.at_least, ratio.at_most)):
        return None

    def spelt(each: StepRatio) -> str:
        return spell_ratio(each).replace(">", "more than").replace("<", "less than")

    text = f"To match {verdict.row.name}, {baseline} needs {spelt(ratio)} times the steps"
    if verdict.in_time:
        text += f" and {spelt(verdict.in_time)} times the time"
    return f"{text}."


def sentences(experiment: Experiment) -> list[str]:
    both = ((sentence(experiment, v), speedup_sentence(experiment, v)) for v in experiment.verdicts)
    return [printable(text) for pair in both for text in pair if text]


def _value(experiment: Experiment, row: Row) -> tuple[float | None, float | None]:
    """Return the mean of the objective over the row's seeds, and its standard deviation."""
    values = [_signed(experiment, badness) for badness in row.sample.by_seed.values()]
    if not (values and row.is_complete) or row.diverged:
        return None, None
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def marks(row: Row) -> list[str]:
    return ["at an edge"] if row.edges else []


def heading(experiment: Experiment) -> str:
    length = f"after {counted(experiment.steps, 'step')}" if experiment.steps else "at the end"
    when = length if experiment.objective.at == "last" else "at its best"
    return printable(f"{experiment.name}: {_metric(experiment)} {when}")


def table(experiment: Experiment) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows, best first."""
    digits = _decimals(experiment)
    verdicts = {verdict.row.name: verdict for verdict in experiment.verdicts}
    has_ratios = any(verdict.in_steps for verdict in experiment.verdicts)

    def value(row: Row) -> str:
        mean, deviation = _value(experiment, row)
        if mean is None:
            return "diverged" if row.diverged else "none" if row.is_complete else "pending"
        return f"{mean:.{digits}f}" + ("" if deviation is None else f" ± {deviation:.{digits}f}")

    def gap(verdict: Verdict | None) -> str:
        if verdict is None:
            return "baseline"
        mean, low, high = (
            None if end is None else f"{end:+.{digits}f}"
            for end in interval(experiment, verdict).values()
        )
        return f"{mean} ({low} to {high})" if low else mean or "none"

    def cells(row: Row) -> list[str]:
        verdict = verdicts.get(row.name)
        ratios = (verdict.in_steps, verdict.in_time) if verdict else (None, None)
        point = ", ".join(
            f"{name}={v:.3g}" if isinstance(v, float) and v == float(f"{v:.3g}") else f"{name}={v}"
            for name, v in row.hyperparameters.items()
        )
        return [
            row.name + "".join(f" ({mark})" for mark in marks(row)),
            value(row),
            gap(verdict),
            *(map(spell_ratio, ratios) if has_ratios else ()),
            str(len(row.tuning)),
            str(len(row.finals)),
            point,
        ]

    header = [
        *("entrant", _metric(experiment), f"difference ({LEVEL:.0%})"),
        *(("speedup", "in time") if has_ratios else ()),
        *("tuning trials", "seeds", "chosen"),
    ]
    ordered = sorted(experiment.rows, key=lambda row: row.mean_badness)
    return header, [list(map(printable, cells(row))) for row in ordered]


def format_tables(findings: Findings, form: str) -> str:
    """Return a table for each experiment, with its verdicts and what makes it less fair."""
    if form not in ("markdown", "latex"):
        raise unknown("format", form, ("markdown", "latex"))
    written = []
    for experiment in findings.experiments:
        header, rows = table(experiment)
        notes = [*sentences(experiment), *experiment.caveats, *findings.notes]
        legend = f"{heading(experiment)}, as the mean ± the standard deviation over the seeds."
        if form == "markdown":
            written.append(as_markdown(TextTable(header, rows, [legend], notes)))
            continue
        # The points would make the table wider than a page.
        points = [f"{row[0]}: {row[-1]}" for row in rows if row[-1]]
        notes = [legend, *([f"Chosen: {'; '.join(points)}."] if points else []), *notes]
        written.append(as_latex(TextTable(header[:-1], [row[:-1] for row in rows], [], notes)))
    return printable("\n".join(written))


def _as_dict(experiment: Experiment) -> dict[str, Any]:
    rows, verdicts = experiment.rows, {v.row.name: v for v in experiment.verdicts}

    def ratio(each: StepRatio | None) -> dict[str, Any] | None:
        return asdict(each) if each else None

    return {
        "objective": asdict(experiment.objective),
        "steps": experiment.steps,
        "baseline": experiment.baseline.name,
        "complete": experiment.is_complete,
        "best_hparams": {row.name: row.hyperparameters for row in rows},
        "values": {
            row.name: dict(zip(("mean", "std"), _value(experiment, row), strict=True))
            for row in rows
        },
        "differences": {name: interval(experiment, v) for name, v in verdicts.items()},
        "verdicts": {name: sentence(experiment, v) for name, v in verdicts.items()},
        "speedups": {
            name: {"steps": ratio(v.in_steps), "time": ratio(v.in_time)}
            for name, v in verdicts.items()
        },
        "step_s": {row.name: step_cost_s(row.finals) for row in rows},
        "tuning_trials": {row.name: len(row.tuning) for row in rows},
        "seeds": {row.name: [t.config.get("seed") for t in row.finals] for row in rows},
        "at_an_edge": {row.name: row.edges for row in rows if row.edges},
        "caveats": list(map(printable, experiment.caveats)),
    }


def as_dict(findings: Findings) -> dict[str, Any]:
    """Return what `--json` prints; a lone experiment's fields stand at the top level too."""
    each = {experiment.name: _as_dict(experiment) for experiment in findings.experiments}
    lone = next(iter(each.values())) if len(each) == 1 else {}
    notes = list(map(printable, findings.notes))
    return {"format_version": FORMAT_VERSION, **lone, "comparisons": each, "notes": notes}
