"""The declarations that would rule out a kernel's crashes and declines, as its measurements show them."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from bnaudit.cases.recipe import LAYOUTS, MODES, OPTIONAL_TENSORS, PARAMETERS, PARAMS, RANKS, Recipe
from bnaudit.floats.formats import FORMATS
from bnaudit.results.measurement import Measurement
from bnaudit.results.run import RunData
from bnaudit.results.tally import grouped
from bnaudit.wording import counted, joined

Options = tuple[tuple[str, object], ...]  # of bnaudit.kernel
NO_GRADIENT = (
    "the kernel's output has no gradient; if it has no backward pass, declare that with "
    "@bnaudit.kernel(forward_only=True), and if it has a separate one, with backward="
)
Refusal = Callable[[Measurement], bool]
_ENOUGH = 3  # cases, to speak of all of a kind


def spelled(options: Options) -> str:
    text = ", ".join(f"{name}={value!r}" for name, value in options).replace("'", '"')
    return f"@bnaudit.kernel({text})"


def _is_call_failure(m: Measurement) -> bool:
    """Whether it fails as a call that the kernel was not written for does, and not by its arithmetic."""
    return m.verdict == "crashed" or any(error.fault in ("shape", "dtype") for error in m.outputs.values())


# Each option that lists what a kernel takes: its values, that of a case, and the words for such cases.
_CHOICES: dict[str, tuple[Sequence[Hashable], Callable[[Recipe], Hashable], str]] = {
    "dtypes": (tuple(FORMATS), lambda r: r.dtype, "in {}"),
    "params": (
        PARAMS,
        lambda r: r.params if r.dtype != "fp32" else None,
        "with {} parameters and 16-bit data",
    ),
    "modes": (tuple(MODES), lambda r: r.mode, "in {} mode"),
    "ranks": (RANKS, lambda r: r.rank, "of rank {}"),
    "layouts": (LAYOUTS, lambda r: r.layout, "on {} tensors"),
}


def _ruled_out(
    measured: Sequence[Measurement], is_refused: Refusal
) -> Iterator[tuple[str, object, str, list[Measurement]]]:
    """Each option that would rule out refusals alone, with its value, their kind in words, and themselves."""
    for option, (known, value_of, words) in _CHOICES.items():
        groups = grouped(measured, lambda m, value_of=value_of: value_of(m.recipe))  # type: ignore[misc]
        seen = [value for value in known if value in groups]
        bad = [v for v in seen if len(groups[v]) >= _ENOUGH and all(map(is_refused, groups[v]))]
        if bad and (len(bad) < len(seen) or option == "params"):
            kept = [value for value in (known if option == "params" else seen) if value not in bad]
            if kept:
                kind = words.format(joined([str(value) for value in bad], "or"))
                yield (
                    option,
                    kept[0] if len(kept) == 1 else tuple(kept),
                    kind,
                    [m for v in bad for m in groups[v]],
                )
    lacking = {name: [m for m in measured if name in m.recipe.absent] for name in OPTIONAL_TENSORS}
    if needed := [name for name, own in lacking.items() if own and all(map(is_refused, own))]:
        needed = [name for name in needed if name not in PARAMETERS or "parameters" not in needed]
        kind = f"without {joined(needed, 'or').replace('_', ' ')}"
        cases = [m for m in measured if not set(needed).isdisjoint(m.recipe.absent)]
        yield "requires", needed[0] if len(needed) == 1 else tuple(needed), kind, cases


def _ruling_out(
    measured: Sequence[Measurement], is_refused: Refusal
) -> tuple[Options, list[str], Sequence[Measurement]]:
    """The options that rule out whole kinds of refused case, those kinds in words, and the cases left."""
    left, options, kinds = measured, [], []
    while not all(map(is_refused, left)) and (found := list(_ruled_out(left, is_refused))):
        option, value, kind, cases = max(found, key=lambda each: len(each[3]))
        options.append((option, value))
        kinds.append(kind)
        gone = set(map(id, cases))
        left = [m for m in left if id(m) not in gone]
    return tuple(options), kinds, left


def undeclared_limits(run: "RunData") -> Iterator[str]:
    """For each kernel that refuses whole kinds of case and takes others, a sentence with the declaration."""
    by_path = grouped((m for m in run.measurements if not m.is_declined), lambda m: m.path)
    settled = {p for r in run.root_causes if r.if_declared and not r.if_declared.failing for p in r.paths}
    for path in run.paths:
        if not path.is_kernel or path.signature_mismatch or path.name in settled:
            continue
        measured = by_path.get(path.name, [])
        options, kinds, left = _ruling_out(measured, _is_call_failure)
        if options:
            yield (
                f"{path.name} raises, or returns the wrong shape or dtype, on every call "
                f"{joined(kinds, 'or')} ({counted(len(measured) - len(left), 'case')}). "
                f"If it is not meant for those, declare {spelled(options)}."
            )


def declines_backward(tried: Sequence[Measurement]) -> bool:
    """Whether it takes calls without autograd, and in their mode declines every call that wants gradients."""
    taken = [m for m in tried if not m.is_declined]
    mode = any(m.recipe.training for m in taken)
    wanting = [m for m in tried if m.recipe.training == mode and m.recipe.wants_gradients]
    return bool(taken and wanting) and all(m.is_declined for m in wanting)


def declines_most(tried: Sequence[Measurement]) -> bool:
    """A kind of parameters that it never takes is left out, since that alone is half of the cases."""
    taken = {m.target for m in tried if not m.is_declined}
    counted_cases = [m for m in tried if m.target in taken] or tried
    return 2 * sum(m.is_declined for m in counted_cases) > len(counted_cases)


def declaration_for_declines(tried: Sequence[Measurement]) -> Options:
    """What lets a kernel pass that declines its backward pass or most cases. `tried` is of every dtype."""
    options: Options = ()
    if declines_backward(tried):
        options, tried = (("forward_only", True),), [m for m in tried if not m.recipe.wants_gradients]
    if any(map(declines_most, grouped(tried, lambda m: m.recipe.dtype).values())):
        by_kind, _, left = _ruling_out(tried, lambda m: m.is_declined)
        is_exact = by_kind and not any(m.is_declined for m in left)
        options += by_kind if is_exact else (("may_decline", True),)
    return options or (("may_decline", True),)
