"""The tensors are what their recipes say."""

import numpy as np
import pytest
from measure.drawn import NARROW_DTYPES, wide_recipes

from bnaudit.cases.recipe import Recipe
from bnaudit.floats.arrays import channel_rows, decode, encode
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs import expand

LONG = Recipe("fp64", "cast", (50, 2, 1000))


def rows(name="x", **changes):
    return channel_rows(getattr(expand(LONG.but(**changes)), name))


def kurtosis(values):
    return ((values - values.mean()) ** 4).mean() / values.var() ** 2


def test_normal_values_have_a_normals_moments_and_channels_are_independent():
    first, second = rows(scale=3)
    assert (first.mean(), first.std(), kurtosis(first)) == pytest.approx((0, 8, 3), abs=0.12)
    assert abs(np.corrcoef([first[1:], second[1:], first[:-1]]) - np.eye(3)).max() < 0.02


def test_each_kind_of_values_is_of_its_kind():
    uniform = rows(values="uniform")
    assert -0.5 <= uniform.min() < -0.499 and 0.499 < uniform.max() <= 0.5
    assert (rows(values="relu") == 0).mean() == pytest.approx(1 / 2, abs=0.01)
    assert (rows(values="sparse") != 0).mean() == pytest.approx(1 / 16, abs=0.01)
    assert kurtosis(rows(values="heavy_tailed")) > 20
    assert len(set(rows(values="constant")[0])) == 1
    assert len(set(rows(values="two_valued")[0])) == 2
    assert (np.diff(rows(values="sorted")) > 0).all()
    assert rows(values="integers", offset=5).mean(axis=1).tolist() == [5, -5]
    assert rows(values="outlier_first").argmax(axis=1).tolist() == [0, 0]
    assert rows(values="outlier_last").argmax(axis=1).tolist() == [LONG.n - 1] * 2
    assert (rows(values="outlier_anywhere") > 900).sum(axis=1).tolist() == [1, 1]


@pytest.mark.parametrize("values", ["normal", "uniform", "sparse"])
def test_the_offset_is_nearly_the_mean_over_the_standard_deviation(values):
    x = rows(values=values, offset=1000, scale=-5)
    assert all(700 < ratio < 1050 for ratio in abs(x.mean(axis=1)) / x.std(axis=1))


def test_spread_and_period():
    first, second = rows(spread=10)
    assert first.std() / second.std() == pytest.approx(1024, rel=0.03)
    repeating = rows(period=7)
    assert (repeating[:, 7:] == repeating[:, :-7]).all() and len(set(repeating[0])) == 7


@pytest.mark.parametrize(
    ("gradient", "mean", "correlation"), [("independent", 0, 0), ("offset", 4.1, 0), ("correlated", 0, 0.894)]
)
def test_gradients(gradient, mean, correlation):
    dy = rows("dy", gradient=gradient)[0]
    assert (dy.mean(), np.corrcoef(dy, rows()[0])[0, 1]) == pytest.approx((mean, correlation), abs=0.03)


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("scale", [-140, -128, -22, -14, 0, 15, 127])
@pytest.mark.parametrize("shape", [(3, 2, 700), (1500, 2), (300, 2, 3)])
def test_each_format_holds_the_fp64_values_rounded_once_and_kept_finite(dtype, scale, shape):
    fmt, recipe = FORMATS[dtype], LONG.but(scale=scale, shape=shape)
    expected = encode(np.clip(expand(recipe).x, -fmt.largest, fmt.largest), fmt)
    np.testing.assert_array_equal(decode(expand(recipe.but(dtype=dtype)).x), decode(expected))


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_input_is_finite(dtype):
    for recipe in wide_recipes(dtype, 100):
        case = expand(recipe, fused=True)
        assert all(np.isfinite(decode(tensor)).all() for tensor in case.tensors().values()), recipe
        assert case.running_var is None or decode(case.running_var).min() >= 0
