import json

import pytest

from algoray.runner.errors import UsageError
from algoray.runner.options.search_space import (
    Choice,
    Range,
    deal,
    load_search_space,
    parse_search_space,
    quasi_random_points,
)

UNIT = {"min": 0, "max": 1, "scaling": "linear"}
# Drawn by the official runner, for the bases 977, 983 and 991.
OFFICIAL = [
    (0.1371460696, 0.2739744373, 0.2861242773),
    (0.8065421802, 0.9911667058, 0.8300193328),
    (0.2569004197, 0.2302307954, 0.3607963257),
    (0.1750171034, 0.3757038371, 0.4748225618),
    (0.1698993962, 0.4753986489, 0.8744189292),
]


def test_points_are_the_official_ones():
    points = quasi_random_points(parse_search_space({"a": UNIT, "b": UNIT, "c": UNIT}), 5)
    for point, official in zip(points, OFFICIAL, strict=True):
        assert tuple(point.values()) == pytest.approx(official, abs=1e-10)


def test_each_kind_of_dimension_maps_the_sequence():
    space = parse_search_space(
        {
            "rate": {"min": 1e-4, "max": 1e-2, "scaling": "log"},
            "style": {"feasible_points": ["a", "b", "c"], **UNIT},
            "decay": {"min": -1, "max": 3, "scaling": "linear"},
        }
    )
    assert space.by_name["rate"] == Range(1e-4, 1e-2, "log")
    assert space.by_name["style"] == Choice(("a", "b", "c"))
    for point, (first, second, third) in zip(quasi_random_points(space, 5), OFFICIAL, strict=True):
        assert point == {
            "rate": pytest.approx(10 ** (-4 + 2 * first)),
            "style": "abc"[int(3 * second)],
            "decay": pytest.approx(4 * third - 1),
        }


@pytest.mark.parametrize("seed", [0, -1, 2**63 - 1, -(2**63)])
def test_ranges_are_dealt_without_repeats_and_repeatably(seed):
    space = parse_search_space({"a": UNIT})
    studies = deal(space, studies=3, trials=5, seed=seed)
    assert [len(study) for study in studies] == [5, 5, 5]
    dealt = sorted(point["a"] for study in studies for point in study)
    assert dealt == sorted({point["a"] for point in quasi_random_points(space, 15)})
    assert studies == deal(space, studies=3, trials=5, seed=seed)
    assert studies != deal(space, studies=3, trials=5, seed=seed ^ 1)


@pytest.mark.parametrize(("length", "drawn"), [(2, 2), (5, 5), (9, 5)])
def test_each_study_draws_from_a_list_without_replacement(length, drawn):
    space = parse_search_space([{"a": value} for value in range(length)])
    hands = [[p["a"] for p in study] for study in deal(space, studies=20, trials=5, seed=3)]
    assert {(len(hand), len(set(hand))) for hand in hands} == {(drawn, drawn)}
    assert {hand[0] for hand in hands} != {0}
    assert {value for hand in hands for value in hand} == set(range(length))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({}, "is empty"),
        ([], "is empty"),
        (None, "is empty"),
        ("rate", "holds only 'rate'"),
        ([{}], "Point 1"),
        ({"a": UNIT | {"scaling": "logarithmic"}}, "unknown scaling 'logarithmic'"),
        ({"a": {"min": 0, "max": 1}}, "no scaling"),
        ({"a": UNIT | {"min": 2}}, "min 2 above max 1"),
        ({"a": UNIT | {"scaling": "log"}}, "must stay above 0"),
        ({"a": UNIT | {"max": float("nan")}}, "finite number"),
        ({"a": UNIT | {"max": True}}, "max True"),
        ({"a": {"minimum": 0, "max": 1, "scaling": "log"}}, "unknown key 'minimum'"),
        ({"a": {"feasible_points": 0.1}}, "Give a list"),
        ({"a": {"feasible_points": []}}, "at least one"),
        ({"a": 0.1}, "put the whole object in a list"),
        ({"_a": UNIT}, "'_a' cannot name"),
        ({f"a{n}": UNIT for n in range(169)}, "room for 167"),
        ([{"a": 1, "b": 2}, {"a": 1}], "'b' is missing from point 2"),
        ([{"learning rate": 1}], "'learning rate' cannot name"),
        ([{"a": "0,001"}], "the text '0,001'"),
        ([{"a": "False"}], "the text 'False'"),
        ([{"a": 1.0}, {"a": "None"}], "the text 'None'"),
        ([{"a": UNIT}], "ranges belong in the object form"),
    ],
)
def test_a_bad_space_is_refused_with_its_cause(content, cause):
    with pytest.raises(UsageError, match=cause):
        parse_search_space(content)


def test_every_fault_is_listed_at_once():
    with pytest.raises(UsageError, match=r"(?s)a has min 2.*b has the unknown scaling"):
        parse_search_space({"a": UNIT | {"min": 2}, "b": UNIT | {"scaling": "exp"}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("space.json", '[{"rate": 1e-3, "steps": 10, "nesterov": true, "style": "no"}]'),
        ("space.YML", "- rate: 1e-3\r\n  steps: 010\r\n  nesterov: true\r\n  style: 'no'\r\n"),
    ],
)
def test_json_and_yaml_give_the_same_values(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    points = load_search_space(tmp_path / name).points
    assert json.dumps(points) == '[{"rate": 0.001, "steps": 10, "nesterov": true, "style": "no"}]'


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", "", "is empty"),
        ("a.json", '[{"a": 1},\n]', "line .*no comma before"),
        ("a.json", '// mine\n[{"a": 1}]', "no comments"),
        ("a.json", "[{'a': 1}]", "double quotes"),
        ("a.json", '[{"a": 1, "a": 2}]', "'a' is given twice"),
        ("a.txt", "- a: 1", "ends in .yaml"),
        ("a.yaml", "a:\n\tmin: 1", "line 2.*not tabs"),
        ("a.yaml", "```\n- a: 1\n```", "'`'.* at line 1"),
    ],
)
def test_a_slip_in_the_file_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_search_space(tmp_path / name)


def test_yaml_switches_stay_switches_and_stray_bytes_matter_only_in_values(tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(b"# caf\xe9\n- {a: no, b: On, c: 'off', d: 1:30}")
    assert load_search_space(path).points == ({"a": False, "b": True, "c": "off", "d": "1:30"},)
    path.write_bytes(b"- a: caf\xe9")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        load_search_space(path)


def test_uniform_scaling_is_linear():
    assert parse_search_space({"a": UNIT | {"scaling": "Uniform"}}).by_name["a"].at(0.25) == 0.25
