"""The settings of SGD with Nesterov momentum."""

from algoray.algorithms.algorithm import Algorithm, Coefficients, Settings, choice, log_range
from algoray.algorithms.schedules import linear_then_flat


def coefficients(settings: Settings, step: int, step_hint: int) -> Coefficients:
    momentum = 1 - settings["one_minus_beta1"]
    return {
        "rate": settings["learning_rate"] * linear_then_flat(settings, step, step_hint),
        "decay": settings["weight_decay"],
        "momentum": momentum,
        # A step is this much of the gradient and this much of the velocity.
        "of_gradient": 1.0,
        "of_velocity": momentum,
    }


ALGORITHM = Algorithm(
    summary="SGD with Nesterov momentum",
    default={
        "learning_rate": 0.1,
        "one_minus_beta1": 0.1,
        "warmup_factor": 0.05,
        "weight_decay": 1e-5,
        "decay_steps_factor": 0.9,
        "end_factor": 0.01,
    },
    search_space={
        "learning_rate": log_range(0.02, 5.0),
        "one_minus_beta1": log_range(0.005, 0.3),
        "warmup_factor": choice(0.05),
        "weight_decay": log_range(1e-7, 5e-5),
        "label_smoothing": choice(0.1, 0.2),
        "dropout_rate": choice(0.0, 0.1),
        "decay_steps_factor": choice(0.9),
        "end_factor": choice(0.001, 0.01),
    },
    default_origin="ours",
    space_origin="published",
    coefficients=coefficients,
    rule="nesterov",
)
