"""The object that `bnaudit.audit_model` returns."""

import json
import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnaudit.errors import InputError, unknown
from bnaudit.floats.formats import parse_format
from bnaudit.model import conclusion
from bnaudit.model.policies.bounds import Bounds
from bnaudit.model.records import Advice, Assessment, AuditRecord, Layer, PolicyResult
from bnaudit.store import REPORT
from bnaudit.store.audits import AUDIT_FOLDER, FORMAT, SUMMARY
from bnaudit.store.files import PAGE, write_atomically
from bnaudit.store.versioned import standard_json
from bnaudit.system.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OPTIONAL_FIGURES = ("error", "max_abs", "gradient_error", "kl_divergence", "perplexity")
_OF_THE_NORMS_ALONE = "An earlier bnaudit made this audit, and judged only the norms' share of the harm."


@dataclass(frozen=True, repr=False)
class ModelAudit(AuditRecord):
    """What `bnaudit.audit_model` returns."""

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
    def outcome(self) -> str:
        """The worst for a plain cast: `pass`, `fail`, or `inconclusive`, as it is where nothing was cast."""
        outcomes = {result.advice.outcome for result in self.asked_for if result.advice}
        return next((word for word in ("fail", "inconclusive", "pass") if word in outcomes), "inconclusive")

    @property
    def failures(self) -> tuple[str, ...]:
        """A line for each chosen policy that is over `max_error` or `max_accuracy_drop`, or does not run."""
        given = (self.request.max_error, self.request.max_accuracy_drop)
        error, drop = (math.inf if bound is None else bound for bound in given)
        bounds = Bounds(error, drop, math.inf, math.inf)
        return tuple(
            f"{result.dtype} {result.mode}, {policy.title}: {missed}"
            for result in self.asked_for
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
            "outcome": self.outcome,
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
        return conclusion.screen(self)


def read_audit(file: Path) -> ModelAudit:
    audit = FORMAT.read(file, ModelAudit)
    results = tuple(map(_restored, audit.results))
    is_old = any(result.advice and not result.advice.outcome for result in audit.results)
    return replace(
        audit, results=results, warnings=(*audit.warnings, *([_OF_THE_NORMS_ALONE] if is_old else []))
    )


def _restored(result: Assessment) -> Assessment:
    """A null figure was inf wherever the fp32 model has that figure."""

    def whole(policy: PolicyResult) -> PolicyResult:
        had = [name for name in _OPTIONAL_FIGURES if getattr(result.policies[0], name) is not None]
        lost: dict[str, Any] = {name: math.inf for name in had if getattr(policy, name) is None}
        return policy if policy.failure else replace(policy, **lost)

    if advice := result.advice:
        outcome = advice.outcome or ("inconclusive" if advice.verdict == "all_safe" else "fail")
        advice = replace(advice, checked=whole(advice.checked), outcome=outcome)
    return replace(result, policies=tuple(map(whole, result.policies)), advice=advice)


def _layer(layer: Layer) -> dict[str, Any]:
    derived = {"fragile": layer.fragile, "reasons": layer.reasons, "kernel_verdict": layer.kernel_verdict}
    return asdict(layer) | derived
