"""Experiments for faults of logic: state, strides, dropped elements, eps and the gradient's formula."""

import math

import numpy as np

from bnaudit.arrays import Array
from bnaudit.diagnose.causes import Explanation
from bnaudit.diagnose.fits import scatter
from bnaudit.diagnose.lab import SMALL_SHAPE, Lab, Trial, as_rows, with_rows
from bnaudit.diagnose.simplify import plain, plainest_strides
from bnaudit.diagnose.symptom import Symptom, capped_ratio
from bnaudit.outputs import BACKWARD, FULL_SIZE, MEANS, channel_of
from bnaudit.recipe import PLAIN_CALL, PLAIN_SHAPE, SHARING_STRIDES, Recipe, Strides
from bnaudit.results.measurement import FAULTS

GROSS_SHARE = 0.04  # of an output's size: more than a few roundings to any format can add up to
_CLEARLY_SMALLER = 16
_CALL_CAUSES = {
    "storage": ("storage_offset", "at the start of their storage"),
    "frozen": ("partial_request", "with every gradient wanted"),
    "autograd": ("partial_request", "with autograd on"),
    "threads": ("thread_dependence", "on the run's own thread count"),
}


def _fixed_by_layout(lab: Lab, symptom: Symptom) -> str:
    """A dense layout in which the same values come out right."""
    for name in ("contiguous", "channels_last"):
        dense = symptom.recipe.but(strides=Strides.uniform(name))
        if dense != symptom.recipe and symptom.is_gone_in(lab.measure(dense)):
            return name.replace("_", "-")
    return ""


def by_call(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test whether the same values come out right in a plain call, on this input and on a fresh one."""
    own = symptom.recipe
    if symptom.measurement.fatal or symptom.fault not in ("", "crashed"):
        return None
    for axis in own.call_axes:
        fresh = symptom.seen_in(lab.measure(own.but(seed=own.seed + 1)))
        if fresh and all(_is_right_without(lab, seen, axis) for seen in (symptom, fresh)):
            cause, fixed = _CALL_CAUSES[axis]
            trouble = (
                symptom.describe() if symptom.output else f"it fails with {symptom.measurement.reason[:200]}"
            )
            return Explanation(cause, f"On two inputs {trouble}; {fixed}, the same values come out right.")
    return None


def _is_right_without(lab: Lab, symptom: Symptom, axis: str) -> bool:
    plainly = lab.measure(symptom.recipe.but(**{axis: PLAIN_CALL[axis]}))
    if not plainly or not symptom.is_gone_in(plainly):
        return False
    # Another order of summation moves a ratio a little, and may move it across the limit.
    return capped_ratio(plainly.outputs.get(symptom.output)) <= symptom.capped_ratio / _CLEARLY_SMALLER


def by_fault(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Explain a failure that is not a matter of accuracy."""
    message, fault = symptom.measurement.message, symptom.fault
    if fault == "crashed":
        last = symptom.measurement.reason[:200]
        if not symptom.measurement.fatal and (layout := _fixed_by_layout(lab, symptom)):
            return Explanation(
                "stride_handling", f"It runs on {layout} tensors, and on these fails with: {last}"
            )
        return Explanation("crash", f"The call ends with: {last}")
    if fault in ("changed_input", "second_call"):
        return Explanation("state_corruption", f"{message[0].upper()}{message[1:].splitlines()[0]}.")
    if fault == "changed_in_eval":
        return Explanation("state_corruption", f"{symptom.output} changed in eval mode.")
    if fault:
        return Explanation("output_format", f"{symptom.output} has {FAULTS[fault]}.")
    if symptom.recipe.training and symptom.recipe.n == 1:
        two = symptom.recipe.but(shape=lab.plain_shapes()[-1])
        if symptom.is_gone_in(lab.measure(two)):
            return Explanation(
                "single_value", f"With n = 1, {symptom.describe()}; with n = {two.n} it is right."
            )
    return None


def _errors_by_history(lab: Lab, recipe: Recipe, output: str) -> tuple[float, float] | None:
    """The errors on one input after two different calls, if they are far apart."""
    other_shape = recipe.but(shape=next(shape for shape in lab.plain_shapes() if shape != recipe.shape))
    answers = lab.in_sequence([other_shape, recipe, recipe.but(seed=recipe.seed + 1, offset=4), recipe])
    errors = [m.outputs[output] for m in answers[1::2] if output in m.outputs]
    if len(errors) < 2 or not any(e.verdict == "wrong" for e in errors):
        return None
    low, high = sorted(e.max_abs for e in errors)
    return (low, high) if high > 1.5 * low else None


def by_history(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test whether results depend on earlier calls. If they do, no other experiment holds."""
    own, output = plain(symptom.recipe), symptom.output
    recipe = own.but(shape=PLAIN_SHAPE, strides=plainest_strides(lab.path.layouts), seed=0)
    errors = _errors_by_history(lab, recipe, output)
    if not errors and symptom.is_wrong and own.elements <= 1 << 16:
        recipe, errors = own, _errors_by_history(lab, own, output)
    if not errors:
        return None
    words = f"On one input, {output} is off by {errors[0]:.3g} or {errors[1]:.3g}, depending on earlier calls"
    if recipe.layout == "strided" and not _errors_by_history(lab, recipe.but(strides=Strides()), output):
        return Explanation(
            "stride_handling", f"{words}. On dense tensors it is not, so it reads stray memory."
        )
    return Explanation("state_corruption", f"{words}.")


def on_small_integers(lab: Lab, symptom: Symptom) -> bool:
    """Whether the output is far off even on values that leave rounding no room to do that."""
    recipe = plain(symptom.recipe).but(values="integers", gradient="integers")
    seen = symptom.seen_in(lab.measure(recipe))
    return bool(seen and seen.share > GROSS_SHARE)


def by_strides(lab: Lab, symptom: Symptom) -> Explanation | None:
    # Small integers add up exactly in any order, so another kernel's rounding cannot pass for a mix-up.
    exact = plain(symptom.recipe).but(
        values="integers", gradient="integers", momentum=symptom.recipe.momentum
    )
    for recipe in (exact, exact.but(gradient="independent", seed=1), plain(symptom.recipe)):
        seen = symptom.seen_in(lab.measure(recipe))
        if seen and seen.share > GROSS_SHARE and (layout := _fixed_by_layout(lab, seen)):
            return Explanation(
                "stride_handling",
                f"On ordinary values {seen.describe()}; made {layout}, the same values come out right.",
            )
    return None


class _Spikes:
    """How an output responds when one value of one channel is made to outweigh the rest."""

    def __init__(self, lab: Lab, symptom: Symptom) -> None:
        self.recipe = recipe = plain(symptom.recipe).but(scale=-4, momentum=symptom.recipe.momentum or 0.1)
        self._lab, self._output = lab, symptom.output
        self._tensor = "dy" if symptom.output in BACKWARD else "x"
        self.channel = channel_of(symptom.output, symptom.error.index)
        image = recipe.n // recipe.shape[0]
        places = {"first": 0, "middle": recipe.n // 2, "first sample's last": image - 1, "last": recipe.n - 1}
        self.places = {name: place for place, name in {place: name for name, place in places.items()}.items()}
        values = lab.values(recipe)
        rows = {name: as_rows(getattr(values, name)) for name in ("x", "dy")}
        if self._tensor == "dy":
            rows["x"][self.channel, list(places.values())] = 1 / 16  # so that every place counts alike
        self._values, self._rows = with_rows(values, x=rows["x"]), rows[self._tensor]
        self._base = lab.trial(recipe, self._output, self._values)

    def misplaces_elements(self) -> bool:
        """Whether y or dx is built from the wrong elements, and not just with the wrong sums."""
        output = "dx" if self._tensor == "dy" else "y"
        return bool(self._base and output in self._base.arrays and scatter(self._base, output) > 0.3)

    def response(self, place: int) -> tuple[float, float, bool] | None:
        """The change as a share of the right one, in size and along it; and whether others changed."""
        rows, output, base = self._rows.copy(), self._output, self._base
        rows[self.channel, place] = math.sqrt(self.recipe.n) * (4 if self._tensor == "dy" else 1 / 4)
        trial = self._lab.trial(self.recipe, output, with_rows(self._values, **{self._tensor: rows}))
        if not base or not trial:
            return None
        got, exact = trial.got(output) - base.got(output), trial.exact(output) - base.exact(output)
        others = np.delete(np.abs(got), self.channel, 0).max(initial=0)
        leaks = others > 0.1 * np.abs(exact).max() or others > 0.1 * np.abs(base.exact(output)).max()
        got, exact = (
            np.delete(d[self.channel], place) if output in FULL_SIZE else d[self.channel]
            for d in (got, exact)
        )
        if not exact.any() or not np.isfinite(got).all():
            return 1.0, 1.0, bool(leaks)
        return float(np.sqrt(got @ got / (exact @ exact))), float(got @ exact / (exact @ exact)), bool(leaks)


def by_influence(lab: Lab, symptom: Symptom) -> Explanation | None:
    """Test for dropped or misplaced elements, by making one value large.

    Every value of a channel must count alike, and for that channel alone.
    """
    recipe, output = symptom.recipe, symptom.output
    if not (recipe.has_outlier or symptom.seen_in(lab.measure(plain(recipe)))):
        return None
    if recipe.strides.of("dy" if output in BACKWARD else "x") in SHARING_STRIDES:
        return None  # no single value can be changed
    spikes = _Spikes(lab, symptom)
    responses = {name: r for name, place in spikes.places.items() if (r := spikes.response(place))}
    if not responses:
        return None
    sizes, alongs = ({name: r[i] for name, r in responses.items()} for i in (0, 1))
    if any(r[2] for r in responses.values()):
        words = f"Changing one value of channel {spikes.channel} changes {output} in other channels."
        return Explanation("stride_handling", words)
    needs_layout = _fixed_by_layout(lab, symptom)
    if needs_layout and spikes.misplaces_elements():
        return None
    for shares, limit in ((sizes, 0.05), (alongs, 0.0 if needs_layout else 0.25)):
        least, most = min(shares, key=shares.__getitem__), max(shares, key=shares.__getitem__)
        if abs(shares[least]) < limit and shares[most] > 0.6:
            return Explanation(
                "dropped_elements",
                f"At n = {recipe.n:,}, {output} responds to a large value "
                f"in a channel's {most} place, and not in its {least}.",
            )
    return None


def _suffix(trial: Trial, output: str) -> str:
    """Names the axis at whose end all the wrong elements lie, and few right ones."""
    shape = trial.arrays[output].shape
    bad = ~(np.abs(trial.got(output) - trial.exact(output)) <= 8 * trial.allowance(output))
    channel, position = np.indices(bad.shape)
    image = math.prod(shape[2:])
    sample, pixel = position // image, position % image
    axes: dict[str, Array] = {
        "channels": channel,
        "samples": sample,
        "values of each channel": position,
        "values of each image": pixel,
        "values of each row": pixel % shape[-1],
        "elements": (sample * len(bad) + channel) * image + pixel,
        "elements in channels-last order": position * len(bad) + channel,
    }
    for name, index in axes.items():
        start = index[bad].min(initial=index.max() + 1)
        if 0 < start <= index.max() and bad[index >= start].mean() > (0.3 if trial.case.relu else 0.8):
            return f"the last {index.max() + 1 - start:,} of {index.max() + 1:,} {name}"
    return ""


def by_unwritten_tail(lab: Lab, symptom: Symptom) -> Explanation | None:
    recipe, places = plain(symptom.recipe), set()
    for seed in (0, 1):
        seen = symptom.seen_in(lab.measure(recipe.but(seed=seed)))
        trial = lab.trial(seen.recipe, seen.output) if seen and seen.share > GROSS_SHARE else None
        places.add(_suffix(trial, symptom.output) if trial else "")
    if len(places) == 1 and (place := places.pop()):
        return Explanation("dropped_elements", f"{symptom.output} is wrong in {place}, and right elsewhere.")
    return None


def by_eps(lab: Lab, symptom: Symptom) -> Explanation | None:
    own = symptom.recipe
    if symptom.output in MEANS or (lab.path.compiles and not own.scale):  # each eps would be a new program
        return None
    recipe = plain(symptom.recipe)
    with_large = symptom.seen_in(lab.measure(recipe.but(eps=0.3)))
    if not (with_large and with_large.is_wrong and with_large.is_gone_in(lab.measure(recipe.but(eps=1e-12)))):
        return None
    negligible = symptom.recipe.but(eps=1e-12, values="normal", scale=0, spread=0, running=recipe.running)
    if not symptom.is_gone_in(lab.measure(negligible)):
        return None
    words = (
        f"On ordinary values with eps = 0.3, {with_large.describe()}; the error goes when eps is negligible."
    )
    return Explanation("eps_handling", words)


def by_gradient(lab: Lab, symptom: Symptom) -> Explanation | None:
    if symptom.output not in BACKWARD:
        return None
    own = symptom.recipe
    weights = "normal" if own.weights in ("tiny", "large") else own.weights
    exact = plain(own).but(values="integers", offset=min(own.offset, 2), gradient="integers", weights=weights)
    for shape in (
        (SMALL_SHAPE, own.shape) if own.shape == PLAIN_SHAPE and not lab.path.compiles else (own.shape,)
    ):
        seen = symptom.seen_in(lab.measure(exact.but(shape=shape))) if own.n <= 1 << 12 else None
        if (
            seen
            and seen.share > GROSS_SHARE
            and capped_ratio(seen.measurement.outputs.get("y")) < seen.capped_ratio / 16
        ):
            words = f"On small integers, which add up exactly, y is right and {seen.describe()}."
            return Explanation("gradient_formula", words)
    return None
