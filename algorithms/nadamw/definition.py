"""NAdamW's settings."""

from algoray.algorithms.algorithm import Algorithm, Coefficients, Settings
from algoray.algorithms.schedules import cosine

_NAMES = (
    "learning_rate",
    "one_minus_beta1",
    "beta2",
    "weight_decay",
    "warmup_factor",
    "label_smoothing",
    "dropout_rate",
)
# The external-tuning baseline; its last point is the self-tuning baseline.
_BASELINE = (
    (0.001308209823469072, 0.02686663061, 0.9981232922116359, 0.16375311233774334, 0.1, 0.1, 0.0),
    (0.0008445074561975979, 0.11042418465, 0.9978504782314613, 0.08135402759553023, 0.05, 0.2, 0.0),
    (0.001308209823469072, 0.02686663061, 0.9981232922116359, 0.16375311233774334, 0.1, 0.0, 0.0),
    (0.004958460849689891, 0.13625575743, 0.6291854735396584, 0.1147386261512052, 0.02, 0.0, 0.0),
    (0.0017486387539278373, 0.06733926164, 0.9955159689799007, 0.08121616522670176, 0.02, 0.0, 0.1),
)
_POINTS = [dict(zip(_NAMES, point, strict=True)) for point in _BASELINE]


def coefficients(settings: Settings, step: int, step_hint: int) -> Coefficients:
    fresh1, fresh2 = settings["one_minus_beta1"], 1 - settings["beta2"]
    return {
        "rate": settings["learning_rate"] * cosine(settings, step, step_hint),
        "decay": settings["weight_decay"],
        # The shares of the new gradient; float32 would round one minus a beta too coarsely.
        "fresh1": fresh1,
        "fresh2": fresh2,
        "look_ahead": fresh1,
        "unbias1": 1 / (1 - (1 - fresh1) ** (step + 1)),
        "unbias2": 1 / (1 - (1 - fresh2) ** (step + 1)),
    }


ALGORITHM = Algorithm(
    summary="AdamW with Nesterov momentum; the benchmark's baseline",
    default=_POINTS[-1],
    search_space=_POINTS,
    default_origin="published",
    space_origin="published",
    coefficients=coefficients,
    rule="nadamw",
)
