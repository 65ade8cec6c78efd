import pytest

from algoray.runner.errors import UsageError
from tests.launch import interrupted, steps, train
from tests.submitting import FRAMEWORKS, notes, submission

WATCHING = {
    "jax": """
    import logging
    import algoray

    # Counted in the environment, since a resume would restore a count that the module holds.
    os.environ["COMPILATIONS"] = ""

    class Compilations(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Compiling jit(step)"):
                os.environ["COMPILATIONS"] += "x"

    jax.config.update("jax_log_compiles", True)
    logging.getLogger("jax").addHandler(Compilations())

    def share(tree):
        leaves = jax.tree.leaves(tree)
        held = sum(x.addressable_shards[0].data.nbytes for x in leaves)
        return held / sum(x.nbytes for x in leaves)

    @before("update_params")
    def _(optimizer_state, current_param_container, batch, **_):
        assert batch["inputs"].sharding.mesh == algoray.mesh()
        compilations = len(os.environ["COMPILATIONS"])
        note([share(optimizer_state[0]), share(current_param_container), compilations])
    """,
    "pytorch": """
    import algoray

    def share(tensors):
        held = [getattr(tensor, "_local_tensor", tensor).numel() for tensor in tensors]
        return sum(held) / sum(tensor.numel() for tensor in tensors)

    @before("update_params")
    def _(optimizer_state, current_param_container, global_step, **_):
        assert algoray.mesh().size() == int(os.environ["WORLD_SIZE"])
        slots = [x for state in optimizer_state["optimizer"].state.values() for x in state.values()]
        if global_step:
            note([share(slots), share(list(current_param_container.parameters())), 1])
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_state_stays_split_and_every_mode_trains_alike(framework, tmp_path):
    path = submission(tmp_path, framework, WATCHING[framework])
    losses = []
    for shard, wanted in {"none": (1, 1), "optimizer": (0.5, 1), "full": (0.5, 0.5)}.items():
        options = {"submission": path, "shard": shard, "eval_period": 3600, **steps(20)}
        unbroken = train("digits", framework, tmp_path / shard, 2, **options)
        losses.append(unbroken.metrics["validation/loss"])
        if shard != "none":
            interrupted(unbroken, after_step=1)
            resumed = train("digits", framework, tmp_path / shard, 2, resume=True, **options)
            assert resumed.weights_digest == unbroken.weights_digest
        for rank in (0, 1):
            seen = notes(path, rank)
            assert all(row[:2] == pytest.approx(wanted, abs=0.01) for row in seen)
            assert max(row[2] for row in seen) == 1
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("shard", "first", "then"), [("none", 1, 2), ("full", 2, 1), ("optimizer", 2, 4)]
)
def test_state_restores_on_another_worker_count(framework, shard, first, then, tmp_path):
    options = {"shard": shard, "eval_period": 3600, "hparams": {"warmup_factor": 0}, **steps(10)}
    unbroken = train("digits", framework, tmp_path, first, **options)
    interrupted(unbroken, after_step=1)
    resumed = train("digits", framework, tmp_path, then, resume=True, **options)
    assert resumed.preemption_count == 1
    assert len([text for text in resumed.departures if text.startswith("hardware")]) == 2
    assert resumed.metrics["test/loss"] == pytest.approx(unbroken.metrics["test/loss"], abs=1e-5)


def test_sharding_is_the_submissions_choice(tmp_path):
    only_optimizer = submission(tmp_path, "pytorch", 'SHARD_MODES = ("optimizer",)', "some.py")
    for path in (submission(tmp_path, "idle"), only_optimizer):
        with pytest.raises(UsageError, match="does not support --shard full"):
            train("digits", "pytorch", tmp_path / "out", submission=path, shard="full")
    assert not (tmp_path / "out").exists()
