import pytest

from algoray.scoring.measurements import UnreadableError, read_curve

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
        PLAIN.replace("1234.5", '"1,234.5"').replace("2000.25", '"2.000,25"'),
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
        (PLAIN.replace("1234.5", '"1,234"'), "line 3 has '1,234' under score"),
        (PLAIN.replace("0.135", "0,135"), "line 4 has 5 cells"),
        (PLAIN.replace("0.135", "13.5%"), "line 4 has '13.5%'"),
        (PLAIN.replace("2000.25", ""), "line 4 has a result but no time"),
        (b"PK\x03\x04\x81\x8d", "not text"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UnreadableError, match=cause):
        read(tmp_path, content)
