import math
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from machin import ConfigError
from machin.pipeline.values import Scope, parse

SCOPE = Scope((Path("nowhere/pipeline.toml"),))


def arguments(*given):
    return given


HERE = f"{__name__}.arguments"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3$I", 3),
        ("1.5$F", 1.5),
        ("yes$B", True),
        ("Off$B", False),
        ("3$S", "3"),
        ("COUNT$E", "12"),
        ("COUNT$E$I", 12),
        ("math.pi$R", math.pi),
        ("$M$fractions.Fraction", Fraction()),
        ("1$M$fractions.Fraction$I", Fraction(1)),
        (f"1,b$M${HERE}$I,S", (1, "b")),
        (rf"a\,b,\$I,COUNT,math.e$M${HERE}$S,S,E,R", ("a,b", "$I", "12", math.e)),
        (f"{HERE}$T$a,b", ("a", "b")),
        ("costs $5", "costs $5"),
        ("costs $5$S", "costs $5"),
        (r"3\$I", "3$I"),
        (r"C:\data$HOME", r"C:\data$HOME"),
        ("math.pi", "math.pi"),
    ],
)
def test_typed_string(text, expected, monkeypatch):
    monkeypatch.setenv("COUNT", "12")
    value = parse(text, SCOPE)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("text", [f"{HERE}:a:b", f"{HERE}$T$a,b"])
def test_both_dialects_of_a_reference_mean_the_same_call(text):
    assert parse(text, SCOPE, is_reference=True)() == ("a", "b")


def test_python_is_evaluated_only_when_allowed(tmp_path):
    mark = tmp_path / "mark"
    touch = f"open({str(mark)!r}\\, 'w').close()"
    for text in (f"{touch}$X", f"lambda: {touch}$L", f"{touch}$M${HERE}$X"):
        with pytest.raises(ConfigError, match="needs --allow-eval"):
            parse(text, SCOPE)
        parse(text, Scope(SCOPE.files, allow_eval=True, checking=True))
    assert not mark.exists()
    allowed = Scope(SCOPE.files, allow_eval=True)
    assert parse("math.sqrt(2 * 8)$X", allowed) == parse("lambda a, b: a * b$L", allowed)(2, 2) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("three$I", "'three' cannot be read as int"),
        ("3$I$F", r"not of the form text\$I"),
        ("1$M", "not of the form arguments"),
        (f"1,2$M${HERE}$I", "has 2 argument"),
        ("1,0$M$fractions.Fraction$I,I", "ZeroDivisionError"),
        ("math.tau2$R", "cannot import math.tau2"),
        ("tasker.contrib.torch.TrainTusk$R", "Did you mean TrainTask"),
        ("NOT_SET_ANYWHERE$E", "NOT_SET_ANYWHERE is not set"),
        ("absent.toml$P", "absent.toml: cannot be read"),
    ],
)
def test_bad_typed_string_is_named(text, message):
    with pytest.raises(ConfigError, match=message):
        parse(text, SCOPE)


# Only harmless names can come together, because a string may call what it names.
PIECES = [
    *"$$$$,,\\:IFBSERPMXLT 1-\0é\ud800",
    "1e400",
    "yes",
    "math.sqrt",
    "math.pi",
    "tasker.x",
    "x.toml",
]
PIECES += [f"${letter}" for letter in "IFBSERPMXLT"] + ["$M$math.sqrt$", "$M$math.pi", "9" * 5000]


@seed(0)
@settings(max_examples=1500, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.booleans(), st.booleans())
def test_any_string_gives_a_value_or_a_config_error(text, is_reference, checking):
    try:
        value = parse(text, Scope(SCOPE.files, checking=checking), is_reference)
    except ConfigError:
        assert "$" in text or is_reference  # plain text is never refused
    else:
        assert value == text or "$" in text or "\\" in text or is_reference


@seed(0)
@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(st.text().filter(lambda text: not text.endswith("\\")), min_size=1, max_size=3))
def test_escaped_text_comes_back_unchanged(texts):
    escaped = [text.replace("$", r"\$").replace(",", r"\,") for text in texts]
    assert parse(escaped[0], SCOPE) == parse(f"{escaped[0]}$S", SCOPE) == texts[0]
    assert parse(f"{','.join(escaped)}$M${HERE}${','.join('S' * len(texts))}", SCOPE) == tuple(
        texts
    )


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(st.integers(), st.floats(allow_nan=False))
def test_numbers_come_back_unchanged(whole, real):
    assert parse(f"{whole},{real}$M${HERE}$I,F", SCOPE) == (whole, real)
