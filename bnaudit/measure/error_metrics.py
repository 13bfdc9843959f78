"""From the loops' tallies to an output's figures."""

import math
from functools import cache
from typing import Any

import numpy as np

from bnaudit.floats.arrays import Array, format_of
from bnaudit.measure.compiled import tally
from bnaudit.results import LIMIT, OutputError
from bnaudit.results.measurement import figures


@cache
def blank_tallies(dtypes: tuple[np.dtype[Any], ...]) -> Array:
    tallies = np.zeros((len(dtypes), tally.FIELDS))
    for row, dtype in zip(tallies, dtypes, strict=True):
        fmt = format_of(np.empty(0, dtype))
        row[tally.UNIT_ROUNDOFF] = fmt.unit_roundoff
        row[tally.SMALLEST_NORMAL] = fmt.smallest_normal
        row[tally.OVERFLOW] = fmt.largest + fmt.unit_roundoff * 2.0**fmt.max_exponent
    return tallies


def merged(parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    stacked = np.array(parts)
    merged: Array = stacked[np.argmax(stacked[:, tally.BADNESS])].copy()
    maxima, sums = slice(tally.RATIO, tally.BADNESS), slice(tally.NON_FINITE, tally.HISTOGRAM)
    merged[maxima], merged[sums] = stacked[:, maxima].max(axis=0), stacked[:, sums].sum(axis=0)
    merged.view(np.int64)[tally.HISTOGRAM :] = stacked.view(np.int64)[:, tally.HISTOGRAM :].sum(axis=0)
    return merged


def _norm_ratio(squared_error: float, squared_exact: float) -> float:
    """Beside an answer that is all zeros, any error counts as the whole of it."""
    return math.sqrt(squared_error / squared_exact) if squared_exact else float(squared_error > 0)


def output_error(row: Array, shape: tuple[int, ...], name: str) -> OutputError:
    counts = row[: tally.HISTOGRAM].tolist()
    histogram = row[tally.HISTOGRAM : -1].view(np.int64)
    histogram = histogram[: (len(histogram.tobytes().rstrip(b"\0")) + 7) // 8].tolist()  # less the last zeros
    sampled = sum(histogram) or 1
    index, position = [], int(counts[tally.POSITION])
    for size in shape[:1:-1]:
        position, at = divmod(position, size)
        index.append(at)
    channel, ratio, got = int(counts[tally.CHANNEL]), counts[tally.RATIO], counts[tally.GOT]
    non_finite = int(counts[tally.NON_FINITE])
    rounded_ratio, max_abs, max_rel, max_ulp, size_ulps, rms_abs, rms_rel, rms_ulp, bias_ulp = figures(
        counts[tally.RATIO],
        counts[tally.MAX_ABS],
        counts[tally.MAX_REL],
        counts[tally.MAX_ULP],
        counts[tally.SIZE_ULPS],
        math.sqrt(counts[tally.SQUARES_ABS] / sampled),
        math.sqrt(counts[tally.SQUARES_REL] / sampled),
        math.sqrt(counts[tally.SQUARES_ULP] / sampled),
        counts[tally.SIGNED_ULP] / sampled,
    )
    relative, rounding = figures(
        _norm_ratio(counts[tally.SQUARED_ERROR], counts[tally.SQUARED_EXACT]),
        _norm_ratio(counts[tally.SAMPLED_ROUNDING], counts[tally.SAMPLED_EXACT]) if name == "y" else 0.0,
    )
    return OutputError(
        verdict="wrong" if non_finite or counts[tally.IS_WRONG] else "lossy" if ratio > LIMIT else "sound",
        ratio=ratio if rounded_ratio <= LIMIT < ratio else rounded_ratio,  # a failure stays over the limit
        fault="non_finite" if non_finite else "",
        size_ulps=size_ulps,
        share=figures(counts[tally.SHARE])[0] if ratio > LIMIT else 0.0,
        elements=math.prod(shape),
        non_finite=non_finite,
        overflowed=int(counts[tally.OVERFLOWED]),
        ill_conditioned=int(counts[tally.ILL_CONDITIONED]),
        relative=relative,
        rounding=rounding,
        max_abs=max_abs,
        max_rel=max_rel,
        max_ulp=max_ulp,
        rms_abs=rms_abs,
        rms_rel=rms_rel,
        rms_ulp=rms_ulp,
        bias_ulp=bias_ulp,
        histogram=tuple(histogram),
        index=(position, channel, *reversed(index)) if len(shape) > 1 else (channel,),
        got=got if math.isfinite(got) else None,
        exact=counts[tally.EXACT],
    )
