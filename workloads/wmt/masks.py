"""Which keys each query may see, for arrays of either framework."""

from collections.abc import Mapping
from typing import Any


def visible(batch: Mapping[str, Any], queries: str, keys: str) -> Any:
    """Return `[B, 1, queries, keys]`: both are real and, if packed, in the same sentence."""
    seen_BQK = (batch[queries] > 0)[:, :, None] & (batch[keys] > 0)[:, None, :]
    query_segments = batch.get(f"{queries}_segmentation")
    key_segments = batch.get(f"{keys}_segmentation")
    if query_segments is not None and key_segments is not None:
        seen_BQK = seen_BQK & (query_segments[:, :, None] == key_segments[:, None, :])
    return seen_BQK[:, None]
