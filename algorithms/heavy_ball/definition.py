"""The settings of SGD with heavy-ball momentum."""

from dataclasses import replace

from algoray.algorithms.nesterov import definition as nesterov

ALGORITHM = replace(
    nesterov.ALGORITHM, summary="SGD with heavy-ball momentum", optimizer="nesterov.heavy_ball"
)
