"""A finished run, for use from Python."""

from bnaudit.report.interactive.run import Run

__all__ = ["Run"]
