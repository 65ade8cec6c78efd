"""Opening a trial's data on the node that will read it."""

from pathlib import Path
from typing import Any

from algoray.runner.config import Options, default_data_dir
from algoray.runner.data import Source
from algoray.runner.facts import Facts


def open_source(facts: Facts[Any], options: Options) -> Source:
    """Return the workload's data, checked, or raise an error that says how to prepare it."""
    if options.synthetic:
        return facts.dataset.synthetic()
    return facts.dataset.open(Path(options.data_dir or default_data_dir()))
