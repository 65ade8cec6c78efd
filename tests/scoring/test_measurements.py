import tracemalloc

import pytest

from algoray.scoring.read.csv_files import UnreadableError
from algoray.scoring.read.measurements import read_curve

PLAIN = "global_step,score,validation/loss,z\n1,0.5,0.9,\n20,1234.5,,\n30,2000.25,0.135,7\n"


def read(tmp_path, content):
    path = tmp_path / "eval_measurements.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_curve(path, "loss")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", ", "),
        PLAIN.replace(",\n", "\n"),
        PLAIN.replace(",,", ",#N/A,"),
        PLAIN.upper(),
        PLAIN.replace(",,", ",\u2013,").replace("1234", "1\u00a0234").encode("cp1252"),
        PLAIN.replace("1234.5", '"1,234.5"').replace("2000.25", '"2,000.25"'),
        PLAIN.replace(",", ";").replace(".", ",").replace("2000,25", "2.000,25"),
        PLAIN.replace(",", ";").replace(";7", ";0,1"),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
        "My run,,,\n\n" + PLAIN.replace("\n", "\n,,,\n"),
        PLAIN.replace("score", "accumulated_submission_time"),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, content):
    curve = read(tmp_path, content)
    assert curve.clock_s.tolist() == [0.5, 1234.5, 2000.25]
    assert curve.steps.tolist() == [1, 20, 30]
    assert str(curve.values.tolist()) == "[0.9, nan, 0.135]"
    assert not curve.oddities


@pytest.mark.parametrize(("loss", "seconds"), [("0,5", 1200), ("0.5", 1.2)])
def test_a_point_parts_thousands_only_beside_decimal_commas(tmp_path, loss, seconds):
    assert read(tmp_path, f"score;validation/loss\n1.200;{loss}\n").clock_s.tolist() == [seconds]


@pytest.mark.parametrize("note", ["gpus 0,1", "0,1", "1.234.567"])
def test_a_note_does_not_decide_the_decimal_mark(tmp_path, note):
    curve = read(tmp_path, f"score;validation/loss;note\n12.345;0.5;{note}\n")
    assert curve.clock_s.tolist() == [12.345]


def test_a_file_has_one_decimal_mark(tmp_path):
    curve = read(tmp_path, "score;validation/loss\n" + "1.200;1\n" * 9 + "1.300;0,5\n1.4")
    assert curve.clock_s.tolist() == [1200] * 9 + [1300]
    assert curve.oddities == ("line 12 is cut short and was left out",)


@pytest.mark.slow
def test_a_large_file_takes_a_few_times_its_size_in_memory(tmp_path):
    content = "global_step,score,validation/loss\r\n" + "123456,1234.5678,0.135\r\n" * 100_000
    tracemalloc.start()
    try:
        curve = read(tmp_path, content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(curve.values) == 100_000
    assert peak < 8 * len(content)


def test_a_last_line_cut_short_cannot_reach_the_target(tmp_path):
    curve = read(tmp_path, PLAIN[: PLAIN.index("35,7")])
    assert curve.steps.tolist() == [1, 20]
    assert curve.oddities == ("line 4 is cut short and was left out",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (PLAIN.splitlines()[0], "no evaluations"),
        (PLAIN.replace("loss", "wer"), "no column validation/loss"),
        (PLAIN.replace(",z", ",score"), "two columns named score"),
        ('score,validation/loss\n"1,234",1\n', "whether 1,234 has decimals or thousands"),
        ("score;validation/loss\n1.234;1\n", "whether 1.234 has decimals or thousands"),
        (PLAIN.replace("1234.5", '"1234,5"'), r"mixes decimal points \(0.5\) and decimal commas"),
        (PLAIN.replace("0.135", "0,135"), "line 4 has 5 cells"),
        (PLAIN.replace("0.135", "13.5%"), "line 4 has '13.5%'"),
        (PLAIN.replace("2000.25", ""), "line 4 has a result but no time"),
        (b"PK\x03\x04\x81\x8d", "not text"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UnreadableError, match=cause):
        read(tmp_path, content)
