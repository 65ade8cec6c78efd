"""Other people's data, which lies beside the checkout and is never committed."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def shared(relative):
    """Return a path in the folder of reference material, or skip the test without it."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs the reference material {relative}, which is not beside this checkout")
    return path
