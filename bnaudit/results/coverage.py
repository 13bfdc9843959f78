"""What a verdict rests on, and what it leaves out. Every front end shows this beside its verdict."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from bnaudit.cases.calls import CALL_KINDS
from bnaudit.cases.recipe import COUNTED_RANGES, LAYOUTS, MODES, PARAMS, RANGES, Recipe
from bnaudit.norms.ops import BATCH_NORM, OPS, Op
from bnaudit.norms.outputs import (
    BACKWARD,
    GRADIENT_OF,
    OUTPUT_NAMES,
    RUNNING_STATISTICS,
    SAVED_STATISTICS,
    in_order,
)
from bnaudit.results.measurement import REFUSED
from bnaudit.results.plan import PathInfo, Plan
from bnaudit.wording import counted, joined

_MOST_SHAPES = 4  # that are spelled out
_MOST_KINDS = 3  # of declined cases, likewise
_RULED_OUT = {
    "modes": "the other mode",
    "ranks": "other ranks",
    "requires": "calls without optional tensors",
    "most_elements": "large tensors",
}
_OUTPUT_GROUPS = {
    "y": ("y",),
    "gradients": BACKWARD,
    "running statistics": RUNNING_STATISTICS,
    "saved statistics": SAVED_STATISTICS,
}


class Attempt(Protocol):
    """One case that a path was given."""

    @property
    def recipe(self) -> Recipe: ...
    @property
    def is_declined(self) -> bool: ...
    @property
    def output_names(self) -> Collection[str]: ...
    @property
    def reason(self) -> str: ...
    @property
    def skipped_follow_up(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Coverage:
    measured: int = 0  # cases, crashes included
    declined: int = 0
    crashed: int = 0  # of a regression gate's cases, which then do not count as measured
    modes: tuple[str, ...] = ()  # `train` and `eval`. This and the next five are of the measured cases
    outputs: tuple[str, ...] = ()
    layouts: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()
    params: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = field(default=(), repr=False)  # of those that the user named
    largest_n: int = 0
    largest_channels: int = 0
    undeclared: int = 0  # declines that neither a declaration nor one value per channel excuses
    reason: str = ""  # the commonest that was given for those
    gaps: tuple[str, ...] = ()  # what the path left out, in words that follow "not tested:"
    narrowed: tuple[str, ...] = ()  # and what the user's options did
    untried: tuple[str, ...] = ()  # and the ways of calling that were not among the cases
    op: str = field(default=BATCH_NORM, repr=False)
    most_terms: int = field(default=0, repr=False)  # in the gradient of one parameter

    @classmethod
    def of(
        cls, attempts: Sequence[Attempt], path: PathInfo, plan: Plan, *, known_crashes: bool = False
    ) -> "Coverage":
        """`known_crashes` is for a verdict that lets an old crash pass, which then is a gap."""
        ran = [attempt for attempt in attempts if not attempt.is_declined]
        crashed = [attempt for attempt in ran if known_crashes and not attempt.output_names]
        ran = [attempt for attempt in ran if not known_crashes or attempt.output_names]
        recipes = [attempt.recipe for attempt in ran]
        refused = [
            a
            for a in attempts
            if a.is_declined
            and path.accepts(a.recipe)
            and not (a.recipe.may_be_refused or a.reason == REFUSED)
        ]
        modes = _among(MODES, (r.mode for r in recipes))
        gaps = (
            *_declines(recipes, [attempt.recipe for attempt in refused]),
            *([f"{counted(len(crashed), 'case')} (it crashes)"] if crashed else []),
            *_missing_outputs([attempt for attempt in ran if attempt.output_names], path),
            *_declared_limits(path, plan),
        )
        return cls(
            measured=len(ran),
            declined=len(attempts) - len(ran) - len(crashed),
            crashed=len(crashed),
            modes=modes,
            outputs=in_order(name for attempt in ran for name in attempt.output_names),
            layouts=_among(LAYOUTS, (r.layout for r in recipes)),
            ranges=_among(RANGES, (r.range for r in recipes)),
            params=_among(PARAMS, (r.params for r in recipes)),
            shapes=_among(plan.shapes, (r.shape for r in recipes)),
            largest_n=max((r.n for r in recipes), default=0),
            largest_channels=max((r.channels for r in recipes), default=0),
            undeclared=len(refused),
            reason=Counter(attempt.reason for attempt in refused).most_common(1)[0][0] if refused else "",
            gaps=gaps,
            narrowed=tuple(_narrowing(plan)),
            untried=tuple(untried_kinds([a.recipe for a in attempts if not a.skipped_follow_up], path, plan)),
            op=plan.op,
            most_terms=max((r.terms for r in recipes), default=0),
        )

    @property
    def shortfall(self) -> str:
        """All that was left out; empty if nothing was."""
        every = "; ".join(filter(None, (*self.gaps, *self.narrowed, joined(self.untried))))
        return every and f"not tested: {every}"

    @property
    def scope(self) -> str:
        """The cases and all that was left out. It completes "sound on ..."."""
        mode = f"{MODES[self.modes[0]]} " if len(self.modes) == 1 and OPS[self.op].has_running else ""
        cases = counted(self.measured, f"{mode}case") if self.measured else "no case"
        return f"{cases}; {self.shortfall}" if self.shortfall else cases

    @property
    def text(self) -> str:
        """The scope, with the layouts and the largest sizes."""
        if not self.measured:
            return self.scope
        layouts = joined([name.replace("_", "-") for name in self.layouts])
        other = f"C = {self.largest_channels:,}"
        other = other if OPS[self.op].spans_batch else f"{self.most_terms:,} terms in a parameter's gradient"
        return f"{self.scope}; {layouts}, up to n = {self.largest_n:,} and {other}"

    def to_json(self) -> dict[str, Any]:
        return {
            "measured": self.measured,
            "declined": self.declined,
            "modes": list(self.modes),
            "outputs": list(self.outputs),
            "text": self.text,
        }


def _among(known: Iterable[Any], seen: Iterable[Any]) -> tuple[Any, ...]:
    present = set(seen)
    return tuple(item for item in known if item in present)


def _applies(kind: str, op: Op) -> bool:
    of_arguments = {"weight_alone": op.centred, "bias_alone": op.centred, "several_axes": not op.has_channels}
    return kind not in of_arguments or (of_arguments[kind] and not op.has_reference)


def untried_kinds(recipes: Sequence[Recipe], path: PathInfo, plan: Plan) -> list[str]:
    """The ways of calling, in words, that none of the cases has and no declaration rules out."""
    known = {*(kind for recipe in recipes for kind in recipe.call_kinds), *path.lacks}
    for needed, kind in {"weight": "bias_alone", "bias": "weight_alone"}.items():
        if needed in path.requires or "parameters" in path.requires:
            known.add(kind)
    if OPS[plan.op].spans_batch and "eval" not in path.modes:
        known.add("smaller_batches")
    if "sequence" in path.lacks or "sequence" not in known:
        known.add("other_shape")
    return [words for kind, words in CALL_KINDS.items() if kind not in known and _applies(kind, OPS[plan.op])]


def _kinds_of(recipe: Recipe) -> Iterator[str]:
    """The kinds of case that it is one of, in words."""
    yield from MODES.values() if recipe.sequence == "after_other_mode" else [MODES[recipe.mode]]
    yield f"{recipe.layout.replace('_', '-')} tensors"
    yield f"tensors of rank {recipe.rank}"
    yield f"{recipe.params} parameters"
    yield f"{recipe.range} inputs"
    yield from (CALL_KINDS[kind] for kind in recipe.call_kinds)
    conditional = {
        "calls without parameters": recipe.weights == "absent",
        "calls without running statistics": recipe.running == "absent",
        "views at a storage offset": recipe.storage.nonzero(),
        "calls that want only some gradients": recipe.frozen,
        "calls on several threads": recipe.threads > 1,
        "calls that want gradients": recipe.wants_gradients,
        f"gradients in {'training' if recipe.training else 'eval'}": recipe.wants_gradients,
        "calls without autograd": recipe.autograd != "enabled",
        **{f"C not a multiple of {block}": recipe.channels % block for block in (32, 16, 8, 4, 2)},
    }
    yield from (kind for kind, holds in conditional.items() if holds)
    yield f"calls with eps = {recipe.eps:g}"
    if recipe.training:
        yield f"training with momentum = {recipe.momentum:g}"


def _declines(measured: Sequence[Recipe], declined: Sequence[Recipe]) -> Iterator[str]:
    """Name the kinds of case that were declined without exception, the largest first, and count the rest."""
    if not declined or not measured:
        if declined:
            yield f"all {counted(len(declined), 'case')} (declined)"
        return
    taken = {kind for recipe in measured for kind in _kinds_of(recipe)}
    sizes: dict[str, Callable[[Recipe], int]] = {
        f"values per {OPS[declined[0].op].unit}": lambda r: r.n,
        "C": lambda r: r.channels,
        "N": lambda r: r.grouping.view[0],
        "element counts": lambda r: r.elements,
    }
    largest = {name: max(map(size, measured)) for name, size in sizes.items()}

    def never_taken(recipe: Recipe) -> list[str]:
        larger = (f"{name} above {most:,}" for name, most in largest.items() if sizes[name](recipe) > most)
        return [*(kind for kind in _kinds_of(recipe) if kind not in taken), *larger]

    left, named = [never_taken(recipe) for recipe in declined], list[str]()
    while len(named) < _MOST_KINDS and (counts := Counter(kind for kinds in left for kind in kinds)):
        named.append(counts.most_common(1)[0][0])
        left = [kinds for kinds in left if named[-1] not in kinds]
    if not named:
        yield f"{len(declined):,} of {len(measured) + len(declined):,} cases (declined)"
    else:
        others = [counted(len(left), "other case")] if left else []
        yield f"{joined([*named, *others])} (declined)"


def _owed(recipe: Recipe, fused: bool) -> set[str]:
    """The outputs that a complete kernel gives for the case."""
    owed = {"y", "x_plus_z"}
    if recipe.autograd == "enabled":
        wanted = {"x", "z", *recipe.parameters}.difference(recipe.frozen)
        owed.update(name for name, tensor in GRADIENT_OF.items() if tensor in wanted)
        if recipe.training and recipe.n > 1:
            owed.update(SAVED_STATISTICS, () if recipe.running == "absent" else RUNNING_STATISTICS)
    return owed.intersection(OPS[recipe.op].outputs(fused))


def _missing_outputs(answered: Sequence[Attempt], path: PathInfo) -> Iterator[str]:
    if path.example:
        yield from [] if path.backward else [f"gradients ({path.example.why_no_gradients})"]
        return
    kinds = Counter(
        (a.recipe.training, frozenset(_owed(a.recipe, path.fused)), frozenset(a.output_names))
        for a in answered
    )
    for group, names in _OUTPUT_GROUPS.items():
        given = {(training, name) for training, owed, had in kinds for name in owed & had if name in names}
        short = {kind: own for kind in kinds if (own := (kind[1] - kind[2]).intersection(names))}
        lacking = frozenset().union(*short.values())
        never = _among(OUTPUT_NAMES, lacking - {name for _, name in given})
        modes = {training for training, _, _ in short} - {training for training, _ in given}
        if not short or (names is SAVED_STATISTICS and not given):  # those are optional, but not by halves
            continue
        if not given:
            why = "it is forward only" if names is BACKWARD and not path.backward else "not returned"
            yield f"{group} ({why})"
        elif modes:
            yield f"{group} in {'training' if True in modes else 'eval'} (not returned)"
        elif never:
            yield f"{joined(never)} (not returned)"
        else:
            cases = counted(sum(kinds[kind] for kind in short), "case")
            yield f"{joined(_among(OUTPUT_NAMES, lacking), 'or')} in {cases} (not returned)"


def _declared_limits(path: PathInfo, plan: Plan) -> Iterator[str]:
    # A built-in path with one layout stands for that layout, and its siblings have the others.
    if (path.is_kernel or len(path.layouts) > 1) and not set(plan.layouts) <= set(path.layouts):
        layouts = joined([name.replace("_", "-") for name in path.layouts])
        yield f"other layouts (it takes only {layouts} tensors)"
    yield from (f"{_RULED_OUT[name]} ({words})" for name, words in path.call_limits.items())
    lacking = (kind for kind, why in path.lacks.items() if why and _applies(kind, OPS[plan.op]))
    yield from (f"{CALL_KINDS[kind]} ({path.lacks[kind]})" for kind in lacking)
    if path.example and not plan.shapes:
        yield from path.example.gaps()
    if path.compiles and not plan.shapes:
        yield "most shapes (it compiles each one)"


def _narrowing(plan: Plan) -> Iterator[str]:
    if ranges := [name for name in COUNTED_RANGES if name not in plan.ranges]:
        yield f"{joined(ranges)} inputs"
    if layouts := [name.replace("_", "-") for name in LAYOUTS if name not in plan.layouts]:
        yield f"{joined(layouts)} tensors"
    if plan.pins_threads:
        yield f"thread counts other than {plan.threads}"
    if len(plan.shapes) > _MOST_SHAPES:
        yield f"shapes other than the {len(plan.shapes)} given"
    elif plan.shapes:
        yield f"shapes other than {joined([str(shape) for shape in plan.shapes])}"


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What the user named, all of which a gate must measure in order to pass."""

    outputs: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()
    layouts: tuple[str, ...] = ()
    params: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    require_all: bool = False  # no case may be declined, but by declaration

    @classmethod
    def of(cls, plan: Plan, dtype: str, outputs: Sequence[str] = (), require_all: bool = False) -> "Demands":
        return cls(
            outputs=tuple(outputs),
            ranges=plan.ranges if "ranges" in plan.named else (),
            layouts=plan.layouts if "layouts" in plan.named else (),
            params=plan.params_for(dtype) if "params" in plan.named else (),
            shapes=plan.shapes,
            require_all=require_all,
        ).in_dtype(dtype)

    def in_dtype(self, dtype: str) -> "Demands":
        """Without the extreme range in fp16, all of whose values are within the wide one."""
        return replace(self, ranges=tuple(r for r in self.ranges if (r, dtype) != ("extreme", "fp16")))

    def shared(self, path: PathInfo, taken: Collection[str] = LAYOUTS) -> "Demands":
        """For a built-in path among others, which need not have the layouts that they have `taken`."""
        if path.is_kernel:
            return self
        return replace(self, layouts=tuple(n for n in self.layouts if n in path.layouts or n not in taken))

    def unmet(self, coverage: Coverage) -> list[str]:
        """One sentence for each demand that the coverage falls short of."""
        missing = [
            *(f"the output {name}" for name in self.outputs if name not in coverage.outputs),
            *(f"the shape {shape}" for shape in self.shapes if shape not in coverage.shapes),
            *(f"the layout {name}" for name in self.layouts if name not in coverage.layouts),
            *(f"the range {name}" for name in self.ranges if name not in coverage.ranges),
            *(f"the params choice {name}" for name in self.params if name not in coverage.params),
        ]
        lines = (
            [f"{joined(missing)} {'was' if len(missing) == 1 else 'were'} named but not measured"]
            if missing
            else []
        )
        if self.require_all and coverage.undeclared:
            lines.append(
                f"every case is required, and it declined {coverage.undeclared:,} ({coverage.reason})"
            )
        if self.require_all and coverage.crashed:
            lines.append(f"every case is required, and it crashes on {coverage.crashed:,}")
        return lines
