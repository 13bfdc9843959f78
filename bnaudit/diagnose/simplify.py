"""Taking from a failing input all that the failure does not need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bnaudit.diagnose.lab import Lab, with_channels
from bnaudit.diagnose.symptom import Symptom
from bnaudit.recipe import CALL_AXES, PLAIN_CALL, Recipe, Strides
from bnaudit.results import Measurement

PLAIN: dict[str, Any] = {
    "weights": "normal",
    "gradient": "independent",
    "gradient_scale": 0,
    "momentum": 0.1,
    "values": "normal",
    "offset": 0,
    "spread": 0,
    "scale": 0,
    "eps": 1e-5,
}
LONG = 256  # an n above this counts as part of the cause


def plain(recipe: Recipe) -> Recipe:
    """The same shape, strides and mode, with ordinary values."""
    return recipe.but(**PLAIN, running="zero" if recipe.training else "matching", period=0)


def is_large(recipe: Recipe) -> bool:
    return recipe.magnitude > 4 or recipe.has_outlier


@dataclass(frozen=True)
class Simplified:
    symptom: Symptom
    needs: frozenset[str]  # the axes that could not be made plain

    def is_like(self, other: Recipe) -> bool:
        """Whether `other` is unusual in all the ways that this failure needs."""
        own = self.symptom.recipe
        tests = {
            "strides": other.layout == own.layout
            and (other.strides.x == other.strides.dy) >= (own.strides.x == own.strides.dy),
            **{axis: axis in other.call_axes for axis in CALL_AXES},
            "eval": not other.training,
            "long": other.n >= min(own.n / 16, 4096) and other.n > LONG / 4,
            "channels": other.channels > 4,
            "size_one": 1 in other.shape,
            "scale": (other.scale - other.spread) * own.scale > 0 or other.scale * own.scale > 0,
            "spread": other.spread > 0 or other.scale < 0,
            "gradient_scale": other.gradient_scale * own.gradient_scale > 0,
        }
        return all(
            tests[axis] if axis in tests else getattr(other, axis) != PLAIN[axis] for axis in self.needs
        )


def plainest_strides(layouts: Sequence[str]) -> Strides:
    return Strides.uniform("stepped" if layouts[0] == "strided" else layouts[0])


def simplified(lab: Lab, symptom: Symptom, *, keep_size: bool = True) -> Simplified:
    """Reset one axis after another. With `keep_size`, the error must also stay about as large."""
    persists: Callable[[Measurement | None], Symptom | None] = (
        symptom.as_bad_in if keep_size else symptom.seen_in
    )
    current = symptom

    def attempt(recipe: Recipe) -> bool:
        nonlocal current
        if recipe == current.recipe:
            return True
        if seen := recipe.layout in lab.path.layouts and persists(lab.measure(recipe)):
            current = seen
        return bool(seen)

    def reset(**changes: Any) -> bool:
        return attempt(current.recipe.but(**changes))

    def reset_shape() -> bool:
        return any(reset(shape=shape) for shape in lab.plain_shapes())

    needs: set[str] = set()
    if not attempt(current.recipe.called_plainly()):
        needs = {axis for axis in current.recipe.call_axes if not reset(**{axis: PLAIN_CALL[axis]})}
        for tensor in current.recipe.storage.nonzero():
            reset(storage=replace(current.recipe.storage, **{tensor: 0}))
        for tensor in current.recipe.frozen:
            reset(frozen=tuple(name for name in current.recipe.frozen if name != tensor))
    if not reset_shape() and not lab.path.compiles:
        any(
            reset(shape=with_channels(current.recipe.shape, c))
            for c in (4, 16, 65)
            if c < current.recipe.channels
        )
        while current.recipe.n > LONG and attempt(lab.shorter(current.recipe, 4)):
            pass
    if not current.recipe.training and not reset(training=True):
        needs.add("eval")
    if not reset(strides=plainest_strides(lab.path.layouts)):
        needs.add("strides")
        for tensor in vars(current.recipe.strides):
            reset(strides=replace(current.recipe.strides, **{tensor: "contiguous"}))
    # One seed for all, so that failures with one cause meet at one input.
    if not attempt(plain(current.recipe).but(seed=0)):
        needs |= {axis for axis, value in PLAIN.items() if not reset(**{axis: value})}
        if len(needs) > 1:
            needs -= {
                axis
                for axis, value in PLAIN.items()
                if axis in needs and current.recipe.n <= LONG and reset(**{axis: value})
            }
        reset(running=plain(current.recipe).running)
        reset(seed=0)
    if not reset_shape():
        recipe = current.recipe
        shape_needs = {
            "long": recipe.n > LONG,
            "channels": recipe.channels > 4,
            "size_one": 1 in recipe.shape and recipe.n > 3,
        }
        needs |= {axis for axis, needed in shape_needs.items() if needed}
    return Simplified(current, frozenset(needs))
