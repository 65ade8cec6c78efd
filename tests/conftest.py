import os

# Tests share two cores with their own worker processes; spinning thread pools would starve them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ.pop("RAY_ADDRESS", None)
