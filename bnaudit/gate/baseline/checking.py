"""One gate in one dtype: replay its baseline, or write it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from bnaudit.cases.recipe import Recipe
from bnaudit.errors import InputError
from bnaudit.gate.baseline.cases import gate_cases
from bnaudit.gate.baseline.file import OPTIONS, Baseline, read_baseline, write_baseline
from bnaudit.gate.compare.comparison import PATH, Comparison, differences, paired
from bnaudit.gate.gated_path import GatedPath
from bnaudit.inputs.call_options import pairs_in
from bnaudit.results import PathInfo, Plan
from bnaudit.results.case_errors import CRASHED, MEASURED, CaseErrors
from bnaudit.results.coverage import Coverage, Demands, untried_kinds
from bnaudit.results.regression import Rule
from bnaudit.results.replaying import selector_for
from bnaudit.store.versioned import DamagedError
from bnaudit.wording import counted, joined


@dataclass(frozen=True)
class Gate:
    plan: Plan  # of one dtype
    rule: Rule
    demands: Demands
    file: Path
    shown: str  # the file, as messages name it
    where: str
    rerun: str

    @property
    def update_command(self) -> str:
        return f"{self.rerun} --bnaudit-update"


def run_gate(gate: Gate, gated: GatedPath, *, update: bool, require: bool, only: str = "") -> Comparison:
    """Replay a baseline, or with `update` write it. `only` is the digest of the one case to replay."""
    info, dtype = gated.info, gate.plan.dtypes[0]
    blank = Comparison(
        info.name,
        dtype,
        where=gate.where,
        rule=str(gate.rule),
        baseline=gate.shown,
        selector=selector_for(info),
        rerun=gate.rerun,
    )
    if dtype in info.unavailable:
        reason = f"unavailable: {info.unavailable[dtype]}"
        return (
            replace(blank, problem=f"required, but {reason}") if require else replace(blank, skipped=reason)
        )
    try:
        if update:
            return _update(gate, gated, blank)
        if not os.path.lexists(gate.file):
            raise InputError(f"no baseline at {gate.shown}; write it with: {gate.update_command}")
        checked = _check(gate, gated, read_baseline(gate.file, gate.shown), blank, only).held_to(gate.demands)
        return _explained(checked, gated, gate.plan) if checked.fails else checked
    except DamagedError as error:
        remedy = f"restore it from version control, or write it anew with: {gate.update_command}"
        return replace(blank, problem=f"{error}; {remedy}")
    except InputError as error:
        return replace(blank, problem=str(error))


def _explained(comparison: Comparison, gated: GatedPath, plan: Plan) -> Comparison:
    first = gated.first_calls(plan)
    notes = (*comparison.notes, *filter(None, (first.path.signature_mismatch, first.advice)))
    defects = () if first.path.signature_mismatch else gated.defects(comparison, plan)
    return replace(comparison, notes=notes, defects=defects)


def _changed_options(old: Baseline, new: Plan) -> str:
    pairs = [(name, getattr(old.plan, name), getattr(new, name)) for name in ("op", "groups", *OPTIONS)]
    if new.pins_threads and any(entry.recipe.threads for entry in old.entries):
        pairs.append(("the thread count", "free", "named"))
    return ", ".join(
        f"{name} was {before}, and is {after}" for name, before, after in pairs if before != after
    )


def _compared(
    gate: Gate, gated: GatedPath, old: Baseline, entries: dict[Recipe, CaseErrors], blank: Comparison
) -> Comparison:
    pairs = [(was, entries[was.recipe], gate.plan.threads) for was in old.entries if was.recipe in entries]
    now = {**gated.environment, PATH: gated.info.name}
    environment = differences({**old.environment, PATH: old.path}, now) if gated.environment else {}
    return paired(pairs, gate.rule, replace(blank, environment=environment))


def _check(gate: Gate, gated: GatedPath, old: Baseline, blank: Comparison, only: str) -> Comparison:
    if old.plan.dtypes != gate.plan.dtypes:
        raise DamagedError(f"{gate.shown} holds {old.plan.dtypes[0]} cases")
    if changed := _changed_options(old, gate.plan):
        raise InputError(
            f"{gate.shown} is for other options ({changed}); write it anew with: {gate.update_command}"
        )
    recipes = [entry.recipe for entry in old.entries if not only or entry.digest == only]
    entries = gated.entries(recipes, old.plan.threads)
    comparison = _compared(gate, gated, old, entries, blank)
    if only:
        return replace(
            comparison, skipped=f"--bnaudit-case ran {len(recipes)} of its {len(old.entries)} cases"
        )
    coverage = Coverage.of(list(entries.values()), gated.info, gate.plan, known_crashes=True)
    comparison = replace(comparison, coverage=coverage)
    if len(entries) < len(recipes):
        unrun = counted(len(recipes) - len(entries), "case")
        return replace(comparison, problem=f"{unrun} did not run, after repeated crashes")
    if not comparison.compared and not comparison.fails:
        return replace(comparison, problem="nothing was compared")
    if lacking := _lacking(gate.plan, gated.info, recipes):
        return replace(
            comparison,
            coverage=replace(coverage, gaps=(*coverage.gaps, *lacking), untried=()),
            notes=(f"add what the baseline lacks with: {gate.update_command}",),
        )
    return comparison


def _kinds_lacking(plan: Plan, path: PathInfo, recipes: list[Recipe]) -> list[str]:
    layouts = {recipe.layout for recipe in recipes}
    kinds = [f"{name} tensors" for name in plan.layouts if name in path.layouts and name not in layouts]
    params = {recipe.params for recipe in recipes}
    (dtype,) = plan.dtypes
    taken = (name for name in plan.params_for(dtype) if not path.why_not(dtype, name))
    kinds += [f"{name} parameters" for name in taken if name not in params]
    if not path.compiles and not any(recipe.call_axes for recipe in recipes):
        kinds += ["storage offsets", "partial gradients", *(["production sizes"] if not plan.shapes else [])]
    return [*kinds, *untried_kinds(recipes, path, plan)]


def _lacking(plan: Plan, path: PathInfo, stored: list[Recipe]) -> list[str]:
    """The kinds of case that a new baseline would hold, and this one does not."""
    if kinds := _kinds_lacking(plan, path, stored):
        new = gate_cases(path, plan)
        kinds = [kind for kind in kinds if kind not in _kinds_lacking(plan, path, new)]
        if kinds and not {p for r in new for p in pairs_in(r)} <= {p for r in stored for p in pairs_in(r)}:
            kinds.append("some pairs of call options")
    return [f"{joined(kinds)} (the baseline lacks them)"] if kinds else []


def _update(gate: Gate, gated: GatedPath, blank: Comparison) -> Comparison:
    first = gated.first_calls(gate.plan)
    if first.path.signature_mismatch:
        raise InputError(f"{first.path.signature_mismatch}; no baseline was written")
    recipes = list(dict.fromkeys([*gate_cases(first.path, gate.plan), *(m.recipe for m in first.refusals)]))
    old, notes = None, [first.advice] if first.advice else []
    try:
        old = read_baseline(gate.file, gate.shown) if gate.file.exists() else None
    except DamagedError as error:
        notes.append(f"not compared with the old baseline, since {error}")
    # The old cases run too, or a change in the choice of cases could hide a loss.
    kept = set(recipes)
    dropped = (
        [entry.recipe for entry in old.entries if entry.recipe not in kept]
        if old and old.plan.op == gate.plan.op
        else []
    )
    entries = gated.entries([*recipes, *dropped], gate.plan.threads)
    fresh = [entries[recipe] for recipe in recipes if recipe in entries]
    if len(fresh) < len(recipes) or not any(gate.rule.compares(entry, entry) for entry in fresh):
        raise InputError(f"{_why_incomplete(gated, gate.plan, fresh)}, so no baseline was written")
    coverage = Coverage.of(fresh, gated.info, gate.plan, known_crashes=True)
    if unmet := gate.demands.unmet(coverage):
        raise InputError(f"{'; '.join(unmet)}, so no baseline was written")
    write_baseline(gate.file, Baseline(gated.info.name, gate.plan, gated.environment, tuple(fresh)))
    if dropped:
        notes.append(f"the baseline no longer holds {len(dropped):,} of its old cases")
    if crashed := [entry for entry in fresh if entry.state == CRASHED]:
        notes.append(f"it crashes on {counted(len(crashed), 'case')}: {crashed[0].reason}")
    # Any growth is listed: growth within the factor would otherwise pile up, unseen, over several updates.
    exacting = replace(gate, rule=replace(gate.rule, factor=1))
    compared = _compared(exacting, gated, old, entries, blank) if old else blank
    return replace(
        compared.with_new_side(fresh, gate.rule),
        known_losses=sum(gate.rule.is_loss(entry) for entry in fresh),
        coverage=coverage,
        written=len(fresh),
        notes=tuple(notes),
    )


def _why_incomplete(gated: GatedPath, plan: Plan, fresh: list[CaseErrors]) -> str:
    crashed = [entry for entry in fresh if entry.state == CRASHED]
    if crashed:
        return f"it keeps crashing ({crashed[0].reason})"
    if any(entry.state == MEASURED for entry in fresh):
        return "it computes none of the chosen outputs"
    if fresh:
        return f"it declined every case ({fresh[0].reason})"
    dtype = plan.dtypes[0]
    return gated.info.why_not(dtype, plan.params[0]) or "it takes none of the chosen cases"
