"""A defect as a root cause, with a finding for each path, dtype and params that it shows in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from bnaudit.cases.recipe import COUNTED_RANGES, LAYOUTS, NEARLY_EQUAL_VALUES
from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.defect import Defect, Defects
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.proof import Proof
from bnaudit.diagnose.prove_cause import proof_in
from bnaudit.diagnose.simplify import affordable, simplified
from bnaudit.diagnose.symptom import Symptom
from bnaudit.diagnose.write_up.figures import largest_share, pattern_in, reach_of, short_row
from bnaudit.diagnose.write_up.merging import Diagnosis, Example
from bnaudit.diagnose.write_up.script import standalone_script
from bnaudit.diagnose.write_up.smallest_example import smallest
from bnaudit.diagnose.write_up.try_workarounds import Failure, best_workaround, fixed_by
from bnaudit.executor import Executor
from bnaudit.norms.outputs import FULL_SIZE, GRADIENT_SUFFIX, SAVED_STATISTICS, STAGES
from bnaudit.paths.workarounds import CHANGES
from bnaudit.results import Finding, RootCause, Target
from bnaudit.results.call_facts import facts_of
from bnaudit.results.tally import grouped
from bnaudit.wording import joined

_EXAMPLES_TRIED = 8  # for one on which the defect's own test succeeds
_WORKAROUNDS_TRIED_ON = 7  # inputs, beside the example
_SHOWS_A_PATTERN = 8  # values in a channel
_SAME_ERROR = 0.01  # two kernels whose largest errors are so close, on two inputs, ran the same code
_BEYOND_WORKAROUNDS = ("out_of_bounds", "nondeterminism", "batch_dependence")
_SAME_AS_TORCH = "PyTorch's own kernel fails this case too, in the same way."
_UNPROVED = "It meets this defect's conditions, but no experiment confirmed the cause on these inputs."
_WITHOUT_PARAMETERS = "Here that is only in a call without parameters or running statistics."


@dataclass(frozen=True)
class _Shown:
    """One defect in one path, dtype and params."""

    defect: Defect
    symptoms: list[Symptom]
    example: Symptom
    proof: Proof | None


def _grade(symptom: Symptom) -> tuple[bool, bool]:
    """Sorts errors that are too small to see, visible ones and wrong ones apart."""
    return symptom.is_wrong, symptom.is_visible


def _harm(symptom: Symptom) -> tuple[object, ...]:
    return *_grade(symptom), symptom.severity.rank, symptom.is_non_finite, symptom.share


def _clarity(symptom: Symptom) -> tuple[object, ...]:
    """Which is the best example: a large error in what a network passes on, on small, ordinary inputs."""
    recipe, output = symptom.recipe, symptom.output
    is_returned = output not in SAVED_STATISTICS and not output.endswith(GRADIENT_SUFFIX)
    has_parameters = "parameters" not in recipe.absent
    is_cheap, is_ordinary = recipe.elements <= 4 * CHEAP, recipe.range != "wide"
    return (
        is_returned,
        not recipe.call_kinds,
        has_parameters,
        is_cheap,
        symptom.is_visible,
        recipe.values not in NEARLY_EQUAL_VALUES,
        symptom.is_wrong,
        output in FULL_SIZE,
        is_ordinary,
        output != "dx",
        -recipe.elements,
    )


def _fails_alike_on_torch(lab: Lab, example: Symptom) -> bool:
    """Whether PyTorch's own kernel fails here too, and gives the same wrong answer on two inputs."""
    computes_otherwise = lab.op.has_reference or (lab.path.conventions and not lab.op.spans_batch)
    if lab.path.backend or computes_otherwise or not example.output or example.fault or example.is_costly:
        return False
    # A kernel that overruns its own buffers differs even from itself on some calls, so several are tried.
    fresh = (
        example.seen_in(lab.measure(example.recipe.but(seed=example.recipe.seed + k))) for k in range(1, 6)
    )
    alike = []
    for own in chain([example], filter(None, fresh)):
        seen = lab.observe([own.recipe], on_torch=True, twice=False)
        theirs = own.seen_in(seen[0].measurement) if seen else None
        if not theirs:
            return False
        is_near = abs(theirs.error.max_abs - own.error.max_abs) <= _SAME_ERROR * own.error.max_abs
        alike.append(is_near and theirs.error.non_finite == own.error.non_finite)
        if sum(alike) == 2:
            return True
    return all(alike)  # where no fresh input fails


class WriteUp:
    def __init__(
        self, labs: Sequence[Lab], defects: Defects, assigned: Mapping[Defect, list[Symptom]]
    ) -> None:
        self._labs, self._defects, self._assigned = labs, defects, assigned

    def _lab(self, symptom: Symptom) -> Lab:
        return next(lab for lab in self._labs if lab.runs(symptom.measurement.path))

    def _proof_in(self, defect: Defect, symptom: Symptom) -> Proof | None:
        return proof_in(self._lab(symptom), symptom, defect, self._defects)

    def _others(self, defect: Defect, symptom: Symptom) -> set[Defect]:
        """The other root causes that could be behind a symptom."""
        near = self._defects.of_paths(self._lab(symptom).path.fused).reaching(symptom)
        return set(map(self._defects.root_of, near)) - {self._defects.root_of(defect)}

    def _title_in(self, defect: Defect, symptom: Symptom) -> str:
        """The form that the defect takes in a symptom; empty if it is not proved there."""
        proof = self._proof_in(defect, symptom)
        return proof.title if proof else ""

    def _is_torchs(self, defect: Defect, example: Symptom) -> bool:
        lab = self._lab(example)
        if defect.proof.convention:  # which PyTorch's separate operators may have too, but need not
            return False
        return _fails_alike_on_torch(lab, example)

    def _shrunk(self, defect: Defect, start: Symptom) -> Symptom:
        lab, others, title = self._lab(start), self._others(defect, start), self._title_in(defect, start)

        def keeps_cause(symptom: Symptom) -> bool:
            # On very few values dx is nearly 0, and so is right for nearly any misread weight.
            needs_values = defect.is_unknown or defect.proof.key == ("stride_handling", "parameters")
            if needs_values and symptom.recipe.n < min(_SHOWS_A_PATTERN, start.recipe.n):
                return False
            is_apart = defect.applies(symptom.measurement) and self._others(defect, symptom) <= others
            return (
                is_apart
                and symptom.measurement.target == start.measurement.target
                and self._title_in(defect, symptom) == title
            )

        if (cheaper := affordable(lab, start)).is_costly:
            return start
        plainer = simplified(
            lab,
            cheaper,
            lambda recipe: (
                lab.path_for(recipe).name == start.measurement.path
                and defect.conditions.hold(facts_of(recipe, recipe.threads or lab.plan.threads))
            ),
        )
        return smallest(lab, plainer if keeps_cause(plainer) else start, keeps_cause)

    def _borrowed(self, defect: Defect, model: Symptom, best: Symptom) -> Iterator[Symptom]:
        """Another finding's example, as this one's path would get it."""
        own, lab = best.recipe, self._lab(best)
        recipe = model.recipe.but(dtype=own.dtype, params=own.params)
        for moved in (recipe, recipe.but(strides=own.strides)):
            is_here = lab.path_for(moved).name == best.measurement.path and moved.layout in lab.layouts
            seen = model.seen_in(lab.measure(moved)) if is_here and moved.range in COUNTED_RANGES else None
            is_usable = (
                seen and seen.is_non_finite == model.is_non_finite and defect.applies(seen.measurement)
            )
            if (
                seen
                and is_usable
                and moved.elements <= own.elements
                and _grade(seen) >= min(_grade(model), (False, True))
            ):
                yield seen

    def _shown(self, defect: Defect, symptoms: list[Symptom], models: Sequence[Symptom]) -> _Shown:
        target = symptoms[0].measurement.target
        confirmed = [
            s
            for s in defect.confirmed
            if s.measurement.target == target and s.recipe.layout in self._lab(s).layouts
        ]
        # An overflow is no example of a rounding, though one defect may have both.
        # Nor is a sum one of a misread stride, since it also has whatever lies past the kernel's own buffers.
        ranked = sorted(
            symptoms,
            key=lambda s: (
                s.output in FULL_SIZE or defect.proof.cause != "stride_handling",
                s.is_non_finite == defect.example.is_non_finite,
                not self._others(defect, s),
                _clarity(s),
            ),
            reverse=True,
        )
        lab = self._lab(ranked[0])
        for example in (seen for model in models[-3:] for seen in self._borrowed(defect, model, ranked[0])):
            if proof := self._proof_in(defect, example):
                return _Shown(defect, symptoms, example, proof)
        starts = (*ranked[:_EXAMPLES_TRIED], *sorted(confirmed, key=_clarity, reverse=True)[:2])
        as_titled = (s for s in starts if self._title_in(defect, s) == defect.proof.title)
        if start := next(chain(as_titled, (s for s in starts if self._title_in(defect, s))), None):
            example = self._shrunk(defect, start)
            return _Shown(defect, symptoms, example, self._proof_in(defect, example))
        if defect.example.measurement.target == target:
            return _Shown(defect, symptoms, defect.example, defect.proof)
        return _Shown(defect, symptoms, affordable(lab, ranked[0]), None)

    def _in_each_target(self, defect: Defect) -> list[_Shown]:
        groups: dict[Target, list[Symptom]] = grouped(self._assigned[defect], lambda s: s.measurement.target)
        shown: list[_Shown] = []
        for symptoms in sorted(groups.values(), key=lambda group: max(map(_clarity, group)), reverse=True):
            own = self._shown(defect, symptoms, [s.example for s in shown if s.proof])
            worst = max(symptoms, key=_harm)
            if worst.recipe.elements < own.example.recipe.elements and self._proof_in(defect, worst):
                smaller = self._shrunk(defect, worst)
                own = _Shown(defect, symptoms, smaller, self._proof_in(defect, smaller))
            shown.append(own)
        return shown

    def _failures(self, shown: Sequence[_Shown]) -> list[Failure]:
        """The findings' examples, and inputs of every size, that have no defect which the first one lacks.

        Another defect would be left after a change that removes this one.
        """
        allowed = self._others(shown[0].defect, shown[0].example)
        examples = [o.example for o in shown if o.proof and self._others(o.defect, o.example) <= allowed]
        every = [(own.defect, s) for own in shown for s in own.symptoms if s.recipe.elements <= 16 * CHEAP]
        sample = every[:: len(every) // (8 * _WORKAROUNDS_TRIED_ON) + 1]
        alone = [s for defect, s in sample if self._others(defect, s) <= allowed] or [s for _, s in sample]
        alone = sorted(
            {s.measurement.path + repr(s.recipe): s for s in alone}.values(), key=lambda s: s.recipe.elements
        )
        picked = (
            alone[i * (len(alone) - 1) // (_WORKAROUNDS_TRIED_ON - 1)]
            for i in range(_WORKAROUNDS_TRIED_ON)
            if alone
        )
        return [(self._lab(s), s) for s in (*examples, *picked)]

    def _example(self, shown: _Shown, change: str, is_torchs: bool) -> Example:
        small, symptoms, lab, proof = shown.example, shown.symptoms, self._lab(shown.example), shown.proof
        worst = max(symptoms, key=_harm)
        cause, title = (
            (proof.cause, shown.defect.proof.title) if proof else ("unknown", CAUSES["unknown"].title)
        )
        is_fixed = change and fixed_by((lab, small), change)
        script, inputs = standalone_script(
            lab, small, title, CHANGES[change] if is_fixed else None, proof=shown.defect.proof
        )
        evidence = [proof.evidence if proof else _UNPROVED]
        if small.recipe.params == "fp32" and all(
            s.recipe.weights == s.recipe.running == "absent" for s in symptoms
        ):
            evidence.append(_WITHOUT_PARAMETERS)
        if is_torchs:
            evidence.append(_SAME_AS_TORCH)
        finding = Finding(
            "",
            cause,
            title,
            " ".join(evidence),
            shown.defect.proof.remedy,
            output=small.output,
            worst=worst.measurement,
            worst_output=worst.output,
            smallest=small.measurement,
            ranges=tuple(name for name in COUNTED_RANGES if any(s.recipe.range == name for s in symptoms)),
            cases=len({id(s.measurement) for s in symptoms}),
            script=script,
            harmful_from=min(
                (s.recipe.range for s in symptoms if _grade(s) == _grade(worst)), key=COUNTED_RANGES.index
            ),
            row=short_row(lab, small),
            pattern=pattern_in(lab, small, shown.defect.proof),
            largest=largest_share(symptoms),
            reach=reach_of(shown.defect, small.measurement.target, self._assigned),
        )
        return Example(finding, inputs)

    def _diagnosis(self, root: Defect, members: list[Defect]) -> Diagnosis:
        shown = [own for defect in members for own in self._in_each_target(defect)]

        def as_lead(own: _Shown) -> tuple[object, ...]:
            is_bare_path = not self._lab(own.example).path.fused
            is_first = -list(STAGES).index(own.defect.stage), own.defect.proof.cause != "range_overflow"
            return (
                bool(own.proof),
                is_bare_path,
                is_first,
                bool(own.proof and own.proof.title == own.defect.proof.title),
                not own.example.fault,
                own.example.is_visible,
                -LAYOUTS.index(own.example.recipe.layout),  # so that a script has no strides for no reason
                own.example.is_wrong,
                -len(self._others(own.defect, own.example)),
                _clarity(own.example),
            )

        lead = max(shown, key=as_lead)
        shown.sort(key=lambda own: own is not lead)
        defect, lab = lead.defect, self._lab(lead.example)
        change, workaround = "", None
        # Any second call might pass, and a copy of a tensor has no guard zones to show a read or write.
        if (
            defect.proof.cause not in _BEYOND_WORKAROUNDS
            and defect.proof.mechanism != "history"
            and not lab.op.has_reference
        ):
            change, workaround = best_workaround((lab, lead.example), self._failures(shown)) or ("", None)
        is_torchs = self._is_torchs(defect, lead.example)
        examples = tuple(self._example(own, change, is_torchs) for own in shown)
        paths = tuple(dict.fromkeys(own.example.measurement.path for own in shown))
        also = list(dict.fromkeys(d.proof.title for d in members if d is not defect and not d.is_unknown))
        losses = joined([title[0].lower() + title[1:] for title in also if title != defect.proof.title])
        more = losses and f" The same code has more losses in that format: {losses}."
        if defect.proof.cause == "low_precision_accumulation" and any(
            s.is_non_finite for s in defect.confirmed
        ):
            more += " On large values it overflows that format too."
        implementation = f"torch.{lab.path.device.partition(':')[0]}" if is_torchs else lab.path.backend
        home = self._lab(root.example)
        cause = RootCause(
            "",
            defect.proof.kind or "logic",
            defect.proof.cause,
            defect.stage,
            defect.proof.title,
            examples[0].finding.evidence + more,
            defect.proof.remedy,
            conditions=dict.fromkeys(paths, root.conditions),
            identity=(implementation or lab.path.name, *defect.proof.key),
            tested_workaround=workaround,
            inherited_by=tuple(path for path in paths if not home.runs(path)),
            same_as_torch=is_torchs,
            op=lab.plan.op,
        )
        return Diagnosis(cause, examples, defect.proof.convention)

    def diagnoses(self, executor: Executor) -> list[Diagnosis]:
        """They are written side by side."""
        with_cases = (defect for defect, symptoms in self._assigned.items() if symptoms)
        families = grouped(with_cases, self._defects.root_of)

        @np.errstate(all="ignore")  # which holds for one thread
        def task(root: Defect) -> tuple[Defect, Diagnosis]:
            return root, self._diagnosis(root, families[root])

        written = dict(executor.each(task, families))
        return [written[root] for root in families]
