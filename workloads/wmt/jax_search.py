"""Beam search in JAX, in which the key-value cache is never reordered.

Each step writes its keys and values into the K slots of one position, and each hypothesis
carries a mask of the slots that its ancestors wrote. Only the best finished hypothesis is kept:
the answer is the official search's, and the search may stop as soon as that one is safe.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from algoray.datasets.subwords import EOS
from algoray.workloads.wmt.facts import BEAMS, NO_SCORE, length_penalty

# From the cache, the last tokens [B, K], their position, and the visible slots [B, K, L * K]
# to the logits [B, K, V] and the new cache.
Step = Callable[[Any, Any, Any, Any], tuple[Any, Any]]


class _Search(NamedTuple):
    position: Any
    cache: Any
    live_BK: Any
    tokens_BKL: Any
    slots_BKS: Any
    best_B: Any
    answer_BL: Any


def _pick(rows_BKX: Any, chosen_BC: Any) -> Any:
    return jnp.take_along_axis(rows_BKX, chosen_BC[..., None], 1)


def beam_search(step: Step, cache: Any, rows: int, length: int) -> tuple[Any, Any]:
    """Return each row's best ids, `length - 1` of them with zeros after EOS, and their score."""

    def goes_on(search: _Search) -> Any:
        # Log-probabilities only fall, and no penalty is larger than the last.
        safe_B = search.best_B > search.live_BK[:, 0] / length_penalty(length)
        return (search.position < length - 1) & ~safe_B.all()

    def advance(search: _Search) -> _Search:
        at = search.position
        own_KS = jnp.arange(length * BEAMS) == at * BEAMS + jnp.arange(BEAMS)[:, None]
        slots_BKS = search.slots_BKS | own_KS
        logits_BKV, cache = step(search.cache, search.tokens_BKL[:, :, at], at, slots_BKS)
        totals_BKV = search.live_BK[..., None] + jax.nn.log_softmax(logits_BKV)
        totals_BC, flat_BC = jax.lax.top_k(totals_BKV.reshape(rows, -1), 2 * BEAMS)
        parents_BC, last_BC = jnp.divmod(flat_BC, logits_BKV.shape[-1])
        tokens_BCL = _pick(search.tokens_BKL, parents_BC).at[:, :, at + 1].set(last_BC)

        ended_BC = jnp.where(last_BC == EOS, totals_BC / length_penalty(at + 1), NO_SCORE)
        better_B = ended_BC.max(1) > search.best_B
        newest_BL = _pick(tokens_BCL, ended_BC.argmax(1, keepdims=True))[:, 0]
        # The candidates are sorted, and at most K of them end.
        kept_BK = jnp.argsort(last_BC == EOS, stable=True)[:, :BEAMS]
        return _Search(
            at + 1,
            cache,
            jnp.take_along_axis(totals_BC, kept_BK, 1),
            _pick(tokens_BCL, kept_BK),
            _pick(slots_BKS, jnp.take_along_axis(parents_BC, kept_BK, 1)),
            jnp.where(better_B, ended_BC.max(1), search.best_B),
            jnp.where(better_B[:, None], newest_BL, search.answer_BL),
        )

    start = _Search(
        position=jnp.int32(0),
        cache=cache,
        live_BK=jnp.full((rows, BEAMS), NO_SCORE, jnp.float32).at[:, 0].set(0),
        tokens_BKL=jnp.zeros((rows, BEAMS, length), jnp.int32),
        slots_BKS=jnp.zeros((rows, BEAMS, length * BEAMS), bool),
        best_B=jnp.full(rows, NO_SCORE, jnp.float32),
        answer_BL=jnp.zeros((rows, length), jnp.int32),
    )
    end = jax.lax.while_loop(goes_on, advance, start)
    finished_B = end.best_B > NO_SCORE
    return (
        jnp.where(finished_B[:, None], end.answer_BL, end.tokens_BKL[:, 0])[:, 1:],
        jnp.where(finished_B, end.best_B, end.live_BK[:, 0]),
    )
