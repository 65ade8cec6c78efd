"""What a submission can learn of the workload that it is given."""

import importlib

import pytest

from algoray.compat.official_names import official_names
from algoray.compat.official_workloads import give_official_class_name, official_names_of_workloads
from algoray.workloads.registry import build_workload, find_facts


def workload_of(name, framework="pytorch"):
    workload = build_workload(find_facts(name), framework)
    give_official_class_name(workload)
    return workload


def test_the_table_leads_from_each_name_to_its_class_and_back():
    with official_names():
        from algoperf.workloads import workloads

        assert len(workloads.WORKLOADS) == len(official_names_of_workloads())
        for name, entry in workloads.WORKLOADS.items():
            assert type(workload_of(name)).__name__ == entry["workload_class_name"]
            package = entry["workload_path"].replace("/", ".")
            module = importlib.import_module(f"algoperf.workloads.{package}_jax.workload")
            assert name in getattr(module, entry["workload_class_name"]).workloads
        assert workloads.WORKLOADS["imagenet_vit_post_ln"] == {
            "workload_path": "imagenet_vit/imagenet",
            "workload_class_name": "ImagenetVitPostLNWorkload",
        }
        assert workloads.get_base_workload_name("ogbg_gelu") in workloads.BASE_WORKLOADS
        from algoperf.workloads.mnist.mnist_jax.workload import BaseMnistWorkload

        assert isinstance(workload_of("mnist"), BaseMnistWorkload)


@pytest.mark.parametrize(
    ("name", "switches"),
    [
        ("wmt", {"pre_ln": True, "attention_temp": 1.0, "glu": False}),
        ("wmt_post_ln", {"pre_ln": False}),
        ("wmt_attention_temp", {"attention_temp": 4.0}),
        ("librispeech_conformer", {"use_post_layer_norm": True, "use_gelu": False}),
        ("librispeech_conformer_layernorm", {"use_post_layer_norm": False}),
        ("librispeech_conformer_attention_temperature", {"attention_temperature": 1.6}),
        ("librispeech_deepspeech", {"attention_temperature": 1.0, "use_tanh": False}),
        ("librispeech_deepspeech_no_resnet", {"enable_residual_connections": False}),
        (
            "librispeech_deepspeech_norm_and_spec_aug",
            {
                "enable_decoder_layer_norm": False,
                "layernorm_everywhere": True,
                "freq_mask_count": 4,
                "time_mask_count": 15,
            },
        ),
        ("imagenet_vit_glu", {"use_glu": True, "use_silu": False, "bn_init_scale": 0.0}),
    ],
)
def test_switches_are_attributes(name, switches):
    workload = workload_of(name)
    assert {switch: getattr(workload, switch) for switch in switches} == switches


def test_the_activation_of_wmt_is_the_frameworks_own_function():
    from flax import linen
    from torch.nn import functional

    assert workload_of("wmt").activation is functional.relu
    assert workload_of("wmt_glu_tanh", "jax").activation is linen.tanh
