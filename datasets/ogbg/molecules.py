"""Many molecules as a few flat arrays, which is how they are read, stored and packed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets.cache import Column, to_table

ATOM_CODES, BOND_CODES, TASKS = 9, 3, 128
UNKNOWN = -1
MAX_ATOMS = 2**16 - 1


def starts(counts: NDArray[Any]) -> NDArray[np.int64]:
    """Return where each run of these lengths begins, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def runs(firsts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.int64]:
    """Return the ranges with these first numbers and lengths, joined.

    >>> runs(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    edges = starts(counts)
    return np.asarray(np.arange(edges[-1]) + np.repeat(firsts - edges[:-1], counts))


@dataclass(frozen=True)
class Molecules:
    """G molecules, with A atoms and B bonds in all."""

    atom_counts: NDArray[np.int64]  # [G]
    bond_counts: NDArray[np.int64]  # [G]
    atoms: NDArray[np.uint8]  # [A, ATOM_CODES]
    bonds: NDArray[np.uint8]  # [B, BOND_CODES]
    ends: NDArray[np.uint16]  # [B, 2], counted within the molecule
    labels: NDArray[np.int8]  # [G, TASKS]: 0, 1 or UNKNOWN

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def atom_starts(self) -> NDArray[np.int64]:
        return starts(self.atom_counts)

    @cached_property
    def bond_starts(self) -> NDArray[np.int64]:
        return starts(self.bond_counts)

    def take(self, chosen: NDArray[np.int64]) -> "Molecules":
        """Return a copy of these molecules, in this order."""
        atom_counts, bond_counts = self.atom_counts[chosen], self.bond_counts[chosen]
        bond_rows = runs(self.bond_starts[chosen], bond_counts)
        return Molecules(
            atom_counts,
            bond_counts,
            self.atoms.take(runs(self.atom_starts[chosen], atom_counts), 0),
            self.bonds.take(bond_rows, 0),
            self.ends.take(bond_rows, 0),
            self.labels.take(chosen, 0),
        )

    def to_table(self, places: NDArray[np.int64]) -> pa.Table:
        """Return a row for each molecule, with its place in the order of its split."""

        def lists(edges: NDArray[np.int64], values: NDArray[Any]) -> pa.Array:
            return pa.LargeListArray.from_arrays(edges * values.shape[1], values.ravel())

        return to_table(
            {
                "place": places,
                "atoms": lists(self.atom_starts, self.atoms),
                "bonds": lists(self.bond_starts, self.bonds),
                "ends": lists(self.bond_starts, self.ends),
                "labels": self.labels,
            }
        )

    @classmethod
    def from_table(cls, table: pa.Table) -> "Molecules":
        """Return the table's molecules in memory, in the order of its rows."""

        def joined(name: str, part: Callable[[Any], Any]) -> NDArray[Any]:
            return np.concatenate([part(chunk).to_numpy() for chunk in table[name].chunks])

        lengths, values = pa.LargeListArray.value_lengths, pa.LargeListArray.flatten
        return cls(
            joined("atoms", lengths) // ATOM_CODES,
            joined("bonds", lengths) // BOND_CODES,
            joined("atoms", values).reshape(-1, ATOM_CODES),
            joined("bonds", values).reshape(-1, BOND_CODES),
            joined("ends", values).reshape(-1, 2),
            Column(table["labels"]).whole(),
        )


def whole_up_to(values: NDArray[Any], top: Any) -> NDArray[np.bool_]:
    """Say for each row whether it holds only whole numbers from 0 to `top`."""
    return np.asarray(((values >= 0) & (values <= top) & (values == np.rint(values))).all(1))


def checked(
    atom_counts: NDArray[np.int64],
    bond_counts: NDArray[np.int64],
    parts: dict[str, NDArray[Any]],
    blame: Callable[[str, int, str], Exception],
) -> Molecules:
    """Return the molecules of numbers just read, or raise `blame(part, row, fault)`."""
    labels, last_atoms = parts["labels"], np.repeat(atom_counts, bond_counts)[:, None] - 1
    for part, good, fault in (
        ("atoms", whole_up_to(parts["atoms"], 255), "an atom's code is not one of 0 to 255"),
        ("bonds", whole_up_to(parts["bonds"], 255), "a bond's code is not one of 0 to 255"),
        ("ends", whole_up_to(parts["ends"], last_atoms), "a bond ends at no atom of its molecule"),
        ("labels", whole_up_to(np.nan_to_num(labels), 1), "a label is not 0, 1 or unknown"),
    ):
        if not good.all():
            raise blame(part, int(good.argmin()), fault)
    # A sister data set has fewer tasks, and leaves the rest of the model's outputs unused.
    all_labels = np.full((len(labels), TASKS), UNKNOWN, np.int8)
    all_labels[:, : labels.shape[1]] = np.nan_to_num(labels, nan=UNKNOWN)
    return Molecules(
        atom_counts,
        bond_counts,
        parts["atoms"].astype(np.uint8),
        parts["bonds"].astype(np.uint8),
        parts["ends"].astype(np.uint16),
        all_labels,
    )
