"""Near copies among submissions, which must not count as independent evidence."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

# A first word that more of the names share than this, such as "team", tells nothing.
_COMMON_SHARE = 2 / 3
_SHORTEST_STEM = 4
_SAME_COST = 1.05
_FEWEST_SAME_COSTS = 3


def families(costs: Mapping[str, Sequence[float]]) -> dict[str, str]:
    """Return the first member of each submission's family, given its cost on every workload.

    Two are related if one's first word is in the other's name, or their results are all but equal.

    >>> found = families({"muon": [], "muon_v2": [], "fast_muon": [], "lion": [], "lionv2": []})
    >>> sorted(set(found.values()))
    ['fast_muon', 'lion']
    """
    words = _telling_words(list(costs))
    family = {name: name for name in costs}
    for one, other in itertools.combinations(costs, 2):
        if _named_alike(words[one], words[other]) or _same_results(costs[one], costs[other]):
            kept, merged = sorted((family[one], family[other]))
            family = {name: kept if own == merged else own for name, own in family.items()}
    return family


def _telling_words(names: Sequence[str]) -> dict[str, list[str]]:
    words = {
        name: re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=.)v\d+", "", name.lower()))
        for name in names
    }
    while firsts := Counter(own[0] for own in words.values() if own):
        ((word, count),) = firsts.most_common(1)
        if count <= _COMMON_SHARE * len(names):
            break
        words = {name: own[1:] if own[:1] == [word] else own for name, own in words.items()}
    return words


def _named_alike(one: list[str], other: list[str]) -> bool:
    def has_stem(words: list[str], of: list[str]) -> bool:
        return bool(of) and of[0].isalpha() and len(of[0]) >= _SHORTEST_STEM and of[0] in words

    return one[:1] == other[:1] or has_stem(one, other) or has_stem(other, one)


def _same_results(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = [pair for pair in zip(one, other, strict=True) if min(pair) < math.inf]
    if len(pairs) < _FEWEST_SAME_COSTS:
        return False
    return all(max(pair) <= _SAME_COST * min(pair) for pair in pairs)
