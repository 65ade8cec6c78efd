"""What both frameworks' steps do alike: the forward pass, drawing a batch, and logging."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from algoray.runner import spec


def training_losses(
    workload: Any,
    recipe: Mapping[str, Any],
    params: Any,
    batch: Any,
    model_state: Any,
    rng: Any,
    update_batch_norm: bool,
) -> tuple[Any, Any]:
    """Return what `loss_fn` gives for a forward pass, and the new model state."""
    rate = recipe["dropout_rate"]
    dropout = {} if rate is None else {"dropout_rate": rate}
    mode = spec.ForwardPassMode.TRAIN
    logits, model_state = workload.model_fn(
        params, batch, model_state, mode, rng, update_batch_norm, **dropout
    )
    losses = workload.loss_fn(
        label_batch=batch["targets"],
        logits_batch=logits,
        mask_batch=batch.get("weights"),
        label_smoothing=recipe["label_smoothing"],
    )
    return losses, model_state


def end_at_step_hint(workload: Any, recipe: Mapping[str, Any], step: int) -> None:
    if recipe["stop_at_step_hint"] and step >= workload.step_hint:
        raise spec.TrainingCompleteError("The schedule is over.")


def report_step(
    workload: Any, step: int, loss: Any, rate: Any, names: Sequence[str], norms: Any
) -> None:
    """Log a step without waiting for its device. `norms` is None in a step that is not logged.

    It has the norms of all gradients and of all updates, then a row for each of the two.
    """
    if observer := getattr(workload, "observer", None):
        observer.on_step(step, loss, names, None if norms is None else norms[2])
    if norms is not None and workload.metrics_logger is not None:
        row = {"loss": loss, "grad_norm": norms[0], "update_norm": norms[1]}
        if rate is not None:
            row["learning_rate"] = rate
        workload.metrics_logger.append_scalar_metrics(row, step)


def data_selection(
    workload: Any,
    input_queue: Iterator[Any],
    optimizer_state: Any,
    current_param_container: Any,
    model_state: Any,
    hyperparameters: Any,
    global_step: int,
    rng: Any,
) -> Any:
    return next(input_queue)
