"""Writing a short submission to start from; it also runs under the official runner."""

import json
import string
from pathlib import Path

from algoray.algorithms.algorithm import choice, log_range
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework

SEARCH_SPACE = "tuning_search_space.json"
_TEMPLATES = Path(__file__).parent / "templates"
_PARAMETERS = (
    "workload current_param_container current_params_types model_state hyperparameters batch "
    "loss_type optimizer_state eval_results global_step rng train_state=None"
)
_SPACE = {
    "learning_rate": log_range(1e-4, 1e-2),
    "weight_decay": log_range(0.005, 1.0),
    "warmup_factor": choice(0.02, 0.05),
}


def write_starter(target: Path, framework: Framework) -> list[Path]:
    """Write one file if the target ends in `.py`, else a folder with a search space too."""
    source = string.Template((_TEMPLATES / f"{framework}.py.in").read_text()).substitute(
        common=(_TEMPLATES / "common.py.in").read_text(),
        parameters="\n".join(f"    {name}," for name in _PARAMETERS.split()),
    )
    files = {target: source}
    if target.suffix != ".py":
        space = json.dumps(_SPACE, indent=2) + "\n"
        files = {target / "submission.py": source, target / SEARCH_SPACE: space}
    if existing := next((path for path in files if path.exists()), None):
        raise UsageError(f"{existing} exists already. Choose another name.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    except OSError as error:
        raise UsageError(
            f"Cannot write {target}: {error.strerror}. Choose another place."
        ) from None
    return list(files)
