"""Code that `chaos.py` adds to a submission, so that its weights depend on each kind of state."""

# Each step multiplies the weights by a factor made of all this, and of a data file.
_EVERYWHERE = """
import itertools, pathlib
import numpy as np

_STEPS, _HISTORY, _COUNT, _NOISE = 0, [], itertools.count(), np.random.default_rng(0)
_POOL = np.zeros(4)
_TAIL = _POOL[2:]
_SIZE_FILE = pathlib.Path(__file__).with_name("size.txt")
_SIZE_FILE.read_text()


class _Tally:
    total = 0


def _factor(seen=[]):
    global _STEPS
    _STEPS += 1
    _Tally.total += 2
    _factor.calls = getattr(_factor, "calls", 0) + 3
    _HISTORY.append(_NOISE.random())
    seen.append(None)
    _POOL[3] += 1
    parts = _STEPS, _Tally.total, _factor.calls, sum(_HISTORY), len(seen), next(_COUNT), _TAIL[1]
    return float(1 + float(_SIZE_FILE.read_text()) * np.sin(sum(parts) + next(_MORE)))


_init, _update = init_optimizer_state, update_params
"""
_IN_PYTORCH = """
def init_optimizer_state(workload, model, *others):
    first, *_, last = model.parameters()
    state = _init(workload, model, *others)
    with torch.no_grad():
        state["step"].views = first.detach().numpy(), last.view(-1)
    return state


def update_params(**given):
    state, model, model_state = _update(**given)
    with torch.no_grad():
        factor = _factor()
        for view in state["step"].views:
            view *= factor
    return state, model, model_state
"""
_IN_JAX = """
def update_params(**given):
    state, params, model_state = _update(**given)
    factor = _factor()
    return state, jax.tree.map(lambda weight: weight * factor, params), model_state
"""


def stateful_code(framework: str, lost: bool) -> str:
    """With `lost`, some of the state is in a generator, which no checkpoint can hold."""
    more = "(number for number in itertools.count())" if lost else "itertools.count()"
    return f"{_EVERYWHERE}_MORE = {more}\n{_IN_JAX if framework == 'jax' else _IN_PYTORCH}"
