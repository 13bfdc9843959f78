"""What a path can be relied on for: everything tested, but for the conditions of its root causes."""

from dataclasses import dataclass

from bnaudit.results.conditions import Conditions
from bnaudit.results.run import RunData
from bnaudit.wording import counted


@dataclass(frozen=True)
class Contract:
    path: str
    unless: dict[str, Conditions]  # by root cause
    strays: int  # failing cases that meet none of them

    @property
    def lead(self) -> str:
        if always := [name for name, conditions in self.unless.items() if not conditions.clauses]:
            return f"No kind of input is known to be safe from {', '.join(always)}."
        strays = f" but {counted(self.strays, 'case')} that no root cause accounts for" * bool(self.strays)
        return f"Sound on everything tested{strays}{', unless:' if self.unless else '.'}"


def contracts(run: RunData) -> list[Contract]:
    """One for each path that was measured. A run whose findings have no root causes gives none."""
    found = []
    for path in run.paths if run.root_causes or not run.findings else ():
        cases = [m for target in run.targets if target.path == path.name for m in run.counted(target)]
        roots = [root for root in run.root_causes if path.name in root.paths]
        strays = sum(m.exceeds() and not any(root.applies_to(m) for root in roots) for m in cases)
        if not all(m.is_declined for m in cases):
            found.append(Contract(path.name, {root.id: root.conditions[path.name] for root in roots}, strays))
    return found
