"""What an audit finds, as plain data. Nothing here imports NumPy."""

from bnaudit.results.analysis import Finding, SafeLimits, SpotCheck
from bnaudit.results.measurement import (
    LIMIT,
    LIMIT_BITS,
    OUTPUTS,
    ULP_BIN_EDGES,
    Measurement,
    OutputError,
    Target,
    bits_lost,
    worst_verdict,
)
from bnaudit.results.run import PathInfo, Plan, RunData
from bnaudit.results.summary import Result, Tally

__all__ = [
    "LIMIT",
    "LIMIT_BITS",
    "OUTPUTS",
    "ULP_BIN_EDGES",
    "Finding",
    "Measurement",
    "OutputError",
    "PathInfo",
    "Plan",
    "Result",
    "RunData",
    "SafeLimits",
    "SpotCheck",
    "Tally",
    "Target",
    "bits_lost",
    "worst_verdict",
]
