"""What an audit finds, as plain data. Nothing here imports NumPy."""

from bnaudit.results.findings import Finding, SafeLimits, SpotCheck
from bnaudit.results.measurement import ULP_BIN_EDGES, Measurement, OutputError, Target
from bnaudit.results.plan import PathInfo, Plan
from bnaudit.results.root_causes import RootCause, Workaround
from bnaudit.results.run import RunData
from bnaudit.results.severity import LIMIT, LIMIT_BITS, Severity, bits_lost, worst_verdict
from bnaudit.results.tally import Result, Tally

__all__ = [
    "LIMIT",
    "LIMIT_BITS",
    "ULP_BIN_EDGES",
    "Finding",
    "Measurement",
    "OutputError",
    "PathInfo",
    "Plan",
    "Result",
    "RootCause",
    "RunData",
    "SafeLimits",
    "Severity",
    "SpotCheck",
    "Tally",
    "Target",
    "Workaround",
    "bits_lost",
    "worst_verdict",
]
