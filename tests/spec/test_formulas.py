import math

import pytest

from tuneyard.spec.formulas import Formula

SCORES = {"a": 0.5, "b": 2.0, "zero": 0.0, "class": 3.0, "max": 7.0, "größe": 4.0}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(a + b) / 2", 1.25),
        ("1 + b ^ 3 * 2", 17),
        ("2 ^ 3 ^ 2", 512),
        ("-b ^ 2 + b ^ -1", -3.5),
        ("b - a - 1", 0.5),
        ("min(a, b, .25) + max(a) + abs(-1e-1)", 0.85),
        ("floor(a) + ceil(a) + sqrt(größe) + log(exp(b))", 5),
        ("class *\n max(max, 01)", 21),
    ],
)
def test_a_formula_is_arithmetic_in_which_a_caret_is_a_power(text, value):
    assert Formula(text).value(SCORES) == pytest.approx(value)


@pytest.mark.parametrize("text", ["zero / zero", "log(zero)", "(-b) ^ a", "9 ^ 9 ^ 9 ^ 9", "floor(1e999)"])
def test_what_has_no_value_is_nan(text):
    assert math.isnan(Formula(text).value(SCORES))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a.real", "cannot hold '.'"),
        ("open('x')", "cannot hold"),
        ("a % 2", "cannot hold '%'"),
        ("mx(a, b)", "Did you mean 'max'"),
        ("2(a)", "no function"),
        ("sqrt(a, b)", "exactly one"),
        ("min()", "one or more"),
        *((text, "cannot be read") for text in (" ", "a b", "a ** 2", "a // 2", "a, b", "max(*a)", "max(^a)", "(a")),
        ("(" * 500 + "a" + ")" * 500, "cannot be read"),
        ("-" * 500 + "a", "Shorten"),
    ],
    ids=lambda value: value[:12],
)
def test_anything_else_is_refused(text, said):
    with pytest.raises(ValueError, match=said):
        Formula(text)
