"""One defect of one implementation, whichever paths, dtypes and params it shows in."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import field

from bnaudit.norms.ops import BATCH_NORM
from bnaudit.norms.outputs import STAGES
from bnaudit.results.conditions import Conditions
from bnaudit.results.findings import Finding
from bnaudit.results.measurement import Measurement
from bnaudit.system.records import Record
from bnaudit.wording import counted, number, relative

KINDS = {"logic": "logic bug", "precision": "precision trade-off"}
STAGE_NAMES = {
    "call": "the call itself",
    "statistics": "the statistics",
    "normalisation": "the normalisation",
    "running_update": "the running update",
    "backward_sums": "the backward sums",
    "dx": "dx",
}
WORKAROUND_FLAG = "--workaround"  # with it, a script applies its workaround
NONE_FOUND = "none found"
SAME_AS_TORCH = "PyTorch's own kernel fails this case too, in the same way."


class Workaround(Record, frozen=True):
    """A change that the caller can make, and how it did on inputs that fail without it."""

    words: str
    code: str
    tried: int
    fixed: int = field(name="mended")
    error_before: float | None  # relative, on the script's input; None for NaN or a fault
    error: float
    slowdown: float | None  # its time over that of the call without it, on the largest input tried
    otherwise: str = ""  # a costlier change that fixes them all, where this one does not

    def __str__(self) -> str:
        inputs = counted(self.tried, "failing input")
        share = f"{self.fixed} of {inputs}" if self.fixed < self.tried else f"the {inputs} tried"
        before = "a fault" if self.error_before is None else relative(self.error_before)
        time = f", in {number(float(f'{self.slowdown:.2g}'))} times the time" if self.slowdown else ""
        rest = self.otherwise and f" For the rest: {self.otherwise[0].lower()}{self.otherwise[1:]}."
        error = f"the error goes from {before} to {relative(self.error)}"
        return f"{self.words}. It fixes {share}; {error}{time}.{rest}"


class RootCause(Record, frozen=True):
    id: str  # R1 is the most harmful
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
    inherited_by: tuple[str, ...] = ()  # the paths that have it from a kernel that they call
    same_as_torch: bool = False
    op: str = BATCH_NORM

    def __post_init__(self) -> None:
        if self.stage not in STAGES or not self.conditions:
            raise ValueError(f"root cause {self.id} needs a path, and a stage of {', '.join(STAGES)}")

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.conditions)

    @property
    def when(self) -> str:
        return str(next(iter(self.conditions.values())))

    @property
    def workaround(self) -> str | None:
        return str(self.tested_workaround) if self.tested_workaround else None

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
