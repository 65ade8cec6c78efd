"""The official faults that shape training are kept by default, and the rest is declared."""

import numpy as np
import pytest

from algoray.launch.run import plan_trial
from algoray.runner.facts import Setup
from algoray.runner.options.config import RunConfig
from algoray.runner.spec import ForwardPassMode
from algoray.trials import departures
from algoray.workloads import difference_table
from algoray.workloads.registry import all_facts, build_workload, find_facts
from tests.launch import interrupted, steps, train
from tests.shared_files import ROOT
from tests.workloads.exercises import Tiny

pytestmark = pytest.mark.usefixtures("quick_compiling")


def listened_to(name, framework, faults, setup=None):
    tiny, warnings = Tiny(name, framework, setup, faults), []
    tiny.workload.warn = warnings.append
    return tiny, warnings


def test_the_docs_tables_are_the_declarations():
    page = (ROOT / "docs/differences.md").read_text()
    assert difference_table.tables() in page, (
        "Run: python -m algoray.workloads.difference_table docs/differences.md"
    )


def test_every_official_workload_declares_its_differences():
    assert [facts.name for facts in all_facts() if facts.differences is None] == ["chars", "digits"]


def test_a_trial_records_the_differences_that_touch_it(tmp_path):
    def recorded(workload, framework, faults="keep"):
        given = {"framework": framework, "official_faults": faults, "out": tmp_path}
        return "\n".join(departures.of_plan(plan_trial(RunConfig(workload=workload, **given))))

    assert "dropout_rate is applied" in recorded("fastmri_tanh", "jax", "fix")
    assert "dropout_rate" not in recorded("fastmri", "jax") + recorded("fastmri", "pytorch", "fix")
    assert "validation: all 100,096" in recorded("finewebedu_lm", "pytorch")
    assert "validation:" not in recorded("finewebedu_lm", "jax")
    assert "pace: the clock waits" in recorded("wmt", "jax")
    assert recorded("digits", "jax") == ""
    assert recorded("digits", "jax", "fix").startswith("official_faults: ")


@pytest.mark.slow
def test_jax_fastmri_ignores_dropout_and_says_so():
    import jax

    tiny, warnings = listened_to("fastmri", "jax", "keep")
    batch = tiny.train_batch()
    plain = jax.jit(lambda: tiny.logits(tiny.params, batch, rate=0.0))()
    assert not warnings
    dropped = jax.jit(lambda rate: tiny.logits(tiny.params, batch, rate=rate))(0.5)
    np.testing.assert_allclose(dropped, plain, atol=1e-5)
    assert len(warnings) == 1 and "ignores dropout_rate" in warnings[0]


@pytest.mark.parametrize(
    ("name", "faults", "rates"),
    [
        ("librispeech_deepspeech", "keep", [0.3, 0.1]),
        ("librispeech_deepspeech", "fix", [0.3, 0.3]),
        ("librispeech_deepspeech_no_resnet", "keep", [0.3, 0.3]),
    ],
)
def test_jax_deepspeech_drops_a_tenth_in_its_feed_forward_layers(name, faults, rates):
    import jax
    from flax import linen as nn

    workload, found, warnings = build_workload(find_facts(name, "tiny", faults), "jax"), [], []
    workload.warn = warnings.append

    def note(method, args, kwargs, context):
        if type(context.module).__name__ == "Dropout" and context.method_name == "__call__":
            found.append(context.module.rate)
        return method(*args, **kwargs)

    def forward(key):
        params, state = workload.init(key)
        batch = {"inputs": (np.zeros((1, 2_000), "f4"),) * 2}
        with nn.intercept_methods(note):
            return workload.model_fn(params, batch, state, ForwardPassMode.TRAIN, key, True, 0.3)

    jax.eval_shape(forward, np.zeros(2, np.uint32))
    assert found == rates and len(warnings) == (rates[1] != 0.3)


@pytest.mark.slow
def test_either_switch_selects_the_training_pass_of_a_jax_speech_model():
    import jax

    workload, key = (
        build_workload(find_facts("librispeech_conformer", "tiny"), "jax"),
        np.zeros(2, "u4"),
    )
    params, state = jax.eval_shape(workload.init, key)
    batch = {"inputs": (np.zeros((1, 2_000), "f4"),) * 2}

    def program(mode, update):
        def forward(params, state, key):
            return workload.model_fn(params, batch, state, ForwardPassMode[mode], key, update)

        return jax.jit(forward).lower(params, state, key).as_text()

    assert program("TRAIN", False) == program("EVAL", True) == program("TRAIN", True)
    assert program("EVAL", False) != program("TRAIN", True)


def test_a_mask_makes_pytorchs_speech_loss_count_utterances():
    import torch

    tiny = Tiny("librispeech_conformer", "pytorch", faults="keep")
    batch, mask = tiny.train_batch(), torch.arange(8) < 5
    losses = tiny.workload.loss_fn(batch["targets"], tiny.logits(tiny.params, batch), mask)
    assert losses["n_valid_examples"] == 5


@pytest.mark.parametrize("faults", ["keep", "fix"])
def test_the_conformer_has_only_the_plain_attention_kernel(faults):
    import torch

    tiny, fused = Tiny("librispeech_conformer", "pytorch", faults=faults), []
    attention = tiny.params.get_submodule("conformers.0.mhsa")
    attention.register_forward_hook(
        lambda *_: fused.append(torch.backends.cuda.mem_efficient_sdp_enabled())
    )
    tiny.logits(tiny.params, tiny.train_batch())
    assert fused == [faults == "fix"] and torch.backends.cuda.mem_efficient_sdp_enabled()


@pytest.mark.parametrize("faults", ["keep", "fix"])
def test_pytorch_wmt_has_no_dropout_after_an_evaluation_until_train_is_called(faults):
    tiny, warnings = listened_to("wmt", "pytorch", faults)
    batch = tiny.train_batch()
    plain = tiny.logits(tiny.params, batch, "EVAL")
    assert tiny.logits(tiny.params, batch, rate=0.5).allclose(plain, atol=1e-4) == (
        faults == "keep"
    )
    assert len(warnings) == (faults == "keep")
    assert not tiny.logits(tiny.params.train(), batch, rate=0.5).allclose(plain, atol=1e-4)


@pytest.mark.slow
def test_compiled_wmt_trains_with_fused_attention():
    import torch

    tiny, graphs = Tiny("wmt", "pytorch", Setup(), "keep"), []
    model = torch.compile(tiny.params, backend=lambda graph, _: graphs.append(graph.code) or graph)
    tiny.logits(model, tiny.train_batch(), rate=0.1)
    assert "scaled_dot_product_attention" in "".join(graphs)


@pytest.mark.slow
def test_a_wmt_trial_that_never_calls_train_warns_and_resumes_without_dropout(tmp_path):
    from algoray.algorithms.starter import write_starter

    (file,) = write_starter(tmp_path / "forgetful.py", "pytorch")
    file.write_text(file.read_text().replace("container.train()", "pass"))
    options = {"submission": file, "size": "tiny", "synthetic": True, "eval_period": 3600}
    unbroken = train("wmt", "pytorch", tmp_path, **options, **steps(4))
    assert any("without dropout" in warning for warning in unbroken.warnings)
    interrupted(unbroken, after_step=1)
    resumed = train("wmt", "pytorch", tmp_path, resume=True, **options, **steps(4))
    assert resumed.weights_digest == unbroken.weights_digest
