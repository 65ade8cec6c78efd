"""Timing JAX's compilation, through the events that it publishes."""

from collections.abc import Iterator
from contextlib import contextmanager

from jax import monitoring

from algoray.runner.compilation import CompilationTimer

# Tracing, lowering and XLA's own work. Each sends a scalar as it begins, and a duration as it ends.
_EVENTS = "/jax/core/compile/"


@contextmanager
def timed() -> Iterator[CompilationTimer]:
    timer = CompilationTimer()

    def on_begin(event: str, value: float, **_: str | int) -> None:
        if event.startswith(_EVENTS):
            timer.begin()

    def on_end(event: str, duration_secs: float, **_: str | int) -> None:
        if event.startswith(_EVENTS):
            timer.end()

    monitoring.register_scalar_listener(on_begin)
    monitoring.register_event_duration_secs_listener(on_end)
    try:
        yield timer
    finally:
        monitoring.unregister_scalar_listener(on_begin)
        monitoring.unregister_event_duration_listener(on_end)
