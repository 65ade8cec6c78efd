"""The flags of the official `submission_runner.py`, parsed by the library that it uses."""

from collections.abc import Sequence
from typing import Any

from absl import flags

from algoray.runner.errors import UsageError
from algoray.runner.options.config import Options

_TEXTS = {
    "workload": (None, "One of `algoray workloads`."),
    "submission_path": (None, "The submission's file."),
    "experiment_dir": (None, "The root of the results."),
    "experiment_name": (None, "The folder below it; it may contain /."),
    "tuning_search_space": (None, "Needed under external tuning."),
    "data_dir": ("~/data", "This workload's data; it is prepared there on first use."),
    "imagenet_v2_data_dir": (None, "ImageNet's test split."),
    "librispeech_tokenizer_vocab_path": ("", "The SentencePiece model."),
}
_NUMBERS = {
    "num_tuning_trials": (1, "How many points to take from the search space."),
    "hparam_start_index": (None, "The first point to run, counted from 0."),
    "hparam_end_index": (None, "The point before which to stop."),
    "rng_seed": (None, "The first trial's seed; each later one adds 1. Default: random."),
    "max_global_steps": (None, "Stop after this many steps, with a last evaluation."),
    "pytorch_eval_num_workers": (0, "Has no effect."),
    "verbosity": (0, "Has no effect."),
}
_SWITCHES = {
    "skip_evals": (False, "Never evaluate."),
    "torch_compile": (None, "Compile what the official runner compiles. Default: on GPUs."),
    "save_checkpoints": (True, "Write a checkpoint at each evaluation."),
    "save_intermediate_checkpoints": (True, "Keep all checkpoints, not only the newest."),
    "resume_last_run": (False, "Carry on in an existing folder."),
    "overwrite": (False, "Replace existing trials; wins over resuming."),
    "append_timestamp": (False, "Add the date and time to the experiment's name."),
    "use_wandb": (False, "Also log to Weights & Biases."),
    "profile": (False, "Print the time by phase, and write a trace."),
    "capture_jax_trace": (False, "The same as --profile."),
    "set_pytorch_max_split_size": (False, "Set PyTorch's max_split_size_mb to 256."),
    "logtostderr": (False, "Has no effect."),
    "alsologtostderr": (False, "Has no effect."),
    "help": (False, "Show this."),
}
_REQUIRED = ("workload", "framework", "submission_path", "experiment_dir", "experiment_name")
# Options of `algoray run` for which the official runner has another flag.
_COVERED = "submission ruleset seed max_steps out name wandb resume keep_checkpoints eval_splits"


def parse(arguments: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the official flags, and those of `algoray run` that were given with them."""
    known = flags.FlagValues()
    tables: list[tuple[Any, Any]] = [
        (_TEXTS, flags.DEFINE_string),
        (_NUMBERS, flags.DEFINE_integer),
        (_SWITCHES, flags.DEFINE_boolean),
    ]
    for table, define in tables:
        for name, (default, text) in table.items():
            define(name, default, text, flag_values=known, module_name="submission-runner")
    choices = {
        "framework": (None, "jax", "pytorch"),
        "tuning_ruleset": ("external", "external", "self"),
    }
    for name, (default, *allowed) in choices.items():
        flags.DEFINE_enum(name, default, allowed, "", known, module_name="submission-runner")
    official = list(known)
    ours = sorted(Options.model_fields.keys() - {*official, *_COVERED.split()})
    for name in ours:
        field = Options.model_fields[name]
        define = flags.DEFINE_boolean if "bool" in str(field.annotation) else flags.DEFINE_string
        define(name, None, field.description, flag_values=known, module_name="as for algoray run")
    try:
        _, *stray = known(["submission-runner", *map(_with_underscores, arguments)])
    except flags.Error as error:
        raise UsageError(f"{error} See `algoray submission-runner --help`.") from None
    if known.help:
        print(f"Usage: algoray submission-runner FLAGS\n{known.get_help()}")
        raise SystemExit(0)
    if stray:
        raise UsageError(f"{stray[0]!r} is not a flag. Write --name=value, or --noname for false.")
    if absent := [f"--{name}" for name in _REQUIRED if not known[name].value]:
        raise UsageError(f"submission-runner needs {', '.join(absent)}.")
    given = {name: known[name].value for name in ours if known[name].present}
    return {name: known[name].value for name in official}, given


def _with_underscores(argument: str) -> str:
    if not argument.startswith("--"):
        return "--help" if argument == "-h" else argument
    name, mark, value = argument[2:].partition("=")
    name = name.replace("no-", "no", 1) if name.startswith("no-") else name
    return f"--{name.replace('-', '_')}{mark}{value}"
