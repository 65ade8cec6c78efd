"""Small pieces of the sentences that go with a ranking."""

from collections.abc import Iterable


def some(names: Iterable[str], limit: int = 9) -> str:
    """Return the first few names and a count of the rest.

    >>> some("abcde", limit=3)
    'a, b, c and 2 more'
    """
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
