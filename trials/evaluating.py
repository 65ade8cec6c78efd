"""`algoray eval`: a checkpoint's figures on any split, in this process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from algoray.runner.data import Split
from algoray.runner.errors import UsageError
from algoray.runner.evaluation import Evaluator
from algoray.runner.progress import Row
from algoray.runner.system import storage
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import State
from algoray.trials.driver.layout import choose_layout, this_machine
from algoray.trials.driver.planning import make_plan, resolve_options
from algoray.trials.messages import Layout
from algoray.trials.plan import Plan, SubmissionSource
from algoray.trials.saved_weights import Found
from algoray.trials.sources import open_source
from algoray.trials.worker.components import assemble
from algoray.trials.worker.context import WorkerContext
from algoray.workloads.registry import find_facts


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
    config, submission = found.config, SubmissionSource("nadamw")
    if found.workload_file:
        find_facts(found.workload_file)  # Makes its name known.
    stored_data = config.data_dir or ""
    lasts = storage.is_remote(stored_data) or Path(stored_data).is_dir()
    plain = Plan(config, submission, found.store.location).baseline()
    plain = plain.changed(
        **dict.fromkeys(("workers", "nodes", "gpus_per_node", "accelerator", "address"), None),
        **dict.fromkeys(
            ("devices_per_worker", "local_cache", "time_scale", "gpus_per_trial"), None
        ),
        micro_batches=1,
        seed=config.seed,
        batch_size=contents["devices"],
        eval_batch_size=contents.get("eval_batch_size", config.eval_batch_size),
        data_dir=stored_data if lasts else None,
        device="cpu" if config.device == "cpu" else "auto",
        wandb=False,
    ).changed(**options)
    return make_plan(resolve_options(plain.config, submission, local=True), submission, local=True)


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
    if not any(done["global_step"] == row["global_step"] for done in contents["evaluations"]):
        warn(
            f"The trial did not evaluate at step {row['global_step']}, so these are its training "
            "weights, without any average that prepare_for_eval would put in their place."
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
