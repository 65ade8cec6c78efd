"""Arrays and tensors that share memory on the host, and must go on doing so after a resume."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

# A smaller number may be an address too, but could as well be a count that happens to equal one.
ADDRESSES_FROM = 1 << 40
ADDRESS_OF: Mapping[str, Callable[[Any], int]] = {
    "#id": id,
    "#data_ptr": lambda tensor: tensor.data_ptr(),
}


class Span(NamedTuple):
    """The addresses that a NumPy array or a framework's storage reaches over."""

    start: int
    end: int
    owner: Any
    # Whether a resume finds its owner in place, and fills that.
    has_home: bool = False

    @property
    def is_dense(self) -> bool:
        return not isinstance(self.owner, np.ndarray) or self.owner.flags.c_contiguous


def span_of_array(array: np.ndarray, has_home: bool = False) -> Span:
    return Span(*byte_bounds(array), array, has_home)


@dataclass(frozen=True, eq=False)
class Region:
    """Memory that several arrays overlap in, and none of them covers."""

    start: int
    end: int
    # They keep the memory alive.
    members: list[Span]

    def as_bytes(self) -> np.ndarray:
        memory = (ctypes.c_uint8 * (self.end - self.start)).from_address(self.start)
        return np.frombuffer(memoryview(memory), np.uint8)


class View(NamedTuple):
    """Where an array or a storage lies in the one that is stored for it."""

    base: Any
    offset: int


@dataclass(frozen=True)
class Sharing:
    """What ties the parts of a state together beyond their references."""

    views: Mapping[int, View] = field(default_factory=dict)
    # Each number that is an address, with its kind and its object.
    addresses: Mapping[int, tuple[str, Any]] = field(default_factory=dict)


def views_among(spans: Iterable[Span]) -> dict[int, View]:
    """Return, by their ids, the owners that are to be stored as views of another.

    >>> whole = np.zeros(4)
    >>> tail = whole[1:]
    >>> views = views_among(map(span_of_array, [tail, whole, np.zeros(4)]))
    >>> list(views) == [id(tail)], views[id(tail)].base is whole, views[id(tail)].offset
    (True, True, 8)
    """
    views = {}
    for group in _overlapping(spans):
        if len(group) == 1:
            continue
        start, end = group[0].start, max(span.end for span in group)
        covers = [span for span in group if span[:2] == (start, end) and span.is_dense]
        cover = max(covers, key=_preference, default=None)
        base = cover.owner if cover else Region(start, end, group)
        for span in group:
            if span.owner is not base:
                views[id(span.owner)] = View(base, _first_address(span) - start)
    return views


def _preference(span: Span) -> tuple[bool, bool]:
    """An array with a home cannot be pointed elsewhere; a tensor can, but at a cost."""
    is_array = isinstance(span.owner, np.ndarray)
    return span.has_home, is_array == span.has_home


def _first_address(span: Span) -> int:
    # With negative strides, an array's first element is not its lowest.
    return int(span.owner.ctypes.data) if isinstance(span.owner, np.ndarray) else span.start


def _overlapping(spans: Iterable[Span]) -> Iterator[list[Span]]:
    group: list[Span] = []
    reach = 0
    for span in sorted((span for span in spans if span.end > span.start), key=lambda s: s.start):
        if group and span.start >= reach:
            yield group
            group = []
        group.append(span)
        reach = max(reach, span.end)
    if group:
        yield group


def array_view(
    memory: np.ndarray, offset: int, dtype: Any, shape: Any, strides: Any, writeable: bool
) -> np.ndarray:
    view = np.ndarray(shape, dtype, memory, offset, strides)
    view.flags.writeable = writeable and memory.flags.writeable
    return view
