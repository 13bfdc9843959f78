"""A defect in Markdown, ready to file."""

from bnaudit.conclusion.defects import of_root_cause
from bnaudit.conclusion.path_names import title_of
from bnaudit.conclusion.phrases import affected, lines_of
from bnaudit.norms.ops import OPS
from bnaudit.results.root_causes import WORKAROUND_FLAG, RootCause
from bnaudit.results.run import RunData
from bnaudit.system.version import __version__
from bnaudit.wording import code_block, markdown_text


def bug_report(run: RunData, root: RootCause) -> str:
    defect, (example, *others) = of_root_cause(run, root), run.findings_of(root)
    facts = [f"- **Seen in:** {markdown_text(affected(defect))}"]
    lines = (line for line in lines_of(defect, for_everyone=True) if not line.is_code)
    facts += (f"- **{line.label}:** {markdown_text(line.text)}" for line in lines)
    script = [code_block(example.script, "python")]
    if example.data_file in run.attachments:
        data = markdown_text(example.data_file.rpartition("/")[2])
        script.append(f"It reads its inputs from {data}, which must lie beside it under the same name.")
    if (
        (tested := root.tested_workaround)
        and tested.is_in(example.script)
        and defect.workaround == root.workaround
    ):
        script.append(f"With `{WORKAROUND_FLAG}`, the script applies the workaround.")
    effects = {f.cause: f for f in reversed(others) if f.cause not in (root.cause, "unknown")}
    versions = {**run.environments.get(example.smallest.environment, {}), "bnaudit": __version__}
    sections = {
        "What happens": "\n".join(facts),
        "To reproduce": "\n\n".join(script),
        "Evidence for the cause": markdown_text(root.evidence),
        **{
            f"In the same code: {markdown_text(f.title)}": code_block(f.script, "python")
            for f in effects.values()
        },
        "Versions": "\n".join(
            f"- {markdown_text(name)}: {markdown_text(value)}" for name, value in versions.items()
        ),
    }
    path = run.path_info(example.path)
    where = title_of(run, path.name) if path.is_kernel else path.summary or path.name
    title = f"# {OPS[root.op].heading} in {markdown_text(where)}: {markdown_text(root.title)}"
    return "\n\n".join([title, *(f"## {heading}\n\n{body}" for heading, body in sections.items())]) + "\n"
