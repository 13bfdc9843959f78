"""A run as the object that `--json` prints. docs/formats.md describes it."""

import json
from typing import Any

import msgspec

from bnaudit.conclusion.advice import advice
from bnaudit.conclusion.outcome import Outcome
from bnaudit.conclusion.phrases import gap_in_words
from bnaudit.conclusion.record import Conclusion
from bnaudit.conclusion.reproducibility import Reproducibility
from bnaudit.results.run import RunData
from bnaudit.results.workloads import WorkloadResult


def summary_of(run: RunData) -> dict[str, Any]:
    conclusion, outcome = Conclusion.of(run), Outcome(run)

    def reaching(workload: WorkloadResult) -> list[str]:
        if any(finding.reach is None for finding in run.findings):  # an older run has only the conditions
            return [root.id for root in run.root_causes if any(map(root.shows_in, workload.measurements))]
        shown = (
            (d.id, own) for d in conclusion.defects for own in d.occurrences if workload.target in own.targets
        )
        return list(
            dict.fromkeys(name for name, own in shown if own.reach and workload.name in own.reach.workloads)
        )

    rows = {
        "results": [
            {**r.to_json(), "outcome": outcome.of(r), **Reproducibility.of(run.counted(r.target))._asdict()}
            for r in run.results
        ],
        "workloads": [{**result.to_json(), "root_causes": reaching(result)} for result in run.workloads],
        "root_causes": [root.summary() for root in run.root_causes],
        "findings": [finding.summary() for finding in run.findings],
        "limits": [limits.fields() for limits in run.limits],
    }
    return {
        "outcome": conclusion.outcome,
        "defects": json.loads(
            json.dumps(msgspec.to_builtins([d.but(occurrences=()) for d in conclusion.defects]))
        ),
        "not_tested": [gap_in_words(gap, in_full=True) for gap in conclusion.gaps],
        "advice": [f"{line.label}: {line.text}" for line in advice(conclusion.comparisons, run.plan.op)],
        "complete": run.whole,
        "op": run.plan.op,
        **{name: [row | {"op": run.plan.op} for row in own] for name, own in rows.items()},
        "spot_check": run.spot_check.fields(),
        "environments": list(run.environments.values()),
        "remarks": list(run.remarks),
        "seconds": run.seconds,
    }
