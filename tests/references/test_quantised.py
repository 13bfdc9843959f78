"""Quantised outputs, and their scales."""

import pytest
import torch
from references.kernels import normal, rms
from references.test_assert_matches import failure

from bnaudit import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:The bound is widened")
FORMATS = [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2]
GROUPS = {"tensor": 16 * 128, "row": 128, "group": 32}


def largest(dtype):
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def nearest(values, dtype):
    return (
        (values if dtype.is_floating_point else values.round())
        .clamp(-largest(dtype), largest(dtype))
        .to(dtype)
    )


def toward_zero(values, dtype):
    rounded = nearest(values, dtype)
    is_larger = rounded.float().abs() > values.abs()
    if dtype.is_floating_point:
        return (rounded.view(torch.uint8) - is_larger.byte()).view(dtype)
    return rounded - is_larger * rounded.sign()


def quantiser(dtype, group, cast=nearest, wide=torch.float32, scale_of=lambda scale: scale, told=lambda s: s):
    def quantise(x):
        y = rms(x.to(wide)).reshape(-1, group)
        scale = scale_of(y.abs().amax(-1, keepdim=True) / largest(dtype))
        return cast(y / scale, dtype).view(x.shape), told(scale).float()

    return quantise


X = (normal(16, 128, grad=False),)


@pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)
@pytest.mark.parametrize("dtype", FORMATS)
def test_truncation_and_a_wrong_scale_fail(dtype, group):
    reference = quantiser(dtype, group)
    assert_matches(quantiser(dtype, group, wide=torch.float64), reference, X)
    assert "as when a value is truncated" in failure(quantiser(dtype, group, toward_zero), reference, X)
    assert "output[1]" in failure(quantiser(dtype, group, scale_of=lambda s: s * 128 / 127), reference, X)


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_tie_may_fall_either_way_and_nothing_else_may(dtype):
    steps = torch.arange(1, 100, dtype=torch.uint8).view(dtype).float()
    ties = (steps[1:] + steps[:-1]) / 2

    def nudged(factor):
        return lambda x: nearest(x.double() / 3 * factor, dtype)

    for factor in (1 - 1e-7, 1 + 1e-7):
        assert not torch.equal(nudged(factor)(ties * 3).float(), nearest(ties, dtype).float())
        assert_matches(nudged(factor), lambda x: nearest(x / 3, dtype), (ties * 3,))
    assert "FAIL" in failure(nudged(1 + 2e-4), lambda x: nearest(x / 3, dtype), (ties * 3 * (1 - 1e-4),))


@pytest.mark.parametrize("dtype", FORMATS)
def test_missing_saturation_fails(dtype):
    def scaled(x):
        return x.float() * largest(dtype)

    def unsaturated(x):
        if not dtype.is_floating_point:
            return scaled(x).round().int().to(dtype)
        return torch.where(x.abs() > 1.2, torch.nan, scaled(x).clamp(-largest(dtype), largest(dtype))).to(
            dtype
        )

    assert "not saturated" in failure(unsaturated, lambda x: nearest(scaled(x), dtype), X)


@pytest.mark.parametrize("dtype", FORMATS)
def test_values_are_judged_against_the_kernels_own_scale(dtype):
    def rounded(scale):
        return scale.bfloat16().float()

    reference = quantiser(dtype, 32, scale_of=rounded)
    assert_matches(reference, reference, X)
    assert_matches(quantiser(dtype, 32), reference, X)
    assert "in output[0]. It does in output[1]" in failure(quantiser(dtype, 32, told=rounded), reference, X)


def test_a_power_of_two_scale_may_be_one_step_off_at_a_tie_if_the_values_follow():
    def with_scale(factor, told=None):
        def quantise(x):
            scale = torch.exp2(torch.ceil(torch.log2(x.abs().amax(-1, keepdim=True) * 7 * factor / 448)))
            return nearest(x * 7 / scale, torch.float8_e4m3fn), scale if told is None else scale * told

        return quantise

    x = normal(40, 64, dtype=torch.float32, grad=False)
    x[0, 0] = 64
    assert with_scale(1 + 3e-7)(x)[1][0] == 2 * with_scale(1)(x)[1][0]
    assert_matches(with_scale(1 + 3e-7), with_scale(1), (x,))
    told = torch.ones(40, 1)
    told[0] = 2
    assert "in output[0]." in failure(with_scale(1, told), with_scale(1), (x,))


def test_a_zero_point_leaves_the_bound_tight():
    def asymmetric(rounding):
        return lambda x, zero: (rounding(x.float() / 0.03) + zero).clamp(0, 255).to(torch.uint8)

    args = (*X, torch.tensor(120.0))
    assert_matches(asymmetric(torch.round), asymmetric(torch.round), args)
    assert "FAIL" in failure(asymmetric(torch.floor), asymmetric(torch.round), args)


def test_ties_are_allowed_in_values_that_are_scaled_back_or_viewed_as_bytes():
    quantise, x = quantiser(torch.float8_e4m3fn, 32), (normal(512, 512, grad=False),)

    def scaled_back(x):
        values, scale = quantise(x)
        return (values.float().view(-1, 32) * scale).to(x.dtype)

    def as_bytes(quantise):
        return lambda x: quantise(x)[0].view(torch.uint8)

    assert_matches(scaled_back, scaled_back, x)
    assert_matches(as_bytes(quantiser(torch.float8_e4m3fn, 32, wide=torch.float64)), as_bytes(quantise), x)
    assert "truncated" in failure(
        as_bytes(quantiser(torch.float8_e4m3fn, 32, toward_zero)), as_bytes(quantise), x
    )
