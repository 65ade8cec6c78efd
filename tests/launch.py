"""Trials on real worker processes without Ray, which start in a fraction of its time."""

import functools
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from algoray.launch.run import plan_trial
from algoray.runner.control import Control
from algoray.runner.errors import WorkerLostError
from algoray.runner.options.config import RunConfig, build_config
from algoray.runner.system.peers import Peers, Rendezvous
from algoray.runner.system.signals import SCHEDULER_SIGNALS
from algoray.runner.trainer import RankInfo
from algoray.trials.driver.layout import Node
from algoray.trials.run import run_trial
from algoray.trials.worker.context import WorkerContext, serve

_PRELOADED = [
    "algoray.trials.worker.attempt",
    "algoray.trainers.jax_trainer",
    "algoray.trainers.torch_trainer",
    "flax.linen",
    "optax",
    "orbax.checkpoint",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "tests.launch",
]


class FileMailbox:
    def __init__(self, path):
        self.path = Path(path)

    def send(self, address, message):
        name = f"{address.replace('/', '-')}@{time.time_ns()}.{os.getpid()}"
        (self.path / f".{name}").write_bytes(pickle.dumps(message))
        (self.path / f".{name}").rename(self.path / name)

    def receive(self, address):
        files = sorted(self.path.glob(f"{address.replace('/', '-')}@*"))
        messages = [pickle.loads(file.read_bytes()) for file in files]
        for file in files:
            file.unlink()
        return messages


def _work(job, layout, mailbox, attempt, rank, addresses, variables):
    os.environ.clear()
    # Compiling is most of a short trial's time.
    os.environ.update({"XLA_FLAGS": "--xla_backend_optimization_level=0", **variables})
    if rank == 0:
        rendezvous = Rendezvous("127.0.0.1")
        for _ in range(layout.workers - 1):
            addresses.put(rendezvous.address)
        peers = rendezvous.accept(layout.workers)
    else:
        peers = Peers.join(addresses.get(), rank, layout.workers)
    rank_info = RankInfo(local_rank=rank, local_workers=layout.workers)
    context = WorkerContext(layout, mailbox, attempt, rank_info, peers, own_process=True)
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, lambda *_: context.suspend())
    serve(context, job)
    os._exit(0)


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


class Processes:
    """A launcher of child processes."""

    def __init__(self, scratch):
        self.mailbox = FileMailbox(scratch)

    def release(self):
        pass

    def nodes(self, options):
        return [Node(cpus=8)]

    def run(self, job, monitor):
        addresses = _context().SimpleQueue()
        common = job, monitor.layout, self.mailbox, monitor.attempt
        workers = [
            _context().Process(target=_work, args=(*common, rank, addresses, dict(os.environ)))
            for rank in range(monitor.layout.workers)
        ]
        for worker in workers:
            worker.start()
        try:
            while True:
                dead = [rank for rank, worker in enumerate(workers) if worker.exitcode]
                monitor.tick()
                if monitor.done:
                    return
                if dead:
                    raise WorkerLostError(f"Worker {dead[0]} died.")
                time.sleep(0.02)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()


class Transcript:
    """A view that keeps what it is told."""

    def __init__(self):
        self.said = []

    def say(self, text):
        self.said.append(text)

    def on_status(self, news):
        return Control()


def train(workload, framework, out, workers=1, view=None, **options):
    """Run a trial with `algoray.run`'s options, and return its result."""
    # With `checkpoint_every`, each evaluation brings a checkpoint however busy the machine is.
    defaults = {"seed": 1, "device": "cpu", "max_restarts": 0, "checkpoint_every": 600}
    given = {"workload": workload, "framework": framework, "out": out, "workers": workers}
    plan = plan_trial(build_config(RunConfig, defaults | given | options))
    with tempfile.TemporaryDirectory() as scratch:
        return run_trial(plan, lambda *_: nullcontext(Processes(scratch)), view or Transcript())


def steps(count):
    """Return the options of a run whose weights do not depend on its speed."""
    return {"max_steps": count, "stop_at_target": False, "budget": 3600}


def algoray(*arguments, check=True, **popen):
    """Run the command as a user would."""
    command = [sys.executable, "-m", "algoray", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **popen)
    assert not check or done.returncode == 0, done.stderr
    return done


def interrupted(result, after_step):
    """Make a finished trial's folder what a kill after that step's checkpoint would have left."""
    trial = Path(result.folder)
    assert (trial / f"checkpoint_{after_step}").exists()
    (trial / "result.json").unlink()
    for checkpoint in trial.glob("checkpoint_*"):
        if int(checkpoint.name.split("_")[1]) > after_step:
            shutil.rmtree(checkpoint)
