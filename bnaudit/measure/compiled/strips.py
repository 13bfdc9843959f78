"""The inner loops: one strip's sums, and the judging of one strip of an output."""

import math
from typing import Any, NamedTuple

import numpy as np

from bnaudit.floats.arrays import Array
from bnaudit.measure.compiled import affine as weights
from bnaudit.measure.compiled import double_double as dd
from bnaudit.measure.compiled import formulas as f
from bnaudit.measure.compiled import lanes, tally, tiles
from bnaudit.measure.compiled.affine import Affine
from bnaudit.measure.compiled.double_double import Pair
from bnaudit.measure.compiled.lanes import WIDTH, Lanes, larger, where
from bnaudit.measure.compiled.tiles import DESCRIPTOR, GROUP, PITCH, TILE, Reader, read
from bnaudit.system import jit
from bnaudit.system.jit import Pointer

TENSORS = ("x", "dy", "z", "y", "dz", "dx")
X, DY, Z, Y, DZ, DX = range(len(TENSORS))

_FORM = 11  # the numbers in one
_STRIP, _ROW = 8 * WIDTH * PITCH, 8 * tiles.ALONE * PITCH
_NONE = -1
# The workspace, in bytes. Its coefficients have a row for each, so that a strip's channels are neighbours.
_ZEROS = 0
_EXCUSED = _ZEROS + 8 * WIDTH  # a fifth row to those of _WRITTEN, which for batch norm stays 0
_KEPT = _EXCUSED + _ROW  # the tallies of each channel and output
_COEFFICIENTS = _KEPT + 8 * GROUP * 3 * tally.PER_CHANNEL  # the mean*, and a form for each output
BINS = _COEFFICIENTS + 8 * GROUP * (2 + 3 * _FORM)
_GATE = BINS + 8 * PITCH  # 1 where the ReLU lets dy through, and otherwise 0
# Four rows, for a channel that is looked into: got, exact, its low part and the sensitivity.
_WRITTEN = _GATE + _STRIP
STAGING = _WRITTEN + 4 * _ROW


def workspace(group: int) -> Array:
    space = np.empty(STAGING // 8 + PITCH * len(TENSORS) * max(group, tiles.ALONE))
    space[: _COEFFICIENTS // 8] = 0.0
    return space


# A strip's first channel and position, and a bit for each of its tiles to sample.
Place = tuple[int, int, int]


class Strip(NamedTuple):
    tensors: int  # the addresses of the descriptors and of the workspace
    work: int
    row: int  # its first channel, within the group
    positions: int
    across: bool
    is_gated: bool  # dy is behind a ReLU
    affine: Affine | None


@jit.strict
def descriptor(tensors: int, index: int) -> Pointer:
    return jit.i64_at(tensors + 8 * DESCRIPTOR * index)


@jit.strict
def has(tensors: int, index: int) -> bool:
    return bool(descriptor(tensors, index)[tiles.ADDRESS] != 0)


@jit.strict
def kept(work: int, row: int, output: int) -> Pointer:
    return jit.f64_at(work + _KEPT + 8 * tally.PER_CHANNEL * (3 * row + output - Y))


@jit.strict
def set_mean(work: int, row: int, channel: Pointer) -> None:
    column = jit.f64_at(work + _COEFFICIENTS + 8 * row)
    column[0], column[GROUP] = f.pair(channel, f.MEAN)


@jit.strict
def set_form(work: int, row: int, output: int, form: f.Form) -> None:
    (outer, shift, slope), weights = form
    column = jit.f64_at(work + _COEFFICIENTS + 8 * (row + GROUP * (2 + _FORM * (output - Y))))
    for index, value in enumerate(outer + shift + slope + weights):
        column[GROUP * index] = value


@jit.strict
def _coefficient(strip: Strip, index: int) -> Lanes:
    address = strip.work + _COEFFICIENTS + 8 * (strip.row + GROUP * index)
    return lanes.read_fp64(address) if strip.across else lanes.full(jit.f64_at(address)[0])


@jit.strict
def _pair(strip: Strip, index: int) -> Pair:
    return _coefficient(strip, index), _coefficient(strip, index + 1)


@jit.strict
def _form(strip: Strip, output: int) -> f.Form:
    at = 2 + _FORM * (output - Y)
    (base, by_x), (by_c, by_v) = _pair(strip, at + 6), _pair(strip, at + 8)
    factors = _pair(strip, at), _pair(strip, at + 2), _pair(strip, at + 4)
    return factors, (base, by_x, by_c, by_v, _coefficient(strip, at + 10))


@jit.strict
def _reader(strip: Strip, tensor: int) -> Reader:
    return tiles.reader(descriptor(strip.tensors, tensor), strip.row, strip.work + _ZEROS)


@jit.strict
def _steps(strip: Strip) -> int:
    return strip.positions if strip.across else (strip.positions + WIDTH - 1) // WIDTH


@jit.contracted
def _is_ragged(code: int, strip: Strip, step: int) -> bool:
    """Whether the step has padding lanes. Only the loops for any format are given such strips."""
    return code == jit.ANY_CODE and not strip.across and step == strip.positions // WIDTH


@jit.contracted
def _gate(strip: Strip, step: int) -> Lanes:
    return lanes.read_fp64(strip.work + _GATE + 8 * WIDTH * step)


@jit.strict
def _add(strip: Strip, channel: int, column: int, values: Lanes) -> None:
    if strip.across:
        for lane in range(WIDTH):
            jit.f64_at(channel)[lane * f.COLUMNS + column] += lanes.lane(values, lane)
    else:
        jit.f64_at(channel)[column] += lanes.total(values)


@jit.strict
def _add_pair(strip: Strip, channel: int, column: int, values: Pair, precise: bool) -> None:
    """Add to a starred sum."""
    is_by_lane = strip.across or precise
    for lane in range(WIDTH if is_by_lane else 1):
        own = jit.f64_at(channel + 8 * f.COLUMNS * lane * strip.across)
        high = lanes.lane(values[0], lane) if is_by_lane else lanes.total(values[0])
        own[column], own[column + 1] = dd.add(f.pair(own, column), (high, lanes.lane(values[1], lane)))


@jit.strict
def _raise(strip: Strip, channel: int, column: int, values: Lanes) -> None:
    for lane in range(WIDTH if strip.across else 1):
        own = jit.f64_at(channel + 8 * f.COLUMNS * lane)
        own[column] = larger(lanes.lane(values, lane) if strip.across else lanes.largest(values), own[column])


@jit.for_each_format
def _value_sums(code: int, strip: Strip, precise: bool) -> tuple[Pair, Lanes]:
    xs, zero = _reader(strip, X), lanes.full(0.0)
    total, total_abs = (zero, zero), zero
    for step in range(_steps(strip)):
        x = read(xs, step, code)
        if _is_ragged(code, strip, step):
            x = where(lanes.first(strip.positions % WIDTH), x, zero)
        total = dd.add(total, (x, zero)) if code == jit.ANY_CODE and precise else (total[0] + x, zero)
        total_abs = total_abs + abs(x)
    return total, total_abs


@jit.inlined
def add_values(code: int, strip: Strip, channel: int, precise: bool) -> None:
    total, total_abs = _value_sums(code, strip, precise)
    _add_pair(strip, channel, f.SUM_X, total, precise)
    _add(strip, channel, f.SUM_ABS_X, total_abs)


@jit.for_each_format
def _deviation_sums(code: int, strip: Strip, precise: bool) -> tuple[f.Factors, tuple[Lanes, ...]]:
    xs, dys, mean, zero = _reader(strip, X), _reader(strip, DY), _pair(strip, 0), lanes.full(0.0)
    precise = precise and code == jit.ANY_CODE
    squares = total = along = zero, zero
    abs_cx = abs_dy = abs_dy_x = abs_dy_c = max_c = max_dy = zero
    for step in range(_steps(strip)):
        x, dy = read(xs, step, code), read(dys, step, code)
        if strip.is_gated:
            dy = dy * _gate(strip, step)
        c = dd.subtract((x, zero), mean) if precise else (x - mean[0], zero)
        if _is_ragged(code, strip, step):
            live = lanes.first(strip.positions % WIDTH)
            x, dy = where(live, x, zero), where(live, dy, zero)
            c = where(live, c[0], zero), where(live, c[1], zero)
        g, size_dy = weights.weighted(strip.affine, step, dy)
        if precise:
            pair = weights.weighted_precisely(strip.affine, step, dy)
            squares, total = dd.add(squares, dd.multiply(c, c)), dd.add(total, pair)
            along = dd.add(along, dd.multiply(c, pair))
        else:
            squares, total = (squares[0] + c[0] * c[0], zero), (total[0] + g, zero)
            along = along[0] + g * c[0], zero
        size_x, size_c = abs(x), abs(c[0])
        abs_cx, abs_dy = abs_cx + size_c * size_x, abs_dy + size_dy
        abs_dy_x, abs_dy_c = abs_dy_x + size_dy * size_x, abs_dy_c + size_dy * size_c
        max_c, max_dy = larger(size_c, max_c), larger(size_dy, max_dy)
    return (squares, total, along), (abs_cx, abs_dy, abs_dy_x, abs_dy_c, max_c, max_dy)


@jit.inlined
def add_deviations(code: int, strip: Strip, channel: int, precise: bool) -> None:
    """Add to the sums that need the mean. Behind a ReLU, those of x are there already."""
    (squares, total, along), sizes = _deviation_sums(code, strip, precise)
    abs_cx, abs_dy, abs_dy_x, abs_dy_c, max_c, max_dy = sizes
    if not strip.is_gated:
        _add_pair(strip, channel, f.SUM_CC, squares, precise)
        _add(strip, channel, f.SUM_ABS_CX, abs_cx)
        _raise(strip, channel, f.MAX_C, max_c)
    _add_pair(strip, channel, f.SUM_DY, total, precise)
    _add_pair(strip, channel, f.SUM_DY_C, along, precise)
    _add(strip, channel, f.SUM_ABS_DY, abs_dy)
    _add(strip, channel, f.SUM_ABS_DY_X, abs_dy_x)
    _add(strip, channel, f.SUM_ABS_DY_C, abs_dy_c)
    _raise(strip, channel, f.MAX_DY, max_dy)


@jit.strict
def _add_roundings(strip: Strip, affine: Affine, settings: Pointer) -> None:
    xs, dys, mean, zero = _reader(strip, X), _reader(strip, DY), _coefficient(strip, 0), lanes.full(0.0)
    shift = c_shift = unsure = c_unsure = zero
    for step in range(_steps(strip)):
        c, dy = read(xs, step, jit.ANY_CODE) - mean, read(dys, step, jit.ANY_CODE)
        if _is_ragged(jit.ANY_CODE, strip, step):
            live = lanes.first(strip.positions % WIDTH)
            c, dy = where(live, c, zero), where(live, dy, zero)
        g, size = weights.weighted(affine, step, dy)
        sure = weights.is_sure(settings, g, size)
        moved = where(sure, weights.rounded(settings, g) - g, zero)
        bound = where(sure, zero, weights.half_ulp(settings, size))
        shift, c_shift = shift + moved, c_shift + moved * c
        unsure, c_unsure = unsure + bound, c_unsure + bound * abs(c)
    for column, values in enumerate((shift, c_shift, unsure, c_unsure)):
        _add(strip, affine.channel, f.G_SHIFT + column, values)


@jit.pruned
def add_roundings(strip: Strip, affine: Affine | None, settings: Pointer) -> None:
    """Add what a declared rounding of weight * dy does to the row's sums."""
    if affine is not None:  # noqa: SIM102  (numba prunes only a test that stands alone)
        if settings[f.DECLARED_ROUNDOFF] and has(strip.tensors, DY):
            _add_roundings(strip, affine, settings)


@jit.for_each_format
def set_gate(code: int, strip: Strip, settings: Pointer) -> None:
    form, mean = _form(strip, Y), _pair(strip, 0)
    xs, zs, ys = _reader(strip, X), _reader(strip, Z), _reader(strip, Y)
    witness = _reader(strip, DZ if has(strip.tensors, DZ) else Y)
    for step in range(_steps(strip)):
        x, z = read(xs, step, code), read(zs, step, code)
        exact, sensitivity = f.evaluate(form, mean[0], x, z)
        if code == jit.ANY_CODE and settings[f.PRECISE]:
            exact = f.evaluate_precisely(form, mean, x, (z, lanes.full(0.0)))[0]
        is_open = f.is_open(settings, exact, sensitivity, read(ys, step, code), read(witness, step, code))
        lanes.write(strip.work + _GATE + 8 * WIDTH * step, where(is_open, 1.0, 0.0))


@jit.contracted
def _write(strip: Strip, row: int, step: int, values: Lanes, channel: int) -> None:
    if strip.across:
        jit.f64_at(strip.work + _WRITTEN + row * _ROW)[step] = lanes.lane(values, channel)
    else:
        lanes.write(strip.work + _WRITTEN + row * _ROW + 8 * WIDTH * step, values)


@jit.pruned
def _expected(
    affine: Affine | None, strip: Strip, settings: Pointer, about: Any, step: int, x: Lanes, v: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """The exact values, their low parts, their sensitivities, and what declared roundings may cost."""
    code, output, form, mean, (excused_base, excused_by_c, excused_by_g) = about
    zero, precise = lanes.full(0.0), code == jit.ANY_CODE and settings[f.PRECISE] != 0
    low = zero
    if affine is None:
        exact, sensitivity = f.evaluate(form, mean[0], x, v)
        if precise:
            exact, low = f.evaluate_precisely(form, mean, x, (v, zero))
        return exact, low, sensitivity, -zero  # which the compiler knows to add nothing
    if output == Y:
        xh, s_xh = f.evaluate(form, mean[0], x, zero)
        exact, sensitivity, excused = weights.y_from(affine, settings, step, xh, s_xh)
        if precise:
            exact, low = weights.y_precisely(affine, step, f.evaluate_precisely(form, mean, x, (zero, zero)))
        return exact, low, sensitivity, excused
    if output == DZ:  # its place is taken by x + z, and that of z by the gradient of that sum
        return x, zero, abs(x), zero
    (g, size), passed_on = (
        weights.weighted(affine, step, v),
        read(_reader(strip, Z), step, code) if has(strip.tensors, Z) else zero,
    )
    exact, sensitivity = f.evaluate(form, mean[0], x, g)
    exact, sensitivity = exact + passed_on, sensitivity + form[1][3] * (size - abs(g)) + abs(passed_on)
    if precise:
        own = f.evaluate_precisely(form, mean, x, weights.weighted_precisely(affine, step, v))
        exact, low = dd.add(own, (passed_on, zero))
    return exact, low, sensitivity, excused_base + excused_by_c * abs(x - mean[0]) + excused_by_g * size


@jit.pruned
def _write_excused(affine: Affine | None, work: int, step: int, excused: Lanes) -> None:
    if affine is not None:
        lanes.write(work + _EXCUSED + 8 * WIDTH * step, excused)


@jit.for_each_format
def _add_terms(code: int, strip: Strip, affine: Affine, settings: Pointer) -> None:
    xs, dys, form, mean, zero = (
        _reader(strip, X),
        _reader(strip, DY),
        _form(strip, Y),
        _pair(strip, 0),
        lanes.full(0.0),
    )
    precise, image = code == jit.ANY_CODE and settings[f.PRECISE] != 0, affine.image
    block = affine.sums + weights.BLOCK_BYTES * (affine.start // (image if image > 1 else WIDTH))
    left = image - affine.start % image  # values that have the parameter of this block
    for step in range(_steps(strip)):
        x, dy = read(xs, step, code), read(dys, step, code)
        if _is_ragged(code, strip, step):
            live = lanes.first(strip.positions % WIDTH)
            x, dy = where(live, x, zero), where(live, dy, zero)
        high, s_xh = f.evaluate(form, mean[0], x, zero)
        xh = f.evaluate_precisely(form, mean, x, (zero, zero)) if precise else (high, zero)
        while image > 1 and left < WIDTH:  # the parameter changes within these lanes
            own = lanes.first(left)
            weights.add_terms(block, settings, where(own, dy, zero), xh, s_xh, precise)
            dy, block, left = where(own, zero, dy), block + weights.BLOCK_BYTES, left + image
        weights.add_terms(block, settings, dy, xh, s_xh, precise)
        left -= WIDTH
        if image == 1 or not left:
            block, left = block + weights.BLOCK_BYTES, image


@jit.pruned
def add_terms(code: int, strip: Strip, affine: Affine | None, settings: Pointer) -> None:
    """Add the strip to the sums for the parameters' gradients, where those run across rows."""
    if affine is not None:  # noqa: SIM102  (numba prunes only a test that stands alone)
        if affine.sums:
            _add_terms(code, strip, affine, settings)


@jit.for_each_format
def _screen(
    code: int, strip: Strip, output: int, settings: Pointer, counts: Pointer, written: int
) -> tuple[int, tally.Screened]:
    """A bit for each lane that set no record, and the lanes' figures. It writes out the channel `written`."""
    form, mean, so_far = _form(strip, output), _pair(strip, 0), tally.records(counts, settings)
    xs, vs, gots = _reader(strip, X), _reader(strip, Z if output == Y else DY), _reader(strip, output)
    is_gated, floor = strip.is_gated and output != Y, 0.0 if output == Y and settings[f.RELU] else -math.inf
    has_operand = has(strip.tensors, Z if output == Y else DY)
    about = code, output, form, mean, weights.dx_excused(strip.affine, settings)
    zero, ordinary = lanes.full(0.0), lanes.first(WIDTH)
    largest = largest_exact = ill = squared_error = squared_exact = zero
    for step in range(_steps(strip)):
        x, got = read(xs, step, code), read(gots, step, code)
        v = read(vs, step, code) if has_operand else zero
        if is_gated:
            v = v * _gate(strip, step)
        exact, low, sensitivity, excused = _expected(strip.affine, strip, settings, about, step, x, v)
        if code == jit.ANY_CODE and settings[f.PRECISE]:
            low = where(exact > floor, low, zero)
        exact = larger(exact, floor)
        if _is_ragged(code, strip, step):  # padding lanes become exact zeros, which count as ill-conditioned
            live = lanes.first(strip.positions % WIDTH)
            got, exact, low = where(live, got, zero), where(live, exact, zero), where(live, low, zero)
            sensitivity, ill = where(live, sensitivity, zero), where(live, ill, ill - 1.0)
            excused = where(live, excused, zero)
        if written != _NONE:
            _write(strip, 0, step, got, written)
            _write(strip, 1, step, exact, written)
            _write(strip, 2, step, low, written)
            _write(strip, 3, step, sensitivity, written)
            _write_excused(strip.affine, strip.work, step, excused)
        is_ordinary, is_ill, off = tally.screen(so_far, got, exact, low, sensitivity, excused)
        ordinary, ill = ordinary & is_ordinary, where(is_ill, ill + 1.0, ill)
        largest, largest_exact = larger(off, largest), larger(abs(exact), largest_exact)
        squared_error, squared_exact = squared_error + off * off, squared_exact + exact * exact
    return lanes.bits(ordinary), (largest, largest_exact, ill, squared_error, squared_exact)


@jit.strict
def _of_channel(strip: Strip, screened: tally.Screened, lane: int) -> tally.Screened:
    a, b, c, d, e = screened
    if strip.across:
        at = lanes.lane
        return at(a, lane), at(b, lane), at(c, lane), at(d, lane), at(e, lane)
    return lanes.largest(a), lanes.largest(b), lanes.total(c), lanes.total(d), lanes.total(e)


@jit.strict
def _written(work: int, tile: int) -> tuple[Pointer, tally.Reference]:
    """The rows that `_screen` wrote, from one of their tiles on."""
    at = work + _WRITTEN + 8 * TILE * tile
    exact, low, sensitivity = jit.f64_at(at + _ROW), jit.f64_at(at + 2 * _ROW), jit.f64_at(at + 3 * _ROW)
    return jit.f64_at(at), (exact, low, sensitivity, jit.f64_at(work + _EXCUSED + 8 * TILE * tile))


@jit.strict
def judge(code: int, strip: Strip, output: int, settings: Pointer, tallies: int, place: Place) -> None:
    """Tally one output.

    Most channels pass the screen, and nothing of them is written. Any other is screened again, to write it.
    """
    address, (channel, start, sampled) = tallies + 8 * tally.FIELDS * (output - Y), place
    counts, written = jit.f64_at(address), 0 if sampled else _NONE
    while sampled and strip.across and not (sampled >> written) & 1:
        written += 1  # up to the first channel that is sampled
    ordinary, screened = _screen(code, strip, output, settings, counts, written)
    for lane in range(WIDTH if strip.across else 1):
        passed = (ordinary >> lane) & 1 != 0 if strip.across else ordinary == (1 << WIDTH) - 1
        own = kept(strip.work, strip.row + lane, output)
        is_tallied = passed and tally.accept(counts, own, _of_channel(strip, screened, lane))
        own_tiles = (sampled >> lane) & 1 if strip.across else sampled
        if lane != written and (own_tiles or not is_tallied):
            written = lane
            _screen(code, strip, output, settings, counts, written)
        if not is_tallied:
            got, reference = _written(strip.work, 0)
            tally.examine(counts, own, settings, got, reference, (channel + lane, start, strip.positions))
        for tile in range(tiles.ALONE if own_tiles else 0):
            if (own_tiles >> tile) & 1:
                (got, reference), count = _written(strip.work, tile), min(TILE, strip.positions - TILE * tile)
                tally.sample(address, own, got, reference, jit.i64_at(strip.work + BINS), count)
