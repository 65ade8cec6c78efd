"""The settings of SGD with heavy-ball momentum."""

from dataclasses import replace

from algoray.algorithms.algorithm import Coefficients, Settings
from algoray.algorithms.nesterov import definition as nesterov


def coefficients(settings: Settings, step: int, step_hint: int) -> Coefficients:
    shares = {"of_gradient": 0.0, "of_velocity": 1.0}
    return {**nesterov.coefficients(settings, step, step_hint), **shares}


ALGORITHM = replace(
    nesterov.ALGORITHM, summary="SGD with heavy-ball momentum", coefficients=coefficients
)
