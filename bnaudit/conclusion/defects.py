"""A defect, as every front end shows it."""

import re
from collections.abc import Iterator, Sequence
from os.path import basename

from bnaudit import paths as registry
from bnaudit.conclusion.outcome import Outcome
from bnaudit.conclusion.path_names import title_of
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import STAGES
from bnaudit.results import Finding, Measurement, OutputError, RootCause, RunData, Target
from bnaudit.results.findings import Reach, Row
from bnaudit.results.replaying import replay_command, selector_for
from bnaudit.results.root_causes import IfDeclared
from bnaudit.results.strictness import Strictness
from bnaudit.results.tally import grouped
from bnaudit.system.records import Record


class Failure(Record, frozen=True):
    """What is wrong with one output, or with a whole call."""

    output: str = ""
    fault: str = ""  # a key of FAULTS, or `crashed`
    message: str = ""  # of a whole call
    index: tuple[int, ...] = ()  # of the worst element
    got: float | None = None
    exact: float | None = None

    @classmethod
    def of(cls, output: str, error: OutputError) -> "Failure":
        return cls(output, error.fault, "", error.index, error.got, error.exact)

    @classmethod
    def in_call(cls, m: Measurement, output: str) -> "Failure":
        if output in m.outputs:
            return cls.of(output, m.outputs[output]).but(index=m.index_in(output))
        frames = re.findall(r'^  File "(.+)", line (\d+)', m.message, re.MULTILINE)
        place = f", at line {frames[-1][1]} of {basename(frames[-1][0])}" if frames else ""
        return cls(fault=m.fault or "crashed", message=m.reason + place)


class Defect(Record, frozen=True, kw_only=True):
    title: str
    example: Failure
    call: str = ""  # the example's input
    row: Row | None = None  # and its numbers, if they are few
    id: str = ""
    kind: str = ""  # `logic` or `precision`; empty where that is not known
    cause: str = ""
    counts: bool = True  # toward the outcome
    is_yours: bool = True  # so the reader can fix it. In a built-in path they can only avoid it
    targets: tuple[Target, ...] = ()
    paths: tuple[str, ...] = ()  # by their titles
    cases: int = 0
    when: str = ""
    pattern: str = ""
    evidence: str = ""
    nan_in: str = ""  # an output that is NaN or inf on some input, where it should be finite
    largest: tuple[float, str] | None = None  # error, as a share of its output's size; and that output
    reach: Reach | None = None
    workloads_tried: tuple[str, ...] = ()
    fix: str = ""
    workaround: str = ""
    if_declared: IfDeclared | None = None
    same_as_torch: bool = False
    may_follow_from: str = ""  # the id of another, which its example has too
    script: str = ""  # within the run's folder
    replay: str = ""  # a command that needs no folder
    occurrences: "tuple[Defect, ...]" = ()  # the same for each of its findings


def _replay(run: RunData, m: Measurement) -> str:
    is_replayable = run.path_info(m.path).is_kernel or m.path in registry.registered()
    selector = selector_for(run.path_info(m.path)) if is_replayable else ""
    return selector and replay_command(selector, m.recipe, m.threads)


def _in_target(run: RunData, example: Measurement, output: str, title: str) -> Defect:
    return Defect(
        title=title,
        example=Failure.in_call(example, output),
        call=example.recipe.describe(),
        is_yours=example.path not in registry.built_in(),
        targets=(example.target,),
        paths=(title_of(run, example.path),),
        replay=_replay(run, example),
    )


def _by_alternative(run: RunData, root: RootCause, finding: Finding) -> str:
    """The setting that picks another path, if that path passes wherever this defect shows."""
    known = registry.built_in().get(finding.path)
    if not known or not known.alternative:
        return ""
    theirs = run.by_target.get(finding.target._replace(path=known.alternative.path), [])
    failing = {m.recipe: m for m in run.by_target[finding.target] if root.shows_in(m)}
    pairs = [(failing[m.recipe], m) for m in theirs if m.recipe in failing and not m.is_declined]
    left = (other.exceeds(outputs=[n for n, e in own.outputs.items() if e.exceeds()]) for own, other in pairs)
    return known.alternative.words if pairs and not any(left) else ""


def _possible_source(run: RunData, root: RootCause, finding: Finding) -> str:
    """A defect's thresholds mark where it was recognised. Beyond them, a trace of it can remain."""
    if root.is_specific:
        return ""
    others = (each for each in run.root_causes if each.is_specific and finding.path in each.paths)
    reaching = [each for each in others if finding.output in STAGES[each.stage]]
    sources = [each for each in reaching if each.applies_to(finding.smallest)]
    if root.cause == "unknown":
        alike = (each for each in reaching if each.kind == root.kind)
        sources += (r for r in alike if r.conditions[finding.path].of_flags().hold_for(finding.smallest))
    return sources[0].id if sources else ""


def _occurrence(run: RunData, root: RootCause | None, finding: Finding) -> Defect:
    worst = Failure.in_call(finding.worst, finding.worst_output)
    largest = None if worst.fault else (finding.worst.share_in(worst.output), worst.output)
    tried = (
        w.name for w in run.workloads if w.target == finding.target and any(m.outputs for m in w.measurements)
    )
    defect = _in_target(run, finding.smallest, finding.output, finding.title).but(
        row=finding.row,
        call=finding.smallest.recipe.describe(one_row=bool(finding.row)),
        id=finding.id,
        cause=finding.cause,
        cases=finding.cases,
        pattern=finding.pattern,
        evidence=finding.evidence,
        nan_in=worst.output if worst.fault == "non_finite" else "",
        largest=finding.largest or largest,
        reach=finding.reach if run.whole else None,
        workloads_tried=tuple(dict.fromkeys(tried)),
        fix=finding.remedy,
        script=finding.repro,
    )
    if not root:
        return defect
    conditions, tested = root.conditions[finding.path], root.tested_workaround
    is_tried = tested and (tested.otherwise or tested.is_in(finding.script))
    return defect.but(
        kind="" if run.path_info(finding.path).signature_mismatch else root.kind,
        when=conditions.describe(OPS[root.op]) if conditions.were_sought else "",
        workaround=_by_alternative(run, root, finding) or (is_tried and root.workaround) or "",
        if_declared=root.if_declared,
        same_as_torch=root.same_as_torch,
        may_follow_from=_possible_source(run, root, finding),
        replay="" if root.cause == "nondeterminism" else defect.replay,  # one more call shows nothing
    )


def _together(parts: Sequence[Defect]) -> Defect:
    """With the first one's example, and the worst of all."""
    reaches = [part.reach for part in parts if part.reach]
    return parts[0].but(
        targets=tuple(dict.fromkeys(target for part in parts for target in part.targets)),
        paths=tuple(dict.fromkeys(path for part in parts for path in part.paths)),
        cases=sum(part.cases for part in parts),
        nan_in=next((part.nan_in for part in parts if part.nan_in), ""),
        largest=max((part.largest for part in parts if part.largest), default=None),
        reach=Reach.combined(reaches) if reaches else None,
        workloads_tried=tuple(dict.fromkeys(name for part in parts for name in part.workloads_tried)),
        occurrences=tuple(parts),
    )


def of_root_cause(run: RunData, root: RootCause) -> Defect:
    parts = [_occurrence(run, root, finding) for finding in run.findings_of(root)]
    titles = (title_of(run, path.name) for path in run.paths if path.name in root.paths)
    return _together(parts).but(
        paths=tuple(titles), id=root.id, title=root.title, cause=root.cause, evidence=root.evidence
    )


def _failing_outputs(m: Measurement, strictness: Strictness) -> list[str]:
    """With an empty name for a failure of the whole call."""
    own = [name for name, error in strictness.errors_in(m).items() if strictness.rejects(error)]
    return ["", *own] if m.exceeds(outputs=()) else own


def _undiagnosed(run: RunData, title: str, failing: list[Measurement], strictness: Strictness) -> Defect:
    failures = [(m, output) for m in failing for output in _failing_outputs(m, strictness)]
    finite = [
        (m.share_in(output), output) for m, output in failures if output and not m.outputs[output].fault
    ]
    m, output = min(failures, key=lambda pair: pair[0].recipe.elements)
    defect = _in_target(run, m, output, title)
    # The element on record is the worst by the ratio, which need not be the one that is over in ULPs.
    is_by_ulps = output and not m.outputs[output].fault and not strictness.is_over_ratio(m.outputs[output])
    return defect.but(
        example=Failure(output) if is_by_ulps else defect.example,
        targets=tuple(dict.fromkeys(each.target for each in failing)),
        cases=len(failing),
        nan_in=next((output for m, output in failures if output and m.outputs[output].non_finite), ""),
        largest=max(finite, default=None),
    )


def _diagnosed(run: RunData, outcome: Outcome) -> Iterator[Defect]:
    strictness, by_path = outcome.strictness, grouped(outcome.rejected, lambda m: m.path)
    for root in run.root_causes:
        rejected = (m for path in root.paths for m in by_path.get(path, ()) if m.exceeds())
        outputs = (name for m in rejected if root.applies_to(m) for name in _failing_outputs(m, strictness))
        counts = any(not name or name in STAGES[root.stage] for name in outputs)
        yield of_root_cause(run, root).but(counts=counts)
    # A run of version 1 has findings alone.
    loose = (f for f in run.findings if not any(f.id in root.findings for root in run.root_causes))
    for findings in grouped(loose, lambda finding: finding.title).values():
        counts = any(f.path in by_path and set(f.ranges) & set(strictness.ranges) for f in findings)
        yield _together([_occurrence(run, None, finding) for finding in findings]).but(counts=counts)


def _beside_side_effects(defect: Defect, every: Sequence[Defect]) -> Defect:
    """It cannot be said to spare real networks, if they meet what may be its side effect."""
    may_reach = any(
        each.may_follow_from == defect.id and each.reach and each.reach.workloads for each in every
    )
    return defect.but(reach=None) if may_reach and defect.reach and not defect.reach.workloads else defect


def defects_of(run: RunData, outcome: Outcome) -> tuple[Defect, ...]:
    """Every failure that the outcome rests on is under one of them, whether or not a cause was sought."""
    diagnosed = list(_diagnosed(run, outcome))
    defects = [_beside_side_effects(defect, diagnosed) for defect in diagnosed]
    explained = {target.path for defect in defects if defect.counts for target in defect.targets}

    def title(m: Measurement) -> str:
        if not m.exceeds():
            return f"It is over your limit of {outcome.strictness.describe_limits()}"
        if m.recipe.range == "extreme":
            return "It fails on extreme values, for which no cause is sought"
        return "" if m.path in explained else "It fails, and no cause was sought"

    for (_, words), failing in grouped(outcome.rejected, lambda m: (m.path, title(m))).items():
        defects += [_undiagnosed(run, words, failing, outcome.strictness)] if words else []
    return tuple(defects)
