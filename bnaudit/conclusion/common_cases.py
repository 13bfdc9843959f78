"""Equal terms. Whatever ranks paths, or sets them side by side, first takes the work that they share."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from bnaudit.cases.recipe import LAYOUTS
from bnaudit.results import Measurement, worst_verdict
from bnaudit.results.tally import grouped

Name = TypeVar("Name")


def on_grid(measurements: Sequence[Measurement], series: str = "") -> list[Measurement]:
    """The grid's cases that ran. The search's lean toward failure, so they make no statistics."""
    return [m for m in measurements if m.stage == "grid" and not m.is_declined and series in ("", m.series)]


def same_work(m: Measurement) -> Hashable:
    """The call, but for the layout and the kind of parameters, which are what a user may choose."""
    recipe = m.recipe
    # A tuple, since making a changed Recipe checks every field again.
    return m.threads, *{**recipe.fields(), "params": None, "strides": recipe.strides.sharing}.values()


def _by_work(measurements: Iterable[Measurement]) -> dict[Hashable, dict[str, Measurement]]:
    """And then by layout, from the plainest."""
    ran = sorted((m for m in measurements if not m.is_declined), key=lambda m: LAYOUTS.index(m.recipe.layout))
    return {key: {m.recipe.layout: m for m in own} for key, own in grouped(ran, same_work).items()}


def _with_only(m: Measurement, outputs: set[str]) -> Measurement:
    if m.outputs.keys() <= outputs:
        return m
    kept = {name: error for name, error in m.outputs.items() if name in outputs}
    return m.but(
        outputs=kept, verdict=m.verdict if m.fault else worst_verdict(e.verdict for e in kept.values())
    )


def shared(groups: Mapping[Name, Sequence[Measurement]]) -> dict[Name, list[Measurement]]:
    """Each group on the cases that all ran, in one order, and with only the outputs that all gave.

    A case is taken in each layout that all have; or, if there is none, in each one's plainest.
    """
    cases = [_by_work(group) for group in groups.values()]
    result: dict[Name, list[Measurement]] = {name: [] for name in groups}
    for key in (key for key in next(iter(cases), ()) if all(key in own for own in cases)):
        each = [own[key] for own in cases]
        in_common = [
            [own[layout] for own in each] for layout in each[0] if all(layout in own for own in each)
        ]
        for calls in in_common or [[next(iter(own.values())) for own in each]]:
            given = [set(m.outputs) for m in calls if m.outputs]
            for name, m in zip(groups, calls, strict=True):
                result[name].append(_with_only(m, set.intersection(*given) if given else set()))
    return result
