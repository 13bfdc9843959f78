"""The facts of a conclusion in words. Each has one wording, which every front end uses."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bnaudit.cases.recipe import ORDINARY_RANGES
from bnaudit.conclusion.defects import Defect, Failure
from bnaudit.conclusion.gaps import Gap
from bnaudit.conclusion.path_names import title_of
from bnaudit.conclusion.record import Conclusion
from bnaudit.floats.formats import FP16
from bnaudit.inputs.workloads import NETWORKS
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import OUTPUTS
from bnaudit.results.measurement import FAULTS, FOR_A_TIGHTER_BOUND
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import Grading
from bnaudit.wording import abridged_list, counted, digits, joined, percentage, relative

KINDS = {"logic": "Bug", "precision": "Precision loss"}
BELOW_FP16 = "still less than the error of rounding to fp16"


class Line(NamedTuple):
    label: str
    text: str
    is_code: bool = False  # so it must stay on one line, to be copied


def number_of(name: str) -> str:
    """Defect R2 is shown as 2."""
    return name.removeprefix("R")


def is_below_fp16(error: float) -> bool:
    """Whether it is under the relative error of many values that are each rounded to fp16."""
    return error < 0.4 * FP16.unit_roundoff


def in_proportion(error: float) -> str:
    return f", {BELOW_FP16}" if is_below_fp16(error) else ""


def off_by(error: Grading) -> str:
    return error.reason.rstrip(".") if error.trouble else f"{error.output} is off by {relative(error.error)}"


def heading(defect: Defect, where: str = "") -> str:
    if not defect.kind and not where:
        return defect.title
    source = number_of(defect.may_follow_from)
    kind = f"Possibly due to number {source}" if source else KINDS.get(defect.kind, "Defect")
    return f"{kind}{where and f' in {where}'}: {defect.title[0].lower()}{defect.title[1:]}"


def _fault(failure: Failure) -> str:
    if not failure.output:
        return f"the call fails with {failure.message}" if failure.fault == "crashed" else failure.message
    if failure.fault in ("shape", "dtype"):
        model = (
            (OUTPUTS[failure.output].input or "a statistic")
            if failure.output in OUTPUTS
            else "the reference's"
        )
        return f"{failure.output} does not have the {failure.fault} of {model}"
    words = {
        "non_finite": "is NaN or inf",
        "missing": "is missing",
        "vanished": "should have a NaN or inf, but has none",
    }
    return f"{failure.output} {words.get(failure.fault) or FAULTS[failure.fault]}"


def _values(row: Sequence[str]) -> str:
    return f"[{', '.join(row)}]" if row[1:] else row[0]


def _what_it_gives(failure: Failure) -> str:
    if not failure.index or failure.exact is None:
        return _fault(failure) if failure.fault else f"{failure.output} is over the limit"
    got = "NaN or inf" if failure.got is None else digits(failure.got, failure.exact)
    return (
        f"{failure.output}{list(failure.index)} is {got}, but should be {digits(failure.exact, failure.got)}"
    )


def _example(defect: Defect) -> str:
    words = _what_it_gives(defect.example)
    if row := defect.row:
        inputs = ", ".join(f"{name} = {_values(values)}" for name, values in row.inputs.items())
        got = f"{defect.example.output} = {_values(row.got)}"
        words = f"{inputs} gives {got}, but should give {_values(row.exact)}"
    return f"{words} ({defect.call})" if defect.call else words


def _worst(defect: Defect) -> str:
    fault = defect.nan_in and f"{defect.nan_in} is NaN or inf"
    if not defect.largest:
        return fault
    share, output = defect.largest
    size = f"{output} is off by {percentage(share)} of its peak size"
    got, exact, note = defect.example.got, defect.example.exact, ""
    if got is not None and exact is not None and abs(got - exact) > 2 * share * abs(exact) and share < 1:
        note = " (the example looks worse because its right answer is small)"
    slight = ", which is small, but far more than rounding explains" if is_below_fp16(share) else ""
    return (f"{fault}; where finite, {size}" if fault else size + (defect.kind and slight)) + note


def _networks(names: Sequence[str]) -> str:
    titles = [NETWORKS[name].title if name in NETWORKS else "your model" for name in names]
    others = [f"{len(titles) - 1} other networks"] if titles[2:] else titles[1:]
    return f"layers sized as in {joined([titles[0], *others])}"


def _place_of_worst_impact(defect: Defect) -> str:
    """Empty if the defect is in only one path and dtype."""
    if len({(target.path, target.dtype) for target in defect.targets}) < 2 or not defect.reach:
        return ""
    reaching = [own for own in defect.occurrences if own.reach and own.reach.workloads]
    worst = next(own for own in reaching if own.reach and own.reach.error == defect.reach.error)
    path = f"{worst.paths[0]}, " if defect.paths[1:] else ""
    return f"in {path}{worst.targets[0].describe_kind()}, "


def impact(defect: Defect) -> str:
    reach, tried = defect.reach, defect.workloads_tried
    if not reach or not tried:
        return ""
    if reach.workloads:
        ordered = [name for name in tried if name in reach.workloads] or reach.workloads
        size = "is NaN or missing"
        if reach.error is not None:
            size = f"has a relative error of up to {percentage(reach.error)}{in_proportion(reach.error or 1)}"
        figure = reach.output and f": {_place_of_worst_impact(defect)}{reach.output} {size}"
        return f"it shows on {_networks(ordered)}{figure}"
    if reach.hidden_in:
        return f"it may show on {_networks(reach.hidden_in)}, where another defect would hide it"
    return f"none was seen on sample {_networks(tried)}"


def _if_declared(defect: Defect) -> str:
    if not (tried := defect.if_declared):
        return ""
    left = f"{tried.failing:,} of {tried.cases:,} cases still fail"
    return (
        f"if this is intended, add {tried.declaration}; then {left if tried.failing else 'every case passes'}"
    )


def affected(defect: Defect) -> str:
    kinds = grouped(dict.fromkeys(target.kind for target in defect.targets), lambda kind: kind.dtype)
    return f"{abridged_list(defect.paths, 5)}, in {joined(list(kinds))}"


def lines_of(defect: Defect, folder: Path | None = None, *, for_everyone: bool = False) -> list[Line]:
    """The author of a kernel gets the fix, and its caller the workaround. `folder` is the run's."""
    script = f"python {shlex.quote(str(folder / defect.script))}" if folder and defect.script else ""
    source = number_of(defect.may_follow_from)
    may_only_avoid = not defect.is_yours or defect.same_as_torch
    fix = defect.fix if for_everyone or (defect.is_yours and not source) else ""
    lines = (
        Line("When", defect.when),
        Line("Example", _example(defect)),
        Line("Pattern", defect.pattern),
        Line("At worst", _worst(defect)),
        Line("Impact", impact(defect)),
        Line("Note", "PyTorch's own kernel gives the same wrong answer" if defect.same_as_torch else ""),
        Line("Note", source and f"fix number {source} first, and then run bnaudit again"),
        Line("Workaround", defect.workaround if for_everyone or may_only_avoid else ""),
        Line("Hint" if defect.cause == "unknown" else "Fix", fix),
        Line("Or", _if_declared(defect)),
        Line("Repro", script or defect.replay, is_code=True),
    )
    return [line for line in lines if line.text]


def count_of(defects: Sequence[Defect]) -> str:
    counts = {kind: len(own) for kind, own in grouped(defects, lambda defect: defect.kind).items()}
    if "" in counts:
        return counted(len(defects), "defect")
    losses = counts.get("precision", 0)
    words = [counted(counts["logic"], "bug")] if "logic" in counts else []
    return joined([*words, *([f"{losses} precision loss{'es' if losses > 1 else ''}"] if losses else [])])


def _found(defects: Sequence[Defect]) -> str:
    sure = [defect for defect in defects if not defect.may_follow_from] or defects
    others = len(defects) - len(sure)
    return count_of(sure) + (f", which may explain {counted(others, 'other error')}" if others else "")


def _machine(conclusion: Conclusion) -> str:
    every = conclusion.run.environments.values()
    devices = dict.fromkeys(filter(None, (facts.get("gpu") or facts.get("cpu") for facts in every)))
    versions = dict.fromkeys(facts["torch"] for facts in every if "torch" in facts)
    return " on ".join(
        filter(None, (f"PyTorch {joined(list(versions))}" if versions else "", joined(list(devices))))
    )


def headline(conclusion: Conclusion) -> str:
    """What follows the outcome; or in a survey, stands in its place."""
    run, cases = conclusion.run, counted(conclusion.cases, "test case")
    dtypes = joined(
        list(dict.fromkeys(d for own in conclusion.subjects.values() for d in own)) or run.plan.dtypes
    )
    if conclusion.is_survey:
        machine = _machine(conclusion)
        return f"{OPS[run.plan.op].heading} in {dtypes}: {cases}{machine and f', with {machine}'}"
    names = abridged_list(list(conclusion.subjects), 3) or "the paths chosen"
    subject = f"{names} ({OPS[run.plan.op].title}, {dtypes})"
    if any(path.signature_mismatch for path in run.paths) and len(conclusion.subjects) == 1:
        return f"{subject} could not be tested"
    if conclusion.failing:
        return f"{subject}: {_found(conclusion.counted_defects)}; {conclusion.failing:,} of {cases} failed"
    if conclusion.outcome != "pass":
        return f"{subject}: {'too little' if conclusion.cases else 'nothing'} was tested"
    return f"{subject}: no defect was found in {cases}"


def reasons(conclusion: Conclusion) -> Iterator[Line]:
    """What the headline and the defects leave unsaid."""
    if not conclusion.is_survey:
        outcomes = [
            (outcome, f"{title} in {joined(dtypes)}" if len(conclusion.subjects) > 1 else joined(dtypes))
            for title, own in conclusion.subjects.items()
            for outcome, dtypes in grouped(own, own.__getitem__).items()
        ]
        if len(groups := grouped(outcomes, lambda pair: pair[0])) > 1:
            yield from (
                Line(word.upper(), "; ".join(what for _, what in own)) for word, own in groups.items()
            )
    for objection in conclusion.objections:
        if not objection.is_of_a_defect and not (conclusion.is_survey and conclusion.run.whole):
            yield Line("Why" if not conclusion.is_survey else "Note", objection.text)
    for path in (path for path in conclusion.run.paths if path.normalises_axis_1):
        yield Line(
            "Note",
            f"{title_of(conclusion.run, path.name)} normalises axis 1, which the shapes here show last.",
        )
    ordinary = [m for m in conclusion.run.measurements if m.outputs and m.recipe.range in ORDINARY_RANGES]
    for cause, advice in FOR_A_TIGHTER_BOUND.items():
        if 2 * sum(cause in m.notes for m in ordinary) > len(ordinary):
            yield Line(
                "Note", f"On ordinary inputs the bound is widened by {cause}. For a tighter one, {advice}."
            )
    yield from (Line("Note", remark) for remark in conclusion.run.remarks)


def reproducibility(conclusion: Conclusion) -> list[str]:
    """A sentence for each thing that was found, with the paths that it holds for unless that is all."""
    in_eval = " in eval mode" if OPS[conclusion.run.plan.op].spans_batch else ""
    y = "result" if OPS[conclusion.run.plan.op].has_reference else "y"
    words = {
        ("deterministic", True): "repeating a call gave the same bits",
        ("deterministic", False): "repeating a call gave other bits",
        ("batch_invariant", True): f"a sample's {y} had the same bits in every batch size tried{in_eval}",
        ("batch_invariant", False): f"a sample's {y} had other bits in another batch size{in_eval}",
    }
    every, said = conclusion.reproducibility, []
    for (name, value), text in words.items():
        titles = [title for title, facts in every.items() if getattr(facts, name) is value]
        if titles:
            said.append(text if len(titles) == len(every) else f"in {abridged_list(titles, 3)}, {text}")
    return said


def gap_in_words(gap: Gap, *, in_full: bool = False) -> str:
    why = gap.why if in_full else gap.why.partition(";")[0]
    return f"{gap.path and f'in {gap.path}, '}{gap.what}{why and f' ({why})'}"
