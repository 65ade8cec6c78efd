"""Muon's settings, those of the leaderboard's JAX entry, and its iteration."""

from typing import Any

from algoray.algorithms.algorithm import Algorithm, Coefficients, Settings, choice, log_range
from algoray.algorithms.nadamw import definition as nadamw


def takes_muon(name: str, axes: int) -> bool:
    """Say whether the parameter is orthogonalised."""
    return axes >= 2 and "embed" not in name.lower()


def orthogonalised(u: Any) -> Any:
    """Return the scaled Newton-Schulz iterate of a matrix with one row per output unit.

    It uses operators alone, so it serves both frameworks.
    """
    rows, columns = u.shape
    x = u / ((u * u).sum() ** 0.5 + 1e-7)
    x = x.T if rows > columns else x
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * (a @ a)) @ x
    return (x.T if rows > columns else x) * max(1.0, (rows / columns) ** 0.5)


def coefficients(settings: Settings, step: int, step_hint: int) -> Coefficients:
    others = nadamw.coefficients(settings, step, step_hint)
    fresh = 1 - settings["momentum"]
    return {
        **others,
        "matrix_rate": others["rate"] * settings["matrix_rate_factor"],
        "matrix_decay": settings["matrix_weight_decay"],
        "matrix_fresh": fresh,
        "matrix_look_ahead": fresh if settings["nesterov"] else 0.0,
    }


ALGORITHM = Algorithm(
    summary="Orthogonalised momentum for matrices, NAdamW for the rest",
    default={
        "learning_rate": 0.0001357495179,
        "matrix_rate_factor": 28.61130298,
        "momentum": 0.9560745273,
        "nesterov": False,
        "matrix_weight_decay": 0.02397563985,
        "one_minus_beta1": 1 - 0.96586744,
        "beta2": 0.8629173173,
        "weight_decay": 0.01275028385,
        "warmup_factor": 0.0,
        "dropout_rate": 0.0,
    },
    search_space={
        "learning_rate": log_range(5e-5, 2e-3),
        "matrix_rate_factor": log_range(5.0, 50.0),
        "momentum": choice(0.9, 0.95),
        "nesterov": choice(False, True),
        "matrix_weight_decay": log_range(0.005, 0.2),
        "warmup_factor": choice(0.0, 0.05),
        "dropout_rate": choice(0.0, 0.1),
    },
    default_origin="published",
    space_origin="ours",
    coefficients=coefficients,
    rule="muon",
)
