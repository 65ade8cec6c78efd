"""The text of `chars`."""

import numpy as np
import pytest

from algoray.datasets.chars import Characters
from algoray.runner.errors import UsageError

TEXT = "".join(f"Line {number} is naïve.\n" for number in range(3_000))


def opened(path):
    return Characters(32).open(path)


def test_no_character_is_both_trained_and_validated_on(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"<{n}>" for n in range(9_000)))
    source = opened(tmp_path / "text.txt")

    def numbers(split):
        batch = source.read(split, np.arange(source.examples(split)))
        assert (batch["inputs"][:, 1:] == batch["targets"][:, :-1]).all()
        words = (word for row in batch["inputs"] for word in bytes(row.tolist()).split())
        return {word for word in words if word[:1] == b"<" and word[-1:] == b">"}

    train, validation, test = map(numbers, ("train", "validation", "test"))
    assert validation and test and not train & (validation | test) and not validation & test


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_text_is_the_same_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "plain.txt").write_text(TEXT)
    (tmp_path / "saved.txt").write_text(TEXT, encoding, newline=newline)
    plain, saved = opened(tmp_path / "plain.txt"), opened(tmp_path / "saved.txt")
    assert plain.fingerprint == saved.fingerprint != opened(tmp_path).fingerprint
    assert saved.departures == ("data: a text of your own",)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"short", "too few"), (bytes(range(256)) * 200, "not text"), (None, "does not exist")],
)
def test_what_is_no_usable_text_is_refused(content, message, tmp_path):
    if content:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        opened(tmp_path / "text.txt")
