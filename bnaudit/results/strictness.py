"""Whether a run passes: the rule of `bnaudit sweep`, `assert_accurate` and the check of an export."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

from bnaudit.errors import InputError, choose
from bnaudit.outputs import OUTPUT_NAMES
from bnaudit.recipe import COUNTED_RANGES, RANGES
from bnaudit.results.coverage import Coverage, Demands
from bnaudit.results.declarations import (
    NO_GRADIENT,
    declaration_for_declines,
    declines_backward,
    declines_most,
    spelled,
)
from bnaudit.results.measurement import Measurement, OutputError, Target
from bnaudit.results.severity import LIMIT, Severity
from bnaudit.results.summary import Result, grouped
from bnaudit.wording import counted, joined, number

if TYPE_CHECKING:
    from bnaudit.results.run import RunData

SOUND_BY_RATIO = "sound by the ratio, which allows for cancellation where an answer is near zero"


class Objection(NamedTuple):
    """A reason not to pass."""

    outcome: str  # `fail`, or `inconclusive` where it shows nothing against the kernel
    text: str
    about: tuple[str, ...] = ()  # the start of a Target. Empty for the whole run

    def concerns(self, target: Target) -> bool:
        return target[: len(self.about)] == self.about


def outcome_of(objections: Iterable[Objection]) -> str:
    outcomes = {objection.outcome for objection in objections}
    return "fail" if "fail" in outcomes else "inconclusive" if outcomes else "pass"


class _Usual(float):
    """A limit that was not chosen, which is told from an equal one that was."""


USUAL_LIMIT = _Usual(LIMIT)


def _is_a_limit(value: object) -> bool:
    return value is None or (isinstance(value, Real) and 0 <= float(value) < math.inf)


@dataclass(frozen=True, kw_only=True)
class Strictness:
    limit: float | None = LIMIT  # on the ratio. None where the user gave only the next
    max_ulp: float | None = None  # on each element, at its exact value
    named_outputs: tuple[str, ...] = ()  # each must be measured, and no other is judged
    named_ranges: tuple[str, ...] = ()  # likewise
    names_paths: bool = False  # so each must run, where a bare sweep passes over those that cannot
    require_all: bool = False

    def __post_init__(self) -> None:
        if not _is_a_limit(self.max_ulp):
            raise InputError(f"the limit in ULPs must be finite, and 0 or more, not {self.max_ulp!r}")
        if not _is_a_limit(self.limit):
            raise InputError(f"the limit must be a finite ratio of 0 or more, not {self.limit!r}")
        choose("output", self.named_outputs, OUTPUT_NAMES)
        choose("range", self.named_ranges, RANGES)

    @classmethod
    def of(
        cls,
        limit: float | None = None,
        output: object = None,
        range: object = None,
        *,
        max_ulp: float | None = None,
        names_paths: bool = False,
        require_all: bool = False,
    ) -> "Strictness":
        if limit is None or limit is USUAL_LIMIT:
            limit = LIMIT if max_ulp is None else None
        return cls(
            limit=limit,
            max_ulp=max_ulp,
            named_outputs=choose("output", output, OUTPUT_NAMES) if output else (),
            named_ranges=choose("range", range, RANGES) if range else (),
            names_paths=names_paths,
            require_all=bool(require_all),
        )

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.named_outputs or OUTPUT_NAMES

    @property
    def ranges(self) -> tuple[str, ...]:
        """The extreme range counts only when it is named."""
        return self.named_ranges or COUNTED_RANGES

    def _is_over_ratio(self, error: OutputError) -> bool:
        return self.limit is not None and error.ratio > self.limit

    def _is_over_ulps(self, error: OutputError) -> bool:
        return self.max_ulp is not None and error.max_ulp > self.max_ulp

    def rejects(self, error: OutputError) -> bool:
        return bool(error.fault) or self._is_over_ratio(error) or self._is_over_ulps(error)

    def _errors(self, m: Measurement) -> dict[str, OutputError]:
        return {name: m.outputs[name] for name in self.outputs if name in m.outputs}

    def rejects_call(self, m: Measurement) -> bool:
        return m.exceeds(outputs=()) or any(map(self.rejects, self._errors(m).values()))

    def severity(self, m: Measurement) -> Severity:
        """A sort key, in the unit of the user's limit."""
        own = m.severity_in(self.outputs)
        if self.limit is not None:
            return own
        return Severity(0, own.fault, max((error.max_ulp for error in self._errors(m).values()), default=0.0))

    def describe_limits(self) -> str:
        limits = {"a ratio of {:g}": self.limit, "{:g} ULPs": self.max_ulp}
        return joined([form.format(limit) for form, limit in limits.items() if limit is not None])

    def failures(self, run: "RunData") -> list[str]:
        """One line for each reason not to pass."""
        return [objection.text for objection in self.objections(run)]

    def objections(self, run: "RunData") -> list[Objection]:
        if not run.whole:
            why = "the run is one shard; merge the shards first" if run.complete else "the run is incomplete"
            return [Objection("inconclusive", why)]
        found = [
            Objection(
                "fail" if path.misfit == NO_GRADIENT else "inconclusive",
                f"{path.name} was not audited: {path.misfit}",
                (path.name,),
            )
            for path in run.paths
            if path.misfit
        ]
        for about, results in grouped(run.results, lambda result: (result.path, result.dtype)).items():
            if not run.path_info(about[0]).misfit:
                found += [*self._inaccuracies(run, results), *self._declines(run, *about)]
                found += (Objection("inconclusive", line, about) for line in self._omissions(run, results))
        found += dict.fromkeys(self._workloads_left_out(run))
        is_empty = not any(self._judges(m) for group in run.by_target.values() for m in group)
        return found or ([Objection("inconclusive", "nothing was measured")] if is_empty else [])

    def _workloads_left_out(self, run: "RunData") -> Iterator[Objection]:
        """Each workload that was named must be run whole by every path that ran at all."""
        for result in run.workloads if "workloads" in run.plan.named or self.require_all else ():
            is_owed = "workloads" in run.plan.named or not result.measurements  # a decline has its own line
            if result.grade == "not_run" and is_owed and run.by_target[result.target]:
                text = f"{result.target}: the workload {result.name} was not measured: {result.reason}"
                yield Objection("inconclusive", text, result.target)

    def _declines(self, run: "RunData", name: str, dtype: str) -> Iterator[Objection]:
        """A user's kernel may not decline its backward pass, or most cases, without saying so."""
        path = run.path_info(name)
        if not path.is_kernel or path.may_decline:
            return
        # The grid's cases alone, since later stages go where the earlier ones led.
        in_grid = (m for m in run.measurements if m.path == name and m.stage == "grid")
        every = [m for m in in_grid if m.recipe.range in self.ranges and not m.recipe.has_no_variance]
        tried = [m for m in every if m.recipe.dtype == dtype]
        if path.backward and declines_backward(tried):
            what = "every call that wants gradients"
        elif declines_most(tried) and not all(m.is_declined for m in every):
            what = f"{sum(m.is_declined for m in tried):,} of {counted(len(tried), 'case')}"
        else:
            return
        reason, is_ours = Counter((m.reason, m.at_our_limit) for m in tried if m.is_declined).most_common(1)[
            0
        ][0]
        declaration = spelled(declaration_for_declines(every))
        if is_ours:
            text = f"{what} could not be run ({reason}). To pass on the rest, declare {declaration}"
        else:
            text = f"it declines {what} ({reason}). If that is meant, declare {declaration}"
        yield Objection("inconclusive" if is_ours else "fail", f"{name} {dtype}: {text}", (name, dtype))

    def _judges(self, m: Measurement) -> bool:
        return m.recipe.range in self.ranges and m.severity_in(self.outputs).verdict != "unsupported"

    def _inaccuracies(self, run: "RunData", results: list[Result]) -> Iterator[Objection]:
        for result in results:
            judged = [m for m in run.by_target[result.target] if self._judges(m)]
            if failing := [m for m in judged if self.rejects_call(m)]:
                text = f"{result.target}: {len(failing)} of {len(judged)} cases fail{self._largest(failing)}"
                yield Objection("fail", text, result.target)

    def _largest(self, failing: list[Measurement]) -> str:
        errors = [pair for m in failing for pair in self._errors(m).items()]
        words = ""
        if over := [(error.ratio, name) for name, error in errors if self._is_over_ratio(error)]:
            words += f", up to a ratio of {max(over)[0]:.3g} in {max(over)[1]} (limit {self.limit:g})"
        if over := [(error.max_ulp, name) for name, error in errors if self._is_over_ulps(error)]:
            words += f", up to {number(max(over)[0])} ULPs in {max(over)[1]} (limit {self.max_ulp:g})"
            if sound := sum(not m.exceeds(outputs=self.outputs) for m in failing):
                words += f"; {sound:,} of them {'is' if sound == 1 else 'are'} {SOUND_BY_RATIO}"
        return words

    def _omissions(self, run: "RunData", results: list[Result]) -> Iterator[str]:
        """What one path should have measured in one dtype, and did not."""
        path, dtype = run.path_info(results[0].path), results[0].dtype
        tried = [m for result in results for m in run.by_target[result.target]]
        if not any(map(self._judges, tried)):
            is_asked_for = dtype in path.dtypes or "dtypes" in run.plan.named
            # One that was tried and declined everything fails too, named or not.
            if tried or (self.names_paths and is_asked_for):
                reason = next((r.reason for r in results if r.reason), "it gives none of these outputs")
                yield f"{path.name} {dtype}: nothing measured: {reason}"
            return
        relevant = [m for m in tried if self._judges(m) or (m.is_declined and m.recipe.range in self.ranges)]
        plan = run.plan
        if self.named_ranges:
            plan = replace(plan, ranges=self.named_ranges, named=(*plan.named, "ranges"))
        demands = Demands.of(plan, dtype, self.named_outputs, self.require_all)
        demands = replace(demands, ranges=tuple(name for name in demands.ranges if name in self.ranges))
        if demands.layouts:
            taken = {m.recipe.layout for m in run.measurements if m.outputs and m.recipe.dtype == dtype}
            demands = demands.shared(path, taken)
        coverage = Coverage.of(relevant, path, plan)
        yield from (f"{path.name} {dtype}: {line}" for line in demands.unmet(coverage))
