"""The signals by which a scheduler asks a job to save and stop."""

import signal

# Slurm jobs commonly ask for one of the last two ahead of their time limit.
SCHEDULER_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
