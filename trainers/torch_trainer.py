"""The runner's view of PyTorch."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from algoray.runner.checkpoint.snapshot import Codec
from algoray.runner.compilation import CompilationTimer
from algoray.runner.data import Batch, for_device
from algoray.runner.facts import Ruleset
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import SPLIT_METRIC, Hardware, Keys, Predictor, State
from algoray.trainers import torch_mesh, torch_sharding, torch_startup
from algoray.trainers.numpy_keys import NumpyKeys
from algoray.trainers.torch_attributes import ModelAttributes
from algoray.trainers.torch_codec import TorchCodec


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    """Return the batch with each array converted."""
    if isinstance(value, np.ndarray):
        return convert(value)
    if isinstance(value, dict):
        return {key: _each(convert, inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_each(convert, inner) for inner in value)
    return value


def _tensor(array: np.ndarray) -> torch.Tensor:
    # A submission may write into its batch, which must never reach a memory-mapped cache.
    return torch.from_numpy(array if array.flags.writeable else array.copy())


class Trainer:
    missed_settings = ()

    def __init__(self, hardware: Hardware, peers: Peers) -> None:
        with contextlib.ExitStack() as cleanup:
            torch_startup.start(hardware, peers, cleanup)
            self._cleanup = cleanup.pop_all()
        self._peers = peers
        self._gpu = hardware.gpu
        self._copies: Any = torch.cuda.Stream() if hardware.gpu else None

    def attach(self, workload: Any) -> None:
        self._workload = workload

    def note_model(self, params: Any) -> None:
        self._attributes = ModelAttributes(params)

    def device_names(self) -> list[str]:
        return [torch.cuda.get_device_name() if self._gpu else "cpu"]

    def keys(self, seed: int, ruleset: Ruleset) -> Keys:
        return NumpyKeys(seed, ruleset)

    def place(self, batches: list[Batch]) -> list[Batch]:
        return list(map(self._place, batches))

    def _place(self, batch: Batch) -> Batch:
        placed = _each(self._to_gpu if self._gpu else _tensor, for_device(batch))
        if self._gpu:
            torch.cuda.current_stream().wait_stream(self._copies)
        finished: Batch = self._workload.finish_batch(placed)
        return finished

    def _to_gpu(self, array: np.ndarray) -> torch.Tensor:
        """Copy from pinned memory on a stream of its own, beside the steps that are running."""
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
        pinned.numpy()[...] = array  # It may be read-only, of which PyTorch makes no view.
        with torch.cuda.stream(self._copies):
            tensor = pinned.to(torch_mesh.device(), non_blocking=True)
        # Or the allocator could reuse the memory while the step still reads it.
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def mark(self, state: State) -> Callable[[], Any] | None:
        return torch.cuda.current_stream().record_event().synchronize if self._gpu else None

    def wait(self) -> None:
        if self._gpu:
            torch.cuda.synchronize()

    def hold(self, scalar: Any) -> Any:
        if not isinstance(scalar, torch.Tensor):
            return np.array(scalar)
        value = torch_sharding.local(scalar).detach()
        if value.numel() != scalar.numel():
            raise TypeError(SPLIT_METRIC)
        if not value.is_cuda:
            return value.clone()
        # Reading a device tensor later would wait for everything issued until then.
        return torch.empty_like(value, device="cpu", pin_memory=True).copy_(
            value, non_blocking=True
        )

    @contextlib.contextmanager
    def evaluating(self, state: State) -> Iterator[Predictor]:
        trained = torch_sharding.bare(state.params)
        modes = {module: module.training for module in trained.modules()}
        if self._peers.workers > 1:
            self._workload.align_buffers(trained)
        self._free_memory()
        model = torch_sharding.unsharded(trained).eval()

        def start(batch: Batch) -> Callable[[], Any]:
            with torch.no_grad():
                predictions = self._workload.predict(model, None, self._place(batch))
            return lambda: {name: value.cpu().numpy() for name, value in predictions.items()}

        yield start
        for module, training in modes.items():
            module.training = training
        if getattr(self._workload, "stays_in_eval_mode", False):
            state.params.eval()
        self._free_memory()

    def _free_memory(self) -> None:
        if self._gpu:
            torch.cuda.empty_cache()

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        for name, parameter in torch_sharding.bare(state.params).named_parameters():
            values = torch_sharding.whole(parameter.detach()).cpu()
            yield name, (values.float() if values.dtype == torch.bfloat16 else values).numpy()

    def codec(self) -> Codec:
        return TorchCodec(self._attributes)

    def peak_device_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self._gpu else None

    def timed_compilation(self) -> contextlib.AbstractContextManager[CompilationTimer]:
        from algoray.trainers import torch_compilation  # Dynamo takes seconds to import.

        return torch_compilation.timed()

    @contextlib.contextmanager
    def trace(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / "trace.json"))

    def add_up(self, numbers: int) -> float:
        ones = torch.ones(numbers, device=torch_mesh.device())
        torch.distributed.all_reduce(ones)
        return float(ones[-1])

    def close(self) -> None:
        self._cleanup.close()
