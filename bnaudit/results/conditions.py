"""What a defect needs in order to show."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import force_setattr

from bnaudit.norms.ops import Op
from bnaudit.results.call_facts import FLAGS, QUANTITIES, facts_of
from bnaudit.results.measurement import Measurement
from bnaudit.system.records import Record
from bnaudit.wording import joined, number

NO_POWER = "is not a power of"
_RELATIONS: dict[str, Callable[[Any, float], Any]] = {
    "=": operator.eq,
    "≥": operator.ge,
    ">": operator.gt,
    "≤": operator.le,
    "<": operator.lt,
    "is a multiple of": lambda value, divisor: value % divisor == 0,
    "is not a multiple of": lambda value, divisor: value % divisor != 0,
    NO_POWER: lambda value, two: (value > 0) & (2.0**62 % (value + (value == 0)) != 0),
}


class Condition(Record, frozen=True):
    fact: str
    relation: str
    value: float

    def __post_init__(self) -> None:
        if self.fact == "power_of_two":  # as version 2 of a run has it
            for name, value in {"fact": "n", "relation": NO_POWER, "value": 2}.items():
                force_setattr(self, name, value)
        is_known = (self.fact in FLAGS or self.fact in QUANTITIES) and self.relation in _RELATIONS
        if not is_known or (not self.is_comparison and self.value < 1):
            raise ValueError(f"{self.fact} {self.relation} {self.value} is not a condition")

    @property
    def is_comparison(self) -> bool:
        return self.relation in ("=", "≥", ">", "≤", "<")

    def holds(self, facts: Mapping[str, Any]) -> Any:
        """Whether it does. Given a NumPy column for each fact, it answers for each row."""
        return _RELATIONS[self.relation](facts[self.fact], self.value)

    def implies(self, other: "Condition") -> bool:
        is_same_side = any({self.relation, other.relation} <= set(side) for side in ("≥>", "≤<"))
        is_tighter = self.fact == other.fact and is_same_side and other.holds({self.fact: self.value})
        return self == other or bool(is_tighter)

    @property
    def predicate(self) -> str:
        """What is said of a quantity."""
        shown = f"{self.value:,.0f}" if self.value % 1 == 0 and self.value < 1e9 else number(self.value)
        return f"{self.relation} {shown}"

    def describe(self, op: Op) -> str:
        if self.fact in FLAGS:
            return FLAGS[self.fact][not self.value].format(unit=op.unit)
        return f"{QUANTITIES[self.fact].format(unit=op.unit)} {self.predicate}"


Clause = tuple[Condition, ...]  # it holds if any of them does
_MODES: dict[Clause, str] = {
    (Condition("training", "=", 1),): "in training",
    (Condition("training", "=", 0),): "in eval mode",
}


def _in_words(clauses: list[Clause], op: Op) -> list[str]:
    """A quantity is named once, with all that must hold of it."""
    words: dict[str | Clause, str] = {}
    for clause in clauses:
        key = clause if clause[1:] else clause[0].fact
        if key in words:
            words[key] += f" and {clause[0].predicate}"
        else:
            start = "either " if clause[1:] and clauses[1:] else ""
            words[key] = start + " or ".join(condition.describe(op) for condition in clause)
    return list(words.values())


class Conditions(Record, frozen=True):
    """All are necessary. Together they need not be enough."""

    clauses: tuple[Clause, ...] = ()
    were_sought: bool = True

    def hold(self, facts: Mapping[str, float]) -> bool:
        return all(any(condition.holds(facts) for condition in clause) for clause in self.clauses)

    def hold_for(self, measurement: Measurement) -> bool:
        return self.hold(facts_of(measurement.recipe, measurement.threads))

    def of_flags(self) -> "Conditions":
        """Without those on sizes and magnitudes."""
        return self.but(clauses=tuple(own for own in self.clauses if all(c.fact in FLAGS for c in own)))

    def _imply(self, clause: Clause) -> bool:
        return any(all(any(c.implies(wanted) for wanted in clause) for c in own) for own in self.clauses)

    def __or__(self, other: "Conditions") -> "Conditions":
        """Those that are necessary by both accounts."""
        clauses = dict.fromkeys((*self.clauses, *other.clauses))
        return Conditions(
            tuple(clause for clause in clauses if self._imply(clause) and other._imply(clause)),
            self.were_sought and other.were_sought,
        )

    def describe(self, op: Op) -> str:
        modes = [words for clause, words in _MODES.items() if clause in self.clauses]
        others = _in_words([clause for clause in self.clauses if clause not in _MODES], op)
        # A comma marks where a clause with "or" or "and" in it ends.
        is_compound = any(" or " in words or " and " in words for words in others)
        listed = ", and ".join(others) if is_compound else joined(others)
        if parts := [*modes, *([f"when {listed}"] if others else [])]:
            return f"only {', '.join(parts)}"
        return (
            "on many kinds of input, with no simple pattern"
            if self.were_sought
            else "under conditions that are not known"
        )
