import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bnaudit.cases.recipe import Recipe
from bnaudit.errors import InputError
from bnaudit.results import OutputError
from bnaudit.results.case_errors import CaseErrors, CoarseError, coarse
from bnaudit.results.regression import Rule

CASE, ONE_VALUE = Recipe(), Recipe(shape=(1, 2))


def measured(recipe=CASE, digest="a", fault="", **outputs):
    figures = {name: f if isinstance(f, CoarseError) else CoarseError(f) for name, f in outputs.items()}
    return CaseErrors(recipe, digest, "measured", figures, fault)


def nans(count, ratio=1):
    return CoarseError(ratio, "non_finite", count)


WRONG = CoarseError.of(OutputError("wrong", 1e7))
DECLINED, CRASHED = CaseErrors(CASE, "a", "declined"), CaseErrors(CASE, "", "crashed")


def changes(old, new, **options):
    return [f"{c.kind} {c.output}".strip() for c in Rule.chosen(**options).changes(old, new)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (measured(y=1), measured(y=32), []),
        (measured(y=32), measured(y=1), []),
        (measured(y=1), measured(y=33), ["worse y"]),
        (measured(y=20), measured(y=40), []),
        (measured(y=20), measured(y=41), ["worse y"]),
        (measured(y=5000), measured(y=10000), []),
        (measured(y=5000), measured(y=10100), ["worse y"]),
        (measured(y=5000), measured(y=2400), ["better y"]),
        (measured(y=1e9, dx=1), measured(y=1e9, dx=40), ["worse dx"]),
        (measured(y=1e9, dx=1), measured(y=1, dx=40), ["better y", "worse dx"]),
        (measured(y=1e9), measured(y=nans(1)), ["worse y"]),
        (measured(y=nans(3)), measured(y=nans(3)), []),
        (measured(y=nans(3)), measured(y=nans(4)), ["worse y"]),
        (measured(y=nans(3)), measured(y=nans(3, ratio=99)), ["worse y"]),
        (measured(y=nans(9)), measured(y=500), ["better y"]),
        (measured(y=nans(3)), measured(y=CoarseError(1, "shape")), ["worse y"]),
        (measured(y=CoarseError(1, "dtype")), measured(y=CoarseError(1, "dtype")), []),
        (measured(y=1), measured(y=1, fault="changed_input"), ["worse"]),
        (measured(y=1, fault="changed_input"), measured(y=99, fault="changed_input"), ["worse y"]),
        (measured(y=1, fault="second_call"), measured(y=1), ["better"]),
        (measured(y=1, dx=1), measured(y=1), ["worse dx"]),
        (measured(y=1, save_mean=1), measured(y=1), []),
        (measured(y=1), measured(y=1, dx=3), []),
        (measured(y=1), measured(y=1, dx=300), ["worse dx"]),
        (measured(y=nans(1)), CRASHED, ["worse"]),
        (DECLINED, CRASHED, ["worse"]),
        (CRASHED, CRASHED, []),
        (CRASHED, measured(y=2), ["better"]),
        (CRASHED, measured(y=1000), ["worse y"]),
        (measured(y=nans(9)), measured(y=WRONG), ["worse y"]),
        (measured(y=nans(9, ratio=1e7)), measured(y=WRONG), []),
        (measured(y=CoarseError(1, "shape")), measured(y=WRONG), ["worse y"]),
        (CRASHED, measured(y=nans(1)), ["worse y"]),
        (CRASHED, DECLINED, ["better"]),
        (measured(y=1e6), DECLINED, ["worse"]),
        (DECLINED, DECLINED, []),
        (DECLINED, measured(y=2), ["better"]),
        (DECLINED, measured(y=1000), ["worse y"]),
        (measured(ONE_VALUE, y=1), CaseErrors(ONE_VALUE, "a", "declined"), []),
        (CaseErrors(ONE_VALUE, "a", "declined"), measured(ONE_VALUE, y=1), []),
        (CaseErrors(ONE_VALUE, "a", "declined"), measured(ONE_VALUE, y=1e7), ["worse y"]),
        (measured(y=1), measured(digest="b", y=1), ["not comparable"]),
    ],
)
def test_the_rule(old, new, expected):
    assert changes(old, new) == expected


def test_factor_noise_and_outputs_can_be_chosen():
    old, new = measured(y=100, dx=2), measured(y=300, dx=9)
    assert changes(old, new) == ["worse y"]
    assert changes(old, new, factor=4) == []
    assert changes(old, new, noise=8) == ["worse y", "worse dx"]
    assert changes(old, new, noise=8, outputs="dx") == ["worse dx"]
    assert changes(old, CRASHED, outputs="dbias") == ["worse"]


@pytest.mark.parametrize("value", [0.5, -1, float("nan"), float("inf"), "2", True])
@pytest.mark.parametrize("name", ["factor", "noise"])
def test_a_threshold_that_would_disarm_or_jam_the_gate_is_refused(name, value):
    with pytest.raises(InputError, match=name):
        Rule.chosen(**{name: value})


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(0, 1e300))
def test_stored_ratios_round_up_and_only_a_little(ratio):
    assert ratio <= coarse(ratio) <= max(ratio + 1, ratio * 1.011)
    assert (coarse(ratio) > 32) == (ratio > 32)
