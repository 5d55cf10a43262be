"""The reader: the same result from each format, or the file, the line and the cause."""

import json
import math
import time

import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from machin import ConfigError
from machin.config.assignments import assign
from machin.utils.conf import load_config_file, save_config


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(kind, text, encoding="utf-8"):
        (tmp_path / f"c.{kind}").write_bytes(text.encode(encoding))
        return load_config_file(f"c.{kind}").data

    return read


SAME = {
    "yaml": "out: données/実験\nsub: &a\n  rate: 1e-3\n  top: Infinity\n  n: 1_000\n"
    "b: {<<: *a, n: 2}\n",
    "json": '{"out": "données/実験",\n"sub": {"rate": 1E-3, "top": Infinity, "n": 1000},\n'
    '\t"b": {"rate": 0.001, "top": Infinity, "n": 2}}',
    "toml": 'out = "données/実験"\nb = {rate = 1e-3, top = inf, n = 2}\n[sub]\nrate = 1e-3\n'
    "top = +inf\nn = 1_000\n",
}


@pytest.mark.parametrize("kind", SAME)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(read, kind, end):
    sub = {"rate": 0.001, "top": math.inf, "n": 1000}
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        values = read(kind, SAME[kind].replace("\n", end), encoding)
        assert values == {"out": "données/実験", "sub": sub, "b": sub | {"n": 2}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("010", 10),
        ("08", 8),
        ("0x10", 16),
        ("1e6", 1_000_000.0),
        ("-.5", -0.5),
        ("-.inf", -math.inf),
        ("1:30", "1:30"),
        ("2026-12-25", "2026-12-25"),
        ("1.2.3", "1.2.3"),
        ("=", "="),
        ("0,1,2", "0,1,2"),
        ("no", False),
        ("'0,5'", "0,5"),
        ("!!str 5", "5"),
        ("!!float 5", 5.0),
        ("!!python/tuple [1, 2]", [1, 2]),
        ("[64,64]", [64, 64]),
        ("[64,64, 32]", [64, 64, 32]),
        ("[[0,1], [1,0]]", [[0, 1], [1, 0]]),
        ("{on: 1, 2: 3}", {"on": 1, 2: 3}),
    ],
)
def test_yaml_value_means_what_was_typed(read, text, expected):
    value = read("yaml", f"a: {text}")["a"]
    assert (value, type(value)) == (expected, type(expected))


def test_pyyaml_reads_and_writes_as_before(read):
    read("yaml", "a: 010")
    assert yaml.safe_load("[010, 1:30, 1e3, Infinity]") == [8, 90, "1e3", "Infinity"]
    assert yaml.safe_dump(["1e3", "0,5"]) == "- 1e3\n- 0,5\n"
    assert yaml.safe_load("!!set {a}") == {"a"}


@pytest.mark.parametrize("kind", SAME)
def test_empty_file_is_an_empty_config(read, kind):
    assert read(kind, "\n") == {}


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("yaml", "b:\n  a: 1\n  'a': 2", "3: the key a is repeated"),
        ("json", '{"b": [{"a": 1},\n{"a": 1,\n"\\u0061": 2}]}', "3: the key a is repeated"),
        ("toml", "[b]\na = 1\na = 2\nc = 1", "3: the key a is repeated"),
        ("toml", "[b]\na = 1\n[b]\n", r"3: the key \[b\] is repeated"),
        ("yaml", "b:\n\ta: 1", "2: it holds a tab"),
        ("yaml", "b: 1\na:\t1", "2: it holds a tab"),
        ("yaml", "b: 1\na: 0,001", "2: 0,001 has a decimal comma. Write 0.001"),
        ("yaml", "a: 2,5e-4", "1: 2,5e-4 has a decimal comma. Write 2.5e-4"),
        ("yaml", "a: 1,000,000", "1: 1,000,000 has a comma. Write 1000000"),
        ("yaml", "a: 10,000", "1: 10,000 has a comma. Write 10.000 or 10000"),
        ("yaml", "b: 1\na: {end: 0,05}", "2: 0,05 has a decimal comma"),
        ("yaml", "b: 1\na: [0,9, 0,99]", "2: 0,9 has a decimal comma"),
        ("yaml", "a: [0,001]", "1: 0,001 has a decimal comma"),
        ("json", '{"b": 1,\n"a": [0,9, 0,99]}', "2: 0,9 has a decimal comma"),
        ("toml", "b = 1\na = [1,5, 2,5]", "2: 1,5 has a decimal comma"),
        ("json", '{"b": 1,\n"a": 0,5,\n"c": 1}', "2: 0,5 has a decimal comma"),
        ("toml", "b = 1\na = 0,5\n", "2: 0,5 has a decimal comma"),
        ("yaml", "b: 1\n_BASE_: ./c.yaml", "2, _BASE_: the files name each other"),
        ("json", '{"b": 1,\n"_BASE_": ["c.json"]}', "2, _BASE_: the files name each other"),
        ("toml", "b = 1\n_BASE_ = 'c.toml'", "2, _BASE_: the files name each other"),
        ("yaml", "a:\xa01\nb: 2", "1: it holds a no-break space"),
        ("yaml", "a:\n\xa0\xa0b: 2", "2: a no-break space indents"),
        ("yaml", "a: \u201cx\u201d", "1: .* curly quotes"),
        ("toml", "a = \u201cx\u201d", "1: it holds a left double quotation mark"),
        ("yaml", 'a: "C:\\Users"', "1: a backslash"),
        ("json", '{"a": "C:\\Users"}', "1: a backslash"),
        ("toml", 'a = "C:\\Users"', "1: a backslash"),
        ("yaml", "a: 1\n---\nb: 1", "2: --- starts a second document"),
        ("yaml", "a: &x [*x]", r"1: the alias \*x stands inside its own anchor"),
        ("yaml", "a: *x", "1: found undefined alias"),
        ("yaml", "a: 'x\nb: 1\n", "2: .*quoted scalar, from line 1"),
        ("yaml", "a: 1\nb: \x07", "2: it holds the control character U.0007"),
        ("json", '{"a": 1,\n}', "1: JSON allows no comma after the last"),
        ("json", '{\n// note\n"a": 1}', "2: JSON has no comments"),
        ("json", "{'a': 1}", "1: JSON needs double quotes"),
        ("json", '{"a": True}', "1: JSON has no True"),
        ("toml", "a = None", "1: TOML has no None"),
        ("toml", "a = Adam", "1: text needs quotes"),
        ("toml", "a = 007", "1: 007 is no number in TOML"),
    ],
)
def test_mistake_gets_its_file_line_and_cause(read, kind, text, cause):
    with pytest.raises(ConfigError, match=f"^c.{kind}, line {cause}"):
        read(kind, text)


def test_file_in_another_encoding_is_refused_with_its_line(read):
    with pytest.raises(ConfigError, match="line 2: it is not UTF-8 or UTF-16 text"):
        read("yaml", "a: 1\nout: données", "cp1252")


def laughs(entry):
    levels = (f"a{n}: &a{n} " + entry % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, 12))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("kind", "text", "limit"),
    [
        ("yaml", "#" * 1_000_001, "1,000,000 bytes"),
        ("yaml", "a: " + "[" * 400_000, "50 levels"),
        ("json", '{"a":' * 100_000, "50 levels"),
        ("toml", "a = " + "[" * 400_000, "50 levels"),
        ("toml", "a." * 400_000 + "b = 1", "50 levels"),
        (
            "yaml",
            "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60)),
            "50",
        ),
        ("yaml", laughs("[%s]"), "50,000 values"),
        ("yaml", laughs("{<<: [%s]}"), "50,000 values"),
        ("json", json.dumps({"a": [0] * 50_001}), "50,000 values"),
    ],
    ids=lambda value: value[:12],
)
def test_file_beyond_a_limit_is_refused_quickly(read, kind, text, limit):
    start = time.process_time()
    with pytest.raises(ConfigError, match=f"{limit}.*which is the limit"):
        read(kind, text)
    assert time.process_time() - start < 3


def test_parents_that_multiply_are_refused(read, tmp_path):
    for n in range(30):
        (tmp_path / f"{n}.yaml").write_text(f"_BASE_: [{n + 1}.yaml, {n + 1}.yaml]" * (n < 29))
    with pytest.raises(ConfigError, match="more than 100 files"):
        read("yaml", "_BASE_: 0.yaml")


def test_parent_may_have_a_windows_path_and_dates(read, tmp_path):
    (tmp_path / "基").mkdir()
    (tmp_path / "基/b.toml").write_text("day = 2026-12-25\nat = [2026-12-25 07:30:00, 07:30:00]")
    assert read("yaml", "_BASE_: 基\\b.toml") == {
        "day": "2026-12-25",
        "at": ["2026-12-25 07:30:00", "07:30:00"],
    }


def test_assignment_keeps_text_that_yaml_would_cut_or_split():
    given = ["a=try #2", "b=note: x", "c=010", "d=[1, 2]", "e=", "f=-"]
    expected = {"a": "try #2", "b": "note: x", "c": 10, "d": [1, 2], "e": None, "f": "-"}
    assert assign({}, given) == expected
    with pytest.raises(ConfigError, match="--set a.rate: 0,5 has a decimal comma"):
        assign({}, ["a.rate=0,5"])


PIECES = [*"0179.,:_-+e xo#'\"\\\t\n\x85\xa0é“”", "no", "inf", "NaN", "<<", "~", "2026-12-25"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@seed(0)
@settings(max_examples=150, deadline=None, database=None)
@given(VALUES)
def test_whatever_is_saved_reads_back_equal(tmp_path_factory, value):
    for name in ("saved.yaml", "saved.json"):
        save_config({"a": value}, path := tmp_path_factory.getbasetemp() / name)
        assert repr(load_config_file(path).data) == repr({"a": value})
