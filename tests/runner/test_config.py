import pytest

from algoray.runner.errors import UsageError
from algoray.runner.options.config import RunConfig, build_config
from algoray.runner.system.storage import resolve


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", b'\xef\xbb\xbf{"workload": "digits",\r\n "max-steps": 3, "budget": 1e1}\r\n'),
        ("a.YAML", "Workload: digits\r\n--max-steps: 3\r\nbudget: 1e1\r\n".encode("utf-16")),
        ("a.toml", b'workload = "digits"\nmax_steps = 3\nbudget = 10\n'),
    ],
)
def test_config_files_work_as_people_save_them_and_flags_win(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    config = build_config(RunConfig, {"max_steps": "5"}, tmp_path / name)
    assert (config.workload, config.max_steps, config.budget) == ("digits", 5, 10)


def test_choices_may_be_in_any_letter_case_and_other_text_keeps_its_own(tmp_path):
    (tmp_path / "a.yaml").write_text("framework: PyTorch\nloader_workers: Auto\nname: JAX\n")
    config = build_config(RunConfig, {"workload": "digits"}, tmp_path / "a.yaml")
    assert (config.framework, config.loader_workers, config.name) == ("pytorch", "auto", "JAX")


@pytest.mark.parametrize("seed", [0, -(2**63), 2**63 - 1])
def test_any_signed_64_bit_seed_is_kept(seed):
    assert build_config(RunConfig, {"workload": "digits", "seed": str(seed)}).seed == seed


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"seed": 2**63}, "--seed cannot be 9223372036854775808"),
        ({"budget": "nan"}, "--budget cannot be 'nan'"),
        ({"workers": 0}, "--workers cannot be 0"),
        ({"workers": True}, "a number is needed"),
        ({"max_step": 3}, "Did you mean 'max_steps'"),
        ({"hparams": {"rate": {"min": 1}}}, "rate has the value"),
        ({"hparams": {"nesterov": "false"}}, "the text 'false'"),
        ({"time_scale": "fast"}, "or it must be 'auto'"),
        ({"hparams": [{"rate": 1}]}, "one flat object"),
        ({"hparams": "nowhere.json"}, "Cannot read the hyperparameter file nowhere.json"),
    ],
)
def test_bad_options_are_named(given, complaint):
    with pytest.raises(UsageError, match=complaint):
        build_config(RunConfig, {"workload": "digits", **given})


@pytest.mark.parametrize("location", ["ftp://host/x", "s3:///x", "s3://key:secret@bucket/x"])
def test_unusable_uris_are_refused_without_repeating_a_secret(location):
    with pytest.raises(UsageError, match="--out") as caught:
        resolve(location, "--out")
    assert "secret@" not in str(caught.value)
