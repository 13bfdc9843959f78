"""The declarations that would rule out a kernel's crashes, as its measurements show them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from bnaudit.formats import FORMATS
from bnaudit.recipe import LAYOUTS, MODES, OPTIONAL_TENSORS, PARAMS, RANKS, Recipe
from bnaudit.results.measurement import Measurement
from bnaudit.results.summary import grouped
from bnaudit.wording import counted, joined

if TYPE_CHECKING:
    from bnaudit.results.run import RunData

Options = tuple[tuple[str, object], ...]  # of bnaudit.kernel
_ENOUGH = 3  # cases, to speak of all of a kind


def spelled(options: Options) -> str:
    text = ", ".join(f"{name}={value!r}" for name, value in options).replace("'", '"')
    return f"@bnaudit.kernel({text})"


def _is_refused(m: Measurement) -> bool:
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
    "ranks": (RANKS, lambda r: len(r.shape), "of rank {}"),
    "layouts": (LAYOUTS, lambda r: r.layout, "on {} tensors"),
}


def _ruled_out(measured: Sequence[Measurement]) -> Iterator[tuple[str, object, str, list[Measurement]]]:
    """Each option that would rule out failures alone, with its value, their kind in words, and themselves."""
    for option, (known, value_of, words) in _CHOICES.items():
        groups = grouped(measured, lambda m, value_of=value_of: value_of(m.recipe))  # type: ignore[misc]
        seen = [value for value in known if value in groups]
        bad = [v for v in seen if len(groups[v]) >= _ENOUGH and all(map(_is_refused, groups[v]))]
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
    if needed := [name for name, own in lacking.items() if own and all(map(_is_refused, own))]:
        kind = f"without {joined(needed, 'or').replace('_', ' ')}"
        cases = [m for m in measured if not set(needed).isdisjoint(m.recipe.absent)]
        yield "requires", needed[0] if len(needed) == 1 else tuple(needed), kind, cases


def undeclared_limits(run: "RunData") -> Iterator[str]:
    """For each kernel that refuses whole kinds of case and takes others, a sentence with the declaration."""
    by_path = grouped((m for m in run.measurements if not m.is_declined), lambda m: m.path)
    for path in (path for path in run.paths if path.is_kernel and not path.misfit):
        left, options, kinds = by_path.get(path.name, []), [], []
        total = len(left)
        while not all(map(_is_refused, left)) and (found := list(_ruled_out(left))):
            option, value, kind, cases = max(found, key=lambda each: len(each[3]))
            options.append((option, value))
            kinds.append(kind)
            gone = set(map(id, cases))
            left = [m for m in left if id(m) not in gone]
        if options:
            yield (
                f"{path.name} raises, or returns the wrong shape or dtype, on every call "
                f"{joined(kinds, 'or')} ({counted(total - len(left), 'case')}). "
                f"If it is not meant for those, declare {spelled(tuple(options))}."
            )
