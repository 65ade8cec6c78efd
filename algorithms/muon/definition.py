"""Muon's settings, those of the leaderboard's JAX entry, and its iteration."""

from collections.abc import Callable, Mapping
from typing import Any

from algoray.algorithms.algorithm import Algorithm, choice, log_range
from algoray.runner.facts import Framework


def takes_natural_rule(name: str, role: str, axes: int, embeddings_by_name: bool) -> bool:
    """Say whether the natural rule orthogonalises the parameter."""
    if embeddings_by_name:
        # Attention's biases have two axes in Flax.
        return axes >= 2 and "embed" not in name.lower() and not name.endswith("/bias")
    return role in ("hidden", "output")


def newton_schulz(u: Any, norm: Callable[[Any], Any]) -> Any:
    """Return a nearly orthogonal matrix; it uses operators alone, so it serves both frameworks."""
    is_tall = u.shape[0] > u.shape[1]
    x = u / (norm(u) + 1e-7)
    x = x.T if is_tall else x
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * (a @ a)) @ x
    return x.T if is_tall else x


def _on_benchmark(given: Mapping[str, Any], framework: Framework) -> dict[str, Any]:
    stops = framework == "pytorch" and given.get("rule", "published") == "published"
    return {"rule": "published", "embeddings_by_name": True, "stop_at_step_hint": stops}


ALGORITHM = Algorithm(
    summary="Orthogonalised momentum for matrices, and Nesterov's Adam for the rest",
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
        "rule": "natural",
        "embeddings_by_name": False,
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
    optimizer="muon.muon",
    entries={"jax": "muon", "pytorch": "muon_torch_replicated_jax_hps"},
    on_benchmark=_on_benchmark,
    choices={"rule": ("published", "natural")},
)
