import numpy as np

import algoray


def data(data_dir):
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 2, 300)
    inputs = (2 * targets[:, None] - 1) + rng.normal(size=(300, 4))
    return {"train": (inputs[:200], targets[:200]), "validation": (inputs[200:], targets[200:])}


def torch_model():
    from layers import make

    return make()


WORKLOAD = algoray.CustomWorkload(
    name="blobs",
    data=data,
    torch_model=torch_model,
    target=0.01,
    budget_s=300,
    eval_period_s=100,
    step_hint=50,
    batch_size=16,
)
