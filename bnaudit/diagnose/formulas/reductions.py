"""Faults in how a channel is split, counted and put together again. Each depends on the shape."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bnaudit.diagnose.formulas.rounding import narrower, stored
from bnaudit.diagnose.formulas.steps import Steps, total
from bnaudit.diagnose.formulas.variant import Variant, variants_of
from bnaudit.floats.arrays import Array
from bnaudit.floats.formats import Format
from bnaudit.inputs.shapes import Shape

_BLOCKS = tuple(1 << exponent for exponent in range(1, 17))
_LAUNCHES = (*_BLOCKS, 1 << 17)  # up to half the longest channel that formulas are tried on
_PARTS = (2, 3, 4, 8, 16, 32)


class Sums(NamedTuple):
    """Sums over every axis but the second, as a batch norm's are."""

    shape: Shape
    runs: tuple[tuple[str, int], ...]  # of neighbouring values, which a kernel may tile: a noun and a length
    sample: str = "sample"  # the noun for one index of the first axis

    @property
    def n(self) -> int:
        return math.prod(self.shape) // self.shape[1]


def _padded_counts(sums: Sums) -> Iterator[tuple[str, int]]:
    n = sums.n
    if n & (n - 1):  # as in a Triton kernel that takes a whole row in one block
        yield f"each {sums.runs[0][0]} padded to a power of two", 1 << n.bit_length()
    for name, length in sums.runs:
        for block in (block for block in _BLOCKS if length % block and block < 64 * length):
            padded = -(-length // block) * block * (n // length)
            yield f"each {name} padded to a multiple of {block:,}", padded


def _counts(sums: Sums, data: Format) -> Iterator[Variant]:
    shape, n = sums.shape, sums.n
    axes = ("first", "", "third", "fourth", "fifth")
    wrong: dict[str, float] = {"n - 1": n - 1, "n + 1": n + 1, "N": shape[0], "x.numel()": n * shape[1]}
    wrong |= {f"n without the {axes[axis]} axis": n // size for axis, size in enumerate(shape) if axis != 1}
    wrong |= {"N·H·H": shape[0] * shape[2] ** 2, "N·W·W": shape[0] * shape[3] ** 2} if shape[3:] else {}
    wrong |= {f"the size of {words}": count for words, count in _padded_counts(sums)}
    wrong |= {"n modulo 65,536": n % 65536, "n as an int16": (n + 32768) % 65536 - 32768}
    wrong |= {f"n capped at {cap:,}": min(n, cap) for cap in (2048, 32767, 65504, 65535)}
    for name, count in ((name, count) for name, count in wrong.items() if count != n):
        yield from _dividing(f"by {name}, not by n", np.float64(count), n)
    for fmt in narrower(data):

        def held(value: float, fmt: Format = fmt) -> np.float64:
            return np.float64(stored(np.asarray(value, float), fmt))

        with np.errstate(all="ignore"):
            counts = {"n": held(n), "1/n": 1 / held(1 / n), "n and 1/n": 1 / held(1 / held(n))}
            factors = [held(n / max(n - 1, 1)), held(n) / (held(n) - 1), held(held(n) / held(n - 1))]
            factors += [held(held(n) / held(held(n) - 1)), held(n) / held(n - 1)]
        remedy = "Hold the count, and the factors made from it, in fp32 or wider."
        found = [
            v
            for name, count in counts.items()
            for v in _dividing(f"with {name} held in {{format}}", count, n)
        ]
        tracks = variants_of("wrong_count", "running_update")
        found += (tracks("forms the count's factor n / (n - 1) in {format}", bessel=f) for f in factors)
        yield from (
            replace(v, format=fmt, mechanism="rounded", remedy=remedy, is_rounding=True) for v in found
        )


def _dividing(how: str, count: np.float64, n: int) -> Iterator[Variant]:
    with np.errstate(all="ignore"):
        bessel = count / (count - 1)
    forward = variants_of("wrong_count", "statistics")
    for own_bessel in (None, bessel):
        yield forward(f"divides its sums {how}", mean_count=count, variance_count=count, bessel=own_bessel)
        yield forward(f"divides the sum of squares {how}", variance_count=count, bessel=own_bessel)
    yield forward(f"divides the sum behind the mean {how}", mean_count=count)
    yield variants_of("wrong_count", "running_update")(f"corrects running_var {how}", bessel=bessel)
    yield variants_of("wrong_count", "dx")(f"divides the sums in dx {how}", backward_count=count)


def _padding(sums: Sums) -> Iterator[Variant]:
    n = sums.n
    counts = variants_of(
        "wrong_count", "statistics", remedy="Mask the padding after subtracting the mean too."
    )

    def variance(x: Array, mean: Array, extra: int, count: int) -> Array:
        return np.asarray((total((x - mean) ** 2) + extra * mean**2) / count)

    for words, padded in _padded_counts(sums):
        within = partial(variance, extra=padded - n)
        yield counts(f"counts zeros in the variance, with {words}", variance=partial(within, count=n))
        for bessel in (None, padded / (padded - 1)):
            changes = {"mean_count": padded, "variance": partial(within, count=padded), "bessel": bessel}
            yield counts(f"counts zeros as values, with {words}", **changes)


def _sum_of_heads(rows: Array, length: int, kept: int) -> Array:
    return np.asarray(rows.reshape(len(rows), -1, length)[:, :, :kept].sum((1, 2))[:, None])


def _dropped(sums: Sums) -> Iterator[Variant]:
    shape, n, sample = sums.shape, sums.n, sums.sample
    image = n // shape[0]
    cuts = {f"the last {sample}": (n, n - image), f"all but the first {sample}": (n, image)}
    for name, length in sums.runs:
        cuts[f"the last value of each {name}"] = length, length - 1
        for block in (block for block in _BLOCKS if block < length):
            kept = length // block * block
            cuts[f"the values after the last whole block of {block:,} in each {name}"] = length, kept
        for limit in (limit for limit in _LAUNCHES if limit < length):
            cuts[f"all past the first {limit:,} values of each {name}"] = length, limit
    for block in (block for block in (*_BLOCKS, 65535) if block < shape[0]):
        kept = shape[0] // block * block * image
        cuts[f"the {sample}s after the last whole block of {block:,}"] = n, kept
        cuts[f"all past the first {block:,} {sample}s"] = n, block * image
    forward = variants_of("dropped_elements", "statistics", mechanism="sums")
    backward = variants_of("dropped_elements", "backward_sums", mechanism="sums")
    for what, (length, kept) in ((what, cut) for what, cut in cuts.items() if 0 < cut[1] < cut[0]):
        part, count = partial(_sum_of_heads, length=length, kept=kept), kept * (n // length)
        yield forward(f"leaves {what} out of its sums", mean_sum=part, square_sum=part)
        yield forward(f"leaves {what} out of the sum of squares", square_sum=part)
        for bessel in (None, count / max(count - 1, 1)):
            counted = {"mean_count": count, "variance_count": count, "bessel": bessel}
            yield forward(f"takes its statistics without {what}", mean_sum=part, square_sum=part, **counted)
        yield backward(f"leaves {what} out of the backward sums", dbias_sum=part, dweight_sum=part)


class _Blocks(NamedTuple):
    """A channel in consecutive blocks. The last may be short."""

    size: int

    def sums(self, rows: Array) -> Array:
        return np.asarray(np.add.reduceat(rows, range(0, rows.shape[1], self.size), axis=1))

    def counts(self, rows: Array) -> Array:
        return np.diff([*range(0, rows.shape[1], self.size), rows.shape[1]])

    def means(self, rows: Array) -> Array:
        return np.asarray(self.sums(rows) / self.counts(rows))

    def squares(self, x: Array) -> Array:
        return self.sums((x - np.repeat(self.means(x), self.counts(x), 1)) ** 2)

    def within(self, x: Array, mean: Array) -> Array:
        return np.asarray(total(self.squares(x)) / x.shape[1])

    def evenly(self, rows: Array) -> Array:
        """The sum that the mean of the blocks' means stands for."""
        return np.asarray(self.means(rows).mean(1, keepdims=True) * rows.shape[1])

    def within_evenly(self, x: Array, mean: Array) -> Array:
        return np.asarray((self.squares(x) / self.counts(x)).mean(1, keepdims=True))

    def rounded(self, rows: Array, fmt: Format) -> Array:
        return total(stored(self.sums(rows), fmt))


def _merges(sums: Sums, threads: int, data: Format) -> Iterator[Variant]:
    shape, n, sample = sums.shape, sums.n, sums.sample
    sizes = {f"blocks of {size:,} values": size for size in _BLOCKS} | {f"{sample}s": n // shape[0]}
    sizes |= {f"{parts} parts": -(-n // parts) for parts in _PARTS} | {"the threads' parts": -(-n // threads)}
    sizes |= {f"groups of {count} {sample}s": count * n // shape[0] for count in _PARTS}
    adds = "For each block, add block_size * (block_mean - mean)**2 to the sum of squared deviations."
    without = variants_of("faulty_merge", "statistics", remedy=adds)
    evenly = variants_of("faulty_merge", "statistics", remedy="Weight each part by its own count.")
    for name, blocks in ((name, _Blocks(size)) for name, size in sizes.items() if 1 < size < n):
        yield without(f"merges the variances of {name} as if their means were equal", variance=blocks.within)
        if n % blocks.size:
            words = f"merges {name} with equal weights, though the last is shorter"
            yield evenly(words, mean_sum=blocks.evenly, square_sum=blocks.evenly)
            yield evenly(words, mean_sum=blocks.evenly)
            yield variants_of("faulty_merge", "statistics")(
                f"averages the means and variances of {name}",
                mean_sum=blocks.evenly,
                variance=blocks.within_evenly,
            )
        part = partial(blocks.rounded, fmt=(fmt := narrower(data)[0]))
        for stage, steps in (
            ("statistics", Steps(mean_sum=part, square_sum=part)),
            ("statistics", Steps(mean_sum=part)),
            ("backward_sums", Steps(dbias_sum=part, dweight_sum=part)),
        ):
            words = f"rounds the partial sums of {name} to {{format}}"
            yield Variant("low_precision_accumulation", stage, words, steps, fmt)


def variants(sums: Sums, threads: int, data: Format) -> Iterator[Variant]:
    yield from _counts(sums, data)
    yield from _padding(sums)
    yield from _dropped(sums)
    yield from _merges(sums, threads, data)
