"""Safe limits: a region of ordinary inputs in which a path stays sound."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from bnaudit.diagnose.lab import Lab, with_row_count
from bnaudit.diagnose.simplify import plainest_strides
from bnaudit.inputs import grid, other_ops
from bnaudit.inputs.presets import PRESETS
from bnaudit.inputs.shapes import Shape
from bnaudit.ops import BATCH_NORM
from bnaudit.recipe import PLAIN_SHAPE, Recipe
from bnaudit.results import Measurement, SafeLimits, Target

_AXES = ("n", "offset", "min_scale", "max_scale")
_FRESH_SEEDS = (1_000_003, 2_000_003)  # past any that the grid uses
_LONG_CHANNEL = 1 << 14  # past this, one fresh input is enough: so many values leave little to luck
_REAL_WIDTH, _WIDER, _MOST_WIDE_ELEMENTS = 64, (256, 2048), 1 << 22


def _shape_with(n: int, channels: int) -> Shape:
    """An image-like shape with n values in each channel, for n a power of two."""
    side = 1 << min((n.bit_length() + 2) // 3, 7)
    return n // side // side, channels, side, side


class _Prober:
    def __init__(self, lab: Lab) -> None:
        layouts = [name for name in lab.path.layouts if name in lab.plan.layouts]
        self._lab = lab
        self._strides = [
            plainest_strides([name]) for name in layouts if name != "strided" or len(layouts) == 1
        ]

    def _measure(self, recipe: Recipe) -> Measurement | None:
        return self._lab.measure(recipe.in_rank(self._lab.path.usual_rank))

    def is_sound(self, recipe: Recipe, seeds: Sequence[int] = (0,)) -> bool:
        verdicts = set()
        for seed, strides in product(seeds, self._strides):
            measurement = self._measure(recipe.but(strides=strides, seed=recipe.seed + seed))
            if measurement is None or measurement.exceeds():
                return False
            verdicts.add(measurement.verdict)
        return "sound" in verdicts

    def is_declined(self, recipe: Recipe) -> bool:
        if self._lab.path.rules_out_call(recipe.in_rank(self._lab.path.usual_rank)):
            return True
        answers = (self._measure(recipe.but(strides=strides)) for strides in self._strides)
        return all(answer is not None and answer.is_declined for answer in answers)

    def is_confirmed(self, recipe: Recipe) -> bool:
        seeds = _FRESH_SEEDS[: 1 if recipe.n > _LONG_CHANNEL else None]
        return self.is_sound(recipe, seeds) and not self._fails_when_wide(recipe)

    def _fails_when_wide(self, recipe: Recipe) -> bool:
        """A GPU library builds several kernels, and picks one by the number of channels."""
        if not self._lab.path.accelerated or self._lab.path.compiles:
            return False
        widths = (_REAL_WIDTH, *(c for c in _WIDER if c * recipe.n <= _MOST_WIDE_ELEMENTS))
        wide = (with_row_count(recipe, c).but(strides=s) for c in widths for s in self._strides)
        return any((m := self._measure(each)) is None or m.exceeds() for each in wide)

    def sound_part(self, steps: Sequence[Recipe]) -> Sequence[Recipe]:
        """The steps up to the last that is sound, by bisection, and also on fresh inputs."""
        if not steps or self.is_confirmed(steps[-1]):
            return steps
        count = bisect_left(steps, True, hi=len(steps) - 1, key=lambda step: not self.is_sound(step))
        while count and not self.is_confirmed(steps[count - 1]):
            count -= 1
        return steps[:count]


def safe_limits(lab: Lab, target: Target) -> SafeLimits:
    """Step along each axis from plain inputs, for as long as the path stays sound."""
    prober, op = _Prober(lab), lab.plan.op
    plain = other_ops.with_n_of(Recipe(target.dtype, target.params, seed=lab.plan.seed), op, PLAIN_SHAPE)

    def none(stopped_at: Recipe) -> SafeLimits:
        return SafeLimits(*target, unmeasured=_AXES if prober.is_declined(stopped_at) else ())

    if not prober.is_sound(plain):
        return none(plain)
    if lab.path.compiles:
        longer = [r for shape in grid.compiled_shapes(lab.plan) if (r := plain.but(shape=shape)).n > plain.n]
    else:
        exponents = range(7, PRESETS[lab.plan.preset].largest_n.bit_length())
        shapes = [_shape_with(1 << e, 4 if lab.path.device != "cpu" or e < 15 else 2) for e in exponents]
        longer = list({(r := other_ops.with_n_of(plain, op, shape)).n: r for shape in shapes}.values())
    # Post-ReLU values, as a network has them: all of one sign, they are the harder to add up.
    tried = {"n": [recipe.but(values="relu") for recipe in (plain, *longer)]}
    sound = {"n": prober.sound_part(tried["n"])}
    if not sound["n"]:
        return none(tried["n"][0])
    longest, wide = (
        {"shape": sound["n"][-1].shape, "groups": sound["n"][-1].groups},
        grid.scales(target.dtype),
    )
    offsets = (0, *(1 << e for e in range(grid.largest_offset_exponent(target.dtype) + 1)))
    tried |= {
        "offset": [grid.fitted(plain.but(offset=offset)) for offset in offsets],
        "min_scale": [plain.but(scale=scale) for scale in range(0, wide[0] - 1, -1)],
        "max_scale": [plain.but(scale=scale) for scale in range(wide[-1] + 1)],
    }
    read: dict[str, Callable[[Recipe], int]] = {"n": lambda r: r.n, "offset": lambda r: r.offset}
    for axis in ("offset", "min_scale", "max_scale"):
        # First where it is cheap, and then at the limit of n, so that the limits hold together.
        when_short = prober.sound_part(tried[axis])
        sound[axis] = prober.sound_part([step.but(**longest) for step in when_short])
        if not sound[axis]:
            return none(tried[axis][0].but(**longest))
    if op != BATCH_NORM and not lab.path.compiles:
        counts = (1 << e for e in range(2, PRESETS[lab.plan.preset].largest_n.bit_length()))
        tried["terms"], read["terms"] = (
            [other_ops.with_terms(plain, count) for count in counts],
            lambda r: r.terms,
        )
        sound["terms"] = prober.sound_part(tried["terms"])
        if not sound["terms"]:
            return none(tried["terms"][0])
    limits: dict[str, Any] = {
        axis: read.get(axis, lambda r: r.scale)(steps[-1]) for axis, steps in sound.items()
    }
    beyond = {axis: tried[axis][len(sound[axis])] for axis in sound if len(sound[axis]) < len(tried[axis])}
    return SafeLimits(
        *target,
        **limits,
        unbounded=tuple(axis for axis in sound if axis not in beyond),
        unmeasured=tuple(axis for axis, step in beyond.items() if prober.is_declined(step)),
    )


def _needs_strided_running(lab: Lab, failure: Measurement) -> bool:
    own = failure.recipe
    if own.strides.running == "contiguous" or failure.fatal:
        return False
    dense = lab.measure(own.but(strides=replace(own.strides, running="contiguous")))
    return dense is not None and dense.verdict == "sound"


def clear_of(lab: Lab, limits: SafeLimits, failures: Sequence[Measurement]) -> SafeLimits:
    """Draw the limits in until they hold no failure, each time along an axis that the failure needs."""
    for failure in sorted(failures, key=lambda m: (m.recipe.elements, repr(m.recipe))):
        if limits.contains(own := failure.recipe):
            if _needs_strided_running(lab, failure):
                limits = replace(limits, contiguous_running=True)
                continue
            milder = (
                () if failure.fatal else (own.but(offset=0, scale=0), own.but(offset=0), own.but(scale=0))
            )
            still_failing = (r for r in milder if r != own and (m := lab.measure(r)) and m.exceeds())
            limits = limits.without(next(still_failing, own))
    return limits
