"""Whether identical calls give different results. If they do, no other experiment can be trusted."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from bnaudit.cases.recipe import COUNTED_RANGES, Recipe
from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.error_pattern import pattern_of, wrong_tail
from bnaudit.diagnose.lab import CHEAP, Lab, Trial
from bnaudit.diagnose.simplify import plain, plainest_strides
from bnaudit.diagnose.symptom import CLEAR, Symptom, capped_ratio
from bnaudit.diagnose.write_up.figures import largest_share
from bnaudit.diagnose.write_up.merging import Diagnosis, Example
from bnaudit.diagnose.write_up.script import standalone_script
from bnaudit.executor import Observation
from bnaudit.results import Finding, Measurement, RootCause
from bnaudit.results.conditions import Conditions
from bnaudit.results.tally import grouped

CAUSE = "nondeterminism"
_RERUN, _SUSPECTS = 8, 2  # calls that are made once more; and cases that are then run many times
_CALLS = 200  # which meet a defect of one call in 30 all but once in a thousand times
_FEWEST_CALLS, _BUDGET = 12, 1 << 24  # and elements in all
_SETTLING = 2  # calls, after which what earlier inputs left behind is gone
_APART = 1.05  # times: far more than the order of atomic additions changes a large error
_SURE = 14  # times the calls that one failure takes: a script then misses it once in a million runs


def _error_size(m: Measurement) -> float:
    """0 for an error that the order of a sum could cause or remove."""
    large = [e for e in m.outputs.values() if e.verdict == "wrong" and capped_ratio(e) > CLEAR]
    return max((math.inf if e.fault else e.max_abs for e in large), default=0.0)


def _differ(first: Measurement, second: Measurement) -> bool:
    low, high = sorted(map(_error_size, (first, second)))
    return bool(first.outputs and second.outputs) and high > _APART * low


def _suspects(lab: Lab, failures: Sequence[Measurement]) -> Iterator[Recipe]:
    by_size = sorted(failures, key=lambda m: m.recipe.elements)
    yield from (
        m.recipe for m in by_size if m.fault == "second_call" or (not m.repeatable and _error_size(m))
    )
    large = [m for m in by_size if _error_size(m)]
    large = [m for m in large if m.recipe.elements <= 16 * CHEAP] or large[:1]
    for m in large[:: len(large) // _RERUN + 1]:
        again = lab.observe([m.recipe] * max(1, _RERUN // len(large)), twice=False)
        if any(_differ(m, seen.measurement) for seen in again):
            yield m.recipe


def _varying(lab: Lab, recipe: Recipe) -> list[Observation]:
    """Many identical calls, if their error comes and goes. One that only grows is state that piles up."""
    count = max(_FEWEST_CALLS, min(_CALLS, _BUDGET // recipe.elements))
    calls = lab.observe([recipe] * (_SETTLING + count), twice=False, keep_outputs=recipe.elements <= CHEAP)
    settled = [seen.measurement for seen in calls[_SETTLING:]]
    rises = {_error_size(b) > _error_size(a) for a, b in pairwise(settled) if _differ(a, b)}
    return calls[_SETTLING:] if len(rises) == 2 else []


def _proof(lab: Lab, suspect: Recipe) -> tuple[Symptom, str, int] | None:
    """The worst of many calls, what they showed, and the calls that it takes to see that for sure."""
    # A misread stride or offset also meets other memory on each call, and has an experiment of its own.
    dense = suspect.but(strides=plainest_strides(lab.layouts), storage=Recipe().storage)
    tried = (lab.on_plain_shapes(plain(dense))[-1], dense if suspect.layout == "strided" else suspect)
    calls = next(filter(None, (_varying(lab, recipe) for recipe in tried if lab.can_run(recipe))), None)
    if not calls:
        return None
    worst = max(calls, key=lambda seen: _error_size(seen.measurement))
    symptom = next(s for s in Symptom.all_in(worst.measurement) if s.output and s.is_wrong)
    wrong = sum(bool(_error_size(seen.measurement)) for seen in calls)
    words = f"{wrong} of {len(calls)} identical calls were wrong, and they did not all give the same result."
    if worst.arrays and not symptom.fault:
        trial = Trial(
            lab.values(symptom.recipe), lab.conventions, worst.measurement, worst.arrays, worst.expected
        )
        known = trial.expected.get(symptom.output)
        has_tail = (
            known and known.kind == "unwritten"
            if lab.op.has_reference
            else wrong_tail(trial, symptom.output)[0]
        )
        if wrong == len(calls) and has_tail:  # it is never written
            return None
        words += f" In the worst, {pattern_of(trial, symptom.output).removeprefix('In ')}"
    changes = sum(_differ(a.measurement, b.measurement) for a, b in pairwise(calls))
    return symptom, words, math.ceil(2 * _SURE * len(calls) / changes)


def nondeterminism(labs: Sequence[Lab], measured: Sequence[Measurement]) -> Diagnosis | None:
    """The one defect of an implementation whose results vary, with every failure of the run under it."""
    failures = [m for m in measured if m.exceeds() and not m.fatal]
    for lab in labs:
        own = [m for m in failures if lab.runs(m.path)]
        for suspect in islice(_suspects(lab, own), _SUSPECTS):
            if found := _proof(lab, suspect):
                return _written_up(lab, *found, own)
    return None


def _written_up(lab: Lab, example: Symptom, words: str, calls: int, failures: list[Measurement]) -> Diagnosis:
    cause, examples = CAUSES[CAUSE], []
    script, inputs = standalone_script(lab, example, cause.title, calls=calls)
    for own in grouped((example.measurement, *failures), lambda m: m.target).values():
        worst = max(own, key=lambda m: m.severity_in())
        finding = Finding(
            "",
            CAUSE,
            cause.title,
            words,
            cause.remedy,
            output=example.output if own[0] is example.measurement else own[0].worst_output or "",
            worst=worst,
            worst_output=worst.worst_output or "",
            smallest=own[0],
            ranges=tuple(name for name in COUNTED_RANGES if any(m.recipe.range == name for m in own)),
            cases=sum(m is not example.measurement for m in own),
            script=script,
            pattern=words,
            largest=largest_share(symptom for m in own for symptom in Symptom.all_in(m)),
        )
        examples.append(Example(finding, inputs))
    root = RootCause(
        "",
        cause.kind,
        CAUSE,
        "call",
        cause.title,
        words,
        cause.remedy,
        conditions={each.finding.path: Conditions(were_sought=False) for each in examples},
        identity=(lab.path.backend or lab.path.name, CAUSE),
        op=lab.plan.op,
    )
    return Diagnosis(root, tuple(examples))
