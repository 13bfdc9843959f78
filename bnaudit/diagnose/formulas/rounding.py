"""The right formula, with some value held in too few digits or too little range."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, product
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bnaudit.diagnose.formulas.steps import Fold, Hold, Steps, total
from bnaudit.diagnose.formulas.variant import Variant, variants_of
from bnaudit.floats.arrays import Array, ulp
from bnaudit.floats.formats import BF16, FP16, FP32, FP64, Format
from bnaudit.wording import joined

_FRACTION_BITS = (8, 10, 12, 14, 16, 20, 24, 32)  # of fixed-point accumulators
_Changes = dict[str, dict[str, Any]]  # by their words, the steps that differ
_FUSE = "Fuse the add and the ReLU into the norm, so that the result is rounded once."
_FP8 = (Format("fp8 (e4m3)", "", 4, 7, 1), Format("fp8 (e5m2)", "", 3, 15, 1))


def narrower(data: Format) -> tuple[Format, ...]:
    """The formats that a kernel for this data might slip into, the likeliest first."""
    return {FP64: (FP32,), BF16: (BF16, FP16)}.get(data, (FP16, BF16))


def rounded(values: ArrayLike, fmt: Format) -> Array:
    """To the format's digits, but with no largest value: overflow is a cause of its own."""
    spacing = ulp(values, fmt)
    return np.asarray(np.rint(np.divide(values, spacing)) * spacing)


def stored(values: ArrayLike, fmt: Format) -> Array:
    near = rounded(values, fmt)
    return np.where(np.abs(near) > fmt.largest, np.copysign(np.inf, near), near)


def _truncated(values: Array, fmt: Format) -> Array:
    spacing = ulp(values, fmt)
    return np.asarray(np.clip(np.trunc(values / spacing) * spacing, -fmt.largest, fmt.largest))


def _flushed(values: Array, fmt: Format) -> Array:
    return np.where(np.abs(values) < fmt.smallest_normal, 0.0, values)


def _in_fixed_point(rows: Array, bits: int) -> Array:
    return total(np.rint(rows * 2.0**bits)) / 2.0**bits


class _Rounding(NamedTuple):
    values: tuple[str, ...]
    steps: Steps
    note: str = ""


def _spreads(low: Hold) -> list[_Rounding]:
    rsqrt, root = _root_steps(low)["rsqrt"], _root_steps(low)["sqrt"]
    squares = Steps(deviations=low, square_sum=lambda rows: total(low(rows)), var=low)
    return [
        _Rounding(("1/std",), Steps(invstd=low)),
        _Rounding(("the variance",), Steps(var=low)),
        _Rounding(("the variance",), Steps(used_variance=low), "once running_var is updated"),
        _Rounding(("the standard deviation",), Steps(std=lambda var, eps: low(np.sqrt(var + eps)))),
        _Rounding(("the variance", "1/std"), Steps(var=low, invstd=low)),
        _Rounding(("var + eps", "1/std"), rsqrt),
        _Rounding(("each step from the variance to 1/std",), root | Steps(var=low, invstd=low)),
        _Rounding(
            ("the sum of squares", "1/std"), Steps(square_sum=lambda rows: low(total(rows)), invstd=low)
        ),
        _Rounding(("each step from x - mean to the variance",), squares),
        _Rounding(("each step from x - mean to the standard deviation",), squares | root),
        _Rounding(("each step from x - mean to rsqrt",), squares | rsqrt),
        _Rounding(("each step from x - mean to 1/std",), squares | root | Steps(invstd=low)),
    ]


def _root_steps(low: Hold) -> dict[str, Steps]:
    return {
        "sqrt": Steps(std=lambda var, eps: low(np.sqrt(low(var + eps)))),
        "rsqrt": Steps(var=low, std=lambda var, eps: np.sqrt(low(var + eps)), invstd=low),
    }


def _statistics(fmt: Format, most_at_once: int) -> Iterator[Variant]:
    """Roundings of the mean, the spread and what is made of them: each alone, and then together."""
    low = partial(rounded, fmt=fmt)
    parameters = Steps(weight=lambda weight, eps: low(weight), bias=lambda bias, weight: low(bias))
    means = [
        _Rounding(("the mean",), Steps(mean=low)),
        _Rounding(("the mean",), Steps(used_mean=low), "once the variance is known"),
    ]
    folds = [
        _Rounding(("the folded scale",), Steps(fold=Fold(a=low, b_from_held_a=True))),
        _Rounding(("the folded scale",), Steps(fold=Fold(a=low)), "once the shift is known"),
        _Rounding(("the folded shift",), Steps(fold=Fold(b=low))),
        _Rounding(("the folded scale", "shift"), Steps(fold=Fold(a=low, b=low))),
        _Rounding(
            ("the folded scale", "shift"),
            Steps(fold=Fold(a=low, b=low, b_from_held_a=True)),
            "with the shift made from the rounded scale",
        ),
        _Rounding(("the folded scale", "shift", "x * scale"), Steps(fold=Fold(a=low, b=low, product=low))),
        _Rounding(("the weight", "the bias"), parameters),
    ]
    every_step = Steps(centred=low, xh=low, weighted=low)
    of_elements = [
        _Rounding(("each step to y",), every_step),
        _Rounding(("the parameters", "each step to y"), every_step | parameters),
    ]
    choices = product([None, *means], [None, *_spreads(low)], [None, *folds, *of_elements])
    for mix in sorted(([each for each in choice if each] for choice in choices), key=len):
        if not 0 < len(mix) <= most_at_once or mix[0] in of_elements:  # where no statistic is rounded
            continue
        steps = reduce(or_, (each.steps for each in mix))
        yield Variant(
            "low_precision_statistics",
            "statistics" if mix[0] in means or steps.var is low else "normalisation",
            f"rounds {joined([value for each in mix for value in each.values])} to {{format}}",
            steps,
            note=joined([each.note for each in mix if each.note]),
            mechanism="forward",
        )
    # As a graph compiler folds constants, or a frozen layer computes, in the parameters' own format.
    stepwise = Fold(a=low, b=low, mean_times_a=low, b_from_held_a=True)
    roots = _root_steps(low)
    ends = {"the folded scale and shift": stepwise, "x * scale + shift": replace(stepwise, product=low)}
    for root, end in product(roots, ends):
        words = f"rounds each step from {root}(var + eps) up to {end} to {{format}}"
        steps = roots[root] | Steps(fold=ends[end])
        yield Variant("low_precision_statistics", "normalisation", words, steps, mechanism="forward")
    yield variants_of(
        "low_precision_statistics", "dx", remedy="Hold them in fp32, or subtract the mean first."
    )("rounds a, b and c in dx = a*dy + b*x + c to {format}", dx_factors=low)
    tracks = variants_of(
        "low_precision_statistics", "running_update", remedy="Compute the update in fp32, and round it once."
    )
    for what, update in {
        "the batch's statistics for the running update": lambda old, new, m: (1 - m) * old + m * low(new),
        "the new running statistics": lambda old, new, m: low((1 - m) * old + m * new),
        "the old and the new running statistics": lambda old, new, m: low((1 - m) * low(old) + m * new),
        "the running update's inputs and result": lambda old, new, m: low((1 - m) * low(old) + m * low(new)),
        "each step of the running update": lambda o, new, m: low(low((1 - m) * low(o)) + low(m * low(new))),
        "momentum": lambda old, new, m: (1 - low(m)) * old + low(m) * new,
    }.items():
        yield tracks(f"rounds {what} to {{format}}", update=update)


def _sums(fmt: Format) -> Iterator[Variant]:
    low = partial(stored, fmt=fmt)

    def of_sum(rows: Array) -> Array:
        return low(total(rows))

    def of_terms(rows: Array) -> Array:
        return total(low(rows))

    forward = variants_of("low_precision_accumulation", "statistics")
    for what, changes in _Changes(
        {
            "its sums": {"mean_sum": of_sum, "square_sum": of_sum},
            "the sum behind the mean": {"mean_sum": of_sum},
            "the sum of squares": {"square_sum": of_sum},
            "its sums and their quotients": {
                "mean_sum": of_sum,
                "square_sum": of_sum,
                "mean": low,
                "var": low,
            },
            "each term of the sum of squares": {"square_sum": of_terms},
            "each deviation": {"deviations": low},
            "each deviation and its square": {"deviations": low, "square_sum": of_terms},
        }
    ).items():
        yield forward(f"rounds {what} to {{format}}", **changes)
    backward = variants_of("low_precision_accumulation", "backward_sums")
    for what, changes in _Changes(
        {
            "the backward pass's sums": {"dbias_sum": of_sum, "dweight_sum": of_sum},
            "the sum of dy": {"dbias_sum": of_sum},
            "the sum of dy * x_hat": {"dweight_sum": of_sum},
            "each dy * x_hat": {"dweight_sum": of_terms},
            "each dy * (x - mean)": {
                "dweight_term": lambda dy, xh, x, invstd: low(dy * xh / invstd) * invstd
            },
            "x_hat and each dy * x_hat": {"dweight_term": lambda dy, xh, x, invstd: low(dy * low(xh))},
            "each dy * x_hat and the sums": {
                "dbias_sum": of_sum,
                "dweight_sum": lambda rows: low(of_terms(rows)),
            },
            "the sum of dy and the variance's term in dx": {"dbias_sum": of_sum, "through_variance": low},
        }
    ).items():
        yield backward(f"rounds {what} to {{format}}", **changes)


def _saving(what: str, **changes: Hold) -> Variant:
    remedy = f"Save {what} for the backward pass in fp32 or wider."
    saves = variants_of("degraded_saved_value", "backward_sums", remedy=remedy)
    return saves(f"saves {what} for the backward pass in {{format}}", **changes)


def _saved_statistics(fmt: Format) -> Iterator[Variant]:
    low = partial(rounded, fmt=fmt)
    yield _saving("the mean", saved_mean=low)
    yield _saving("1/std", saved_invstd=low)
    yield _saving("the variance", saved_variance=low)
    yield _saving("the mean and 1/std", saved_mean=low, saved_invstd=low)
    yield _saving("the mean and the variance", saved_mean=low, saved_variance=low)


def _saved_tensors(fmt: Format) -> Iterator[Variant]:
    low = partial(rounded, fmt=fmt)
    yield _saving("the normalised value", saved_xh=low)
    yield _saving("the normalised value and 1/std", saved_xh=low, saved_invstd=low)
    yield _saving("x", saved_x=low)


def _elements(fmt: Format) -> Iterator[Variant]:
    low = partial(rounded, fmt=fmt)
    yield variants_of("output_rounding", "normalisation", mechanism="unfused", remedy=_FUSE)(
        "rounds its result to {format} before z is added", before_z=low
    )
    forward = variants_of("output_rounding", "normalisation")
    yield forward("rounds the normalised value to {format}", xh=low)
    yield forward(
        "rounds the normalised value and its product with the weight to {format}", xh=low, weighted=low
    )
    yield forward("rounds x - mean to {format}", centred=low)
    yield forward("rounds each step from x - mean to y to {format}", centred=low, xh=low, weighted=low)
    yield forward("rounds its product with the weight, before the bias, to {format}", weighted=low)
    yield forward("rounds y, before its final cast, to {format}", y=low)
    for what, changes in _Changes(
        {
            "the variance's term in dx": {"through_variance": low},
            "the mean's term in dx": {"through_mean": low},
            "both terms in dx": {"through_mean": low, "through_variance": low},
            "dx, before it is scaled,": {"difference": low},
            "each step of dx": {"through_mean": low, "through_variance": low, "difference": low},
            "weight/std in dx": {"gain": lambda weight, invstd: low(weight * invstd)},
            "dx, before its final cast,": {"dx": low},
        }
    ).items():
        yield variants_of("output_rounding", "dx")(f"rounds {what} to {{format}}", **changes)


def _eps(fmt: Format) -> Iterator[Variant]:
    yield variants_of("eps_handling", "normalisation", is_rounding=True)(
        "rounds eps to {format}", std=lambda var, eps: np.sqrt(var + rounded(eps, fmt))
    )


def variants(data: Format, most_at_once: int) -> Iterator[Variant]:
    truncate, flush = partial(_truncated, fmt=data), partial(_flushed, fmt=data)
    for stage, name in (("normalisation", "y"), ("dx", "dx")):
        cuts = variants_of("output_rounding", stage, mechanism="truncation", remedy="Round to nearest even.")
        yield cuts(f"truncates {name} toward zero", **{name: truncate})
        flushes = variants_of("range_overflow", stage, mechanism="flush", remedy="Keep subnormals.")
        yield flushes(f"flushes a subnormal {name} to zero", **{name: flush})
    yield variants_of("output_rounding", "call", mechanism="truncated sum", remedy="Round to nearest even.")(
        "truncates the returned sum x + z toward zero", returned_sum=truncate
    )
    flushes = variants_of("range_overflow", "statistics", mechanism="flush", remedy="Keep subnormals.")
    yield flushes("reads subnormal inputs as zero", inputs=flush)
    yield variants_of(
        "degraded_saved_value",
        "backward_sums",
        remedy="Save x for the backward pass, and compute (x - mean) / std from that, not from y.",
    )("recovers the normalised value from the stored y, in the backward pass", xh_from_y=True)
    for fmt in narrower(data):
        families = (_sums, _saved_statistics, _saved_tensors, _elements, _eps)
        found = chain(_statistics(fmt, most_at_once), *(family(fmt) for family in families))
        yield from (replace(variant, format=fmt) for variant in found)
    for fmt in _FP8:
        yield from (replace(variant, format=fmt) for variant in _saved_tensors(fmt))
    # Squares that underflow give the same variance, but not the same mean.
    fixed = variants_of(
        "low_precision_accumulation",
        "statistics",
        remedy="Accumulate in floating point.",
        witness="running_mean",
    )
    for bits in _FRACTION_BITS:
        added = partial(_in_fixed_point, bits=bits)
        yield fixed(f"sums in fixed point, with {bits} bits of fraction", mean_sum=added, square_sum=added)
