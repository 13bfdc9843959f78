"""Many measurements as one verdict."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from bnaudit.cases.recipe import COUNTED_RANGES, LAYOUTS, RANGES
from bnaudit.norms.outputs import EVERY, in_order
from bnaudit.results.coverage import Coverage
from bnaudit.results.measurement import Measurement, Target
from bnaudit.results.plan import PathInfo, Plan
from bnaudit.results.severity import Severity, bits_lost


@dataclass(frozen=True)
class Tally:
    verdict: str
    worst_ratio: float | None
    cases: int  # measured, or crashed
    failing: int
    declined: int
    non_finite: int  # cases with NaN or inf for a finite answer
    size_ulps: float  # the largest of the outputs that are over the limit
    share: float  # likewise, as a share of the output's size
    worst: Measurement | None = field(repr=False)

    @classmethod
    def of(cls, measurements: Sequence[Measurement], outputs: Container[str] = EVERY) -> "Tally":
        rated = [(s, m) for m in measurements if (s := m.severity_in(outputs)).rank >= 0]
        names = [name for name in {name for _, m in rated for name in m.outputs} if name in outputs]
        picked = [(m, name, e) for name in names for _, m in rated if (e := m.outputs.get(name))]
        over = [(m, name, e) for m, name, e in picked if e.exceeds()]
        severity, worst = max(rated, key=lambda pair: pair[0], default=(Severity.of("unsupported"), None))
        return cls(
            verdict=severity.verdict,
            worst_ratio=max((e.ratio for _, _, e in picked if e.has_finite), default=None),
            cases=len(rated),
            failing=sum(s.rank > 0 for s, _ in rated),
            declined=sum(m.verdict == "unsupported" for m in measurements),
            non_finite=len({id(m) for m, _, e in over if e.non_finite}),
            size_ulps=max((e.size_ulps for _, _, e in over), default=0.0),
            share=max((m.share_in(name) for m, name, _ in over), default=0.0),
            worst=worst,
        )

    @property
    def bits_lost(self) -> float:
        return bits_lost(self.worst_ratio)

    def to_json(self) -> dict[str, Any]:
        figures = {key: value for key, value in vars(self).items() if key != "worst"}
        return {**figures, "bits_lost": round(self.bits_lost, 2)}


Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class Result:
    """The verdict on one path, dtype and params. Only `by_range` includes the extreme range."""

    path: str
    dtype: str
    params: str
    verdict: str
    reason: str  # why nothing was measured, or why measuring stopped
    coverage: Coverage = field(repr=False)
    total: Tally = field(repr=False)
    by_range: dict[str, Tally] = field(repr=False)
    by_layout: dict[str, Tally] = field(repr=False)
    by_output: dict[str, Tally] = field(repr=False)
    implementations: dict[str, int] = field(repr=False)  # what really ran, and on how many cases
    notes: dict[str, int] = field(repr=False)

    @classmethod
    def of(
        cls,
        target: Target,
        measurements: Sequence[Measurement],
        path: PathInfo,
        plan: Plan,
        why_none: str = "",
    ) -> "Result":
        unavailable = path.unavailable.get(target.dtype, "")
        ranges = grouped(measurements, lambda m: m.recipe.range)
        counted = [m for name in COUNTED_RANGES for m in ranges.get(name, ())]
        layouts = grouped(counted, lambda m: m.recipe.layout)
        total = Tally.of(counted)
        by_output = {
            name: Tally.of([m for m in counted if name in m.outputs], [name])
            for name in in_order(name for m in counted for name in m.outputs)
        }
        verdict, reason = total.verdict, ""
        if unavailable and not total.cases:
            verdict, reason = "unavailable", unavailable
        elif not total.cases:
            declines = Counter(m.message for m in counted).most_common(1)
            reason = (
                declines[0][0]
                if declines
                else why_none or "no case in a range that counts toward the verdict"
            )
        return cls(
            *target,
            verdict=verdict,
            reason=reason,
            coverage=Coverage.of(counted, path, plan),
            total=total,
            by_range={name: Tally.of(ranges[name]) for name in RANGES if name in ranges},
            by_layout={name: Tally.of(layouts[name]) for name in LAYOUTS if name in layouts},
            by_output={name: tally for name, tally in by_output.items() if tally.cases},
            implementations=dict(
                Counter(m.implementation for m in measurements if m.implementation).most_common()
            ),
            notes=dict(Counter(note for m in measurements for note in m.notes).most_common()),
        )

    @property
    def target(self) -> Target:
        return Target(self.path, self.dtype, self.params)

    @property
    def worst_ratio(self) -> float | None:
        return self.total.worst_ratio

    @property
    def cases(self) -> int:
        return self.total.cases

    def to_json(self) -> dict[str, Any]:
        parts = {
            part: {name: tally.to_json() for name, tally in getattr(self, part).items()}
            for part in ("by_range", "by_layout", "by_output")
        }
        return {
            **self.target._asdict(),
            **self.total.to_json(),
            "verdict": self.verdict,
            "reason": self.reason or None,
            "coverage": self.coverage.to_json(),
            **parts,
            "implementations": list(self.implementations),
            "notes": list(self.notes),
        }
