"""A resume is exact wherever the user's code keeps its state, or it does not happen."""

import sys
import textwrap
import types
from pathlib import Path

import pytest

import algoray
from algoray.runner.errors import UsageError
from algoray.workloads.custom import loading
from tests.launch import Transcript, interrupted, steps, train
from tests.submitting import KILL, fault, notes, rows, submission, write

# Each defines `step(state, model)`, which returns what a resume must repeat, and perhaps `init`.
PREAMBLE = """
import collections, functools, itertools, logging, random, types
import numpy as np, torch

def init(model):
    return {}

def init_optimizer_state(workload, model, *_):
    return init(model)

@before("update_params")
def _(workload, optimizer_state, current_param_container, **_):
    global WORKLOAD
    WORKLOAD = workload
    note(repr(step(optimizer_state, current_param_container)))
"""
KEPT = {
    "globals": """
        STEPS, HISTORY, SEEN, RECENT = 0, [], set(), collections.deque(maxlen=2)
        ORDER, GONE, SPACE = {"a": 0, "b": 0, "c": 0}, 1, types.SimpleNamespace(n=0)
        class Options(dict):
            __getattr__ = dict.__getitem__
        OPTIONS = Options(a=1)
        def step(state, model):
            global STEPS, LATE
            OPTIONS["a"] += 1; OPTIONS.b = OPTIONS.a + vars(OPTIONS).get("b", 0)
            STEPS += 1; SPACE.n += 2
            HISTORY.append(STEPS), SEEN.add(STEPS), RECENT.append(STEPS)
            first = next(iter(ORDER))
            ORDER[first] = ORDER.pop(first)
            LATE = globals().get("LATE", 0) + 1
            WORKLOAD.total = getattr(WORKLOAD, "total", 0) + 1
            WORKLOAD.step_hint += 1
            gone = globals().pop("GONE", None)
            return STEPS, HISTORY, SEEN, RECENT, ORDER, SPACE, LATE, gone, WORKLOAD.total, \\
                WORKLOAD.step_hint, OPTIONS.a, OPTIONS.b
        """,
    "generators of numbers": """
        MODERN, LEGACY, PLAIN = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        DRAWS, draw = torch.Generator().manual_seed(0), PLAIN.random
        COUNT, CYCLE = itertools.count(), iter(range(99))
        def step(state, model):
            drawn = torch.rand(1, generator=DRAWS).item()
            return MODERN.random(), LEGACY.rand(), draw(), drawn, next(COUNT), next(CYCLE)
        """,
    "classes and functions": """
        class Counter:
            total, log = 0, []
            @classmethod
            def add(cls):
                cls.total += 1
                cls.log.append(cls.total)
        class Slotted:
            __slots__ = ("calls",)
            def __call__(self):
                self.calls = getattr(self, "calls", 0) + 1
                return self.calls
        def counted(function):
            calls = 0
            def wrapper():
                nonlocal calls
                calls += 1
                return calls, function()
            return wrapper
        @counted
        def remembers(seen=[]):
            seen.append(1)
            return len(seen)
        @torch.no_grad()
        def wrapped():
            wrapped.calls = getattr(wrapped, "calls", 0) + 1
            return wrapped.calls
        def init(model):
            class Local:
                made = 0
            def attribute():
                attribute.n = getattr(attribute, "n", 0) + 1
                return attribute.n
            return [Slotted(), attribute, Local()]
        def step(state, model):
            Counter.add()
            type(state[2]).made += 1
            called = remembers(), wrapped(), state[0](), state[1]()
            return Counter.total, Counter.log, called, state[2].made
        """,
    "tensors and optimizers in globals": """
        EMA, OPTIMIZER, AVERAGE, TABLE = torch.zeros(3), None, None, np.zeros(3)
        with torch.inference_mode():
            CONSTANT = torch.ones(3)
        def init(model):
            global OPTIMIZER, AVERAGE
            OPTIMIZER = torch.optim.Adam(model.parameters())
            AVERAGE = torch.optim.swa_utils.AveragedModel(model)
            return {}
        def step(state, model):
            EMA.data.add_(CONSTANT); TABLE[1] += 1
            for weight in model.parameters():
                weight.grad = weight.detach().sin()
            OPTIMIZER.step(), AVERAGE.update_parameters(model)
            return EMA, TABLE, [next(one.parameters()).sum().item() for one in (model, AVERAGE)]
        """,
    "one object under two names": """
        STATS, UNTOUCHED = {"n": 0}, []
        class Own:
            n = 0
        def init(model):
            global OWN
            OWN = Own()
            return {"stats": STATS, "untouched": UNTOUCHED, "own": OWN}
        def step(state, model):
            STATS["n"] += 1; OWN.n += 1
            if STATS["n"] > 2:
                UNTOUCHED.append(1)
            return state["stats"], state["untouched"], state["own"].n
        """,
    "closures made in a step": """
        TOTAL = 0
        def pair():
            shared = 0
            def add():
                nonlocal shared
                global TOTAL
                shared += 1; TOTAL += 1
            return add, lambda: shared
        def step(state, model):
            add, read = state.setdefault("pair", pair())
            add()
            return read(), TOTAL
        """,
    "a module that is imported in a step": """
        def step(state, model):
            import late
            late.CALLS.append(1); late.TOTAL += 2
            return late.CALLS, late.TOTAL
        """,
    "a library's callables": """
        import ticking
        def init(model):
            return [ticking.Ticker(), ticking.make()]
        def step(state, model):
            return [call() for call in state]
        """,
    "shared memory": """
        FLAT = np.zeros(6)
        def init(model):
            whole, weight, pool = np.zeros((2, 3)), next(model.parameters()), np.zeros(9)
            return {
                "whole": whole, "turned": whole.T, "back": whole[::-1, 1], "part": FLAT[2:],
                "weight": weight.detach().numpy()[0], "tensor": torch.from_numpy(whole),
                "left": pool[:5], "right": torch.from_numpy(pool[3:]),
            }
        def step(state, model):
            for number, name in enumerate(["whole", "back", "part", "weight", "tensor", "left"]):
                state[name] += number + 1
            late = state.setdefault("late", torch.zeros(2))
            state.setdefault("late view", late.numpy())[0] += 1
            seen = {name: value.sum().item() for name, value in state.items()}
            return seen, FLAT, next(model.parameters()).sum().item()
        """,
    "views of weights": """
        @torch.no_grad()
        def init(model):
            global VIEWS
            VIEWS = [weight.detach().numpy() for weight in model.parameters()]
            return {"first": next(model.parameters()).view(-1)}
        @torch.no_grad()
        def step(state, model):
            weight = next(model.parameters())
            weight.mul_(0.9), state["first"].add_(1), state.setdefault("late", weight.t()).add_(2)
            VIEWS[1] += 1
            return [weight.sum().item() for weight in model.parameters()]
        """,
    "keys that are addresses": """
        BY_ID = {}
        class Holder:
            def __init__(self, model):
                self.first = {id(weight): 0 for weight in model.parameters()}
                self.bound = types.MethodType(Holder.__init__, self)
        def init(model):
            BY_ID.update({id(weight): torch.zeros(()) for weight in model.parameters()})
            return {"holder": Holder(model), "groups": [{}], "late": {}}
        def step(state, model):
            for owner in (*model.parameters(), *model.modules(), state["groups"][0]):
                state["late"][id(owner)] = state["late"].get(id(owner), 0) + 1
            for weight in model.parameters():
                state["holder"].first[id(weight)] += 1
                BY_ID[id(weight)] += 1
                if weight.data_ptr() >= 2**40:
                    state["late"][weight.data_ptr()] = state["late"].get(weight.data_ptr(), 0) + 1
            return [[*table.values()] for table in (BY_ID, state["late"], state["holder"].first)]
        """,
    "caches": """
        @functools.cache
        def generator(seed): return np.random.default_rng(seed)
        @functools.cache
        def total(): return torch.zeros(())
        @functools.lru_cache
        def early(): return random.Random(0)
        @functools.lru_cache(2)
        def pure(n): return {"table": torch.arange(n), "lock": __import__("threading").Lock()}
        @functools.cache
        def by_keyword(n): return np.arange(n)
        early()
        def step(state, model):
            drawn = generator(0).random(), generator(1).random(), early().random()
            return drawn, total().add_(1), pure(3)["table"], by_keyword(n=2)
        """,
    "hooks that are removed": """
        def init(model):
            first, second = model.net.layer1, model.net.layer2
            return {"n": 0, "handles": {
                1: first.register_forward_hook(lambda module, inputs, outputs: 2 * outputs),
                3: second.weight.register_hook(torch.neg),
                5: second.register_forward_hook(lambda module, inputs, outputs: outputs + 1),
            }}
        def step(state, model):
            state["n"] += 1
            if handle := state["handles"].get(state["n"]):
                handle.remove()
            total = model.net(torch.ones(1, model.net.layer1.in_features)).sum()
            return total.item(), torch.autograd.grad(total, model.net.layer2.weight)[0].sum()
        """,
    "submodules that are replaced": """
        def step(state, model):
            state["n"], net = state.get("n", 0) + 1, model.net
            if state["n"] == 1:
                net.activation = torch.nn.Sequential(net.activation, torch.nn.Tanh())
            if state["n"] == 3:
                net.layer1 = torch.nn.Linear(net.layer1.in_features, net.layer1.out_features, False)
            return net(torch.ones(1, net.layer1.in_features)).sum().item()
        """,
    "tools that are made again": """
        import threading
        LOG, COMPILED, UNUSED, LOCK = None, {}, (n for n in range(9)), None
        EARLY = open(NOTES / "early.log", "a")
        def step(state, model):
            global LOG, LOCK
            LOG, LOCK = LOG or open(NOTES / "late.log", "a"), LOCK or threading.Lock()
            print("a step", file=LOG), print("a step", file=EARLY)
            logging.getLogger("mine").debug("a step")
            if "double" not in COMPILED:
                COMPILED["double"] = torch.compile(lambda x: 2 * x, backend="eager")
            return COMPILED["double"](torch.ones(1))
        """,
}
LIBRARY = """
class Ticker:
    n = 0
    def __call__(self):
        self.n += 1
        return self.n

def make():
    n = 0
    def tock():
        nonlocal n
        n += 1
        return n
    return tock
"""


def written(folder, added):
    write(folder, {"late.py": "CALLS, TOTAL = [], 0"})
    return submission(folder, "idle", PREAMBLE + textwrap.dedent(added))


def run(path, framework="pytorch", **options):
    usual = {"in_process": True, "quiet": True, "seed": 0, "size": "tiny", **steps(6)}
    often = {"eval_every_steps": 1, "checkpoint_every": 600, "keep_checkpoints": 9}
    return algoray.run("digits", framework, path, out=path.parent, **usual | often | options)


@pytest.mark.parametrize("way", KEPT)
def test_state_is_restored_also_a_second_time(way, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ticking", library := types.ModuleType("ticking"))
    exec(LIBRARY, vars(library))
    path = written(tmp_path, KEPT[way])
    result = run(path)
    unbroken = notes(path)
    for step in (2, 4):
        interrupted(result, after_step=step)
        assert not run(path, resume=True).warnings
        assert notes(path) == unbroken[step:]
    assert algoray.load_checkpoint(result.folder).step == 6


@pytest.mark.slow
def test_each_worker_gets_its_own_globals_back(tmp_path):
    added = """
    TOTAL = torch.zeros(())
    def step(state, model):
        step.calls = getattr(step, "calls", 0) + rank()
        return TOTAL.add_(rank() + 1).item(), step.calls
    """
    options = {"submission": (path := written(tmp_path, added)), **steps(3)}
    interrupted(train("digits", "pytorch", tmp_path, 2, **options), after_step=1)
    unbroken = [notes(path, rank) for rank in (0, 1)]
    with pytest.raises(UsageError, match="Use --workers 2"):
        train("digits", "pytorch", tmp_path, 1, resume=True, **options)
    train("digits", "pytorch", tmp_path, 2, resume=True, **options)
    assert [notes(path, rank) for rank in (0, 1)] == [noted[1:] for noted in unbroken]


def test_arrays_and_compiled_functions_in_the_globals_of_jax_code_are_restored(tmp_path):
    added = """
    import jax, optax
    KEY, SLOTS, STEP = jax.random.key(0), {"total": jax.numpy.zeros(2)}, None
    def step(state, params):
        global KEY, STEP, RULE
        if STEP is None:
            STEP, RULE = jax.jit(lambda total, key: total + jax.random.normal(key)), optax.sgd(0.1)
        KEY = jax.random.fold_in(KEY, 1)
        SLOTS["total"] = STEP(SLOTS["total"], KEY)
        return RULE.update(SLOTS, RULE.init(SLOTS))[0]["total"].tolist()
    """
    path = written(tmp_path, added)
    interrupted(run(path, "jax"), after_step=2)
    unbroken = notes(path)
    assert not run(path, "jax", resume=True).warnings
    assert notes(path) == unbroken[2:]


KEYED = """
import os, torch

class Keyed(torch.optim.SGD):
    def __init__(self, params, lr=0.1, key=os.environ["HF_TOKEN"], fails=False):
        super().__init__(params, lr=lr)
        self.fails, self.steps = fails, 0

    def step(self):
        self.steps += 1
        if self.fails and self.steps == 2:
            raise OSError(f"401 for ?token={os.environ['HF_TOKEN']}")
"""


def test_a_key_reaches_neither_a_result_nor_the_stored_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-key-0001")
    write(tmp_path, {"keyed.py": KEYED})
    options = {"optimizer": f"{tmp_path}/keyed.py:Keyed", **steps(2)}
    assert train("digits", "pytorch", tmp_path / "out/a", **options).hyperparameters["key"] == (
        "${HF_TOKEN}"
    )
    with pytest.raises(algoray.TrialError):
        train("digits", "pytorch", tmp_path / "out/b", set={"fails": True}, **options)
    stored = b"".join(f.read_bytes() for f in (tmp_path / "out").rglob("*") if f.is_file())
    assert b"?token=${HF_TOKEN}" in stored and b"made-up-key" not in stored

    notebook = {"__name__": "__main__"}
    exec(KEYED, notebook)
    with pytest.raises(UsageError, match="Keyed refers to the value of HF_TOKEN"):
        algoray.run("digits", optimizer=notebook["Keyed"], in_process=True, out=tmp_path / "c")


def test_a_key_from_the_environment_is_never_stored_and_is_read_again(tmp_path, monkeypatch):
    added = """
    HEADERS = {}
    def init(model):
        key, order = os.environ.get("MY_API_KEY", ""), os.environ["SORT_KEY"]
        return {"key": key, "order": order, "raw": b"\\xff" + key.encode(), "all": os.environ}
    def step(state, model):
        HEADERS.setdefault("Authorization", f"Bearer {state['key']}")
        assert state["all"] is os.environ and state["raw"] == b"\\xff" + state["key"].encode()
        return state["key"], HEADERS["Authorization"], state["order"]
    """
    path = written(tmp_path, added)
    monkeypatch.setenv("MY_API_KEY", "made-up-key-without-digits")
    monkeypatch.setenv("DATABASE", "made-up-key-of-another-name")
    monkeypatch.setenv("SORT_KEY", "learning_rate")
    result = run(path)
    stored = b"".join(f.read_bytes() for f in Path(result.folder).rglob("*") if f.is_file())
    assert b"Bearer " in stored and b"made-up-key" not in stored
    assert algoray.load_checkpoint(result.folder).optimizer_state["key"] == "${MY_API_KEY}"

    interrupted(result, after_step=5)
    monkeypatch.delenv("MY_API_KEY")
    with pytest.raises(UsageError, match="value of MY_API_KEY"):
        run(path, resume=True)
    monkeypatch.setenv("MY_API_KEY", "made-up-key-0002")
    monkeypatch.setenv("SORT_KEY", "weight_decay")
    run(path, resume=True)
    assert notes(path)[-1] == repr(("made-up-key-0002", "Bearer made-up-key-0002", "learning_rate"))


def test_a_constant_is_not_stored_and_so_may_differ_at_a_resume(tmp_path, monkeypatch):
    added = """
    SETTINGS = {"node": os.environ["NODE"], "steps": 0, "table": np.random.rand(100_000)}
    def init(model):
        return {"seen": SEEN}
    SEEN = []
    def step(state, model):
        SETTINGS["steps"] += 1
        SEEN.append(1)
        return SETTINGS["node"], SETTINGS["steps"]
    """
    path = written(tmp_path, added)
    monkeypatch.setenv("NODE", "first")
    interrupted(result := run(path), after_step=5)
    assert Path(result.folder, "checkpoint_5/arrays_0.bin").stat().st_size < 200_000
    assert algoray.load_checkpoint(result.folder).optimizer_state == {"seen": [1] * 5}
    monkeypatch.setenv("NODE", "second")
    run(path, resume=True)
    assert notes(path)[-1] == "('second', 6)"


STATEFUL_MODEL = """
import algoray, numpy as np, torch

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.mean, self._draws = torch.zeros(4), torch.Generator().manual_seed(0)
        self.seen, self.scale = [], np.ones(1)

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.mean(0), 0.5), self.seen.append(1)
            self.scale = 0.9 * self.scale
            inputs = inputs * torch.rand(4, generator=self._draws) * len(self.seen)
        return super().forward(inputs - self.mean) * self.scale.item()

def data(_):
    inputs = np.random.default_rng(0).normal(size=(64, 4))
    return dict.fromkeys(["train", "validation"], (inputs, (inputs[:, 0] > 0) * 1))

WORKLOAD = algoray.CustomWorkload(
    name="stateful", data=data, torch_model=Model, target=1e-9,
    budget_s=300, eval_period_s=100, step_hint=30, batch_size=16,
)
"""


def test_a_models_own_attributes_are_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_known", {})
    path = write(tmp_path, {"stateful.py": STATEFUL_MODEL}) / "stateful.py"

    def digest(out, max_steps):
        options = {"in_process": True, "quiet": True, "seed": 0, "resume": True, "out": out}
        return algoray.run(str(path), "pytorch", max_steps=max_steps, **options).weights_digest

    in_parts = [digest(tmp_path / "parts", max_steps) for max_steps in (2, 4, 6)]
    assert in_parts[-1] == digest(tmp_path / "whole", 6)


def test_a_trial_that_is_given_more_steps_forgets_the_evaluation_at_its_stop(tmp_path):
    added = """
    PREPARED = 0
    def prepare_for_eval(optimizer_state, current_param_container, model_state, **_):
        global PREPARED
        PREPARED += 1
        return optimizer_state, current_param_container, model_state

    @before("update_params")
    def _(eval_results, **_):
        note([PREPARED, [step for step, _ in eval_results]])
    """
    path = submission(tmp_path, "idle", added)
    stopped = run(path, eval_every_steps=4, max_steps=3)
    assert [row["global_step"] for row in rows(stopped)] == [1, 3]
    assert Path(stopped.folder, "checkpoint_3/prepared").is_dir()
    interrupted(stopped, after_step=3)
    again = run(path, eval_every_steps=4, max_steps=3, resume=True)
    assert [row["global_step"] for row in rows(again)] == [1, 3]
    longer = run(path, eval_every_steps=4, resume=True)
    assert notes(path) == [[0, []], *[[1, [1]]] * 3, *[[2, [1, 4]]] * 2]
    assert [row["global_step"] for row in rows(longer)] == [1, 4, 6]


LOST = {
    "the position of RATES in mine.py": """
        RATES = (1 / n for n in itertools.count(1))
        def step(state, model): return next(RATES)
        """,
    r"the position of .*genexpr.* in optimizer_state": """
        def init(model): return {"rates": (1 / n for n in itertools.count(1))}
        def step(state, model): return next(state["rates"])
        """,
    r"step\.rates in mine.py": """
        def step(state, model):
            return next(vars(step).setdefault("rates", (1 / n for n in itertools.count(1))))
        """,
    "the cached result of generator in mine.py": """
        @functools.lru_cache
        def generator(): return np.random.default_rng(0)
        def step(state, model): return generator().random()
        """,
    "the cached result of total in mine.py": """
        @functools.lru_cache
        def total(): return torch.zeros(())
        def step(state, model): return total().add_(1)
        """,
    "the move of model.net.layer1": """
        def step(state, model): model.net.layer1 = torch.nn.Sequential(model.net.layer1)
        """,
    "the removal of model.net.layer1.bias": """
        def step(state, model): model.net.layer1.bias = None
        """,
    "the hook": """
        def step(state, model): model.register_forward_hook(lambda *_: None)
        """,
}


@pytest.mark.parametrize("name", LOST)
def test_a_resume_names_the_state_that_is_lost_and_refuses(name, tmp_path):
    path = written(tmp_path, LOST[name])
    result = run(path, max_steps=2)
    assert "cannot be resumed" in result.warnings[0]
    with pytest.raises(UsageError, match=f"no checkpoint holds {name}"):
        run(path, resume=True)
    assert run(path, resume=True, max_steps=2) == result


def test_a_trial_that_loses_a_worker_and_state_starts_again_from_step_0(tmp_path):
    added = textwrap.dedent(next(iter(LOST.values()))) + fault(KILL, at_step=3)
    path, view = written(tmp_path, added), Transcript()
    options = {"submission": path, "eval_every_steps": 2, "max_restarts": 1, **steps(4)}
    result = train("digits", "pytorch", tmp_path, 1, view, **options)
    assert notes(path) == [repr(1 / n) for n in (1, 2, 3, 1, 2, 3, 4)]
    assert result.preemption_count == 1
    assert any("RATES" in text and "from step 0" in text for text in view.said)
