"""Comparing a row of a kernel's output with the exact one, and keeping count.

A tally is a row of float64 with the fields below. The first three describe the output's format.
"""

import math

from bnaudit import jit
from bnaudit.jit import Pointer
from bnaudit.measure.fused import formulas
from bnaudit.measure.fused.formulas import Reference
from bnaudit.results import LIMIT, ULP_BIN_EDGES
from bnaudit.results.severity import WRONG_SHARE

UNIT_ROUNDOFF, SMALLEST_NORMAL, OVERFLOW = range(3)  # from OVERFLOW on, a value rounds to inf
RATIO, MAX_ABS, MAX_REL, MAX_ULP, SIZE_ULPS, IS_WRONG = range(3, 9)
# The worst element: how bad (1 + its ratio; inf if it is not finite), where, and its two values.
BADNESS, CHANNEL, POSITION, GOT, EXACT = range(9, 14)
NON_FINITE, OVERFLOWED, ILL_CONDITIONED, SQUARES_ABS, SQUARES_REL, SQUARES_ULP, SIGNED_ULP = range(14, 21)
HISTOGRAM = 21  # these alone are int64, which is quicker to count in; a last bin takes NaN and inf
BINS = len(ULP_BIN_EDGES)
FIELDS = HISTOGRAM + BINS + 1
_FIRST_EDGE, _LAST_EDGE = ULP_BIN_EDGES[0], ULP_BIN_EDGES[-2]

# What is kept for each channel until its size is known.
LARGEST_ERROR, LARGEST_ERROR_OVER_LIMIT, LARGEST_EXACT, PER_CHANNEL = range(4)

CEILING = 1e140  # figures stop here, so that they and the sums of their squares stay finite
_TIE = 1 + 2.0**-40  # or rounding would make every repeat of a record look like a new one


@jit.strict
def _binade(size: float) -> float:
    return float(jit.f64_from_bits(jit.f64_bits(size) & jit.F64_EXPONENT))


@jit.strict
def _larger(a: float, b: float) -> float:
    return a if a > b else b


@jit.strict
def _smaller(a: float, b: float) -> float:
    return a if a < b else b


@jit.strict
def _distance(got: float, exact: float, low: float) -> float:
    return abs((got - exact) - low)


@jit.reordered
def screen(
    tally: Pointer, kept: Pointer, settings: Pointer, got: Pointer, reference: Reference, count: int
) -> bool:
    """Tally a row quickly if it sets no record, as is usual. If False, it is left for `examine`."""
    exact, low, sensitivity = reference
    u, tiny = settings[formulas.U], settings[formulas.TINY]
    half_ulp, smallest_normal = tally[UNIT_ROUNDOFF], tally[SMALLEST_NORMAL]
    ratio, relative, half_ulps = tally[RATIO] * _TIE, tally[MAX_REL] * _TIE, 2 * tally[MAX_ULP]
    largest, largest_exact = 0.0, kept[LARGEST_EXACT]
    ill_conditioned = ordinary = 0
    for i in range(count):
        size, off = abs(exact[i]), _distance(got[i], exact[i], low[i])
        floored = _larger(size, smallest_normal)
        rounding, unit = _binade(floored) * half_ulp, u * sensitivity[i] + tiny
        ordinary += off <= _smaller(
            rounding + ratio * unit, _smaller(relative * floored, half_ulps * rounding)
        )
        ill_conditioned += rounding + LIMIT * unit >= size
        largest = jit.maximum(largest, off)
        largest_exact = jit.maximum(largest_exact, size)
    if ordinary < count or tally[BADNESS] == 0:  # NaN and inf are never ordinary
        return False
    if ratio > LIMIT and largest > _larger(kept[LARGEST_ERROR_OVER_LIMIT], WRONG_SHARE * largest_exact):
        return False  # this row may make the output wrong
    tally[ILL_CONDITIONED] += ill_conditioned
    kept[LARGEST_ERROR], kept[LARGEST_EXACT] = _larger(largest, kept[LARGEST_ERROR]), largest_exact
    return True


@jit.strict
def examine(
    tally: Pointer,
    kept: Pointer,
    settings: Pointer,
    got: Pointer,
    reference: Reference,
    where: tuple[int, int, int],
) -> None:
    """Tally a row one element at a time. `where` is (channel, first position, count)."""
    exact, low, sensitivity = reference
    channel, start, count = where
    u, tiny = settings[formulas.U], settings[formulas.TINY]
    half_ulp, smallest_normal = tally[UNIT_ROUNDOFF], tally[SMALLEST_NORMAL]
    ratio, relative, ulps = tally[RATIO], tally[MAX_REL], tally[MAX_ULP]
    largest, largest_exact = kept[LARGEST_ERROR], kept[LARGEST_EXACT]
    ill_conditioned = 0
    for i in range(count):
        size, off = abs(exact[i]), _distance(got[i], exact[i], low[i])
        floored, largest_exact = _larger(size, smallest_normal), _larger(size, largest_exact)
        rounding, unit = _binade(floored) * half_ulp, u * sensitivity[i] + tiny
        allowance = rounding + LIMIT * unit
        ill_conditioned += allowance >= size
        if off < math.inf:
            own_ratio = _smaller(_larger(off - rounding, 0.0) / unit, CEILING)
            ratio, badness, largest = _larger(own_ratio, ratio), 1 + own_ratio, _larger(off, largest)
            relative = _larger(_smaller(off / floored, CEILING), relative)
            ulps = _larger(_smaller(_in_ulps(off, floored, half_ulp), CEILING), ulps)
            if own_ratio > LIMIT:
                kept[LARGEST_ERROR_OVER_LIMIT] = _larger(off, kept[LARGEST_ERROR_OVER_LIMIT])
        elif off == math.inf and (exact[i] if got[i] > 0 else -exact[i]) + allowance >= tally[OVERFLOW]:
            tally[OVERFLOWED] += 1
            badness = 1.0
        else:
            tally[NON_FINITE] += 1
            badness = math.inf
        if badness > tally[BADNESS]:
            tally[BADNESS], tally[CHANNEL], tally[POSITION] = badness, channel, start + i
            tally[GOT], tally[EXACT] = got[i], exact[i]
    tally[RATIO], tally[MAX_REL], tally[MAX_ULP] = ratio, relative, ulps
    kept[LARGEST_ERROR], kept[LARGEST_EXACT] = largest, largest_exact
    tally[ILL_CONDITIONED] += ill_conditioned


@jit.strict
def _in_ulps(off: float, floored: float, half_ulp: float) -> float:
    per_binade = jit.f64_from_bits((2046 << 52) - jit.f64_bits(_binade(floored)))  # 1 / a power of two
    return float(off * per_binade * (0.5 / half_ulp))


@jit.strict
def _plain_errors(tally: Pointer, got: float, exact: float, low: float) -> tuple[float, float, float]:
    """The absolute, relative and signed ULP error; 0 for NaN and inf."""
    error, floored = (got - exact) - low, _larger(abs(exact), tally[SMALLEST_NORMAL])
    off = abs(error) if abs(error) < math.inf else 0.0
    ulps = _smaller(_in_ulps(off, floored, tally[UNIT_ROUNDOFF]), CEILING)
    away_from_zero = (error > 0) == (exact >= 0)
    return _smaller(off, CEILING), _smaller(off / floored, CEILING), ulps if away_from_zero else -ulps


@jit.reordered
def sample(address: int, got: Pointer, reference: Reference, bins: Pointer, count: int) -> None:
    """Add a row to the RMS, bias and histogram of the tally at `address`. `bins` is a scratch row."""
    tally, histogram = jit.f64_at(address), jit.i64_at(address + 8 * HISTOGRAM)
    exact, low, _ = reference
    squares_abs = squares_rel = squares_ulp = signed = 0.0
    for i in range(count):
        finite = abs(got[i]) < math.inf
        off, relative, ulps = _plain_errors(tally, got[i], exact[i], low[i])
        squares_abs += off * off
        squares_rel += relative * relative
        squares_ulp += ulps * ulps
        signed += ulps
        within_bins = _smaller(_larger(abs(ulps), _FIRST_EDGE), 2 * _LAST_EDGE)
        bins[i] = ((jit.f64_bits(within_bins) - 1) >> 52) - 1021 if finite else BINS
    for i in range(count):
        histogram[bins[i]] += 1
    tally[SQUARES_ABS] += squares_abs
    tally[SQUARES_REL] += squares_rel
    tally[SQUARES_ULP] += squares_ulp
    tally[SIGNED_ULP] += signed


@jit.strict
def close_channel(tally: Pointer, kept: Pointer, settings: Pointer, least_size: float) -> None:
    size = _larger(kept[LARGEST_EXACT], least_size)
    # Among subnormals, a slip to the neighbouring value can be any share of the size.
    subnormal_ulp = 2 * tally[UNIT_ROUNDOFF] * tally[SMALLEST_NORMAL]
    if kept[LARGEST_ERROR_OVER_LIMIT] > _larger(WRONG_SHARE * size, subnormal_ulp):
        tally[IS_WRONG] = 1
    floored = _larger(size, settings[formulas.DATA_SMALLEST_NORMAL])
    size_ulps = _in_ulps(kept[LARGEST_ERROR], floored, settings[formulas.DATA_ROUNDOFF])
    tally[SIZE_ULPS] = _larger(size_ulps, tally[SIZE_ULPS])
    tally[MAX_ABS] = _larger(kept[LARGEST_ERROR], tally[MAX_ABS])
    kept[LARGEST_ERROR] = kept[LARGEST_ERROR_OVER_LIMIT] = kept[LARGEST_EXACT] = 0.0
