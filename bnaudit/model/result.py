"""The object that `bnaudit.audit_model` returns."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnaudit.errors import InputError, unknown
from bnaudit.floats.formats import parse_format
from bnaudit.model.policies.advice import Bounds
from bnaudit.model.records import Advice, Assessment, Layer, Unaudited
from bnaudit.model.request import AuditRequest
from bnaudit.store import REPORT
from bnaudit.store.files import PAGE, FileKind, FolderKind, write_atomically
from bnaudit.store.versioned import StoredFormat, standard_json
from bnaudit.system.extras import require
from bnaudit.wording import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMAT = StoredFormat("bnaudit-model", "model audit", {"version": 1})
SUMMARY = "model.json"
AUDIT_FOLDER = FolderKind(FileKind("an audit", f'"{FORMAT.name}"'), SUMMARY, (REPORT,))


@dataclass(frozen=True)
class DataSummary:
    description: str
    random: bool
    samples: int
    batches: int
    labels: str  # where they came from; empty if there are none
    unreadable: dict[str, str]  # images, with the reason
    other_files: int


@dataclass(frozen=True, repr=False)
class ModelAudit:
    """One assessment for each mode and dtype."""

    model: str
    data: DataSummary
    results: tuple[Assessment, ...]
    unaudited: tuple[Unaudited, ...]
    warnings: tuple[str, ...]
    request: AuditRequest
    environment: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    command: str = ""

    def result(self, dtype: object = None, mode: str = "eval") -> Assessment:
        """The assessment in one dtype and mode; with no dtype, the first that was asked for."""
        name = self.request.dtypes[0] if dtype is None else parse_format(dtype).name
        for result in self.results:
            if (result.dtype, result.mode) == (name, mode):
                return result
        audited = ", ".join(f"{result.dtype} {result.mode}" for result in self.results)
        raise InputError(f"{name} {mode} was not audited; there is {audited}")

    @property
    def advice(self) -> Advice | None:
        """The advice for the first dtype, in eval."""
        return self.result().advice

    @property
    def failures(self) -> tuple[str, ...]:
        """A line for each chosen policy that is over `max_error` or `max_accuracy_drop`, or does not run."""
        given = (self.request.max_error, self.request.max_accuracy_drop)
        error, drop = (math.inf if bound is None else bound for bound in given)
        bounds = Bounds(error, drop, math.inf, math.inf)
        return tuple(
            f"{result.dtype} {result.mode}, {policy.title}: {missed}"
            for result in self.results
            for policy in result.policies
            if policy.policy in self.request.policies or result.dtype == "fp32"
            if (missed := bounds.missed(policy))
        )

    def summary(self) -> dict[str, Any]:
        """The object that `bnaudit model --json` prints."""
        results = [
            {
                **asdict(result),
                "fragile": result.fragile,
                "layers": [_layer(layer) for layer in result.layers],
            }
            for result in self.results
        ]
        whole = {
            **FORMAT.header(),
            **asdict(self),
            "results": results,
            "failures": self.failures,
        }
        return {key: standard_json(value) for key, value in whole.items()}

    def to_dataframe(self) -> Any:
        """A pandas row for each layer, dtype and mode."""
        pandas = require("pandas", "pandas", "to_dataframe")
        rows = [{"mode": result.mode, **_layer(layer)} for result in self.results for layer in result.layers]
        return pandas.DataFrame(rows).drop(columns="kernels")

    def plot(
        self, kind: str = "error", dtype: object = None, mode: str = "eval", ax: "Axes | None" = None
    ) -> "Axes":
        """One of the report's pictures: "error", "offset", "variance", "stall" or "drift"."""
        from bnaudit.model.report.plots import PLOTS

        if kind not in PLOTS:
            raise unknown("plot", kind, PLOTS)
        result = self.result(dtype, mode)
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(layout="constrained").add_subplot()
        PLOTS[kind](ax, result)
        return ax

    def to_html(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the report. A file that is not a page of bnaudit's is replaced only with `overwrite`."""
        from bnaudit.model.report.page import write_model_report

        place = Path(file).expanduser()
        PAGE.check(place, overwrite=overwrite, option="overwrite=True")
        write_model_report(self, place)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `model.json` and `index.html` into `folder`."""
        place = Path(folder).expanduser()
        AUDIT_FOLDER.check(place, overwrite=overwrite)
        write_atomically(
            place / SUMMARY, json.dumps(self.summary(), separators=(",", ":"), allow_nan=False) + "\n"
        )
        self.to_html(place / REPORT)

    def __repr__(self) -> str:
        lines = [f"{self.model} on {self.data.description}", *self.warnings]
        for result in self.results:
            advice = result.advice.text if result.advice else "nothing is cast."
            fragile = f"{len(result.fragile)} of {counted(len(result.layers), 'layer')} fragile"
            lines.append(f"{result.dtype} {result.mode}, {fragile}. {advice} {result.own_kernels}")
        lines += [f"Not audited: {entry.name!r} ({entry.reason})" for entry in self.unaudited]
        lines += [f"Unreadable: {name} ({reason})" for name, reason in self.data.unreadable.items()]
        return "\n".join(lines)


def _layer(layer: Layer) -> dict[str, Any]:
    derived = {"fragile": layer.fragile, "reasons": layer.reasons, "kernel_verdict": layer.kernel_verdict}
    return asdict(layer) | derived
