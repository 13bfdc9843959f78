"""What came of comparing one path, in one dtype, with its past."""

import json
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from bnaudit.cases.recipe import ORDINARY_RANGES, Recipe
from bnaudit.results import PathInfo
from bnaudit.results.case_errors import MEASURED, CaseErrors
from bnaudit.results.coverage import Coverage, Demands
from bnaudit.results.regression import BETTER, NOT_COMPARABLE, WORSE, Change, Rule
from bnaudit.results.tally import grouped
from bnaudit.wording import counted

SAME, SKIPPED, UPDATED, FAILED = "same", "skipped", "updated", "failed"


@dataclass(frozen=True)
class Comparison:
    path: str
    dtype: str
    where: str = ""  # the test, if any
    rule: str = ""  # in words
    compared: int = 0  # cases with figures on both sides
    coverage: Coverage = field(default_factory=Coverage)  # of the new side
    known_losses: int = 0  # cases that lose accuracy, and are no worse
    ordinary: int = 0  # cases of the new side that were measured on ordinary values
    wrong: int = 0  # of those
    wrong_example: str = ""
    old_ratio: float | None = None  # the worst
    new_ratio: float | None = None
    changes: tuple[Change, ...] = ()
    environment: dict[str, list[str]] = field(default_factory=dict)  # old and new, for what differs
    problem: str = ""  # why it fails, whatever the changes
    skipped: str = ""  # why there was nothing to do
    notes: tuple[str, ...] = ()
    baseline: str = ""
    written: int = 0  # cases in the baseline that an update wrote
    selector: str = ""  # the arguments that name the path to `bnaudit replay`; empty for a closure
    rerun: str = ""  # the pytest command that runs this gate alone

    @cached_property
    def _by_kind(self) -> dict[str, list[list[Change]]]:
        ranked = sorted(self.changes, key=lambda c: (c.growth is not None, -_size(c), c.recipe.elements))
        return {
            kind: list(grouped(changes, lambda c: (c.recipe, c.threads)).values())
            for kind, changes in grouped(ranked, lambda c: c.kind).items()
        }

    def cases(self, kind: str) -> list[list[Change]]:
        """The changes of one kind, case by case: faults first, and then the largest."""
        return self._by_kind.get(kind, [])

    @property
    def counts(self) -> dict[str, int]:
        """The number of cases of each kind, under the names that JSON and JUnit XML have."""
        kinds = {"worse": WORSE, "better": BETTER, "not_comparable": NOT_COMPARABLE}
        return {key: len(self.cases(kind)) for key, kind in kinds.items()}

    @property
    def status(self) -> str:
        if self.written:
            return UPDATED
        for kind in (WORSE, NOT_COMPARABLE):
            if self.cases(kind):
                return kind
        if self.problem:
            return FAILED
        return SKIPPED if self.skipped else BETTER if self.cases(BETTER) else SAME

    @property
    def fails(self) -> bool:
        return self.status in (WORSE, NOT_COMPARABLE, FAILED)

    @property
    def title(self) -> str:
        return f"{self.path} {self.dtype}".strip()

    @property
    def tally(self) -> str:
        """The outcome in one line."""
        kinds = (kind for kind in (WORSE, BETTER, NOT_COMPARABLE) if self.cases(kind))
        parts = [f"{len(self.cases(kind)):,} {kind}" for kind in kinds]
        if self.written:
            parts.insert(0, f"{counted(self.written, 'case')} written to {self.baseline}")
            if self.coverage.undeclared or self.coverage.crashed:
                parts.insert(1, f"{self.coverage.measured:,} of them measured")
        elif self.compared:
            parts.insert(0, f"{counted(self.compared, 'case')} compared")
        if self.known_losses:
            parts.append(f"{self.known_losses:,} with a known loss")
        clauses = ", ".join(parts), self.wrongness, self.coverage.shortfall, self.problem, self.skipped
        return "; ".join(filter(None, clauses))

    @property
    def wrongness(self) -> str:
        """A gate passes a kernel that is no worse, so this is said beside any result. Empty if it is not."""
        if not self.wrong:
            return ""
        return f"it is wrong on ordinary inputs, in {self.wrong:,} of {counted(self.ordinary, 'case')}"

    def with_new_side(self, entries: Sequence[CaseErrors], rule: Rule) -> "Comparison":
        ordinary = [e for e in entries if e.recipe.range in ORDINARY_RANGES and e.state == MEASURED]
        wrong = sorted(filter(rule.is_wrong, ordinary), key=lambda entry: entry.recipe.elements)
        return replace(
            self,
            new_ratio=rule.worst_ratio(entries),
            ordinary=len(ordinary),
            wrong=len(wrong),
            wrong_example=_example(wrong[0], rule) if wrong else "",
        )

    def held_to(self, demands: Demands) -> "Comparison":
        """The comparison, which fails if it falls short of the demands."""
        unmet = [] if self.skipped else demands.unmet(self.coverage)
        return replace(self, problem="; ".join(filter(None, (self.problem, *unmet))))

    def replay(self, change: Change) -> str:
        if not self.selector:
            return self.replay_in_pytest(change)
        return replay_command(self.selector, change.recipe, change.threads)

    def replay_in_pytest(self, change: Change) -> str:
        return (
            f"{self.rerun} --bnaudit-case={shlex.quote(change.digest)}"
            if self.rerun and change.digest
            else self.rerun
        )

    def to_json(self) -> dict[str, Any]:
        changes = [{**vars(change), "recipe": change.recipe.to_json()} for change in self.changes]
        return {**asdict(replace(self, changes=())), "changes": changes}


def _example(entry: CaseErrors, rule: Rule) -> str:
    figures = ((name, entry.figures[name]) for name in rule.outputs if name in entry.figures)
    shown = (
        f"{name}{each.detail or f': {each}'}"
        for name, each in figures
        if each.fault or each.is_silently_wrong
    )
    return f"{next(shown, entry)}, for {entry.recipe.describe()}"


def _size(change: Change) -> float:
    """How far the ratio moved, either way, to the nearest power of two: among equals, small cases lead."""
    return abs(round(math.log2(change.growth))) if change.growth else 0


def selector_for(path: PathInfo) -> str:
    """The arguments that name the path to `bnaudit replay`; empty for a closure."""
    if not path.is_kernel:
        return f"--path {shlex.quote(path.name)}"
    return f"--kernel {shlex.quote(path.source)}" if path.source else ""


def replay_command(selector: str, recipe: Recipe, threads: int) -> str:
    case = shlex.quote(json.dumps(recipe.to_json(), separators=(",", ":")))
    return f"bnaudit replay --case {case} {selector}{f' --threads {threads}' if threads != 1 else ''}"


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, list[str]]:
    pairs = {key: [old.get(key, "none"), new.get(key, "none")] for key in sorted({*old, *new})}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def merged(environments: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Several machines' environments as one."""
    facts: dict[str, set[str]] = {}
    for environment in environments:
        for key, value in environment.items():
            facts.setdefault(key, set()).add(value)
    return {key: " / ".join(sorted(values)) for key, values in facts.items()}


def paired(pairs: Sequence[tuple[CaseErrors, CaseErrors, int]], rule: Rule, blank: Comparison) -> Comparison:
    """Fill in `blank` from each case's old entry, new entry and thread count."""
    changes = [rule.changes(*pair) for pair in pairs]
    unharmed = (
        new for (_, new, _), found in zip(pairs, changes, strict=True) if all(c.kind == BETTER for c in found)
    )
    return replace(
        blank.with_new_side([new for _, new, _ in pairs], rule),
        rule=str(rule),
        compared=sum(rule.compares(old, new) for old, new, _ in pairs),
        known_losses=sum(rule.is_loss(entry) for entry in unharmed),
        old_ratio=rule.worst_ratio(old for old, _, _ in pairs),
        changes=(*blank.changes, *(change for found in changes for change in found)),
    )
