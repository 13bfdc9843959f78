"""How far one of a kernel's results is from the exact one, beside what its bound allows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnaudit.bounds.bounded import (
    TINY,
    Bounded,
    binade,
    blocks,
    half_ulp,
    is_discrete,
    is_finite,
    overflow_threshold,
)
from bnaudit.floats.formats import FP32
from bnaudit.results import LIMIT, ULP_BIN_EDGES, OutputError
from bnaudit.results.measurement import figures
from bnaudit.results.severity import WRONG_SHARE

_SAMPLE = 1 << 15  # elements, from which the typical figures come
_AS_LARGE = 0.5  # a bound of this share of the answer would let nearly anything pass
_MOST_UNJUDGED = 0.1  # of the elements
_FAR_OFF = 0.1  # a relative error that no bound can excuse
_ZERO = 2.0**-20  # of its bound. An answer so small is 0 but for float64's own rounding


class Width(NamedTuple):
    """The typical bound, in its three parts, each as a share of the answer's size."""

    storing: float = 0.0
    rounding: float = 0.0
    arithmetic: float = 0.0


def _parts(exact: Bounded, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """What storing may cost, what the reference's roundings may, and the unit of the ratio."""
    size, u = exact.size, FP32.unit_roundoff
    rounding = torch.zeros_like(size) if exact.rounding is None else exact.rounding
    if is_discrete(dtype):
        ties = rounding if exact.arithmetic is None else rounding + exact.arithmetic
        return torch.zeros_like(size), ties, size.clamp(2.0**-16, 1).mul_(u)
    unit = size * u if exact.arithmetic is None else torch.maximum(size * u, exact.arithmetic / LIMIT)
    return half_ulp(size.add_(rounding).add_(unit, alpha=LIMIT), dtype), rounding, unit.add_(TINY)


def allowance_of(exact: Bounded, dtype: torch.dtype) -> Tensor:
    storing, rounding, unit = _parts(exact, dtype)
    return storing.double() + rounding + LIMIT * unit.double()


def ulp_at(size: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        binade(size.float(), dtype).double().mul_(torch.finfo(dtype).eps)
        if dtype.is_floating_point
        else torch.ones_like(size)
    )


def _sample(exact: Bounded, got: Tensor) -> tuple[Bounded, Tensor]:
    """On the CPU, with an odd step, so that it meets every column."""
    places = torch.arange(0, got.numel(), got.numel() // _SAMPLE | 1, device=got.device)

    def picked(tensor: Tensor) -> Tensor:
        wide = tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
        return (wide.reshape(-1) if len(places) == wide.numel() else wide.take(places)).cpu()

    return exact.each(picked).widened(), picked(got).double()


def _width(exact: Bounded, dtype: torch.dtype) -> tuple[Width, float, bool]:
    """And the share of the elements that nearly any value would pass in, and whether the answer is 0."""
    storing, rounding, unit = (part.numpy() for part in _parts(exact, dtype))
    size, bound = exact.value.double().abs().numpy(), rounding + LIMIT * unit.astype(np.float64)
    has_size = np.isfinite(size) & (size > np.where(np.isfinite(bound), _ZERO * bound, 0))
    unbounded = np.isinf(bound) & np.isfinite(size)
    if not has_size.any():
        return Width(), float(unbounded.mean()), True
    scale = np.fmax(size, np.median(size[has_size]))
    own = 0 * size if exact.rounding is None else exact.rounding.numpy()  # less a quantiser's ties
    parts = storing, own, np.nan_to_num(bound - own, nan=0.0, posinf=np.inf)
    typical = (float(np.median((part / scale)[has_size])) for part in parts)
    return Width(*typical), float((bound > _AS_LARGE * scale).mean()), False


def _odd_elements(got: Tensor, exact: Bounded, dtype: torch.dtype, excuses_nan: bool) -> dict[str, Tensor]:
    """Masks of the elements in which either side is NaN or inf, by what that means."""
    value, (_, rounding, unit) = exact.value.double(), _parts(exact, dtype)
    bound = rounding.double() + LIMIT * unit.double()
    top = overflow_threshold(dtype) if dtype.is_floating_point else math.inf
    is_odd, is_unbounded = ~got.isfinite(), bound.isinf() & value.isfinite()
    is_right = (got.isinf() & (value * got.sign() + bound.nan_to_num(0.0, 0.0) >= top)) | value.isnan()
    return {
        "overflowed": is_odd & is_right,
        "excused": is_odd & ~is_right & is_unbounded,
        "non_finite": is_odd & ~is_right & ~is_unbounded,
        "vanished": ~is_odd & (value.isinf() | (value.isnan() & (not excuses_nan))),
        "unanswered": ~is_odd & value.isnan() & excuses_nan,
    }


def _sampled_figures(exact: Bounded, got: Tensor, dtype: torch.dtype) -> dict[str, object]:
    value = exact.value.double()
    usable = (got - value).isfinite()
    error, value = (got - value)[usable], value[usable]
    if not len(error):
        return {}
    ulps = (error / ulp_at(value.abs(), dtype)).numpy() * np.where(value.numpy() < 0, -1, 1)
    relative = error / value.abs().clamp_min(torch.finfo(dtype).tiny if dtype.is_floating_point else 1)
    roots = (
        math.sqrt(np.square(np.asarray(each)).mean()) for each in (error.numpy(), relative.numpy(), ulps)
    )
    names = ("rms_abs", "rms_rel", "rms_ulp", "bias_ulp")
    histogram = np.bincount(np.searchsorted(ULP_BIN_EDGES, np.abs(ulps)))
    return {
        **dict(zip(names, figures(*roots, ulps.mean()), strict=True)),
        "histogram": tuple(histogram.tolist()),
    }


@np.errstate(all="ignore")
def compare(
    got: Tensor,
    exact: Bounded,
    dtype: torch.dtype,
    data: torch.dtype,
    *,
    is_gradient: bool,
    is_scale: bool,
    excuses_nan: bool,
) -> tuple[OutputError, Width]:
    """`excuses_nan` says that the inputs are finite, so that a NaN is where the reference has no answer."""
    if got.shape != exact.value.shape or got.dtype != dtype:
        return OutputError("wrong", fault="dtype" if got.shape == exact.value.shape else "shape"), Width()
    if not got.numel():
        return OutputError("sound"), Width()
    got, smallest = (
        got.detach().to(exact.value.device),
        torch.finfo(dtype).tiny if dtype.is_floating_point else 1,
    )
    counts = dict.fromkeys(("overflowed", "excused", "non_finite", "vanished", "unanswered"), 0)
    maxima, squares, worst = np.zeros(6), np.zeros(2), (-1.0, tuple[int, ...]())
    for index in blocks(got):
        own, values = exact.within(index), (got[index] if index else got).double()
        storing, rounding, unit = _parts(own, dtype)
        size, off = own.value.double().abs(), (values - own.value.double()).abs_()
        faulty = None
        if not is_finite(off):
            odd = _odd_elements(values, own, dtype, excuses_nan)
            counts = {name: count + int(odd[name].sum()) for name, count in counts.items()}
            faulty, size = odd["non_finite"] | odd["vanished"], size.masked_fill(~off.isfinite(), 0)
            off = off.nan_to_num(0.0, 0.0)
        ratios = (off - storing.add_(rounding)).div_(unit).nan_to_num_(0.0, neginf=0.0).clamp_min_(0)
        # Of elements that are all within the limit, the one that is farthest off is shown.
        ratio = float(ratios.max())
        ranks = ratios if ratio else off
        ranks = ranks if faulty is None else ranks.masked_fill(faulty, math.inf)
        over = float((off * (ratios > LIMIT)).max()) if ratio > LIMIT else 0.0
        others = off, size, off / size.clamp_min(smallest), off / ulp_at(size, dtype)
        maxima = np.maximum(maxima, [ratio, over, *(float(each.max()) for each in others)])
        squares += [float(torch.linalg.vector_norm(each)) ** 2 for each in (off, size)]
        if (badness := math.inf if faulty is not None and faulty.any() else ratio) > worst[0]:
            place = np.unravel_index(int(ranks.reshape(-1).argmax()), ranks.shape)
            starts = [part.start or 0 for part in index] or [0] * len(place)
            worst = badness, tuple(int(start + at) for start, at in zip(starts, place, strict=True))
    ratio, over, max_abs, peak, max_rel, max_ulp = maxima.tolist()
    relative = math.sqrt(squares[0] / squares[1]) if squares[1] else float(squares[0] > 0)
    few, few_got = _sample(exact, got)
    width, unjudged, is_zero = _width(few, dtype)
    unjudged += counts["unanswered"] / got.numel()
    # A gradient is often 0, as that of a bias before a batch norm is, and a sound kernel gives noise there.
    is_far = (
        relative > _FAR_OFF + 2 * width.storing
        and max_ulp > 1
        and not (is_scale or (is_zero and is_gradient))
    )
    fault = next((name for name in ("non_finite", "vanished") if counts[name]), "")
    peak = max(peak, smallest)
    verdict = "wrong" if fault or over > WRONG_SHARE * peak else "lossy" if ratio > LIMIT else "sound"
    at_worst = [float(each[worst[1]].double()) for each in (got, exact.value)]
    shown = [value if math.isfinite(value) else None for value in at_worst]
    measured = {
        "size_ulps": max_abs / float(ulp_at(torch.tensor(peak, dtype=torch.float64), data)),
        "share": max_abs / peak if ratio > LIMIT else 0.0,
        "relative": relative,
        "max_abs": max_abs,
        "max_rel": max_rel,
        "max_ulp": max_ulp,
    }
    error = OutputError(
        verdict,
        max(figures(ratio)[0], math.nextafter(LIMIT, math.inf)) if ratio > LIMIT else figures(ratio)[0],
        fault,
        elements=got.numel(),
        non_finite=counts["non_finite"],
        overflowed=counts["overflowed"],
        ill_conditioned=round(min(unjudged, 1) * got.numel()),
        too_wide=verdict == "sound" and (unjudged > _MOST_UNJUDGED or is_far or counts["excused"] > 0),
        index=worst[1],
        got=shown[0],
        exact=shown[1],
    )
    measured = dict(zip(measured, figures(*measured.values()), strict=True))
    return error.but(**measured, **_sampled_figures(few, few_got, dtype)), width
