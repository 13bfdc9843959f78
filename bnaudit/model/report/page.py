"""A model's audit as one self-contained page."""

from functools import partial
from pathlib import Path

from markupsafe import Markup

from bnaudit.floats.formats import FORMATS
from bnaudit.model import conclusion
from bnaudit.model.layers.kernel_totals import kernel_columns
from bnaudit.model.records import Assessment, KernelError
from bnaudit.model.report.plots import PLOTS
from bnaudit.report.cells import Cell
from bnaudit.report.embedding import chart
from bnaudit.report.page import render
from bnaudit.store.files import write_atomically
from bnaudit.tracing.drift import FRAGILE_ROUNDOFFS, STALL_LIMIT

_CAPTIONS = {
    "error": (
        "Error of each layer",
        "on its fp32 input, rounded, so that no layer pays for another. NaN is at the top.",
    ),
    "offset": ("What each layer is given", "Rounding x costs more as |mean|/std grows."),
    "variance": (
        "Running variances",
        "An underflow is harmless far below eps. The scale is cut off at the bottom.",
    ),
    "stall": (
        "Where running statistics can stall",
        "if they are cast and trained: an update under half a ULP is lost.",
    ),
    "drift": (
        "Drift of the running statistics",
        "The worst channel of any layer, against the float64 model.",
    ),
}


def loss(error: KernelError | None, dtype: str) -> Cell | None:
    if error is None or error.verdict == "unsupported":
        return None
    return Cell(error.verdict, error.ratio, error.size_ulps * FORMATS[dtype].unit_roundoff, error.non_finite)


def _figures(result: Assessment) -> list[tuple[str, str, Markup]]:
    has_statistics = any(layer.largest_running_var is not None for layer in result.layers)
    shown = {
        "variance": has_statistics and result.mode == "eval",
        "stall": result.dtype != "fp32" and any(layer.stall_shift for layer in result.layers),
        "drift": any(policy.drift for policy in result.policies),
    }
    return [
        (
            heading,
            caption,
            chart(
                partial(PLOTS[name], result=result), f"{heading}, {result.dtype} {result.mode}", (5.4, 2.9)
            ),
        )
        for name, (heading, caption) in _CAPTIONS.items()
        if shown.get(name, True)
    ]


def write_model_report(audit: object, file: Path) -> None:
    helpers = {"figures": _figures, "kernel_columns": kernel_columns, "loss": loss, "conclusion": conclusion}
    limits = {"FRAGILE_ROUNDOFFS": FRAGILE_ROUNDOFFS, "STALL_LIMIT": STALL_LIMIT}
    write_atomically(file, render("model.html", "bnaudit.model.report", audit=audit, **helpers, **limits))
