"""What a resume keeps of a submission's state, what it names as lost, and what a trial leaves."""

import json
import os
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import algoray
from algoray.runner import frameworks
from algoray.runner.checkpoint.checkpoints import Checkpoints, choose, finished, saved_progress
from algoray.runner.checkpoint.state import StateFiles
from algoray.runner.errors import StorageError
from algoray.runner.facts import Kernels, Setup
from algoray.runner.progress import Progress
from algoray.runner.system.peers import Peers
from algoray.runner.system.storage import Store
from algoray.runner.trainer import Hardware, RankInfo, State
from algoray.trainers import jax_startup
from algoray.trainers.jax_codec import JaxCodec
from tests.launch import interrupted, steps, train
from tests.submitting import notes, submission

ON_THE_MODEL = """
plain_init = init_optimizer_state


def inner(model):
    return getattr(model, "module", model)


def init_optimizer_state(workload, model, *others):
    seen = {"calls": 0}

    def count(module, *_):
        seen["calls"] += module.training

    model.slow, model.count = [p.detach().clone() for p in model.parameters()], 0
    inner(model).register_forward_hook(count)
    inner(model).seen = seen
    model.warming_up = True
    return plain_init(workload, model, *others)


@before("update_params")
def _(current_param_container, global_step, **_):
    model = current_param_container
    layer = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
    model.count += 1
    model.slow = [slow.lerp(p.detach(), 0.5) for slow, p in zip(model.slow, model.parameters())]
    if global_step == 0:
        layer.register_buffer("late", torch.zeros(()))
        layer.own = torch.nn.Identity()
        layer.in_features += 1
        layer.weight.visits = 0
        del model.warming_up
    layer.late += 2
    layer.weight.visits += 1
    found = [model.count, layer.late.item(), layer.in_features, layer.weight.visits]
    found.append(hasattr(model, "warming_up"))
    note([*found, inner(model).seen["calls"], model.slow[0].sum().item(), repr(layer.own)])
"""


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_whatever_is_kept_on_a_pytorch_model_survives(workers, tmp_path):
    path = submission(tmp_path, "pytorch", ON_THE_MODEL)
    options = {"submission": path, "eval_every_steps": 2, **steps(4)}
    interrupted(train("digits", "pytorch", tmp_path, workers, **options), after_step=2)
    unbroken = notes(path)
    assert not train("digits", "pytorch", tmp_path, workers, resume=True, **options).warnings
    assert notes(path) == unbroken[2:]


@pytest.mark.slow
def test_what_is_kept_on_the_ddp_wrapper_survives(tmp_path):
    added = """
    import copy

    plain_init = init_optimizer_state


    def init_optimizer_state(workload, model, *others):
        model.register_buffer("total", torch.zeros(()))
        model.average, model._count = copy.deepcopy(model.module), 0
        return plain_init(workload, model, *others)


    @before("update_params")
    def _(current_param_container, **_):
        model = current_param_container
        model.total += 1
        model._count += 1
        average = next(model.average.parameters()).data.add_(1)
        note([model.total.item(), model._count, average.sum().item()])
    """
    options = {"submission": (path := submission(tmp_path, "pytorch", added)), **steps(3)}
    interrupted(train("digits", "pytorch", tmp_path, 2, **options), after_step=1)
    unbroken = notes(path)
    train("digits", "pytorch", tmp_path, 2, resume=True, **options)
    assert notes(path) == unbroken[1:]


def test_a_resume_never_holds_the_fresh_state_and_the_saved_one_together(tmp_path):
    added = """
    import weakref, jax.numpy as jnp
    from algoray.trainers import jax_codec

    class Slots:
        pass

    def init_optimizer_state(*_):
        slots, place = Slots(), jax_codec._array
        slots.arrays = [jnp.full(9, 1.0)]
        state = [slots, jnp.full(9, 2.0)]
        earlier = [weakref.ref(array) for array in (*slots.arrays, state[1])]

        def watched(host, *how):
            note(sum(reference() is not None for reference in earlier))
            earlier.append(weakref.ref(host))
            return place(host.copy(), *how)

        jax_codec._array = watched
        return state
    """
    options = {"submission": (path := submission(tmp_path, "idle", added)), **steps(2)}
    interrupted(train("digits", "jax", tmp_path, **options), after_step=1)
    train("digits", "jax", tmp_path, resume=True, **options)
    assert set(notes(path)) == {0}


def checkpoints_in(folder, **more):
    fresh, fixtures = State(np.zeros(3), {}, None), {"workload": Store(folder)}
    files = StateFiles(fresh, lambda: JaxCodec(False), fixtures, Peers(), print)
    return Checkpoints(Store(folder), 2, Peers(), files, "", 1, 1, **more)


def test_a_checkpoint_in_the_background_holds_the_state_of_its_step(tmp_path):
    may_commit, counted, slots = threading.Event(), [], np.ones(3)
    checkpoints = checkpoints_in(tmp_path, background=True, fence=may_commit.wait)
    progress = Progress(step=1, evaluations=[{"score": 1}])
    checkpoints.save(State(slots, {}, None), progress, lambda: counted.append(1))
    slots += 1
    progress.step, progress.evaluations[1:] = 2, [{"score": 2}]
    assert not counted and not finished(Store(tmp_path))
    may_commit.set()
    checkpoints.wait()
    chosen = choose(Store(tmp_path))
    state = checkpoints_in(tmp_path).restore(chosen.name, lambda: State(None, None, None))
    assert (counted, state.optimizer.tolist()) == ([1], [1, 1, 1])
    assert chosen.progress == Progress(step=1, evaluations=[{"score": 1}])

    checkpoints.fence = (tmp_path / "absent").read_bytes
    checkpoints.save(State(slots, {}, None), progress)
    with pytest.raises(StorageError, match="checkpoint_2"):
        checkpoints.wait()
    assert finished(Store(tmp_path)) == ["checkpoint_1"]


def test_a_checkpoint_does_not_grow_with_the_evaluations(tmp_path):
    progress, state = Progress(), State(np.ones(3), {}, None)
    for progress.step in (300, 3000):
        checkpoints = checkpoints_in(tmp_path)
        if earlier := choose(Store(tmp_path)).name:
            checkpoints.restore(earlier, lambda: state)
        progress.evaluations = [{"score": step} for step in range(progress.step)]
        checkpoints.save(state, progress)
        contents = json.loads((tmp_path / f"checkpoint_{progress.step}/contents.json").read_text())
        assert len(contents["evaluations"]) <= 256 and saved_progress(Store(tmp_path)) == progress
    (tmp_path / "history/evaluations_5.json").write_text("[]")
    assert choose(Store(tmp_path)).progress.step == 300


def settings():
    cudnn = torch.backends.cudnn
    return (
        (dict(jax.config.values), jax.local_device_count(), hasattr(jax, "tree_map")),
        (torch.get_float32_matmul_precision(), cudnn.allow_tf32, torch.get_num_threads()),
        (torch.distributed.is_initialized(), torch.get_rng_state().tolist()),
        (dict(os.environ), Path.cwd(), open, frameworks.active()),
    )


@pytest.mark.parametrize(("framework", "devices"), [("jax", 2), ("pytorch", None)])
def test_a_trial_leaves_its_process_as_it_found_it(framework, devices, tmp_path):
    options = {"devices_per_worker": devices, "precision": "float32", "compile_cache": True}
    path, before = submission(tmp_path, "idle"), settings()
    algoray.run("digits", framework, path, out=tmp_path, in_process=True, **options, **steps(1))
    assert settings() == before


def test_several_workers_on_gpus_keep_no_compiled_code(tmp_path):
    on_gpus = Hardware(RankInfo(), True, 1, 1, Setup(), Kernels(), tmp_path)
    assert jax_startup.cache_folder(on_gpus, workers=1) == tmp_path / "jax"
    assert jax_startup.cache_folder(on_gpus, workers=2) is None


def test_gpu_settings_that_come_too_late_are_named(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    hardware = Hardware(RankInfo(), True, 1, 1, Setup(), Kernels(), None)
    assert "triton_gemm=false" in jax_startup.missed_settings(hardware, {})[0]
    assert not jax_startup.missed_settings(hardware, None)
    assert not jax_startup.missed_settings(hardware, jax_startup.gpu_environment(hardware))
