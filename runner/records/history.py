"""Every row of `measurements.csv` once more, in files that nobody opens in a spreadsheet.

The CSV files are made from these, so what is done to them between two attempts loses nothing.
"""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from algoray.runner.progress import Row
from algoray.runner.system.files import write_atomically
from algoray.runner.system.storage import Store

HISTORY = "history"
# A bucket cannot append, so only the last of several parts is ever sent again.
_PART_ROWS = 512


def _text(rows: Sequence[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


class History:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.count = 0
        store.pull(HISTORY)
        (store.path / HISTORY).mkdir(exist_ok=True)

    def _part(self, number: int) -> Path:
        return self._store.path / HISTORY / f"rows_{number}.jsonl"

    def read(self, limit: int) -> Iterator[Row]:
        """Yield the first rows, as far as they are whole."""
        for number in range(-(-limit // _PART_ROWS)):
            wanted = min(limit - number * _PART_ROWS, _PART_ROWS)
            try:
                lines = self._part(number).read_bytes().splitlines()[:wanted]
                rows = [dict(json.loads(line)) for line in lines]
            except (FileNotFoundError, ValueError, TypeError):
                return
            yield from rows
            if len(rows) < wanted:
                return

    def start_from(self, rows: Sequence[Row], unchanged: bool) -> None:
        """Hold these rows and no others; `unchanged` says that they are its own first ones."""
        whole = len(rows) // _PART_ROWS if unchanged else 0
        for number in itertools.count(whole):
            part, path = rows[number * _PART_ROWS :][:_PART_ROWS], self._part(number)
            if part:
                write_atomically(path, _text(part))
                self._store.push(f"{HISTORY}/{path.name}")
            elif path.exists():
                self._store.remove(f"{HISTORY}/{path.name}")
            else:
                break
        self.count = len(rows)

    def append(self, rows: Sequence[Row]) -> None:
        done = 0
        while done < len(rows):
            number, held = divmod(self.count, _PART_ROWS)
            part = rows[done : done + _PART_ROWS - held]
            with self._part(number).open("a" if held else "w") as file:
                file.write(_text(part))
                file.flush()
                os.fsync(file.fileno())  # A checkpoint is about to count these rows.
            self._store.push(f"{HISTORY}/{self._part(number).name}")
            self.count += len(part)
            done += len(part)
