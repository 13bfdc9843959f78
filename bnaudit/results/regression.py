"""Whether a case got worse or better: the one rule of the gate, `compare` and the report.

It takes each output alone, where Severity takes the worst, so that a known loss hides no new one.
docs/gate.md states it.
"""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bnaudit.cases.recipe import Recipe
from bnaudit.errors import InputError
from bnaudit.norms.outputs import EVERY, SAVED_STATISTICS, choose_outputs, in_order
from bnaudit.results import LIMIT
from bnaudit.results.case_errors import CRASHED, DECLINED, MEASURED, CaseErrors, CoarseError

WORSE, BETTER, NOT_COMPARABLE = "worse", "better", "not comparable"
DEFAULT_FACTOR = 2.0


@dataclass(frozen=True)
class Change:
    recipe: Recipe
    kind: str
    output: str  # empty where it concerns the whole call
    old: str
    new: str
    detail: str = ""
    growth: float | None = None  # the new ratio over the old; None for a fault, a crash or a refusal
    digest: str = ""
    threads: int = 1
    share: float = 0.0  # the new error, as a share of the output's size
    has_new_nan: bool = False


class _Difference(NamedTuple):
    kind: str
    output: str
    old: str
    new: str
    detail: str = ""
    growth: float | None = None


def bounded(name: str, given: object, least: float) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float) or not least <= given < math.inf:
        raise InputError(f"{name} must be a finite number, {least:g} or more, not {given!r}")
    return float(given)


@dataclass(frozen=True)
class Rule:
    factor: float = DEFAULT_FACTOR
    noise: float = LIMIT  # ratios up to this are all alike: any sound algorithm may give them
    named_outputs: tuple[str, ...] = ()  # each must be measured, and no other is judged
    require_all: bool = False  # no case may be declined, but by declaration

    @classmethod
    def chosen(
        cls, factor: object = None, noise: object = None, outputs: object = None, require_all: object = False
    ) -> "Rule":
        if not isinstance(require_all, bool):
            raise InputError(f"require_all must be true or false, not {require_all!r}")
        return cls(
            DEFAULT_FACTOR if factor is None else bounded("factor", factor, 1),
            LIMIT if noise is None else bounded("noise", noise, 1),
            choose_outputs(outputs),
            require_all,
        )

    @property
    def outputs(self) -> Container[str]:
        return self.named_outputs or EVERY

    def __str__(self) -> str:
        only = f", in {', '.join(self.named_outputs)}" if self.named_outputs else ""
        growth = "at all" if self.factor == 1 else f"more than {self.factor:g} times"
        return (
            "Worse means a new NaN, crash, refusal or other failure, a wrong answer in place of one, "
            f"or a ratio above {self.noise:g} that grew {growth}{only}."
        )

    def compares(self, old: CaseErrors, new: CaseErrors) -> bool:
        """Whether both have a figure that the rule looks at, for the same inputs."""
        return old.digest == new.digest and any(o in self.outputs and o in new.figures for o in old.figures)

    def is_loss(self, entry: CaseErrors) -> bool:
        lossy = any(figure.fault or figure.ratio > self.noise for figure in self._figures(entry))
        return entry.state == CRASHED or bool(entry.fault) or lossy

    def is_wrong(self, entry: CaseErrors) -> bool:
        """Whether a case that was just measured has a fault, or an error of over 1%."""
        return bool(entry.fault) or any(each.fault or each.is_silently_wrong for each in self._figures(entry))

    def worst_ratio(self, entries: Iterable[CaseErrors]) -> float | None:
        return max((figure.ratio for entry in entries for figure in self._figures(entry)), default=None)

    def _figures(self, entry: CaseErrors) -> list[CoarseError]:
        return [figure for name, figure in entry.figures.items() if name in self.outputs]

    def changes(self, old: CaseErrors, new: CaseErrors, threads: int = 1) -> list[Change]:
        digest = old.digest or new.digest
        changes = []
        for difference in self._differences(old, new):
            was, now = (side.figures.get(difference.output, CoarseError()) for side in (old, new))
            changes.append(
                Change(old.recipe, *difference, digest, threads, now.share, now.non_finite > was.non_finite)
            )
        return changes

    def kinds(self, old: CaseErrors, new: CaseErrors) -> set[str]:
        """The ways in which the case changed. One output can be worse while another is better."""
        return {difference.kind for difference in self._differences(old, new)}

    def _differences(self, old: CaseErrors, new: CaseErrors) -> Iterator[_Difference]:
        def whole(kind: str) -> _Difference:
            return _Difference(kind, "", str(old), str(new), new.reason)

        if old.digest and new.digest and old.digest != new.digest:
            yield _Difference(
                NOT_COMPARABLE, "", f"digest {old.digest}", f"digest {new.digest}", "the inputs differ"
            )
            return
        may_refuse = old.recipe.may_be_refused
        if new.state == CRASHED:
            if old.state != CRASHED:
                yield whole(WORSE)
        elif new.state == DECLINED:
            if old.state == MEASURED and not may_refuse:
                yield whole(WORSE)
            elif self.is_loss(old):
                yield whole(BETTER)
        else:
            outputs = list(self._output_differences(old, new))
            if new.fault and new.fault != old.fault:
                yield whole(WORSE)
            elif old.state == MEASURED:
                if old.fault and not new.fault:
                    yield whole(BETTER)
            elif not outputs and (old.state == CRASHED or not may_refuse):
                yield whole(BETTER)
            yield from outputs

    def _output_differences(self, old: CaseErrors, new: CaseErrors) -> Iterator[_Difference]:
        for name in in_order(name for name in (*old.figures, *new.figures) if name in self.outputs):
            before, after = old.figures.get(name), new.figures.get(name)
            if after is None:
                if before and name not in SAVED_STATISTICS and not old.recipe.has_no_variance:
                    yield _Difference(WORSE, name, str(before), "not computed")
            elif before is None:
                # Nothing excuses a loss in what is new, not even a crash before, which at least was heard.
                if after.fault or after.ratio > self.noise:
                    was = "not computed" if old.state == MEASURED else old.state
                    yield _Difference(
                        WORSE, name, was, str(after), after.detail, None if after.fault else after.ratio
                    )
            elif kind := self._direction(before, after):
                growth = None if before.fault or after.fault else after.ratio / before.ratio
                if before.non_finite and before.non_finite == after.non_finite:
                    was, now = (
                        f"{figure} and {CoarseError(figure.ratio, source=figure.source)}"
                        for figure in (before, after)
                    )
                else:
                    was, now = str(before), str(after)
                yield _Difference(kind, name, was, now, after.detail if kind == WORSE else "", growth)

    def _direction(self, old: CoarseError, new: CoarseError) -> str:
        if (new.fault and new.fault != old.fault) or new.non_finite > old.non_finite:
            return WORSE
        # A fault that gives way to a wrong value has only gone silent.
        if old.fault != new.fault or new.non_finite < old.non_finite:
            if not new.is_silently_wrong:
                return BETTER
            return WORSE if self._grew(old.ratio, new.ratio) else ""
        if self._grew(old.ratio, new.ratio):
            return WORSE
        return BETTER if self._grew(new.ratio, old.ratio) else ""

    def _grew(self, before: float, after: float) -> bool:
        return after > self.noise and after > self.factor * before
