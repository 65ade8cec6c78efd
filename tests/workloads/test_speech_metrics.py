import numpy as np
import pytest

from algoray.datasets.librispeech.batches import Recordings
from algoray.workloads.common.speech_metrics import (
    WordErrors,
    collapse,
    count_errors,
    edit_distance,
)

ROWS = [
    ("THE RED BOAT DRIFTS HOME", "THE RED BOAT DRIFTS HOME", [0, 7, 0, 5]),
    ("THE RED BOAT DRIFTS HOME", "THE BED BOAT HOME", [2, 7, 2, 5]),
    ("WE SAID IT'S LATE NOW", "WE SAID ITS LATE NOW", [3, 7, 1, 5]),
    ("OLD MILLS TURN SLOWLY", "MILLS TURN SLOWLY", [2, 6, 1, 4]),
    ("RAIN FELL", "", [2, 4, 2, 2]),
    ("BIRDS SING", "BIRDS SING LOUDLY", [2, 4, 1, 2]),
]


@pytest.mark.parametrize(("reference", "hypothesis", "counts"), ROWS)
def test_errors_are_counted_as_officially_and_as_in_the_textbook(reference, hypothesis, counts):
    assert list(count_errors(reference, hypothesis).values()) == counts


def test_the_rates_are_over_all_real_rows():
    texts = ["", "", "", *(text for row in ROWS for text in row[:2])]

    class Sentences:
        def decode(self, ids):
            return " ".join(texts[piece] for piece in ids if piece > 2)

    source = Recordings(generated_samples=20_480).synthetic()
    source.tokenizer = Sentences()
    references = 3 + 2 * (np.arange(7) % 6)
    batch = {
        "tokens": np.stack([references, np.full(7, 2), np.full(7, 9)], 1),
        "tokens_length": np.full(7, 2),
        "weights": np.arange(7) < 6,
    }
    predictions = {"best": (references[:, None] + 1) * [0, 1, 1, 0], "ctc_loss": np.arange(7.0)}
    tallies = [
        WordErrors().tally(
            *({k: v[rows] for k, v in d.items()} for d in (predictions, batch)), source
        )
        for rows in (slice(4), slice(4, 7))
    ]
    expected = {"wer": 0.314286, "textbook_wer": 0.304348, "ctc_loss": 15 / 12}
    assert WordErrors().report(tallies) == pytest.approx(expected, abs=1e-6)


def test_runs_are_merged_before_blanks_are_removed():
    assert collapse(np.array([5, 5, 0, 5, 7, 7, 0])) == [5, 5, 7]
    assert collapse(np.zeros(3, int)) == []


def test_edit_distance_is_that_of_the_usual_table():
    rng = np.random.default_rng(0)
    for longest in [4] * 200 + [12] * 200 + [90] * 10:
        first, second = (rng.choice(list("abc"), rng.integers(longest)).tolist() for _ in range(2))
        row = list(range(len(second) + 1))
        for word in first:
            above, row = row, [row[0] + 1]
            for n, other in enumerate(second):
                row.append(min(row[n] + 1, above[n + 1] + 1, above[n] + (word != other)))
        assert edit_distance(first, second) == row[-1]
