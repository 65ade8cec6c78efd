"""What differs from the official runner in every official workload, or in several."""

from algoray.runner.facts import Difference

RUNNER = (
    Difference(
        "training",
        official="shuffles, augmentation and dropout draw from TensorFlow's or the framework's "
        "generators in the official order",
        ours="a seed gives other random draws than it does officially",
    ),
    Difference(
        "pace",
        official="batches are made from raw files by tf.data or PyTorch's loader",
        ours="batches come from a prepared cache, so loading takes less of a step",
    ),
    Difference(
        "pace",
        official="the evaluation period is wall time, and is checked after every step",
        ours="the evaluation period is time on the clock, and may be up to four steps late",
    ),
    Difference(
        "pace",
        official="the clock does not wait for the devices, so queued steps count as evaluation",
        ours="the clock waits for the devices before it stops",
        framework="jax",
    ),
    Difference(
        "pace",
        official="the runner waits for the device twice in every step",
        ours="an ordinary step does not wait for the device",
        framework="pytorch",
    ),
    Difference(
        "pace",
        official="JAX is pinned at 0.7.0",
        ours="JAX is newer than the pinned 0.7.0",
        framework="jax",
    ),
    Difference(
        "pace",
        official="PyTorch is pinned at 2.9.0",
        ours="PyTorch is newer than the pinned 2.9.0",
        framework="pytorch",
    ),
)

SHUFFLE_BUFFER = Difference(
    "training",
    official="epochs blend in the shuffle buffer",
    ours="the shuffle buffer is emptied at each epoch's end",
)
SEEDED_ORDER = Difference(
    "training",
    official="on several GPUs, every seed sees the examples in the same order",
    ours="the order of the examples follows the seed",
    framework="pytorch",
)
OUTPUT_LAYER = Difference(
    "training",
    official="is_output_params fails, or names other parameters than the output layer's",
    ours="is_output_params names the real output layer",
)
LOADING_IS_THE_STEP = Difference(
    "pace",
    official="most of a step is spent loading",
    ours="loading, which is most of the official step, takes next to no time",
)
