"""Putting diagnoses together: one root cause for each defect, from the most harmful, with their ids."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bnaudit.cases.recipe import RANGES
from bnaudit.results import Finding, RootCause, RunData
from bnaudit.results.declarations import Options
from bnaudit.results.findings import Reach
from bnaudit.results.tally import grouped


class Example(NamedTuple):
    finding: Finding
    inputs: bytes | None = None  # an .npz for its script, where they are too many to spell out


class Diagnosis(NamedTuple):
    root: RootCause | None  # None where no cause can be sought
    examples: tuple[Example, ...]  # the root cause speaks of the first
    convention: Options = ()  # of bnaudit.kernel, under which it is no defect


class Filing(NamedTuple):
    """These fields of a run."""

    root_causes: tuple[RootCause, ...]
    findings: tuple[Finding, ...]
    attachments: dict[str, bytes]


def diagnoses_of(run: RunData) -> Iterator[Diagnosis]:
    def example(finding: Finding) -> Example:
        return Example(finding, run.attachments.get(finding.data_file))

    yield from (Diagnosis(root, tuple(map(example, run.findings_of(root)))) for root in run.root_causes)
    loose = (f for f in run.findings if not any(f.id in root.findings for root in run.root_causes))
    for group in grouped(loose, lambda f: (f.target, f.cause)).values():
        yield Diagnosis(None, tuple(map(example, group)))


def _harm(diagnosis: Diagnosis) -> tuple[object, ...]:
    """What is wrong in a user's own code comes before what PyTorch has too, and bugs before the rest.

    An unexplained error follows those with a cause, since it may go once they are fixed.
    """
    root = diagnosis.root
    is_own = not (root and (root.same_as_torch or set(root.paths) <= set(root.inherited_by)))
    is_bug, has_cause = bool(root and root.kind == "logic"), bool(root and root.cause != "unknown")
    return is_own, is_bug, has_cause, max(e.finding.harm for e in diagnosis.examples)


def _are_one(a: Diagnosis, b: Diagnosis) -> bool:
    if not a.root or not b.root:
        first, second = a.examples[0].finding, b.examples[0].finding
        return (
            a.root is b.root
            and (first.target, first.cause, first.title) == (second.target, second.cause, second.title)
            and bool(first.repro)
        )
    pairs = ((a.root, b.examples[0].finding.smallest), (b.root, a.examples[0].finding.smallest))
    # Two overflows, or two unexplained errors, are one only if the conditions of one hold for the other.
    is_met = any(own.hold_for(example) for root, example in pairs for own in root.conditions.values())
    return a.root.identity == b.root.identity and (a.root.is_specific or is_met)


def _as_one_finding(group: Sequence[Example]) -> Example:
    """The first one's example, and the worst case of all."""
    findings = [example.finding for example in group]
    worst = max(findings, key=lambda finding: finding.harm)
    finding = findings[0].but(
        **{name: getattr(worst, name) for name in ("worst", "worst_output", "harmful_from")},
        ranges=tuple(name for name in RANGES if any(name in f.ranges for f in findings)),
        cases=sum(f.cases for f in findings),
        largest=max((f.largest for f in findings if f.largest), default=None),
        reach=findings[0].reach and Reach.combined([f.reach for f in findings if f.reach]),
    )
    return Example(finding, group[0].inputs)


def _joined(lead: Diagnosis, other: Diagnosis) -> Diagnosis:
    groups = grouped((*lead.examples, *other.examples), lambda e: (e.finding.target, e.finding.cause))
    root = lead.root
    if root and other.root:
        theirs = other.root.conditions
        conditions = {
            path: own | theirs.get(path, own)
            for path, own in (root.conditions | theirs | root.conditions).items()
        }
        inherited = tuple(dict.fromkeys((*root.inherited_by, *other.root.inherited_by)))
        root = root.but(conditions=conditions, inherited_by=inherited)
        if (ours := root.if_declared) and (more := other.root.if_declared):
            root = root.but(
                if_declared=ours.but(failing=ours.failing + more.failing, cases=ours.cases + more.cases)
            )
    return Diagnosis(root, tuple(map(_as_one_finding, groups.values())))


def _merged(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    merged: list[Diagnosis] = []
    for diagnosis in diagnoses:
        index = next((i for i, lead in enumerate(merged) if _are_one(lead, diagnosis)), None)
        if index is None:
            merged.append(diagnosis)
        else:
            merged[index] = _joined(merged[index], diagnosis)
    return merged


def filed(diagnoses: Sequence[Diagnosis]) -> Filing:
    """Shards find a defect more than once, and so do the kernels that call PyTorch's."""
    by_name = sorted(diagnoses, key=lambda d: (d.examples[0].finding.target, d.examples[0].finding.title))
    ordered = sorted(_merged(sorted(by_name, key=_harm, reverse=True)), key=_harm, reverse=True)
    others = [(_harm(diagnosis)[0], example) for diagnosis in ordered for example in diagnosis.examples[1:]]
    others.sort(key=lambda pair: (pair[0], pair[1].finding.harm), reverse=True)
    # The example of defect 2 is finding 2, so that its script has the number that the screen shows.
    ranked = [*(diagnosis.examples[0] for diagnosis in ordered), *(example for _, example in others)]
    findings, files = dict[int, Finding](), dict[str, bytes]()
    for number, example in enumerate(ranked, 1):
        finding = example.finding.but(id=f"F{number}", repro=f"repro/F{number}_{example.finding.cause}.py")
        findings[id(example)] = finding
        files |= {finding.data_file: example.inputs} if example.inputs else {}
    roots: list[RootCause] = []
    for root, examples, _ in ordered:
        own = [findings[id(example)] for example in examples]
        if root:
            ids = (own[0].id, *sorted((f.id for f in own[1:]), key=lambda name: int(name[1:])))
            roots.append(root.but(id=f"R{len(roots) + 1}", findings=ids, repro=own[0].repro))
    return Filing(tuple(roots), tuple(findings.values()), files)
