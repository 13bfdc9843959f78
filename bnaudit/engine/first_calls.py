"""A few calls of a user's kernel on the plainest inputs, to learn whether it is declared as it is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from bnaudit.cases.recipe import LAYOUTS, Recipe, Strides
from bnaudit.executor import Call, Executor, Job, Observation
from bnaudit.inputs import huge_cases
from bnaudit.inputs.grid import GridPoint, plain_shape
from bnaudit.norms.ops import OPS
from bnaudit.results import Measurement, PathInfo, Plan
from bnaudit.results.declarations import NO_GRADIENT, Options, spelled
from bnaudit.wording import joined

_RANKS_BY_PREFERENCE = (4, 3, 5, 2)
_LAST_AXIS: Options = (("channel_axis", -1),)
_AXIS_1: Options = (("channel_axis", 1),)
_SAFE_ON_ANY_AXIS = (3, 4, 4, 4, 4)  # a compiled kernel that takes another axis for C stays in bounds


@dataclass(frozen=True)
class FirstCalls:
    path: PathInfo  # with its `usual_rank`, and any `mismatch`
    failures: tuple[
        Measurement, ...
    ] = ()  # all of a mismatch's; and any crash, which need not be risked again
    refusals: tuple[Measurement, ...] = ()  # at rank 4, which coverage must show though it gets no more
    advice: str = ""  # a sentence on the declaration under which a failure vanishes


def _plainness(recipe: Recipe) -> tuple[object, ...]:
    """PLAIN_SHAPE has no two sizes alike, so a mistaken axis cannot pass by luck."""
    is_odd = bool(recipe.absent or recipe.call_axes or recipe.n == 1)
    return (
        is_odd,
        LAYOUTS.index(recipe.layout),
        recipe.shape != plain_shape(recipe.op),
        len(recipe.shape) != OPS[recipe.op].usual_rank,
    )


def _plainest(path: PathInfo, plan: Plan, points: Sequence[GridPoint]) -> list[tuple[str, Recipe]]:
    """One of the grid's own cases, with its series, for each dtype, params and mode."""
    best: dict[object, tuple[str, Recipe]] = {}
    for point in points:
        for recipe in point.recipes if point.series != huge_cases.SERIES else ():
            key = recipe.dtype, recipe.params, recipe.training
            is_plainer = key not in best or _plainness(recipe) < _plainness(best[key][1])
            if is_plainer and path.accepts(path.in_its_rank(recipe, plan)):
                best[key] = point.series, recipe
    return [(series, path.in_its_rank(recipe, plan)) for series, recipe in best.values()]


def _subsets(options: Options) -> Iterator[Options]:
    return (chosen for count in range(1, len(options) + 1) for chosen in combinations(options, count))


def _has_no_usable_y(m: Measurement) -> bool:
    return m.verdict == "crashed" or ("y" in m.outputs and m.outputs["y"].verdict == "wrong")


class _Caller:
    def __init__(self, executor: Executor, path: PathInfo, plan: Plan) -> None:
        self._executor, self._path, self._plan = executor, path, plan
        op = OPS[plan.op]
        self.other_axis = _LAST_AXIS if op.has_channels else _AXIS_1
        self._ways_of_calling: Options = ()
        if not op.has_reference:
            self._ways_of_calling = ("arrays", "numpy"), *self.other_axis, (op.fusion, True)

    def observe(self, cases: Sequence[tuple[str, Recipe]]) -> list[Observation]:
        seen: list[Observation] = []
        for series, recipe in cases:
            seen += self._executor.observe(
                Job((Call(self._path.name, recipe),), self._plan.threads, series=series)
            )
            if not seen or seen[-1].measurement.fatal:
                break
        return seen

    def under(self, options: Options, failures: Sequence[Measurement]) -> list[Measurement]:
        """The same cases under another declaration. Empty if any cannot be measured."""
        recipes = [m.recipe for m in failures]
        if _AXIS_1[0] in options:  # as an image, which is all that such layers take
            recipes = [r.but(shape=_SAFE_ON_ANY_AXIS[:4]) for r in recipes]
        elif _LAST_AXIS[0] in options:
            last = Strides.uniform("channels_last")
            recipes = [r.but(shape=_SAFE_ON_ANY_AXIS[: len(r.shape)], strides=last) for r in recipes]
        calls = tuple(Call(self._path.name, recipe) for recipe in recipes)
        job = Job(calls, self._plan.threads, "diagnosis", twice=False, declared=options)
        measured = self._executor.measure(job)
        return measured if len(measured) == len(calls) and all(m.outputs for m in measured) else []

    def fixing_crashes(self, crashes: Sequence[Measurement]) -> Options:
        """The first declaration under which y is right; or else, the first under which there is one."""
        running: list[Options] = []
        for options in _subsets(self._ways_of_calling):
            if measured := self.under(options, crashes):
                if not any(map(_has_no_usable_y, measured)):
                    return options
                # Only a right y shows the axis, since any will run on that shape.
                running.append(tuple(option for option in options if option not in self.other_axis))
        return next(iter(running), ())

    def is_right_on_other_axis(self, failures: Sequence[Measurement]) -> bool:
        measured = self.under(self.other_axis, failures)
        return bool(measured) and not any(m.exceeds(outputs=["y"]) for m in measured)


def _mismatch(caller: _Caller, seen: Sequence[Observation]) -> str:
    """Why the kernel cannot be called as declared, if that is so in every dtype and params."""
    unusable = [o for o in seen if _has_no_usable_y(o.measurement)]
    if not unusable or {o.measurement.target for o in unusable} != {o.measurement.target for o in seen}:
        return ""
    crashes = [o.measurement for o in unusable if o.measurement.verdict == "crashed"]
    crashes = [m for m in crashes if m.target == crashes[0].target]
    is_free_to_try = crashes and not any(m.fatal for m in crashes)
    if not (options := caller.fixing_crashes(crashes) if is_free_to_try else ()):
        # A backward pass that is missing in one mode alone is there, and has a fault.
        is_in_one_mode = len(unusable) < len(seen) and unusable[0].signature_mismatch == NO_GRADIENT
        return "" if is_in_one_mode else unusable[0].signature_mismatch
    rest = ", with backward= if it has gradients" if "arrays" in dict(options) else ""
    return f"it fails as declared, and runs with {spelled(options)}; declare that{rest}"


def first_calls(executor: Executor, path: PathInfo, plan: Plan, points: Sequence[GridPoint]) -> FirstCalls:
    if not path.is_kernel:
        return FirstCalls(path)
    caller, seen = _Caller(executor, path, plan), list[Observation]()
    usual = OPS[plan.op].usual_rank
    ranks = [rank for rank in dict.fromkeys((usual, *_RANKS_BY_PREFERENCE)) if rank in path.ranks]
    advice, refusals = "", tuple[Measurement, ...]()
    for rank in ranks:
        seen = caller.observe(_plainest(path.but(usual_rank=rank), plan, points))
        if not seen or not all(o.measurement.is_declined for o in seen) or plan.shapes or plan.like:
            break
        refusals = refusals or tuple(o.measurement for o in seen)
        if (
            rank == usual
            and OPS[plan.op].has_channels
            and (moved := caller.under(_LAST_AXIS, [seen[0].measurement]))
            and not moved[0].exceeds()
        ):
            advice = f"{path.name} declines rank 4, and takes it with {spelled(_LAST_AXIS)}."
    else:
        rank = ranks[0]
    path, seen = path.but(usual_rank=rank), [o for o in seen if not o.measurement.is_declined]
    failures = [o.measurement for o in seen if o.measurement.exceeds()]
    if mismatch := _mismatch(caller, seen):
        return FirstCalls(path.but(signature_mismatch=mismatch), tuple(failures))
    crashes = tuple(m for m in failures if m.verdict == "crashed")
    if changed := [name for name in ("x", "z", "dy") if any(name in o.changed for o in seen)]:
        declaration = spelled((("overwrites", ",".join(changed)),))
        advice = f"{path.name}: the call changed {joined(changed)}. If that is meant, declare {declaration}."
    wrong = [m for m in failures if m.outputs and _has_no_usable_y(m)]
    if wrong and caller.is_right_on_other_axis([m for m in wrong if m.target == wrong[0].target]):
        advice = f"{path.name}: y is right with {spelled(caller.other_axis)}. Declare that, if it is meant."
    return FirstCalls(path, crashes, refusals, advice)
