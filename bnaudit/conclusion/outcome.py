"""Whether a run passes: the rule of `bnaudit sweep`, `assert_accurate` and the check of an export."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from bnaudit.cases.recipe import ORDINARY_RANGES
from bnaudit.conclusion.reproducibility import Reproducibility
from bnaudit.norms.outputs import in_order
from bnaudit.results.coverage import Coverage, Demands
from bnaudit.results.declarations import (
    NO_GRADIENT,
    declaration_for_declines,
    declines_backward,
    declines_most,
    spelled,
)
from bnaudit.results.measurement import REFUSED, Measurement, Target
from bnaudit.results.run import RunData
from bnaudit.results.strictness import SOUND_BY_RATIO, Strictness
from bnaudit.results.tally import Result, grouped
from bnaudit.wording import counted, joined, number


class Objection(NamedTuple):
    """A reason not to pass."""

    outcome: str  # `fail`, or `inconclusive` where it shows nothing against the kernel
    text: str
    about: tuple[str, ...] = ()  # the start of a Target. Empty for the whole run
    is_of_a_defect: bool = False  # so showing that says it all

    def concerns(self, target: Target) -> bool:
        return target[: len(self.about)] == self.about


def _outcome_of(objections: Iterable[Objection]) -> str:
    outcomes = {objection.outcome for objection in objections}
    return "fail" if "fail" in outcomes else "inconclusive" if outcomes else "pass"


class Outcome:
    """A run, held to `strictness`; or else to its own, or to the usual limit."""

    def __init__(self, run: RunData, strictness: Strictness | None = None) -> None:
        chosen = strictness or run.strictness
        usual = Strictness.of(range=run.plan.ranges if "ranges" in run.plan.named else None)
        self._run, self.strictness = run, chosen or usual
        self._every = self._objections()
        # Beside a user's kernel, built-in paths count only under --strict.
        is_of_kernels = run.has_kernel and not chosen
        self.paths = [path.name for path in run.paths if path.is_kernel or not is_of_kernels]
        self.objections = self._to_kernels() if is_of_kernels else self._every
        self.word = _outcome_of(self.objections)
        measured = (m for target, own in run.by_target.items() if target.path in self.paths for m in own)
        self.judged = list(filter(self._judges, measured))
        self.rejected = list(filter(self.strictness.rejects_call, self.judged))

    def of(self, *results: Result) -> str:
        outcome = _outcome_of(each for each in self._every if any(each.concerns(r.target) for r in results))
        is_measured = any(tally.cases for result in results for tally in result.by_range.values())
        return "inconclusive" if outcome == "pass" and not is_measured else outcome

    def _to_kernels(self) -> list[Objection]:
        found = [each for each in self._every if not each.about or each.about[0] in self.paths]
        for name in (
            name for name in self.paths if not any(each.about[:1] in ((), (name,)) for each in found)
        ):
            own = [result for result in self._run.results if result.path == name]
            if not any(result.by_range for result in own):
                found.append(Objection("inconclusive", f"{name}: nothing measured: {own[0].reason}", (name,)))
        return found

    def _objections(self) -> list[Objection]:
        if not self._run.whole:
            why = "the run is incomplete, so more defects may be left to find"
            if self._run.complete and (shard := self._run.shard):
                why = f"the run is one shard, {shard[0]} of {shard[1]}; merge the shards first"
            return [Objection("inconclusive", why)]
        found = [
            Objection(
                "fail" if path.signature_mismatch == NO_GRADIENT else "inconclusive",
                f"{path.name} was not audited: {path.signature_mismatch}",
                (path.name,),
                is_of_a_defect=any(path.name in root.paths for root in self._run.root_causes),
            )
            for path in self._run.paths
            if path.signature_mismatch
        ]
        for about, results in grouped(self._run.results, lambda result: (result.path, result.dtype)).items():
            if not self._run.path_info(about[0]).signature_mismatch:
                found += [*self._inaccuracies(results), *self._declines(*about)]
                found += (Objection("inconclusive", line, about) for line in self._omissions(results))
        found += dict.fromkeys(self._workloads_left_out())
        is_empty = not any(self._judges(m) for group in self._run.by_target.values() for m in group)
        return found or ([Objection("inconclusive", "nothing was measured")] if is_empty else [])

    def _workloads_left_out(self) -> Iterator[Objection]:
        """Each workload that was named must be run whole by every path that ran at all."""
        for result in (
            self._run.workloads if "workloads" in self._run.plan.named or self.strictness.require_all else ()
        ):
            is_owed = (
                "workloads" in self._run.plan.named or not result.measurements
            )  # a decline has its own line
            if result.grade == "not_run" and is_owed and self._run.by_target[result.target]:
                text = f"{result.target}: the workload {result.name} was not measured: {result.reason}"
                yield Objection("inconclusive", text, result.target)

    def _declines(self, name: str, dtype: str) -> Iterator[Objection]:
        """A user's kernel may not decline its backward pass, or most cases, without saying so."""
        path = self._run.path_info(name)
        if not path.is_kernel or path.may_decline:
            return
        # The grid's cases alone, since later stages go where the earlier ones led.
        in_grid = (
            m for m in self._run.measurements if m.path == name and m.stage == "grid" and m.message != REFUSED
        )
        every = [
            m for m in in_grid if m.recipe.range in self.strictness.ranges and not m.recipe.may_be_refused
        ]
        tried = [m for m in every if m.recipe.dtype == dtype]
        if path.backward and declines_backward(tried):
            what = "every call that wants gradients"
        elif declines_most(tried) and not all(m.is_declined for m in every):
            what = f"{sum(m.is_declined for m in tried):,} of {counted(len(tried), 'case')}"
        else:
            return
        reasons = Counter((m.reason, m.at_our_limit) for m in tried if m.is_declined)
        (reason, is_ours), _ = reasons.most_common(1)[0]
        declaration = spelled(declaration_for_declines(every))
        if is_ours:
            text = f"{what} could not be run ({reason}). To pass on the rest, declare {declaration}"
        else:
            text = f"it declines {what} ({reason}). If that is meant, declare {declaration}"
        yield Objection("inconclusive" if is_ours else "fail", f"{name} {dtype}: {text}", (name, dtype))

    def _judges(self, m: Measurement) -> bool:
        return (
            m.recipe.range in self.strictness.ranges
            and m.severity_in(self.strictness.outputs).verdict != "unsupported"
        )

    def _inaccuracies(self, results: list[Result]) -> Iterator[Objection]:
        for result in results:
            judged = [m for m in self._run.by_target[result.target] if self._judges(m)]
            if failing := [m for m in judged if self.strictness.rejects_call(m)]:
                text = f"{result.target}: {len(failing)} of {len(judged)} cases fail{self._largest(failing)}"
                yield Objection("fail", text, result.target, is_of_a_defect=self.strictness.has_usual_limit)

    def _largest(self, failing: list[Measurement]) -> str:
        errors = [pair for m in failing for pair in self.strictness.errors_in(m).items()]
        words = ""
        if over := [(error.ratio, name) for name, error in errors if self.strictness.is_over_ratio(error)]:
            words += (
                f", up to a ratio of {max(over)[0]:.3g} in {max(over)[1]} (limit {self.strictness.limit:g})"
            )
        if over := [(error.max_ulp, name) for name, error in errors if self.strictness.is_over_ulps(error)]:
            words += (
                f", up to {number(max(over)[0])} ULPs in {max(over)[1]} (limit {self.strictness.max_ulp:g})"
            )
            if sound := sum(not m.exceeds(outputs=self.strictness.outputs) for m in failing):
                words += f"; {sound:,} of them {'is' if sound == 1 else 'are'} {SOUND_BY_RATIO}"
        return words

    def _omissions(self, results: list[Result]) -> Iterator[str]:
        """What one path should have measured in one dtype, and did not."""
        path, dtype = self._run.path_info(results[0].path), results[0].dtype
        tried = [m for result in results for m in self._run.by_target[result.target]]
        if not any(map(self._judges, tried)):
            is_asked_for = dtype in path.dtypes or "dtypes" in self._run.plan.named
            # One that was tried and declined everything fails too, named or not.
            if tried or (self.strictness.names_paths and is_asked_for):
                reason = next((r.reason for r in results if r.reason), "it gives none of these outputs")
                yield f"{path.name} {dtype}: nothing measured: {reason}"
            return
        relevant = [
            m
            for m in tried
            if self._judges(m) or (m.is_declined and m.recipe.range in self.strictness.ranges)
        ]
        plan = self._run.plan
        if self.strictness.named_ranges:
            plan = plan.but(ranges=self.strictness.named_ranges, named=(*plan.named, "ranges"))
        demands = Demands.of(plan, dtype, self.strictness.named_outputs, self.strictness.require_all)
        demands = replace(
            demands, ranges=tuple(name for name in demands.ranges if name in self.strictness.ranges)
        )
        if demands.layouts:
            taken = {m.recipe.layout for m in self._run.measurements if m.outputs and m.recipe.dtype == dtype}
            demands = demands.shared(path, taken)
        coverage = Coverage.of(relevant, path, plan)
        yield from (f"{path.name} {dtype}: {line}" for line in demands.unmet(coverage))
        ordinary = [m for m in tried if m.outputs and m.recipe.range in ORDINARY_RANGES] or tried
        if 2 * sum(m.is_too_wide for m in ordinary) > len(ordinary):
            names = in_order(name for m in ordinary for name, error in m.outputs.items() if error.too_wide)
            yield (
                f"{path.name} {dtype}: on most ordinary inputs, the reference's bound is too wide to tell "
                f"a right {joined(names, 'or')} from a wrong one"
            )
        for name in (name for name in path.promises if getattr(Reproducibility.of(tried), name) is None):
            yield f"{path.name} {dtype}: it declares {name}=True, and no case that it took could test that"
