"""A run as the object that `--json` prints. docs/formats.md describes it."""

from typing import Any

from bnaudit.results.pass_or_fail import Outcome
from bnaudit.results.run import RunData


def summary_of(run: RunData) -> dict[str, Any]:
    outcome = Outcome(run)
    rows = {
        "results": [result.to_json() | {"outcome": outcome.of(result)} for result in run.results],
        "workloads": [
            {**result.to_json(), "root_causes": [root.id for root in run.touching(result.measurements)]}
            for result in run.workloads
        ],
        "root_causes": [root.summary() for root in run.root_causes],
        "findings": [finding.summary() for finding in run.findings],
        "limits": [limits.fields() for limits in run.limits],
    }
    return {
        "outcome": outcome.word,
        "complete": run.whole,
        "op": run.plan.op,
        **{name: [row | {"op": run.plan.op} for row in own] for name, own in rows.items()},
        "spot_check": run.spot_check.fields(),
        "environments": list(run.environments.values()),
        "remarks": list(run.remarks),
        "seconds": run.seconds,
    }
