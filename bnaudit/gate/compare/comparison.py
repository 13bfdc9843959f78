"""What came of comparing one path, in one dtype, with its past."""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec

from bnaudit.cases.recipe import ORDINARY_RANGES
from bnaudit.conclusion.defects import Defect, of_root_cause
from bnaudit.results import Measurement, RunData
from bnaudit.results.case_errors import MEASURED, CaseErrors
from bnaudit.results.coverage import Coverage, Demands
from bnaudit.results.regression import BETTER, NOT_COMPARABLE, WORSE, Change, Rule
from bnaudit.results.replaying import replay_command
from bnaudit.results.tally import grouped
from bnaudit.wording import counted, relative

SAME, SKIPPED, UPDATED, FAILED = "same", "skipped", "updated", "failed"
PATH, KERNEL_FILE = "path", "kernel file digest"  # the keys of `environment` that are about the kernel itself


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
    defects: tuple[Defect, ...] = ()  # that show in the worse cases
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
        """The outcome in one line, with what was not tested."""
        return "; ".join(filter(None, (self.result, self.coverage.shortfall)))

    @property
    def result(self) -> str:
        kinds = (kind for kind in (WORSE, BETTER, NOT_COMPARABLE) if self.cases(kind))
        parts = [f"{len(self.cases(kind)):,} {kind}" for kind in kinds]
        if self.written:
            parts.insert(0, f"{counted(self.written, 'case')} written to {self.baseline}")
            if self.coverage.undeclared or self.coverage.crashed:
                parts.insert(1, f"{self.coverage.measured:,} of them measured")
        elif self.compared:
            parts.insert(0, f"{counted(self.compared, 'case')} compared")
        if self.known_losses:
            parts.append(f"{self.known_losses:,} inaccurate {'already' if self.written else 'as before'}")
        clauses = ", ".join(parts), self.harm, self.wrongness, self.problem, self.skipped
        return "; ".join(filter(None, clauses))

    @property
    def harm(self) -> str:
        """How bad the worse cases are. Empty if they have no figure."""
        worse = self.cases(WORSE)
        nans = sum(any(change.has_new_nan for change in changes) for changes in worse)
        share, output = max(((c.share, c.output) for changes in worse for c in changes), default=(0.0, ""))
        words = [f"new NaN or inf in {counted(nans, 'case')}"] if nans else []
        return ", and ".join([*words, *([f"{output} is off by {relative(share)} at worst"] if share else [])])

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

    def worse_parts(self, measurements: Iterable[Measurement]) -> list[Measurement]:
        """Those that got worse, each with only the outputs that did."""
        worse = {(case[0].recipe, case[0].threads): [c.output for c in case] for case in self.cases(WORSE)}
        pairs = ((m, worse[m.recipe, m.threads]) for m in measurements if (m.recipe, m.threads) in worse)
        return [
            m.but(outputs={name: m.outputs[name] for name in own if name in m.outputs}) for m, own in pairs
        ]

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
        plain = asdict(replace(self, changes=(), defects=()))
        return {**plain, "changes": changes, "defects": msgspec.to_builtins(self.defects)}


def _example(entry: CaseErrors, rule: Rule) -> str:
    figures = ((name, figure) for name, figure in entry.figures.items() if name in rule.outputs)
    shown = (
        f"{name}{each.detail or f': {each}'}"
        for name, each in figures
        if each.fault or each.is_silently_wrong
    )
    return f"{next(shown, entry)}, for {entry.recipe.describe()}"


def _size(change: Change) -> float:
    """How far the ratio moved, either way, to the nearest power of two: among equals, small cases lead."""
    return abs(round(math.log2(change.growth))) if change.growth else 0


def defects_behind(run: RunData, worse: Sequence[Measurement]) -> tuple[Defect, ...]:
    """Those of a run's defects that show in these cases of one path and dtype, as they do there."""
    targets = {m.target for m in worse}
    own = {finding.id: finding for finding in run.findings if finding.target in targets}
    roots = (root.within(own) for root in run.root_causes if any(map(root.shows_in, worse)))
    return tuple(of_root_cause(run, root).but(occurrences=()) for root in roots if root)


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
