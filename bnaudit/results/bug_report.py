"""A root cause in Markdown, ready to file."""

import re

from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import OUTPUTS
from bnaudit.results.measurement import FAULTS, Measurement
from bnaudit.results.root_causes import KINDS, NONE_FOUND, STAGE_NAMES, WORKAROUND_FLAG, RootCause
from bnaudit.results.run import RunData
from bnaudit.system.version import __version__
from bnaudit.wording import abridged, code_block, counted, printable

_MARKUP = re.compile(r"([\\`*_\[\]<>|&~#@])")


def _text(words: str) -> str:
    """Words that stay words: a kernel's name or message is no markup."""
    return _MARKUP.sub(r"\\\1", " ".join(printable(words).split()))


def _got_and_expected(m: Measurement, output: str) -> str:
    error = m.outputs.get(output)
    if not error:
        return abridged(m.message)
    if not error.index:
        model = OUTPUTS[output].input or "a statistic"
        return f"{output} has {FAULTS[error.fault]}; it must have the shape and dtype of {model}"
    got = "NaN or inf" if error.got is None else repr(error.got)
    return f"{output}{list(error.index)}: got {got}, expected {error.exact!r}"


def bug_report(run: RunData, root: RootCause) -> str:
    findings = run.findings_of(root)
    example = findings[0]
    versions = {**run.environments.get(example.smallest.environment, {}), "bnaudit": __version__}
    data = example.data_file.rpartition("/")[2] if example.data_file in run.attachments else ""
    way = root.tested_workaround
    seen = counted(sum(finding.cases for finding in findings), "failing case")
    sections = {
        "Conditions": f"Of the inputs tried, it happens {_text(root.when)}. Seen in {seen} of "
        + _text(", ".join(dict.fromkeys(str(finding.target) for finding in findings)))
        + ".",
        "To reproduce": code_block(example.script, "python")
        + (
            f"\n\nIt reads its inputs from {_text(data)}, which must lie beside it under its own name."
            if data
            else ""
        ),
        "Got and expected": code_block(_got_and_expected(example.smallest, example.output)),
        "Cause": f"A {KINDS[root.kind]}, which starts in {STAGE_NAMES[root.stage]}. {_text(root.evidence)}"
        f"\n\nSuggested fix: {_text(root.remedy)}",
        **{
            f"{_text(other.title)}, in the same code": code_block(other.script, "python")
            for other in {
                f.cause: f for f in reversed(findings) if f.cause not in (root.cause, "unknown")
            }.values()
        },
        "Workaround": f"{_text(str(way))} The script applies it when run with `{WORKAROUND_FLAG}`."
        if way
        else f"{NONE_FOUND.capitalize()}.",
        "Versions": "\n".join(f"- {_text(name)}: {_text(str(value))}" for name, value in versions.items()),
    }
    title = f"# {OPS[root.op].heading}, {_text(example.path)}: {_text(root.title)}"
    return "\n\n".join([title, *(f"## {heading}\n\n{body}" for heading, body in sections.items())]) + "\n"
