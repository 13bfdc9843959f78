"""Arithmetic on unevaluated sums (high, low) of two float64, good to about 104 bits."""

import math

from bnaudit.measure.compiled.lanes import Lanes, fma
from bnaudit.system import jit

Pair = tuple[Lanes, Lanes]  # of plain floats, or of lanes


@jit.strict
def two_sum(a: Lanes, b: Lanes) -> Pair:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@jit.strict
def add(a: Pair, b: Pair) -> Pair:
    high, low = two_sum(a[0], b[0])
    return two_sum(high, low + (a[1] + b[1]))


@jit.strict
def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, (-b[0], -b[1]))


@jit.strict
def multiply(a: Pair, b: Pair) -> Pair:
    high = a[0] * b[0]
    return two_sum(high, fma(a[0], b[0], -high) + (a[0] * b[1] + a[1] * b[0]))


@jit.strict
def divide(a: Pair, b: float) -> Pair:
    high = a[0] / b
    return two_sum(high, (fma(-high, b, a[0]) + a[1]) / b)


@jit.strict
def inverse_sqrt(a: Pair) -> Pair:
    guess = 1 / math.sqrt(a[0])
    residual = subtract((1.0, 0.0), multiply(multiply(a, (guess, 0.0)), (guess, 0.0)))
    return two_sum(guess, guess * residual[0] / 2)  # one Newton step doubles the digits
