"""An experiment, and the proof that it gives when its prediction comes true."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

from bnaudit.diagnose.causes import CAUSES, Kind
from bnaudit.diagnose.formulas.variant import Variant
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import Symptom
from bnaudit.results.conditions import Clause
from bnaudit.results.declarations import Options


@dataclass(frozen=True)
class Proof:
    cause: str  # a key of CAUSES
    evidence: str
    mechanism: str = ""  # tells apart two defects under one cause
    stage: str = ""  # where the proof itself shows it
    title: str = ""  # this and the next two are by default the cause's
    remedy: str = ""
    kind: Kind | None = None
    scope: tuple[Clause, ...] = ()  # conditions by which the mechanism is defined
    formula: Variant | None = None  # that reproduces the defect
    convention: Options = ()  # of bnaudit.kernel, under which it is no defect
    pattern: str = ""  # what is off, where no one example can show it
    takes_any_form: bool = False  # so it may be behind a crash or another fault, as well as an error
    is_overflow: bool = False  # so no slight error can be its doing
    largest_error: float = 0.0  # relative, where the experiment measured that
    output: str = ""  # of an unexplained error: the one that it was first seen in,
    ruled_out: tuple[str, ...] = ()  # and the experiments whose predictions failed

    @property
    def key(self) -> tuple[str, str]:
        return self.cause, self.mechanism


class Refutation(Enum):
    REFUTED = "refuted"


REFUTED = Refutation.REFUTED
Outcome = Proof | Refutation | None  # None where the experiment could not tell


def always(lab: Lab, symptom: Symptom) -> bool:
    return True


def never(lab: Lab, symptom: Symptom) -> bool:
    return False


@dataclass(frozen=True, kw_only=True)
class Experiment:
    name: str  # what it looks for. It completes "Ruled out: ..."
    applies: Callable[[Lab, Symptom], bool] = always
    run: Callable[[Lab, Symptom], Outcome]
    # Whether a defect that it has proved is behind another symptom. By default it is run again.
    confirm: Callable[[Lab, Symptom, Proof], Proof | None] | None = None
    # Whether it goes ahead of its place in the list, since another could take this symptom for its own.
    goes_first: Callable[[Lab, Symptom], bool] = never

    def outcome(self, lab: Lab, symptom: Symptom) -> Outcome:
        found = self.run(lab, symptom) if self.applies(lab, symptom) else None
        return _completed(found, lab) if isinstance(found, Proof) else found

    def again(self, lab: Lab, symptom: Symptom, known: Proof) -> Proof | None:
        if self.confirm:
            confirmed = self.confirm(lab, symptom, known)
            return confirmed and _completed(confirmed, lab)
        found = self.outcome(lab, symptom)
        return found if isinstance(found, Proof) and found.key == known.key else None


def _completed(proof: Proof, lab: Lab) -> Proof:
    cause = CAUSES[proof.cause]
    title, remedy = cause.worded(lab.op, proof.stage)
    return replace(
        proof, title=proof.title or title, remedy=proof.remedy or remedy, kind=proof.kind or cause.kind
    )
