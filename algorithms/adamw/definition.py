"""AdamW's settings."""

from algoray.algorithms.algorithm import Algorithm, choice, log_range

ALGORITHM = Algorithm(
    summary="Adam with decoupled weight decay",
    default={
        "learning_rate": 0.002,
        "one_minus_beta1": 0.1,
        "beta2": 0.999,
        "warmup_factor": 0.05,
        "weight_decay": 0.1,
    },
    search_space={
        "learning_rate": log_range(1e-4, 1e-2),
        "one_minus_beta1": log_range(0.02, 0.5),
        "beta2": choice(0.999),
        "warmup_factor": choice(0.05),
        "weight_decay": log_range(0.005, 1.0),
        "label_smoothing": choice(0.1, 0.2),
        "dropout_rate": choice(0.0, 0.1),
    },
    default_origin="ours",
    space_origin="published",
    optimizer="nadamw.adamw",
)
