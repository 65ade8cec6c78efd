"""Measures the share of wall time that checkpoints take, with a large state and many evaluations.

The submission holds ballast in its state, and sleeps in each step as if it waited for a GPU. The
figure is the result's whole time for logging, of which checkpoints are nearly all.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import algoray

SUBMISSION = """
import time
import torch

def get_batch_size(workload_name):
    return 16

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    # Arrays that differ, since equal ones are stored once.
    return [torch.full((1 << 24,), float(number)) for number in range({arrays})]

def data_selection(workload, input_queue, *_):
    return next(input_queue)

def update_params(current_param_container, model_state, optimizer_state, **_):
    for array in optimizer_state:
        array[0] += 1
    time.sleep(0.1)
    return optimizer_state, current_param_container, model_state
"""
ARRAYS_A_GIB = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--seconds", type=float, default=900, help="of training")
    parser.add_argument("--eval-period", type=float, default=3)
    parser.add_argument("--checkpoint-every", type=float, help="also has each evaluation save")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        submission = Path(folder, "ballast/submission.py")
        submission.parent.mkdir()
        submission.write_text(SUBMISSION.format(arrays=round(given.gib * ARRAYS_A_GIB)))
        began = time.monotonic()
        result = algoray.run(
            "digits",
            "pytorch",
            submission,
            out=Path(folder, "results"),
            device="cpu",
            in_process=True,
            quiet=True,
            budget=given.seconds,
            max_steps=10**9,
            eval_period=given.eval_period,
            checkpoint_every=given.checkpoint_every,
            keep_checkpoints=99 if given.checkpoint_every is None else 2,
        )
        wall_s = time.monotonic() - began
        figures = {
            "wall_s": round(wall_s),
            "evaluations": Path(result.folder, "eval_measurements.csv").read_text().count("\n") - 1,
            "checkpoints_kept": len(list(Path(result.folder).glob("checkpoint_*"))),
            "logging_s": round(result.logging_time_s, 1),
            "share": round(result.logging_time_s / wall_s, 4),
            "training_share": round(result.training_share or 0, 4),
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
