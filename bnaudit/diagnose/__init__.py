"""From failing cases to findings: causes, smallest inputs, scripts and safe limits. See docs/findings.md."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from bnaudit.recipe import RANGES
from bnaudit.results import Finding


class Diagnosis(NamedTuple):
    finding: Finding
    inputs: bytes | None = None  # an .npz for its script, where they are too many to spell out


def one_for_each_cause(diagnoses: Iterable[Diagnosis]) -> list[Diagnosis]:
    """One for each path, dtype, params and cause."""
    groups: dict[object, list[Diagnosis]] = {}
    for diagnosis in diagnoses:
        groups.setdefault((diagnosis.finding.target, diagnosis.finding.cause), []).append(diagnosis)
    return [_as_one(group) for group in groups.values()]


def _as_one(group: list[Diagnosis]) -> Diagnosis:
    finding, inputs = max(group, key=lambda d: d.finding.harm)
    ranges = tuple(name for name in RANGES if any(name in d.finding.ranges for d in group))
    return Diagnosis(replace(finding, ranges=ranges, cases=sum(d.finding.cases for d in group)), inputs)


def numbered(diagnoses: Iterable[Diagnosis]) -> tuple[tuple[Finding, ...], dict[str, bytes]]:
    """The findings from the most harmful, with their ids, and the files that their scripts read."""
    by_name = sorted(diagnoses, key=lambda d: (d.finding.target, d.finding.cause))
    findings, files = [], {}
    for number, (finding, inputs) in enumerate(
        sorted(by_name, key=lambda d: d.finding.harm, reverse=True), 1
    ):
        stem = f"repro/F{number}_{finding.cause}"
        findings.append(replace(finding, id=f"F{number}", repro=f"{stem}.py"))
        if inputs:
            files[f"{stem}.npz"] = inputs
    return tuple(findings), files
