"""The ways in which an experiment is less fair than equal tuning and fresh, paired seeds."""

from collections.abc import Sequence

from algoray.runner.records.conditions import Length, Standing
from algoray.runner.wording import counted
from algoray.scoring.objective import Objective
from algoray.scoring.rank.differences import Difference
from algoray.scoring.rank.rows import Row, ran_to_its_end
from algoray.scoring.rank.tuned import point_key
from algoray.scoring.wording import some


def caveats(
    rows: Sequence[Row],
    differences: Sequence[Difference | None],
    length: Length,
    objective: Objective,
) -> list[str]:
    judged = [row for row in rows if row.finals]
    found = [*_of_tuning(judged), *_of_trials(rows)]
    if any(each and not each.paired for each in differences):
        found.append("The seeds differ between entrants, so the interval is an unpaired one.")
    for what, value_of in (
        ("batch sizes", lambda row: row.finals[0].batch_size),
        ("frameworks", lambda row: row.finals[0].framework),
        ("precisions", lambda row: row.finals[0].config.get("precision")),
    ):
        if len({value_of(row) for row in judged}) > 1:  # type: ignore[no-untyped-call]
            listed = some(f"{row.name} {value_of(row)}" for row in judged)  # type: ignore[no-untyped-call]
            found.append(f"The {what} differ: {listed}.")
    fixed = {row.name: own.fixed for row in judged if (own := row.finals[0].comparison)}
    if len(set(map(point_key, fixed.values()))) > 1:
        listed = some(f"{name} {point_key(values)}" for name, values in fixed.items())
        found.append(f"The entrants were run with different values for --set: {listed}.")
    if length.max_steps and length.max_steps < (length.step_hint or float("inf")):
        found.append(
            f"The trials stopped at step {length.max_steps:,}, before their schedules ended. "
            "--step-hint fits a schedule into the steps."
        )
    if not (length.max_steps or length.step_hint):
        found.append("The trials ran for equal times, not steps, so the machine's pace counts too.")
    if objective.at == "best":
        found.append("Each trial counts with its best value, not with that at the schedule's end.")
    return found


def _of_tuning(rows: Sequence[Row]) -> list[str]:
    found = []
    if len({len(row.tuning) for row in rows}) > 1:
        counts = some(f"{row.name} {len(row.tuning)}" for row in rows)
        found.append(f"The entrants had unequal numbers of tuning trials: {counts}.")
    elif rows and not rows[0].tuning:
        found.append("No entrant was tuned.")
    if reusing := [row.name for row in rows if row.reuses_seeds]:
        found.append(f"The seeds that chose the best point also judge it, for {some(reusing)}.")
    for row in rows:
        if row.edges:
            found.append(
                f"The best {' and '.join(row.edges)} of {row.name} lies at the edge of what was "
                "tried, so it may be under-tuned."
            )
    return found


def _of_trials(rows: Sequence[Row]) -> list[str]:
    found = []
    for row in rows:
        short = [trial for trial in row.trials if not ran_to_its_end(trial)]
        if failed := sum(trial.status == "failed" for trial in short):
            found.append(f"{counted(failed, 'trial')} of {row.name} failed.")
        early = [trial for trial in short if trial.standing is not Standing.UNFINISHED]
        if early:
            found.append(
                f"{counted(len(early), 'trial')} of {row.name} stopped before the end, at the "
                "target, at a limit or by pruning. Such trials are left out."
            )
        waiting = sum(t.standing is Standing.UNFINISHED and t.status != "failed" for t in short)
        if waiting and row.is_complete:
            found.append(f"{counted(waiting, 'trial')} of {row.name} did not finish.")
    return found
