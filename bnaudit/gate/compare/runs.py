"""Two stored runs under the gate's rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.errors import InputError
from bnaudit.gate.compare.comparison import (
    KERNEL_FILE,
    PATH,
    Comparison,
    defects_behind,
    differences,
    merged,
    paired,
)
from bnaudit.results import Measurement, PathInfo, Plan, RunData
from bnaudit.results.case_errors import CaseErrors
from bnaudit.results.coverage import Coverage, Demands
from bnaudit.results.regression import NOT_COMPARABLE, WORSE, Change, Rule
from bnaudit.results.replaying import selector_for
from bnaudit.results.tally import grouped
from bnaudit.wording import counted

ADVICE = "measure the new side with `bnaudit sweep --like OLD`, which replays the old run's cases"


@dataclass(frozen=True)
class RunComparison:
    comparisons: tuple[Comparison, ...]
    problems: tuple[str, ...]  # of the runs as a whole

    @property
    def compared(self) -> int:
        return sum(comparison.compared for comparison in self.comparisons)

    @property
    def worse(self) -> int:
        return sum(len(comparison.cases(WORSE)) for comparison in self.comparisons)

    @property
    def fails(self) -> bool:
        return bool(self.problems) or any(comparison.fails for comparison in self.comparisons)


def compare_runs(
    old: RunData, new: RunData, rule: Rule, ranges: Sequence[str] = (), require: bool = False
) -> RunComparison:
    """Compare every path and dtype of two runs.

    Only cases in `ranges` count, and each that is named must have some. With `require`, whatever the new run
    left out is a failure, and so is a new kernel that is wrong.
    """
    if old.plan.op != new.plan.op:
        raise InputError(
            f"the old run is of {old.plan.op} and the new one of {new.plan.op}, so they share no case"
        )
    demands = Demands(outputs=rule.named_outputs, ranges=tuple(ranges), require_all=rule.require_all)
    ranges = ranges or COUNTED_RANGES
    partners = _partners(old, new)
    before, after = (
        grouped((m for group in run.by_target.values() for m in group), lambda m: (m.path, m.recipe.dtype))
        for run in (old, new)
    )
    comparisons = []
    for (name, dtype), measurements in before.items():
        partner = partners.get(name)
        if not any(m.verdict != "unsupported" and m.recipe.range in ranges for m in measurements):
            continue
        if partner is None or dtype not in new.plan.dtypes:
            comparison = Comparison(name, dtype, skipped="the new run left it out")
        elif dtype in partner.unavailable:
            comparison = Comparison(
                name, dtype, skipped=f"unavailable in the new run: {partner.unavailable[dtype]}"
            )
        else:
            sides = _Sides(old, new, partner, measurements, after.get((partner.name, dtype), []))
            comparison = sides.compare(rule, ranges, require).held_to(demands.in_dtype(dtype))
        if require and comparison.skipped:
            comparison = replace(comparison, problem=f"required, but {comparison.skipped}", skipped="")
        comparisons.append(comparison)
    known = {(partners[name].name, dtype) for name, dtype in before if name in partners}
    comparisons += [
        _newcomer(
            measurements, rule, ranges, require and name not in partners and new.path_info(name).is_kernel
        )
        for (name, dtype), measurements in after.items()
        if (name, dtype) not in known
    ]
    problems = (
        f"the {side} run is {'one shard; merge them' if run.complete else 'incomplete; resume it'} first"
        for side, run in (("old", old), ("new", new))
        if not run.whole
    )
    return RunComparison(tuple(comparisons), tuple(problems))


def _newcomer(
    measurements: list[Measurement], rule: Rule, ranges: Sequence[str], is_required: bool
) -> Comparison:
    """What only the new run measured has no past to be held to, but its own verdict must not go unsaid."""
    blank = Comparison(measurements[0].path, measurements[0].recipe.dtype)
    counting = [m for m in measurements if m.recipe.range in ranges and not m.is_declined]
    failing = [m for m in counting if m.exceeds(rule.noise, rule.outputs)]
    if not failing:
        return replace(blank, skipped="the old run did not measure it")
    verdict = max(m.severity_in(rule.outputs) for m in failing).verdict
    share = f"{len(failing):,} of {counted(len(counting), 'case')}"
    said = f"the old run did not measure it; it is {verdict}, and {share} fail"
    blank = replace(blank, known_losses=len(failing), new_ratio=rule.worst_ratio(map(CaseErrors.of, failing)))
    return (
        replace(blank, problem=said) if is_required and verdict != "lossy" else replace(blank, skipped=said)
    )


def _partners(old: RunData, new: RunData) -> dict[str, PathInfo]:
    """The new path for each old one.

    Paths pair by name. If each run has just one other kernel, the new one has replaced the old.
    """
    partners = {path.name: path for path in new.paths if any(path.name == p.name for p in old.paths)}
    gone, come = (
        [path for path in run.paths if path.name not in partners and path.is_kernel] for run in (old, new)
    )
    return partners | ({gone[0].name: come[0]} if len(gone) == len(come) == 1 else {})


@dataclass(frozen=True)
class _Sides:
    """One path's measurements in one dtype, in each run."""

    old: RunData
    new: RunData
    path: PathInfo  # as the new run has it
    before: list[Measurement]
    after: list[Measurement]

    def compare(self, rule: Rule, ranges: Sequence[str], require: bool) -> Comparison:
        candidates = grouped(self.after, lambda m: m.recipe)
        pairs: list[tuple[CaseErrors, CaseErrors, int]] = []
        outside: list[tuple[CaseErrors, CaseErrors, int]] = []
        unmatched, left_out, found = [], 0, 0
        # The grid's go last, so that they stand for a case that the search came upon too.
        ordered = sorted(self.before, key=lambda m: m.stage == "grid")
        for was in {(m.recipe, m.threads, m.digest): m for m in ordered}.values():
            counts, now = was.recipe.range in ranges, self._partner(was, candidates.get(was.recipe, []))
            if now:
                (pairs if counts else outside).append((CaseErrors.of(was), now, was.threads))
            elif not counts:
                continue
            elif not self._is_planned(was):
                left_out += 1
            elif was.stage != "grid":
                found += 1
            else:
                unmatched.append(self._unmatched(was, candidates.get(was.recipe, [])))
        blank = Comparison(
            self.path.name,
            self.before[0].recipe.dtype,
            coverage=Coverage.of(
                [now for _, now, _ in pairs], self.path, self._shared_plan(ranges), known_crashes=True
            ),
            changes=tuple(unmatched),
            environment=self._environment(),
            selector=selector_for(self.path),
        )
        comparison = paired(pairs, rule, blank)
        beyond = len(paired(outside, rule, Comparison("", "")).cases(WORSE))
        notes = (
            (left_out, f"the new run's options left out {counted(left_out, 'case')}"),
            (
                found,
                f"{counted(found, 'case')} outside the old run's grid had no partner; --like replays them",
            ),
            (beyond, f"{counted(beyond, 'case')} got worse in other ranges; see --range"),
            (
                self._only_new_fails(rule, ranges, pairs),
                "it was sound, and loses accuracy on cases that only the new run tried",
            ),
        )
        comparison = replace(
            comparison,
            notes=tuple(note for shown, note in notes if shown),
            defects=defects_behind(self.new, comparison.worse_parts(self.after)),
        )
        if not comparison.compared and not comparison.changes:
            if left_out and not pairs:
                return replace(comparison, skipped="the new run left it out", notes=(), coverage=Coverage())
            return replace(comparison, problem="nothing was compared")
        return (
            replace(comparison, problem="required cases were left out")
            if require and left_out
            else comparison
        )

    def _shared_plan(self, ranges: Sequence[str]) -> Plan:
        """The choices that both runs made."""
        old, new = self.old.plan, self.new.plan
        return new.but(
            ranges=tuple(name for name in ranges if name in old.ranges and name in new.ranges) or new.ranges,
            layouts=tuple(name for name in new.layouts if name in old.layouts) or new.layouts,
            shapes=new.shapes or old.shapes,
        )

    def _partner(self, was: Measurement, candidates: list[Measurement]) -> CaseErrors | None:
        alike = [m for m in candidates if m.threads == was.threads]
        # The grid's recipes stand for fixed inputs, so there another digest is a finding in itself.
        fitting = [m for m in alike if m.digest == was.digest or "" in (m.digest, was.digest)]
        fitting = fitting or [m for m in alike if m.stage == was.stage == "grid"]
        if fitting:
            return CaseErrors.of(max(fitting, key=lambda m: m.stage == "grid"))
        if self._is_planned(was) and not self.path.accepts(was.recipe):
            return CaseErrors.undeclared(self.path, was.recipe)
        return None

    def _is_planned(self, was: Measurement) -> bool:
        plan, recipe = self.new.plan, was.recipe
        has_params = recipe.params in plan.params_for(recipe.dtype)
        return has_params and recipe.range in plan.ranges and recipe.layout in plan.layouts

    def _unmatched(self, was: Measurement, candidates: list[Measurement]) -> Change:
        if candidates:
            before, after = counted(was.threads, "thread"), counted(candidates[0].threads, "thread")
        else:
            before, after = str(CaseErrors.of(was)), "not in the new run"
        return Change(was.recipe, NOT_COMPARABLE, "", before, after, digest=was.digest, threads=was.threads)

    def _only_new_fails(
        self, rule: Rule, ranges: Sequence[str], pairs: list[tuple[CaseErrors, CaseErrors, int]]
    ) -> bool:
        def loses(measurements: list[Measurement]) -> bool:
            return any(m.recipe.range in ranges and m.exceeds(rule.noise, rule.outputs) for m in measurements)

        return (
            loses(self.after) and not loses(self.before) and not any(rule.is_loss(now) for _, now, _ in pairs)
        )

    def _environment(self) -> dict[str, list[str]]:
        facts = []
        for run, measurements in ((self.old, self.before), (self.new, self.after)):
            keys = {m.environment for m in measurements} & run.environments.keys()
            if not keys:
                return {}
            path = run.path_info(measurements[0].path)
            own = {PATH: path.name, KERNEL_FILE: path.source_digest or "none"}
            facts.append(merged(run.environments[key] for key in keys) | own)
        return differences(*facts)
