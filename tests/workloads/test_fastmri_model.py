import numpy as np
import pytest

from algoray.workloads.fastmri.metrics import ssim
from tests.workloads.exercises import Tiny, check_dropout
from tests.workloads.parity import at_full_size, check_parity, fill

quick = pytest.mark.usefixtures("quick_compiling")


@at_full_size(["fastmri"], ["fastmri_model_size", "fastmri_tanh", "fastmri_layernorm"])
def test_fastmri_is_the_official_model(name, framework):
    check_parity(name, framework)


@pytest.mark.parametrize(
    ("shape", "signal", "noise", "mean", "std", "peak", "figure"),
    [
        ((16, 16), 1, 0.5, 0, 1, 1, 0.515734),
        ((16, 24), 1, 0.5, 2, 0.5, 4, 0.868059),
        ((320, 320), 1, 0.5, 5e-5, 3e-5, 3e-4, 0.889177),
        ((320, 320), 0, 1, 5e-5, 3e-5, 3e-4, 0.043850),
        ((16, 16), -1, 0, 5, 1, 8, -0.939505),
        ((16, 16), 1, 0.5, 2, 0.5, 0, 0.861021),
        ((16, 16), 1, 0.5, 0, 0, 0, 1),
    ],
)
def test_ssim_is_the_official_figure(framework, shape, signal, noise, mean, std, peak, figure):
    import jax
    import torch

    target = fill("ssim/target", shape, 0, 1)
    output = signal * target + noise * fill("ssim/noise", shape, 0, 1)
    batch = {"targets": target, "mean": mean, "std": std, "volume_max": peak, "outputs": output}
    batch = {key: np.asarray(value, np.float32)[None] for key, value in batch.items()}
    if framework == "pytorch":
        batch = jax.tree.map(torch.from_numpy, batch)
    measure = jax.jit(ssim) if framework == "jax" else ssim
    assert float(measure(batch["outputs"], batch)[0]) == pytest.approx(figure, abs=1e-6)


@pytest.mark.slow
@quick
def test_dropout_follows_each_call(framework):
    check_dropout("fastmri", framework)


@pytest.mark.slow
@quick
def test_odd_sizes_come_back_whole(framework):
    tiny = Tiny("fastmri", framework)
    batch = tiny.place({"inputs": fill("odd", (1, 15, 18), 0, 1)})
    assert tuple(tiny.logits(tiny.params, batch, "EVAL").shape) == (1, 15, 18)


@pytest.mark.release
def test_tiny_fastmri_overfits(framework):
    before, after = Tiny("fastmri", framework).overfit(2, steps=400, learning_rate=0.005)
    assert before["ssim"] < 0.5
    assert after["ssim"] > 0.97
