"""Sweeping the catalogue, and counting what the sweep and the usual checks made of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from bnaudit.engine import sweeping
from bnaudit.engine.request import SweepRequest
from bnaudit.errors import InputError, unknown
from bnaudit.inputs.grid import grid
from bnaudit.results import RunData, worst_verdict
from bnaudit.results.plan import KERNEL_PREFIX
from bnaudit.selftest import catalogue, usual_checks
from bnaudit.selftest.two_pass import TwoPass
from bnaudit.system.progress import Progress

LEAST_RIGHT, MOST_WRONG = 0.90, 0.02  # shares of the faults, by the cause that they are given
OWN_CHECK = "bnaudit"
CHECKS = {OWN_CHECK: "bnaudit", **usual_checks.CHECKS}


@dataclass(frozen=True)
class KernelScore:
    """One kernel in one dtype."""

    kernel: str
    dtype: str
    cause: str  # the true one; empty for a sound kernel
    verdict: str
    named: tuple[str, ...]  # the causes of its findings
    alarms: tuple[str, ...]  # the checks that it failed

    @property
    def naming(self) -> str:
        """Whether its cause is right, wrong or unknown. A wrong one beside the right one makes it wrong."""
        named = set(self.named) - {"unknown"}
        return "right" if named == {self.cause} else "wrong" if named else "unknown"


@dataclass(frozen=True)
class Scoreboard:
    entries: tuple[KernelScore, ...]
    checks: tuple[str, ...]

    @property
    def faulty(self) -> list[KernelScore]:
        return [entry for entry in self.entries if entry.cause]

    @property
    def sound(self) -> list[KernelScore]:
        return [entry for entry in self.entries if not entry.cause]

    def caught(self, check: str) -> int:
        return sum(check in entry.alarms for entry in self.faulty)

    def false_alarms(self, check: str) -> int:
        return sum(check in entry.alarms for entry in self.sound)

    @property
    def causes(self) -> dict[str, int]:
        counts = Counter(entry.naming for entry in self.faulty)
        return {naming: counts[naming] for naming in ("right", "wrong", "unknown")}

    def failures(self) -> Iterator[str]:
        for entry in self.entries:
            if entry.verdict not in (("lossy", "wrong") if entry.cause else ("sound",)):
                kind = "faulty" if entry.cause else "sound"
                yield f"the {kind} kernel {entry.kernel} came out {entry.verdict} in {entry.dtype}"
        faults, causes = len(self.faulty), self.causes
        if causes["right"] < LEAST_RIGHT * faults:
            yield f"{causes['right']} of {faults} faults got the right cause: under {LEAST_RIGHT:.0%}"
        if causes["wrong"] > MOST_WRONG * faults:
            yield f"{causes['wrong']} of {faults} faults got a wrong cause: over {MOST_WRONG:.0%}"

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": not any(self.failures()),
            "faults": len(self.faulty),
            "sound": len(self.sound),
            "checks": {
                c: {"caught": self.caught(c), "false_alarms": self.false_alarms(c)} for c in self.checks
            },
            "causes": self.causes,
            "kernels": [vars(entry) for entry in self.entries],
        }


def chosen_kernels(patterns: Sequence[str]) -> dict[str, TwoPass]:
    kernels = catalogue.SOUND | catalogue.FAULTY
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in kernels):
            raise unknown("kernel", pattern, kernels)
    return {name: k for name, k in kernels.items() if any(fnmatchcase(name, p) for p in patterns or "*")}


def _entries(run: RunData, kernels: dict[str, TwoPass], compare: bool) -> Iterator[KernelScore]:
    recipes = (recipe for point in grid(run.plan) for recipe in point.recipes)
    failed = usual_checks.alarms(kernels, recipes) if compare else {}
    for target in run.targets:
        name = target.path.removeprefix(KERNEL_PREFIX)
        verdict = worst_verdict(m.verdict for m in run.counted(target))
        own = [OWN_CHECK] if verdict != "sound" else []
        alarms = (*own, *(check for check, names in failed.items() if name in names))
        named = tuple(root.cause for root in run.root_causes if target.path in root.paths)
        yield KernelScore(name, target.dtype, kernels[name].cause, verdict, named, alarms)


def selftest(request: SweepRequest, patterns: Sequence[str], compare: bool, progress: Progress) -> Scoreboard:
    """Sweep each kernel in the dtypes where its fault applies. `compare` adds the usual checks."""
    chosen, entries = chosen_kernels(patterns), list[KernelScore]()
    progress.shows_early_findings = False  # every defect here is planted
    for dtype in request.plan().dtypes:
        if not (kernels := {name: kernel for name, kernel in chosen.items() if dtype in kernel.dtypes}):
            continue

        progress.prefix = dtype
        options: dict[str, Any] = {"params": "cast" if dtype == "fp64" else "fp32"}
        sources = [f"{catalogue.__name__}:{name}" for name in kernels]
        run = sweeping.sweep(
            replace(request, dtype=dtype, kernel=sources, workload="none", **options), progress
        )
        progress.start("usual checks")
        entries += _entries(run, kernels, compare)
    if not entries:
        raise InputError("none of these kernels has its fault in these dtypes")
    return Scoreboard(tuple(entries), tuple(CHECKS) if compare else (OWN_CHECK,))
