"""Taking from a failing input all that the failure does not need."""

from collections.abc import Callable, Sequence
from typing import Any

from bnaudit.cases.calls import OVERLAPPING_CALLS, RESIZING
from bnaudit.cases.recipe import PLAIN_CALL, Recipe, Strides
from bnaudit.diagnose.lab import CHEAP, Lab, with_row_count
from bnaudit.diagnose.symptom import Symptom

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
_SHORT_ENOUGH = 256  # values in a channel
_FEWER_CHANNELS = (4, 16, 17, 64, 65)  # on and beside the widths of vectors and warps


def plain(recipe: Recipe) -> Recipe:
    """The same shape, strides, mode and arguments, with ordinary values."""
    running = "matching" if not recipe.training else "absent" if recipe.running == "absent" else "zero"
    weights = "absent" if recipe.weights == "absent" else PLAIN["weights"]
    return recipe.but(**PLAIN | {"weights": weights}, running=running, period=0)


def plainest_strides(layouts: Sequence[str]) -> Strides:
    return Strides.uniform("stepped" if layouts[0] == "strided" else layouts[0])


class _Descent:
    """A symptom that moves to each input on which it stays about as large."""

    def __init__(self, lab: Lab, symptom: Symptom, allows: Callable[[Recipe], bool]) -> None:
        self._lab, self._first, self._allows, self.symptom = lab, symptom, allows, symptom

    @property
    def recipe(self) -> Recipe:
        return self.symptom.recipe

    def to(self, recipe: Recipe) -> bool:
        if (recipe := self._lab.fitted(recipe)) == self.recipe:
            return True
        is_open = recipe.layout in self._lab.layouts and self._allows(recipe)
        seen = self._first.as_bad_in(self._lab.measure(recipe)) if is_open else None
        self.symptom = seen or self.symptom
        return bool(seen)

    def reset(self, **changes: Any) -> bool:
        return self.to(self.recipe.but(**changes))

    def cut_down(self, longest: int) -> None:
        if self._lab.path.compiles:
            return
        any(self.to(with_row_count(self.recipe, c)) for c in _FEWER_CHANNELS if c < self.recipe.rows)
        while not self.recipe.grouping.spans_batch and self._to_fewer(
            with_row_count(self.recipe, self.recipe.rows // 4 + 1)
        ):
            pass
        while self.recipe.n > longest and self._to_fewer(self._lab.shorter(self.recipe, 4)):
            pass

    def _to_fewer(self, recipe: Recipe) -> bool:
        return self._lab.fitted(recipe).elements < self.recipe.elements and self.to(recipe)


def affordable(lab: Lab, symptom: Symptom) -> Symptom:
    """The symptom on a smaller tensor if that shows it, since experiments copy whole tensors."""
    if symptom.recipe.elements <= 4 * CHEAP or symptom.measurement.fatal:
        return symptom
    descent = _Descent(lab, symptom, lambda recipe: True)
    descent.cut_down(CHEAP)
    return descent.symptom


def simplified(lab: Lab, symptom: Symptom, allows: Callable[[Recipe], bool]) -> Symptom:
    """Reset one axis after another, through the inputs that `allows` takes."""
    d = _Descent(lab, symptom, allows)
    if not d.to(d.recipe.called_plainly()):
        for axis in d.recipe.call_axes:
            d.reset(**{axis: PLAIN_CALL[axis]})
        for tensor in d.recipe.storage.nonzero():
            d.reset(storage=d.recipe.storage.but(**{tensor: 0}))
        for tensor in d.recipe.frozen:
            d.reset(frozen=tuple(name for name in d.recipe.frozen if name != tensor))
        for tensor in d.recipe.nan_around:
            d.reset(nan_around=tuple(name for name in d.recipe.nan_around if name != tensor))
    if d.recipe.sequence in RESIZING:
        d.reset(sequence="first_of_two" if d.recipe.sequence in OVERLAPPING_CALLS else "updated")
    d.reset(omitted="")
    d.reset(distinct=0)
    if not any(map(d.to, lab.on_plain_shapes(d.recipe))):
        d.cut_down(_SHORT_ENOUGH)
    d.reset(training=True)
    if not d.reset(strides=plainest_strides(lab.layouts)):
        for tensor in d.recipe.strides.fields():
            d.reset(strides=d.recipe.strides.but(**{tensor: "contiguous"}))
    running = "zero" if d.recipe.training else "matching"
    # One seed for all, so that failures with one cause meet at one input.
    if not d.reset(**PLAIN, running=running, period=0, seed=0):
        for _ in range(2):  # one axis may need another until that is reset too
            for axis, value in PLAIN.items():
                d.reset(**{axis: value})
        d.reset(running=running)
        d.reset(seed=0)
    any(map(d.to, lab.on_plain_shapes(d.recipe)))
    return d.symptom
