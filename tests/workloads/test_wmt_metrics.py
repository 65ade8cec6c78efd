import numpy as np
import pytest
import sacrebleu

from algoray.datasets.wmt.batches import Translations
from algoray.workloads.wmt.metrics import Bleu, bleu, count_ngrams

PAIRS = [
    (
        "The ferry leaves at 7:45, weather permitting.",
        "The ferry leaves at 7:45, if weather permits.",
    ),
    ("She paid 1,200.50 euros for a 3-day pass.", "She paid 1,200.50 Euros for a 3-day ticket."),
    ('"Salt &amp; pepper" isn\'t on the menu (yet).', '"Salt & pepper" is not on the menu.'),
    ("the green door swung wide open", "a green door opened wide"),
    ("good day", "good day"),
    ("five six seven eight", "one two three four"),
]


@pytest.mark.parametrize(
    ("rows", "matches", "ngrams", "score"),
    [
        ([0], [10, 7, 6, 5], [12, 11, 10, 9], 64.841151),
        ([1], [9, 6, 4, 2], [11, 10, 9, 8], 48.326978),
        ([2], [9, 6, 4, 2], [11, 10, 9, 8], 40.292759),
        ([0, 1, 2], [28, 19, 14, 9], [34, 31, 28, 25], 53.310470),
        ([3], [3, 1, 0, 0], [5, 4, 3, 2], 19.357693),
        ([4], [2, 1, 0, 0], [2, 1, 0, 0], 0),
        ([5], [0, 0, 0, 0], [4, 3, 2, 1], 7.986789),
    ],
)
def test_bleu_is_the_official_figure(rows, matches, ngrams, score):
    counts = sum(count_ngrams([PAIRS[row][1]], [PAIRS[row][0]]) for row in rows)
    assert counts[:8].tolist() == matches + ngrams
    assert bleu(counts) == pytest.approx(score, abs=1e-6)


def test_bleu_is_sacrebleus_wherever_a_word_matches():
    rng = np.random.default_rng(0)
    for _ in range(100):
        hypotheses, references = (
            [" ".join(["a", *rng.choice(list("abcd,"), rng.integers(9))]) for _ in range(3)]
            for _ in range(2)
        )
        expected = sacrebleu.corpus_bleu(hypotheses, [references]).score
        assert bleu(count_ngrams(hypotheses, references)) == pytest.approx(expected)


def test_a_runaway_translation_counts_as_its_first_token():
    targets = np.array([[5, 6, 7, 8, 2], [9, 10, 11, 12, 2], [5, 2, 0, 0, 0]])
    batch = {
        "targets": targets,
        "weights": (targets > 0) * [[1], [1], [0]],
        "_references": np.array(["w5 w6 w7 w8", "w9 w10 w11 w12 w13", "padding"]),
    }
    predictions = {
        "decoded": np.array([[5, 6, 7, 8, 2], [9, 10, 11, 12, 13], [7, 7, 7, 7, 2]]),
        "loss": np.array([1.0, 4.0, np.nan]),
        "correct": np.array([5, 3, 1]),
    }
    tally = Bleu().tally(predictions, batch, Translations().synthetic())
    expected = {"accuracy": 0.8, "loss": 0.5, "bleu": 100 * np.exp(1 - 8 / 5), "textbook_bleu": 100}
    assert Bleu().report([tally]) == pytest.approx(expected)
