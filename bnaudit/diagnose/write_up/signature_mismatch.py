"""The root cause for a kernel that cannot be called as it is declared. It needs no experiment."""

from collections.abc import Sequence

from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import Symptom
from bnaudit.diagnose.write_up.merging import Diagnosis, Example
from bnaudit.diagnose.write_up.script import standalone_script
from bnaudit.results import Finding, Measurement, RootCause
from bnaudit.results.conditions import Conditions
from bnaudit.results.tally import grouped

_TITLE = "bnaudit cannot call it as it is declared"


def of_mismatch(lab: Lab, failures: Sequence[Measurement]) -> Diagnosis:
    remedy = f"{lab.path.signature_mismatch[0].upper()}{lab.path.signature_mismatch[1:]}."
    examples = []
    for own in grouped(failures, lambda m: m.target).values():
        worst = max(own, key=lambda m: m.severity_in())
        symptom = Symptom.all_in(worst)[0]
        evidence = f"The call ends with: {worst.reason[:200]}" if not worst.outputs else symptom.describe()
        script, inputs = standalone_script(lab, symptom, _TITLE)
        finding = Finding(
            "",
            "unknown" if worst.outputs else "crash",
            _TITLE,
            evidence,
            remedy,
            output=symptom.output,
            worst=worst,
            worst_output=symptom.output,
            smallest=worst,
            ranges=(worst.recipe.range,),
            cases=len(own),
            script=script,
            harmful_from=worst.recipe.range,
        )
        examples.append(Example(finding, inputs))
    lead = examples[0].finding
    root = RootCause(
        "",
        "logic",
        lead.cause,
        "call",
        _TITLE,
        lead.evidence,
        remedy,
        conditions={lab.path.name: Conditions(were_sought=False)},
        identity=(lab.path.name, "signature"),
        op=lab.plan.op,
    )
    return Diagnosis(root, tuple(examples))
