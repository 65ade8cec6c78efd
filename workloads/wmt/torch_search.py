"""Beam search in PyTorch, in which the key-value cache is never reordered.

Each step writes its keys and values into the K slots of one position, and each hypothesis
carries a mask of the slots that its ancestors wrote. Only the best finished hypothesis is kept:
the answer is the official search's, and the search may stop as soon as that one is safe.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from algoray.datasets.subwords import EOS
from algoray.workloads.wmt.facts import BEAMS, NO_SCORE, length_penalty

# From the last tokens [B, K], their position p, and the visible slots [B, K, (p + 1) * K]
# to the logits [B, K, V].
Step = Callable[[Tensor, int, Tensor], Tensor]


def beam_search(step: Step, rows: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each row's best ids, `length - 1` of them with zeros after EOS, and their score."""
    live_BK = torch.full((rows, BEAMS), NO_SCORE, device=device)
    live_BK[:, 0] = 0
    best_B = torch.full((rows,), NO_SCORE, device=device)
    tokens_BKL = torch.zeros(rows, BEAMS, length, dtype=torch.long, device=device)
    answer_BL = tokens_BKL[:, 0]
    own_BKK = torch.eye(BEAMS, dtype=torch.bool, device=device).expand(rows, -1, -1)
    slots_BKS = own_BKK[..., :0]
    row_B1 = torch.arange(rows, device=device)[:, None]
    for at in range(length - 1):
        slots_BKS = torch.cat([slots_BKS, own_BKK], -1)
        logits_BKV = step(tokens_BKL[:, :, at], at, slots_BKS).float()
        totals_BKV = live_BK[..., None] + logits_BKV.log_softmax(-1)
        totals_BC, flat_BC = totals_BKV.flatten(1).topk(2 * BEAMS)
        parents_BC, last_BC = flat_BC // logits_BKV.shape[-1], flat_BC % logits_BKV.shape[-1]
        tokens_BCL = tokens_BKL[row_B1, parents_BC]
        tokens_BCL[:, :, at + 1] = last_BC

        ended_BC = torch.where(last_BC == EOS, totals_BC / length_penalty(at + 1), NO_SCORE)
        score_B, which_B = ended_BC.max(1)
        better_B = score_B > best_B
        answer_BL = torch.where(better_B[:, None], tokens_BCL[row_B1[:, 0], which_B], answer_BL)
        best_B = torch.where(better_B, score_B, best_B)
        # The candidates are sorted, and at most K of them end.
        kept_BK = (last_BC == EOS).int().argsort(stable=True)[:, :BEAMS]
        live_BK, tokens_BKL = totals_BC[row_B1, kept_BK], tokens_BCL[row_B1, kept_BK]
        slots_BKS = slots_BKS[row_B1, parents_BC[row_B1, kept_BK]]
        # Log-probabilities only fall, and no penalty is larger than the last.
        if (best_B > live_BK[:, 0] / length_penalty(length)).all():
            break
    finished_B = best_B > NO_SCORE
    return (
        torch.where(finished_B[:, None], answer_BL, tokens_BKL[:, 0])[:, 1:],
        torch.where(finished_B, best_B, live_BK[:, 0]),
    )
