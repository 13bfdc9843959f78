"""Equal terms. Whatever ranks paths, or sets them side by side, first takes the work that they share."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from bnaudit.recipe import LAYOUTS
from bnaudit.results import Measurement, worst_verdict

Name = TypeVar("Name")


def same_work(m: Measurement) -> Hashable:
    """The call, but for the layout and the kind of parameters, which are what a user may choose."""
    recipe = m.recipe
    # A tuple, since making a changed Recipe checks every field again.
    return m.threads, *{**vars(recipe), "params": None, "strides": recipe.strides.sharing}.values()


def _by_work(measurements: Iterable[Measurement]) -> dict[Hashable, Measurement]:
    """Where a path ran a case in several layouts, the plainest stands for it."""
    ran = (m for m in measurements if not m.is_declined)
    return {same_work(m): m for m in sorted(ran, key=lambda m: -LAYOUTS.index(m.recipe.layout))}


def _with_only(m: Measurement, outputs: set[str]) -> Measurement:
    if m.outputs.keys() <= outputs:
        return m
    kept = {name: error for name, error in m.outputs.items() if name in outputs}
    return replace(
        m, outputs=kept, verdict=m.verdict if m.fault else worst_verdict(e.verdict for e in kept.values())
    )


def shared(groups: Mapping[Name, Sequence[Measurement]]) -> dict[Name, list[Measurement]]:
    """Each group on the cases that all ran, in one order, and with only the outputs that all gave."""
    cases = {name: _by_work(group) for name, group in groups.items()}
    result: dict[Name, list[Measurement]] = {name: [] for name in groups}
    for key in next(iter(cases.values()), ()):
        if all(key in own for own in cases.values()):
            given = [set(own[key].outputs) for own in cases.values() if own[key].outputs]
            outputs = set.intersection(*given) if given else set()
            for name, own in cases.items():
                result[name].append(_with_only(own[key], outputs))
    return result
