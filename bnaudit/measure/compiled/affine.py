"""What the loops need where a row's values have weights of their own, as in layer and group norm.

The row itself is then a batch norm with a weight of 1, whose dy is weight * dy. For batch norm `affine` is
None, and numba leaves all of this out of what it compiles.
"""

from typing import NamedTuple

from bnaudit.measure.compiled import double_double as dd
from bnaudit.measure.compiled import formulas as f
from bnaudit.measure.compiled import lanes
from bnaudit.measure.compiled.double_double import Pair
from bnaudit.measure.compiled.lanes import WIDTH, Lanes, Mask, larger
from bnaudit.measure.compiled.tiles import ALONE, TILE
from bnaudit.results import LIMIT
from bnaudit.system import jit
from bnaudit.system.jit import Pointer

WEIGHT, BIAS, SIZE = range(3)  # rows of float64, each with a value for every parameter, and padding lanes
STRIP = ALONE * TILE + WIDTH  # the length of those rows once they are spread over a strip's positions
# The sums for the parameters' gradients come in blocks, with lanes for each of these. Two are double-doubles.
DWEIGHT, DBIAS, S_DWEIGHT, S_DBIAS, MAX_DY = 0, 2, 4, 5, 6
# How far a declared rounding moves dweight: that of xh, that of dy * xh too, and a bound for unsure terms.
SHIFT_BY_XH, SHIFT_BY_PRODUCT, UNSURE, SUMS = range(7, 11)
BLOCK_BYTES = 8 * WIDTH * SUMS


class Affine(NamedTuple):
    parameters: int  # addresses
    spread: int  # room for three rows of STRIP
    sums: int  # 0 if no parameter's gradient is judged
    pitch: int  # bytes between the rows of parameters
    groups: int
    blocks: int  # of sums, in a group: one for each parameter; or if `image` is 1, a lane for each
    image: int  # the neighbouring values that share a parameter
    channel: int  # the address of the strip's row in the table
    start: int  # its first position


@jit.strict
def _spread(source: int, target: int, image: int, start: int, count: int) -> None:
    """Repeat each parameter over its image, for `count` positions from `start`."""
    member, at, end = start // image, 0, image - start % image
    while at < count:
        value = lanes.full(jit.f64_at(source)[member])
        while at < min(end, count):  # the next parameter overwrites what runs over
            lanes.write(target + 8 * at, value)
            at += WIDTH
        member, at, end = member + 1, end, end + image


@jit.pruned
def placed(affine: Affine | None, row: int, start: int, count: int, n: int, channel: int) -> Affine | None:
    """For one strip, with parameters for its first `count` positions."""
    if affine is None:
        return None
    group, image = row % affine.groups, affine.image
    sums = affine.sums and affine.sums + BLOCK_BYTES * affine.blocks * group
    if image == 1:
        at, pitch = affine.parameters + 8 * (group * n + start), affine.pitch
    else:
        at, pitch = affine.spread, 8 * STRIP
        for which in range(SIZE + 1):
            source = affine.parameters + which * affine.pitch + 8 * group * affine.blocks
            _spread(source, at + which * pitch, image, start, count)
    return Affine(at, affine.spread, sums, pitch, affine.groups, affine.blocks, image, channel, start)


@jit.contracted
def parameter(affine: Affine, which: int, step: int) -> Lanes:
    return lanes.read_fp64(affine.parameters + which * affine.pitch + 8 * WIDTH * step)


@jit.pruned
def weighted(affine: Affine | None, step: int, dy: Lanes) -> tuple[Lanes, Lanes]:
    """weight * dy, and its size."""
    if affine is None:
        return dy, abs(dy)
    return dy * parameter(affine, WEIGHT, step), abs(dy) * parameter(affine, SIZE, step)


@jit.pruned
def weighted_precisely(affine: Affine | None, step: int, dy: Lanes) -> Pair:
    zero = lanes.full(0.0)
    if affine is None:
        return dy, zero
    return dd.multiply((dy, zero), (parameter(affine, WEIGHT, step), zero))


@jit.contracted
def half_ulp(settings: Pointer, value: Lanes) -> Lanes:
    """The most that a declared rounding to the data's format costs; 0 where none is declared."""
    return settings[f.DECLARED_ROUNDOFF] * (abs(value) + settings[f.DATA_SMALLEST_NORMAL])


@jit.strict
def rounded(settings: Pointer, value: Lanes) -> Lanes:
    """To the data's format. Adding a number whose last place is the format's drops the digits below."""
    binade = lanes.binade(larger(abs(value), settings[f.DATA_SMALLEST_NORMAL]))
    large = binade * (3 * 2.0**52 * settings[f.DECLARED_ROUNDOFF])
    return (value + large) - large


@jit.strict
def is_sure(settings: Pointer, value: Lanes, sensitivity: Lanes) -> Mask:
    """Whether every sound kernel's version of this value rounds to the same number."""
    error = LIMIT * settings[f.U] * sensitivity
    return rounded(settings, value + error) <= rounded(settings, value - error)


@jit.contracted
def y_from(
    affine: Affine, settings: Pointer, step: int, xh: Lanes, s_xh: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """y, its sensitivity, and what the declared roundings may cost it."""
    weight, bias = parameter(affine, WEIGHT, step), parameter(affine, BIAS, step)
    excused = abs(weight) * half_ulp(settings, xh) + settings[f.HAS_BIAS] * half_ulp(settings, weight * xh)
    return weight * xh + bias, parameter(affine, SIZE, step) * s_xh + abs(bias), excused


@jit.strict
def y_precisely(affine: Affine, step: int, xh: Pair) -> Pair:
    zero = lanes.full(0.0)
    product = dd.multiply(xh, (parameter(affine, WEIGHT, step), zero))
    return dd.add(product, (parameter(affine, BIAS, step), zero))


@jit.pruned
def dx_excused(affine: Affine | None, settings: Pointer) -> tuple[float, float, float]:
    """What rounding weight * dy may cost dx: a constant, and factors for |x - mean| and for that product."""
    if affine is None:
        return 0.0, 0.0, 0.0
    channel = jit.f64_at(affine.channel)
    invstd, n = channel[f.INVSTD], settings[f.N]
    gain = invstd * settings[f.DECLARED_ROUNDOFF]
    of_mean = settings[f.CENTRED] * (abs(channel[f.G_SHIFT]) + channel[f.G_UNSURE]) / n
    along = invstd * (abs(channel[f.G_C_SHIFT]) + channel[f.G_C_UNSURE]) / n
    return gain * settings[f.DATA_SMALLEST_NORMAL] + invstd * of_mean, invstd * invstd * along, gain


@jit.contracted
def _add(block: int, which: int, values: Lanes) -> None:
    lanes.write(block + 8 * WIDTH * which, lanes.read_fp64(block + 8 * WIDTH * which) + values)


@jit.strict
def _add_precisely(block: int, which: int, values: Pair) -> None:
    at = block + 8 * WIDTH * which
    high, low = dd.add((lanes.read_fp64(at), lanes.read_fp64(at + 8 * WIDTH)), values)
    lanes.write(at, high)
    lanes.write(at + 8 * WIDTH, low)


@jit.contracted
def add_terms(block: int, settings: Pointer, dy: Lanes, xh: Pair, s_xh: Lanes, precise: bool) -> None:
    size, zero = abs(dy), lanes.full(0.0)
    if precise:
        _add_precisely(block, DWEIGHT, dd.multiply(xh, (dy, zero)))
        _add_precisely(block, DBIAS, (dy, zero))
    else:
        _add(block, DWEIGHT, dy * xh[0])
        _add(block, DBIAS, dy)
    _add(block, S_DWEIGHT, size * s_xh)
    _add(block, S_DBIAS, size)
    lanes.write(block + 8 * WIDTH * MAX_DY, larger(size, lanes.read_fp64(block + 8 * WIDTH * MAX_DY)))
    if settings[f.DECLARED_ROUNDOFF]:
        sure, stored = is_sure(settings, xh[0], s_xh), rounded(settings, xh[0])
        product = lanes.where(dy != 0.0, half_ulp(settings, dy * xh[0]), zero)
        _add(block, SHIFT_BY_XH, lanes.where(sure, dy * (stored - xh[0]), zero))
        _add(block, SHIFT_BY_PRODUCT, lanes.where(sure, rounded(settings, dy * stored) - dy * xh[0], zero))
        _add(block, UNSURE, lanes.where(sure, zero, size * half_ulp(settings, xh[0]) + product))
