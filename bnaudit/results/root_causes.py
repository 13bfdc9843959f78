"""One defect of one implementation, whichever paths, dtypes and params it shows in."""

import textwrap
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import field

from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.norms.outputs import STAGES
from bnaudit.results.conditions import Conditions
from bnaudit.results.findings import Finding
from bnaudit.results.measurement import Measurement
from bnaudit.system.records import Record

WORKAROUND_FLAG = "--workaround"  # with it, a script applies its workaround


class Workaround(Record, frozen=True):
    """A change that the caller can make, and how it did on inputs that fail without it."""

    words: str
    code: str
    tried: int
    fixed: int = field(name="mended")
    error_before: float | None  # relative, on the script's input; None for NaN or a fault
    error: float
    # Version 2 of a run has a timing, and for a change that fixed only some inputs, another that fixed all.
    slowdown: float | None = None
    otherwise: str = ""

    @property
    def advice(self) -> str:
        """What removed the failure on every input tried, if anything did."""
        return self.words if self.fixed == self.tried else self.otherwise

    def is_in(self, script: str) -> bool:
        """A finding that came from another shard or path may have another workaround, or none."""
        return WORKAROUND_FLAG in script and textwrap.indent(self.code, "    ") in script


class IfDeclared(Record, frozen=True):
    """The run's cases again, with a kernel's conventions declared."""

    declaration: str
    failing: int
    cases: int


class RootCause(Record, frozen=True):
    id: str  # bugs come first, and then the most harmful
    kind: Literal["logic", "precision"]
    cause: str
    stage: str  # a key of STAGES: the first that goes wrong
    title: str
    evidence: str
    remedy: str  # for the kernel's author
    conditions: dict[str, Conditions]  # by path. The first is the one that `when` gives
    identity: tuple[str, ...]  # equal in two shards that found the same defect
    findings: tuple[str, ...] = ()  # ids. The first holds the example
    repro: str = ""  # that finding's script
    tested_workaround: Workaround | None = None
    inherited_by: tuple[str, ...] = ()  # the paths that are known to call the kernel that has it
    same_as_torch: bool = False  # PyTorch's own kernel gives the same wrong answers
    op: str = BATCH_NORM
    if_declared: IfDeclared | None = None  # where a convention explains it

    def __post_init__(self) -> None:
        if self.stage not in STAGES or not self.conditions:
            raise ValueError(f"root cause {self.id} needs a path, and a stage of {', '.join(STAGES)}")

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.conditions)

    @property
    def is_specific(self) -> bool:
        """Any defect can make a later step overflow, or be off in a way that no experiment knows."""
        return self.cause not in ("unknown", "range_overflow")

    @property
    def when(self) -> str:
        return next(iter(self.conditions.values())).describe(OPS[self.op])

    @property
    def workaround(self) -> str | None:
        return (self.tested_workaround and self.tested_workaround.advice) or None

    @property
    def bug_report(self) -> str:
        """The Markdown file, relative to the run's folder."""
        return f"repro/{self.id}_{self.cause}.md"

    def applies_to(self, measurement: Measurement) -> bool:
        """Whether a case of any run meets the conditions. It looks only at the case's path and input."""
        return (
            measurement.recipe.op == self.op
            and measurement.path in self.conditions
            and self.conditions[measurement.path].hold_for(measurement)
        )

    def shows_in(self, measurement: Measurement) -> bool:
        """Whether a case meets the conditions, and fails in an output that this defect can reach."""
        return measurement.exceeds(outputs=STAGES[self.stage]) and self.applies_to(measurement)

    def within(self, findings: Mapping[str, Finding]) -> "RootCause | None":
        """What is left of it in a part of its run, which has these findings by id."""
        own = [findings[name] for name in self.findings if name in findings]
        if not own:
            return None
        conditions = {finding.path: self.conditions[finding.path] for finding in own}
        return self.but(
            conditions=conditions,
            findings=tuple(finding.id for finding in own),
            evidence=self.evidence if own[0].id == self.findings[0] else own[0].evidence,
            repro=own[0].repro,
            inherited_by=tuple(path for path in self.inherited_by if path in conditions),
        )

    def summary(self) -> dict[str, Any]:
        """The entry in `--json`."""
        names = "id kind cause stage title when evidence remedy workaround repro bug_report same_as_torch"
        return {
            **{name: getattr(self, name) for name in names.split()},
            **{name: list(getattr(self, name)) for name in ("findings", "paths", "inherited_by")},
        }
