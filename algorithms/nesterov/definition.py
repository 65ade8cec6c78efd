"""The settings of SGD with Nesterov momentum."""

from algoray.algorithms.algorithm import Algorithm, choice, log_range

ALGORITHM = Algorithm(
    summary="SGD with Nesterov momentum",
    default={
        "learning_rate": 0.1,
        "one_minus_beta1": 0.1,
        "warmup_factor": 0.05,
        "weight_decay": 1e-5,
        "schedule": "linear",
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
    optimizer="nesterov.nesterov",
)
