"""Cutting a stream of molecules into packs, and laying packs out as arrays of a fixed shape."""

import bisect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.ogbg.molecules import (
    ATOM_CODES,
    BOND_CODES,
    TASKS,
    UNKNOWN,
    Molecules,
    runs,
    starts,
)
from algoray.runner.data import Batch

NODES_PER_GRAPH, EDGES_PER_GRAPH = 26, 56


class GraphsTuple(NamedTuple):
    """The fields of jraph's type of this name, which cannot be imported without JAX."""

    nodes: Any
    edges: Any
    receivers: Any
    senders: Any
    globals: Any
    n_node: Any
    n_edge: Any


@dataclass(frozen=True)
class Room:
    """The most real graphs, nodes and directed edges in a pack."""

    graphs: int
    nodes: int
    edges: int

    @classmethod
    def official(cls, graphs: int) -> "Room":
        return cls(graphs, NODES_PER_GRAPH * graphs, EDGES_PER_GRAPH * graphs)

    def widened(self, *splits: Molecules) -> "Room":
        """Return the room in which the largest of these molecules fits too."""
        nodes = max(self.nodes, *(int(split.atom_counts.max()) for split in splits))
        edges = max(self.edges, *(2 * int(split.bond_counts.max()) for split in splits))
        return Room(self.graphs, nodes, edges)

    def cut(self, molecules: Molecules, stream: NDArray[np.int64]) -> list[int]:
        """Return where each pack starts; the last one is still open."""
        nodes = starts(molecules.atom_counts[stream])
        edges = starts(2 * molecules.bond_counts[stream])
        cuts, start = [], 0
        while start < len(stream):
            cuts.append(start)
            start = min(
                start + self.graphs,
                int(nodes.searchsorted(nodes[start] + self.nodes, "right")) - 1,
                int(edges.searchsorted(edges[start] + self.edges, "right")) - 1,
            )
        return cuts


class PackedStream:
    """The packs of an endless run of epochs. Each depends on all before it, so cuts are kept."""

    def __init__(
        self, molecules: Molecules, room: Room, read: Callable[[int, int], NDArray[np.int64]]
    ) -> None:
        self._molecules, self._room, self._read = molecules, room, read
        # For each stretch of the stream, the number of its first pack and its cuts.
        self._firsts = [0]
        self._cuts: list[NDArray[np.int64]] = []
        self._lock = threading.Lock()

    def pack(self, number: int) -> NDArray[np.int64]:
        """Return the molecules of the pack that follows `number` others."""
        with self._lock:
            while number >= self._firsts[-1]:
                start = int(self._cuts[-1][-1]) if self._cuts else 0
                # Long enough to close a pack, and short enough not to hold up a step.
                stream = self._read(start, 128 * self._room.graphs)
                self._cuts.append(start + np.array(self._room.cut(self._molecules, stream)))
                self._firsts.append(self._firsts[-1] + len(self._cuts[-1]) - 1)
            stretch = bisect.bisect(self._firsts, number) - 1
        start, stop = self._cuts[stretch][number - self._firsts[stretch] :][:2].tolist()
        return self._read(start, stop - start)


def official_packs(graphs: GraphsTuple) -> int | None:
    """Return how many packs of the official room were joined, as the shapes alone show."""
    molecules, odd_edges = divmod(len(graphs.edges), EDGES_PER_GRAPH)
    # Each pack adds one filler graph and one node to the room for its molecules.
    packs = len(graphs.n_node) - molecules
    fits = packs > 0 and not odd_edges and molecules % packs == 0
    return packs if fits and len(graphs.nodes) == NODES_PER_GRAPH * molecules + packs else None


def lay_out(packs: Sequence[Molecules], room: Room, first_pack: int = 0) -> Batch:
    """Return the packs joined, with nodes numbered as in a batch of `first_pack` more before."""
    count, slots, node_slots = len(packs), room.graphs + 1, room.nodes + 1
    nodes = np.zeros((count, node_slots, ATOM_CODES), np.float32)
    edges = np.zeros((count, room.edges, BOND_CODES), np.float32)
    senders, receivers = np.empty((2, count, room.edges), np.int32)
    n_node, n_edge = np.zeros((2, count, slots), np.int32)
    labels = np.full((count, slots, TASKS), UNKNOWN, np.int8)
    for i, pack in enumerate(packs):
        offset, real_nodes = (first_pack + i) * node_slots, len(pack.atoms)
        nodes[i, :real_nodes] = pack.atoms
        labels[i, : len(pack)] = pack.labels
        # One filler graph owns all that is spare, and its edges are loops on its first node.
        n_node[i, : len(pack) + 1] = np.append(pack.atom_counts, node_slots - real_nodes)
        spare_edges = room.edges - 2 * len(pack.bonds)
        n_edge[i, : len(pack) + 1] = np.append(2 * pack.bond_counts, spare_edges)
        senders[i] = receivers[i] = offset + real_nodes
        forth = runs(2 * pack.bond_starts[:-1], pack.bond_counts)
        back = forth + np.repeat(pack.bond_counts, pack.bond_counts)
        tails, heads = pack.ends.T + np.repeat(offset + pack.atom_starts[:-1], pack.bond_counts)
        senders[i, forth] = receivers[i, back] = tails
        senders[i, back] = receivers[i, forth] = heads
        edges[i, forth] = edges[i, back] = pack.bonds
    return {
        "inputs": GraphsTuple(
            nodes=nodes.reshape(-1, ATOM_CODES),
            edges=edges.reshape(-1, BOND_CODES),
            receivers=receivers.ravel(),
            senders=senders.ravel(),
            globals={},
            n_node=n_node.ravel(),
            n_edge=n_edge.ravel(),
        ),
        "targets": (labels == 1).astype(np.float32).reshape(-1, TASKS),
        "weights": (labels != UNKNOWN).astype(np.float32).reshape(-1, TASKS),
    }
