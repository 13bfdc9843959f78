"""Comparing a row of a kernel's output with the exact one, and keeping count.

A tally is a row of float64 with the fields below. The first three describe the output's format.
"""

import math

from bnaudit.measure.compiled import formulas
from bnaudit.measure.compiled.lanes import Lanes, Mask, binade, larger, smaller
from bnaudit.results import LIMIT, ULP_BIN_EDGES
from bnaudit.results.measurement import CEILING
from bnaudit.results.severity import WRONG_SHARE
from bnaudit.system import jit
from bnaudit.system.jit import Pointer

UNIT_ROUNDOFF, SMALLEST_NORMAL, OVERFLOW = range(3)  # from OVERFLOW on, a value rounds to inf
RATIO, MAX_ABS, MAX_REL, MAX_ULP, SIZE_ULPS, SHARE, IS_WRONG = range(3, 10)
# The worst element: how bad (1 + its ratio; inf if it is not finite), where, and its two values.
BADNESS, CHANNEL, POSITION, GOT, EXACT = range(10, 15)
NON_FINITE, OVERFLOWED, ILL_CONDITIONED, SQUARED_ERROR, SQUARED_EXACT = range(15, 20)
# The rest are of the sample.
SQUARES_ABS, SQUARES_REL, SQUARES_ULP, SIGNED_ULP, SAMPLED_ROUNDING, SAMPLED_EXACT = range(20, 26)
HISTOGRAM = 26  # these alone are int64, which is quicker to count in; a last bin takes NaN and inf
BINS = len(ULP_BIN_EDGES)
FIELDS = HISTOGRAM + BINS + 1
_FIRST_EDGE, _LAST_EDGE = ULP_BIN_EDGES[0], ULP_BIN_EDGES[-2]

# What is kept for each channel until its size is known, and how many channels it stands for.
LARGEST_ERROR, LARGEST_ERROR_OVER_LIMIT, LARGEST_EXACT, COPIES, PER_CHANNEL = range(5)

_CHUNK = 16
_TIE = 1 + 2.0**-40  # or rounding would make every repeat of a record look like a new one

# Rows of exact values, their low parts, their sensitivities, and what declared roundings may cost them.
Reference = tuple[Pointer, Pointer, Pointer, Pointer]
# The largest error and exact value, the count of ill-conditioned ones, and the squares of the first two.
Screened = tuple[Lanes, Lanes, Lanes, Lanes, Lanes]
Records = tuple[float, float, float, float, float, float, float]


@jit.strict
def _distance(got: Lanes, exact: Lanes, low: Lanes) -> Lanes:
    return abs((got - exact) - low)


@jit.strict
def records(tally: Pointer, settings: Pointer) -> Records:
    """All that `screen` needs to know, so that its loop holds them in registers."""
    formats = settings[formulas.U], settings[formulas.TINY], tally[UNIT_ROUNDOFF], tally[SMALLEST_NORMAL]
    return (*formats, tally[RATIO] * _TIE, tally[MAX_REL] * _TIE, 2 * tally[MAX_ULP])


@jit.contracted
def screen(
    so_far: Records, got: Lanes, exact: Lanes, low: Lanes, sensitivity: Lanes, excused: Lanes
) -> tuple[Mask, Mask, Lanes]:
    """Which elements set no record, which are ill-conditioned, and their errors. It never divides."""
    u, tiny, half_ulp, smallest_normal, ratio, relative, half_ulps = so_far
    size, off = abs(exact), _distance(got, exact, low)
    floored = larger(size, smallest_normal)
    rounding, unit = binade(floored) * half_ulp, u * sensitivity + tiny
    most = smaller(rounding + excused + ratio * unit, smaller(relative * floored, half_ulps * rounding))
    return off <= most, size <= rounding + excused + LIMIT * unit, off  # NaN and inf are never within `most`


@jit.strict
def _count(tally: Pointer, kept: Pointer, ill: float, squared_error: float, squared_exact: float) -> None:
    tally[ILL_CONDITIONED] += ill * kept[COPIES]
    tally[SQUARED_ERROR] += squared_error * kept[COPIES]
    tally[SQUARED_EXACT] += squared_exact * kept[COPIES]


@jit.strict
def accept(tally: Pointer, kept: Pointer, screened: Screened) -> bool:
    """Tally a row that passed the screen. If False, it is left for `examine` all the same."""
    largest, largest_exact, ill, squared_error, squared_exact = screened
    largest_exact = larger(largest_exact, kept[LARGEST_EXACT])
    is_notable = largest > larger(kept[LARGEST_ERROR_OVER_LIMIT], WRONG_SHARE * largest_exact)
    if tally[BADNESS] == 0 or (tally[RATIO] * _TIE > LIMIT and is_notable):  # it may make the output wrong
        return False
    _count(tally, kept, ill, squared_error, squared_exact)
    kept[LARGEST_ERROR], kept[LARGEST_EXACT] = larger(largest, kept[LARGEST_ERROR]), largest_exact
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
    exact, low, sensitivity, excused = reference
    channel, start, count = where
    u, tiny = settings[formulas.U], settings[formulas.TINY]
    half_ulp, smallest_normal = tally[UNIT_ROUNDOFF], tally[SMALLEST_NORMAL]
    ratio, relative, ulps = tally[RATIO], tally[MAX_REL], tally[MAX_ULP]
    largest, largest_exact = kept[LARGEST_ERROR], kept[LARGEST_EXACT]
    ill_conditioned = squared_error = squared_exact = 0.0
    for i in range(count):
        size, off = abs(exact[i]), _distance(got[i], exact[i], low[i])
        floored, largest_exact = larger(size, smallest_normal), larger(size, largest_exact)
        # A declared rounding may carry the value into the next binade, where storing it costs more.
        rounding = binade(larger(size + excused[i], smallest_normal)) * half_ulp + excused[i]
        unit = u * sensitivity[i] + tiny
        allowance = rounding + LIMIT * unit
        ill_conditioned += allowance >= size
        if off < math.inf:
            own_ratio = smaller(larger(off - rounding, 0.0) / unit, CEILING)
            ratio, badness, largest = larger(own_ratio, ratio), 1 + own_ratio, larger(off, largest)
            relative = larger(smaller(off / floored, CEILING), relative)
            ulps = larger(smaller(_in_ulps(off, floored, half_ulp), CEILING), ulps)
            squared_error, squared_exact = squared_error + off * off, squared_exact + size * size
            if own_ratio > LIMIT:
                kept[LARGEST_ERROR_OVER_LIMIT] = larger(off, kept[LARGEST_ERROR_OVER_LIMIT])
        elif off == math.inf and (exact[i] if got[i] > 0 else -exact[i]) + allowance >= tally[OVERFLOW]:
            tally[OVERFLOWED] += kept[COPIES]
            badness = 1.0
        else:
            tally[NON_FINITE] += kept[COPIES]
            badness = math.inf
        if badness > tally[BADNESS]:
            tally[BADNESS], tally[CHANNEL], tally[POSITION] = badness, channel, start + i
            tally[GOT], tally[EXACT] = got[i], exact[i]
    tally[RATIO], tally[MAX_REL], tally[MAX_ULP] = ratio, relative, ulps
    kept[LARGEST_ERROR], kept[LARGEST_EXACT] = largest, largest_exact
    _count(tally, kept, ill_conditioned, squared_error, squared_exact)


@jit.strict
def _in_ulps(off: float, floored: float, half_ulp: float) -> float:
    per_binade = jit.f64_from_bits((2046 << 52) - jit.f64_bits(binade(floored)))  # 1 / a power of two
    return float(off * per_binade * (0.5 / half_ulp))


@jit.strict
def _plain_errors(tally: Pointer, got: float, exact: float, low: float) -> tuple[float, float, float]:
    """The absolute, relative and signed ULP error; 0 for NaN and inf."""
    error, floored = (got - exact) - low, larger(abs(exact), tally[SMALLEST_NORMAL])
    off = abs(error) if abs(error) < math.inf else 0.0
    ulps = smaller(_in_ulps(off, floored, tally[UNIT_ROUNDOFF]), CEILING)
    away_from_zero = (error > 0) == (exact >= 0)
    return smaller(off, CEILING), smaller(off / floored, CEILING), ulps if away_from_zero else -ulps


@jit.strict
def _rounding_error(tally: Pointer, exact: float, low: float) -> float:
    """What storing the exact value costs. Adding a far larger number makes the low bits fall off."""
    lift = 1.5 * 2.0**53 * tally[UNIT_ROUNDOFF] * binade(larger(abs(exact), tally[SMALLEST_NORMAL]))
    return low if tally[UNIT_ROUNDOFF] == 2.0**-53 else exact - ((exact + lift) - lift)


@jit.reordered
def sample(
    address: int, kept: Pointer, got: Pointer, reference: Reference, bins: Pointer, count: int
) -> None:
    """Add a row to the sampled figures of the tally at `address`. `bins` is a scratch row."""
    tally, histogram = jit.f64_at(address), jit.i64_at(address + 8 * HISTOGRAM)
    exact, low, _, _ = reference
    squares_abs = squares_rel = squares_ulp = signed = squares_rounding = squares_exact = 0.0
    for i in range(count):
        finite = abs(got[i]) < math.inf
        off, relative, ulps = _plain_errors(tally, got[i], exact[i], low[i])
        squares_abs += off * off
        squares_rel += relative * relative
        squares_ulp += ulps * ulps
        signed += ulps
        rounding = _rounding_error(tally, exact[i], low[i])
        squares_rounding += rounding * rounding
        squares_exact += exact[i] * exact[i]
        within_bins = smaller(larger(abs(ulps), _FIRST_EDGE), 2 * _LAST_EDGE)
        bins[i] = ((jit.f64_bits(within_bins) - 1) >> 52) - 1021 if finite else BINS
    for start in range(0, count, _CHUNK):  # counting one at a time is slow, and most chunks need none of it
        end, any_off = min(start + _CHUNK, count), count - start < _CHUNK
        for i in range(0 if any_off else _CHUNK):
            any_off |= bins[start + i] != 0
        if any_off:
            for i in range(start, end):
                histogram[bins[i]] += 1
        else:
            histogram[0] += _CHUNK
    tally[SQUARES_ABS] += squares_abs
    tally[SQUARES_REL] += squares_rel
    tally[SQUARES_ULP] += squares_ulp
    tally[SIGNED_ULP] += signed
    tally[SAMPLED_ROUNDING] += squares_rounding * kept[COPIES]
    tally[SAMPLED_EXACT] += squares_exact * kept[COPIES]


@jit.strict
def close_channel(tally: Pointer, kept: Pointer, settings: Pointer, least_size: float) -> None:
    size = larger(kept[LARGEST_EXACT], least_size)
    # Among subnormals, a slip to the neighbouring value can be any share of the size.
    subnormal_ulp = 2 * tally[UNIT_ROUNDOFF] * tally[SMALLEST_NORMAL]
    if kept[LARGEST_ERROR_OVER_LIMIT] > larger(WRONG_SHARE * size, subnormal_ulp):
        tally[IS_WRONG] = 1
    floored = larger(size, settings[formulas.DATA_SMALLEST_NORMAL])
    size_ulps = _in_ulps(kept[LARGEST_ERROR], floored, settings[formulas.DATA_ROUNDOFF])
    tally[SIZE_ULPS] = larger(size_ulps, tally[SIZE_ULPS])
    tally[SHARE] = larger(kept[LARGEST_ERROR] / floored, tally[SHARE])
    tally[MAX_ABS] = larger(kept[LARGEST_ERROR], tally[MAX_ABS])
    kept[LARGEST_ERROR] = kept[LARGEST_ERROR_OVER_LIMIT] = kept[LARGEST_EXACT] = 0.0
