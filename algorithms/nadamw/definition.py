"""NAdamW's settings."""

from algoray.algorithms.algorithm import Algorithm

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


ALGORITHM = Algorithm(
    summary="AdamW with Nesterov momentum; the benchmark's baseline",
    default=_POINTS[-1],
    search_space=_POINTS,
    default_origin="published",
    space_origin="published",
    optimizer="nadamw.nadamw",
    entries={"jax": "nadamw_baselinev05"},
)
