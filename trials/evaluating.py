"""`algoray eval`: a checkpoint's figures on any split, in this process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from algoray.compat.code.import_resolver import absolute
from algoray.runner.data import Split
from algoray.runner.errors import UsageError
from algoray.runner.evaluation import Evaluator
from algoray.runner.options.config import RunConfig, validated
from algoray.runner.progress import Row
from algoray.runner.system import storage
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import State
from algoray.trials.driver.layout import choose_layout, this_machine
from algoray.trials.driver.planning import make_plan, resolve_options
from algoray.trials.driver.stored_code import stored_bundle
from algoray.trials.messages import Layout
from algoray.trials.plan import Plan, SubmissionSource
from algoray.trials.saved_weights import Found
from algoray.trials.sources import open_source
from algoray.trials.worker.components import assemble
from algoray.trials.worker.context import WorkerContext
from algoray.workloads.custom.loading import Origin, remember
from algoray.workloads.registry import find_facts

_OF_MODEL_AND_DATA = {
    "workload",
    "framework",
    "seed",
    "size",
    "model_sizes",
    "synthetic",
    "precision",
    "official_faults",
    "torch_compile",
}


class _InTurn(Peers):
    """Plays a trial's ranks one after the other, so that the batches are the trial's own."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self._values: list[Any] = []

    def merge(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        self._values.append(value)
        return combine(self._values) if len(self._values) == self._ranks else {}


def _plan(found: Found, contents: Mapping[str, Any], options: Mapping[str, Any]) -> Plan:
    """Return the plan of the trial's model and data, which needs none of its submission."""
    stored = found.config
    if place := found.record.workload_file:
        _make_known(place, found.store.location)
    data_lasts = storage.is_remote(stored.data_dir) or Path(stored.data_dir).is_dir()
    values = stored.model_dump(include=_OF_MODEL_AND_DATA) | {
        "batch_size": contents["devices"],
        "eval_batch_size": contents.get("eval_batch_size", stored.eval_batch_size),
        "data_dir": stored.data_dir if data_lasts else None,
        "device": "cpu" if stored.device == "cpu" else "auto",
    }
    config, submission = validated(RunConfig, values | dict(options)), SubmissionSource("nadamw")
    return make_plan(resolve_options(config, submission, local=True), submission, local=True)


def _make_known(place: str, trial: str) -> None:
    """Let its name find a workload of the user's own, from the trial's copy if there is one."""
    entry = absolute(place) if place.lower().endswith(".py") else None
    if bundle := stored_bundle([trial], "workload", entry):
        remember(Origin(place, bundle))
    else:
        find_facts(place)


def evaluate(
    found: Found, splits: Sequence[Split], options: Mapping[str, Any], warn: Callable[[str], None]
) -> Row:
    """Return the checkpoint's step and metrics, under the names of a trial's columns."""
    contents = found.contents()
    plan, devices = _plan(found, contents, options), contents["devices"]
    source = open_source(plan.facts, plan.config)
    if source.fingerprint != contents["data"]:
        raise UsageError(
            f"The data is not that of {found.store.location} (fingerprint {contents['data']}, now "
            f"{source.fingerprint}). Give the --data-dir that it was trained on."
        )
    here = choose_layout(plan.config, [replace(this_machine(), gpus=min(this_machine().gpus, 1))])
    ranks = devices if here.gpu else len(contents["ranks"])
    layout = Layout((ranks,), devices // ranks, here.gpu, threads=here.threads)
    row: Row = {"global_step": contents["progress"]["step"]}
    if found.passed_over:
        warn(
            f"{found.passed_over} holds training weights that prepare_for_eval has not seen, so "
            f"step {row['global_step']} is evaluated."
        )
    with ExitStack() as stack:
        components = assemble(plan, WorkerContext(layout), source, stack)
        fresh = components.workload.init_model_fn(
            components.trainer.keys(plan.seed, "self").model_init
        )
        state = State(None, *found.put_into(fresh))
        for split in splits:
            if not source.examples(split):
                raise UsageError(f"This data has no {split} split. Choose another --split.")
            peers = _InTurn(ranks)
            for rank in range(ranks):
                shard = replace(components.eval_shard, rank=rank)
                measure = Evaluator(
                    components.trainer, source, plan.facts.metric, shard, peers, plan.seed
                )
                row |= measure(state, [split])
    return row
