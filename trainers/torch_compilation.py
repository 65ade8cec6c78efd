"""Timing `torch.compile`, through the callbacks that Dynamo offers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch._dynamo.callback import callback_handler

from algoray.runner.compilation import CompilationTimer


@contextmanager
def timed() -> Iterator[CompilationTimer]:
    # On a GPU the backward pass is compiled in autograd's thread, for which training waits.
    timer = CompilationTimer(any_thread=True)
    on_begin = callback_handler.register_start_callback(lambda _: timer.begin())
    on_end = callback_handler.register_end_callback(lambda _: timer.end())
    try:
        yield timer
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` has removed them already.
            callback_handler.remove_start_callback(on_begin)
            callback_handler.remove_end_callback(on_end)
