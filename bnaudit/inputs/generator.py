"""The seeded values behind every case.

Baselines depend on these bits, so only integer arithmetic, + - * / and sqrt are used, in a fixed order.
Changing any result needs a new EXPANSION_VERSION, with the old one kept.
"""

import math
from typing import Any

import numpy as np

from bnaudit.floats.arrays import Array
from bnaudit.floats.formats import FP32
from bnaudit.system import jit
from bnaudit.system.jit import Pointer

KINDS = (
    "normal", "uniform", "relu", "heavy_tailed", "sparse", "constant", "two_valued", "integers", "sorted",
    "outlier_first", "outlier_last", "outlier_anywhere", "free_integers",
)  # fmt: skip
NORMAL, UNIFORM, RELU, HEAVY_TAILED, SPARSE, CONSTANT, TWO_VALUED, INTEGERS, SORTED = range(9)
OUTLIER_FIRST, OUTLIER_LAST, OUTLIER_ANYWHERE, FREE_INTEGERS = range(9, 13)

OUTLIER = 1000.1  # in standard deviations of the other values
_FP32_LARGEST = FP32.largest
_BLOCK = 512
SCRATCH = 3 * _BLOCK  # the float64 values that `fill` needs to work in


@jit.strict
def _hash(key: Any, index: int) -> Any:
    """SplitMix64, which can jump straight to any index."""
    state = np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(state ^ (state >> np.uint64(31)))


@jit.strict
def _uniform(word: int) -> float:
    return float(jit.f64_from_bits((word >> 12) & ((1 << 52) - 1) | (1023 << 52)) - 1.5)


@jit.strict
def _bell(word: int) -> float:
    """A sum of four uniforms, its tails stretched to a normal's variance and kurtosis."""
    total = (word & 0xFFFF) + ((word >> 16) & 0xFFFF) + ((word >> 32) & 0xFFFF) + ((word >> 48) & 0xFFFF)
    unit = (jit.f64_from_bits(total | (1075 << 52)) - (2.0**52 + 131070.0)) * (1 / 37837.2272)
    return float(unit * (0.9491 + 0.01864 * (unit * unit)))


@jit.strict
def _draw(
    out: Pointer, words: Pointer, kind: int, key: int, start: int, count: int, n: int, period: int
) -> None:
    """Values `start` onward of one channel, at unit scale."""
    if kind == INTEGERS:  # in pairs that cancel, so that the mean is exact
        for i in range(count):
            j = (start + i) % period if period else start + i
            size = 1.0 + (_hash(key, j // 2) & 0xFFFF) % 3
            out[i] = -size if j % 2 else 0.0 if start + i == n - 1 else size
        return
    if period:
        for i in range(count):
            words[i] = _hash(key, (start + i) % period)
    else:
        for i in range(count):
            words[i] = _hash(key, start + i)
    if kind == UNIFORM:
        for i in range(count):
            out[i] = _uniform(words[i])
    elif kind in (CONSTANT, TWO_VALUED):
        for i in range(count):
            out[i] = 0.0 if kind == CONSTANT else 0.9 if words[i] < 0 else -0.9
    elif kind == FREE_INTEGERS:
        for i in range(count):
            out[i] = (words[i] & 0xFFFF) % 7 - 3.0
    elif kind == SORTED:
        for i in range(count):
            out[i] = ((start + i + 0.5 + _uniform(words[i])) / n - 0.5) * 3.4641
    else:
        for i in range(count):
            out[i] = _bell(words[i])
    if kind == RELU:
        for i in range(count):
            out[i] = out[i] if out[i] > 0 else 0.0
    elif kind == SPARSE:
        for i in range(count):
            out[i] = 0.0 if words[i] & 15 else out[i]
    elif kind == HEAVY_TAILED:
        for i in range(count):
            out[i] /= math.sqrt(1.0 + (words[i] & 0xFFF)) * (1 / 21.5)
    elif OUTLIER_FIRST <= kind <= OUTLIER_ANYWHERE:
        where = 0 if kind == OUTLIER_FIRST else n - 1 if kind == OUTLIER_LAST else (_hash(key, -1) >> 1) % n
        if start <= where < start + count:
            out[where - start] = OUTLIER


@jit.strict
def _narrow(values: Pointer, address: int, code: int, count: int) -> None:
    """Write values in the format. For the 16-bit formats they are rounded already."""
    if code == jit.FP64_CODE:
        doubles = jit.f64_at(address)
        for i in range(count):
            doubles[i] = values[i]
    elif code == jit.FP32_CODE:
        singles = jit.f32_at(address)
        for i in range(count):
            value = values[i] if values[i] < _FP32_LARGEST else _FP32_LARGEST
            # Adding zero turns -0 into 0, as `_round` does.
            singles[i] = np.float32(value if value > -_FP32_LARGEST else -_FP32_LARGEST) + np.float32(0.0)
    elif code == jit.BF16_CODE:
        halves = jit.u16_at(address)
        for i in range(count):
            halves[i] = jit.f32_bits(np.float32(values[i])) >> 16
    else:
        halves = jit.u16_at(address)
        for i in range(count):
            size = abs(values[i])
            normal = (jit.f64_bits(size) >> 42) - (1008 << 10)
            subnormal = jit.f64_bits(size + 2.0**28) & 0x3FF
            sign = (jit.f64_bits(values[i]) >> 48) & 0x8000
            halves[i] = sign | (normal if size >= 2.0**-14 else subnormal)


@jit.strict
def _copy(source: int, target: int, itemsize: int, count: int, stride: int) -> None:
    if stride == 1:
        jit.copy_bytes(target, source, itemsize * count)
        return
    for i in range(count):
        if itemsize == 2:
            jit.u16_at(target)[i * stride] = jit.u16_at(source)[i]
        elif itemsize == 4:
            jit.u32_at(target)[i * stride] = jit.u32_at(source)[i]
        else:
            jit.i64_at(target)[i * stride] = jit.i64_at(source)[i]


@jit.strict
def _round(values: Pointer, count: int, precision: int, smallest_normal: float, largest: float) -> None:
    """Round to nearest even by adding and removing a number so large that the low bits fall off."""
    lift = 1.5 * jit.f64_from_bits((1023 + 53 - precision) << 52)
    for i in range(count):
        value = largest if values[i] > largest else -largest if values[i] < -largest else values[i]
        size = abs(value) if abs(value) > smallest_normal else smallest_normal
        shift = jit.f64_from_bits(jit.f64_bits(size) & jit.F64_EXPONENT) * lift
        values[i] = (value + shift) - shift


@jit.entry
def fill(
    address: int,
    scratch: Array,
    shape: tuple[int, int, int],
    fmt: tuple[int, int, int, float, float],
    centres: Array,
    widths: Array,
    draw: tuple[int, int, int],
    echo: tuple[int, int, float],
) -> None:
    """Fill a contiguous (N, C, S) tensor with centre + width * value, rounded to the format.

    `draw` is (kind, key, period). `echo` is another tensor's (kind, key), and how much of it to mix in.
    """
    batch, channels, image = shape
    code, itemsize, precision, smallest_normal, largest = fmt
    kind, key, period = draw
    n = batch * image
    base = jit.address(scratch)
    values, other, words = jit.f64_at(base), jit.f64_at(base + 8 * _BLOCK), jit.i64_at(base + 16 * _BLOCK)
    packed = base + 8 * _BLOCK  # `other` is spent by then
    for start in range(0, n, _BLOCK):
        count = min(_BLOCK, n - start)
        for c in range(channels):
            _draw(values, words, kind, _hash(key, c), start, count, n, period)
            if echo[2]:
                _draw(other, words, echo[0], _hash(echo[1], c), start, count, n, period)
                for i in range(count):
                    values[i] += echo[2] * other[i]
            centre, width = centres[c], widths[c]
            for i in range(count):
                values[i] = centre + width * values[i]
            if itemsize == 2:
                _round(values, count, precision, smallest_normal, largest)
            sample, position = start // image, start % image
            in_one_run = position + count <= image
            target = address + itemsize * ((sample * channels + c) * image + position)
            _narrow(values, target if in_one_run else packed, code, count)
            done = count if in_one_run else 0
            while done < count:
                if image == 1:  # one pass down the channel, in place of a run for each value
                    run, stride = count, channels
                else:
                    run, stride = min(image - position, count - done), 1
                target = address + itemsize * ((sample * channels + c) * image + position)
                _copy(packed + itemsize * done, target, itemsize, run, stride)
                done, sample, position = done + run, sample + 1, 0


@jit.entry
def checksum(address: int, count: int) -> int:
    """A checksum of `count` 64-bit words. Changing any one of them changes it."""
    words, total = jit.i64_at(address), 0
    for i in range(count):
        total += _hash(words[i], i)
    return total
