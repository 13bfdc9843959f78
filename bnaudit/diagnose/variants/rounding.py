"""The right formula, with some value held in too few digits or too little range."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bnaudit.arrays import Array, ulp
from bnaudit.diagnose.formula import Fold, Hold, Steps, total
from bnaudit.diagnose.variants.base import Variant, variants_of
from bnaudit.formats import BF16, FP16, FP32, FP64, Format
from bnaudit.wording import joined

_FRACTION_BITS = (8, 10, 12, 14, 16, 20, 24, 32)  # of fixed-point accumulators
_Changes = dict[str, dict[str, Any]]  # by their words, the steps that differ
_FUSE = "Fuse the add and the ReLU into the batch norm, so that the result is rounded once."
_FP8 = (Format("fp8 (e4m3)", "", "", 4, 7, 1), Format("fp8 (e5m2)", "", "", 3, 15, 1))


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


def _element_steps(low: Hold) -> dict[str, Steps]:
    return {
        "the normalised value": Steps(xh=low),
        "the normalised value and its product with the weight": Steps(xh=low, weighted=low),
        "x - mean": Steps(centred=low),
        "each step from x - mean to y": Steps(centred=low, xh=low, weighted=low),
        "its product with the weight, before the bias,": Steps(weighted=low),
    }


def _statistics(fmt: Format) -> Iterator[Variant]:
    """Roundings of the mean, the spread and what is made of them: each alone, and then together."""
    low = partial(rounded, fmt=fmt)

    def rounded_root(var: Array, eps: float) -> Array:
        return low(np.sqrt(low(var + eps)))

    parameters = Steps(weight=lambda weight, eps: low(weight), bias=lambda bias, weight: low(bias))
    means = {"the mean": Steps(mean=low), "the mean (once the variance is known)": Steps(used_mean=low)}
    spreads = {
        "1/std": Steps(invstd=low),
        "the variance": Steps(var=low),
        "the variance (once running_var is updated)": Steps(used_variance=low),
        "the standard deviation": Steps(std=lambda var, eps: low(np.sqrt(var + eps))),
        "the variance and 1/std": Steps(var=low, invstd=low),
        "var + eps and 1/std": Steps(var=low, std=lambda var, eps: np.sqrt(low(var + eps)), invstd=low),
        "each step from the variance to 1/std": Steps(var=low, std=rounded_root, invstd=low),
    }
    squares = Steps(deviations=low, square_sum=lambda rows: total(low(rows)), var=low)
    spreads |= {
        "the sum of squares and 1/std": Steps(square_sum=lambda rows: low(total(rows)), invstd=low),
        "each step from x - mean to the variance": squares,
        "each step from x - mean to the standard deviation": squares | Steps(std=rounded_root),
        "each step from x - mean to rsqrt": squares | spreads["var + eps and 1/std"],
        "each step from x - mean to 1/std": squares | spreads["each step from the variance to 1/std"],
    }
    folds = {
        "a in x*a + b": Steps(fold=Fold(a=low, b_from_held_a=True)),
        "a, but not b, in x*a + b": Steps(fold=Fold(a=low)),
        "b in x*a + b": Steps(fold=Fold(b=low)),
        "a and b in x*a + b": Steps(fold=Fold(a=low, b=low)),
        "a, and b made from it, in x*a + b": Steps(fold=Fold(a=low, b=low, b_from_held_a=True)),
        "a, b and x*a in x*a + b": Steps(fold=Fold(a=low, b=low, product=low)),
        "the weight and the bias": parameters,
    }
    every_step = _element_steps(low)["each step from x - mean to y"]
    after = {
        **folds,
        "each step to y": every_step,
        "the parameters and each step to y": every_step | parameters,
    }
    mixes = [
        [rounding for rounding in choice if rounding]
        for choice in product([None, *means.items()], [None, *spreads.items()], [None, *after.items()])
    ]
    for mix in sorted(mixes[1:], key=len):
        names, steps = [name for name, _ in mix], Steps()
        for _, change in mix:
            steps |= change
        if names[0] in after and names[0] not in folds:
            continue  # no statistic is rounded
        stage = "statistics" if names[0] in means or steps.var is low else "normalisation"
        yield Variant(
            "low_precision_statistics", stage, f"rounds {joined(names)} to {fmt.name}", steps, "forward"
        )
    # As a graph compiler folds constants, or a frozen layer computes, in the parameters' own format.
    stepwise = Fold(a=low, b=low, mean_times_a=low, b_from_held_a=True)
    roots = {"sqrt": Steps(std=rounded_root), "rsqrt": spreads["var + eps and 1/std"]}
    ends = {"a and b in x*a + b": stepwise, "x*a + b": replace(stepwise, product=low)}
    for root, end in product(roots, ends):
        words = f"rounds each step from {root}(var + eps) up to {end} to {fmt.name}"
        steps = roots[root] | Steps(fold=ends[end])
        yield Variant("low_precision_statistics", "normalisation", words, steps, "forward")
    yield variants_of(
        "low_precision_statistics", "dx", remedy="Hold them in fp32, or subtract the mean first."
    )(f"rounds a, b and c in dx = a*dy + b*x + c to {fmt.name}", dx_factors=low)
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
        yield tracks(f"rounds {what} to {fmt.name}", update=update)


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
            "each squared deviation": {"square_sum": of_terms},
            "each deviation": {"deviations": low},
            "each deviation and its square": {"deviations": low, "square_sum": of_terms},
        }
    ).items():
        yield forward(f"rounds {what} to {fmt.name}", **changes)
    backward = variants_of("low_precision_accumulation", "backward_sums")
    for what, changes in _Changes(
        {
            "the backward pass's sums": {"dbias_sum": of_sum, "dweight_sum": of_sum},
            "the sum of dy": {"dbias_sum": of_sum},
            "the sum of dy * xh": {"dweight_sum": of_sum},
            "each dy * xh": {"dweight_sum": of_terms},
            "each dy * (x - mean)": {
                "dweight_term": lambda dy, xh, x, invstd: low(dy * xh / invstd) * invstd
            },
            "xh and each dy * xh": {"dweight_term": lambda dy, xh, x, invstd: low(dy * low(xh))},
            "each dy * xh and the sums": {
                "dbias_sum": of_sum,
                "dweight_sum": lambda rows: low(of_terms(rows)),
            },
            "the sum of dy and the variance's term in dx": {"dbias_sum": of_sum, "through_variance": low},
        }
    ).items():
        yield backward(f"rounds {what} to {fmt.name}", **changes)


def _saved(fmt: Format) -> Iterator[Variant]:
    low = partial(rounded, fmt=fmt)
    for what, changes in _Changes(
        {
            "the mean": {"saved_mean": low},
            "1/std": {"saved_invstd": low},
            "the variance": {"saved_variance": low},
            "the mean and 1/std": {"saved_mean": low, "saved_invstd": low},
            "the mean and the variance": {"saved_mean": low, "saved_variance": low},
            "the normalised value": {"saved_xh": low},
            "the normalised value and 1/std": {"saved_xh": low, "saved_invstd": low},
            "x": {"saved_x": low},
        }
    ).items():
        remedy = f"Save {what} for the backward pass as precisely as the forward pass had it."
        saves = variants_of("degraded_saved_value", "backward_sums", remedy=remedy)
        yield saves(f"saves {what} for the backward pass in {fmt.name}", **changes)


def _elements(fmt: Format) -> Iterator[Variant]:
    low = partial(rounded, fmt=fmt)
    yield variants_of("output_rounding", "normalisation", mechanism="unfused", remedy=_FUSE)(
        f"rounds its result to {fmt.name} before z is added", before_z=low
    )
    for what, steps in {
        **_element_steps(low),
        "y, on its way to the data's format,": Steps(y=low),
    }.items():
        yield Variant("output_rounding", "normalisation", f"rounds {what} to {fmt.name}", steps)
    for what, changes in _Changes(
        {
            "the variance's term in dx": {"through_variance": low},
            "the mean's term in dx": {"through_mean": low},
            "both terms in dx": {"through_mean": low, "through_variance": low},
            "dx, before it is scaled,": {"difference": low},
            "each step of dx": {"through_mean": low, "through_variance": low, "difference": low},
            "weight/std in dx": {"gain": lambda weight, invstd: low(weight * invstd)},
            "dx, on its way to the data's format,": {"dx": low},
        }
    ).items():
        yield variants_of("output_rounding", "dx")(f"rounds {what} to {fmt.name}", **changes)


def variants(data: Format) -> Iterator[Variant]:
    truncate, flush = partial(_truncated, fmt=data), partial(_flushed, fmt=data)
    for stage, name in (("normalisation", "y"), ("dx", "dx")):
        cuts = variants_of("output_rounding", stage, mechanism="truncation", remedy="Round to nearest even.")
        yield cuts(f"truncates {name} toward zero", **{name: truncate})
        flushes = variants_of("range_overflow", stage, mechanism="flush", remedy="Keep subnormals.")
        yield flushes(f"flushes a subnormal {name} to zero", **{name: flush})
    flushes = variants_of("range_overflow", "statistics", mechanism="flush", remedy="Keep subnormals.")
    yield flushes("reads subnormal inputs as zero", inputs=flush)
    yield variants_of(
        "degraded_saved_value",
        "backward_sums",
        remedy="Save x. The stored y has lost digits of it, and all of them where the weight is 0.",
    )("recovers the normalised value from the stored y, in the backward pass", xh_from_y=True)
    for fmt in narrower(data):
        for family in (_statistics, _sums, _saved, _elements):
            yield from family(fmt)
        yield Variant(
            "eps_handling",
            "normalisation",
            f"rounds eps to {fmt.name}",
            Steps(std=lambda var, eps, fmt=fmt: np.sqrt(var + rounded(eps, fmt))),  # type: ignore[misc]
            is_rounding=True,
        )
    for fmt in _FP8:
        yield from (
            variant for variant in _saved(fmt) if "normalised" in variant.words or "s x" in variant.words
        )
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
