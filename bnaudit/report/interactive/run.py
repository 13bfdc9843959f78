"""The object that `bnaudit.sweep` and `bnaudit.load` return."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnaudit.cases.recipe import COUNTED_RANGES, PARAMS, RANGES
from bnaudit.conclusion.record import Conclusion
from bnaudit.conclusion.screen import screen
from bnaudit.conclusion.summary import summary_of
from bnaudit.errors import InputError, NothingMeasuredError, choose, unknown
from bnaudit.floats.formats import parse_dtypes
from bnaudit.norms.outputs import EVERY, choose_outputs
from bnaudit.report import write_report
from bnaudit.report.interactive import table
from bnaudit.results import Finding, Measurement, Result, RootCause, RunData, SafeLimits, Tally, Target
from bnaudit.results.workloads import WorkloadResult
from bnaudit.store.files import PAGE, REPORT
from bnaudit.system.extras import require

if TYPE_CHECKING:
    from bnaudit.report.interactive.plotting import Plots


class Run:
    """The verdicts, findings and measurements of one sweep."""

    def __init__(self, data: RunData, folder: Path | None = None) -> None:
        self._data = data
        self.folder = folder

    @property
    def outcome(self) -> str:
        """`pass`, `fail` or `inconclusive`."""
        return Conclusion.of(self._data).outcome

    @property
    def results(self) -> tuple[Result, ...]:
        """One verdict for each path, dtype and params."""
        return self._data.results

    @property
    def workloads(self) -> tuple[WorkloadResult, ...]:
        """One grade for each workload, path, dtype, params and thread count."""
        return self._data.workloads

    @property
    def root_causes(self) -> tuple[RootCause, ...]:
        """One for each defect, bugs first. A run from before they existed has none."""
        return self._data.root_causes

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One for each root cause in each path, dtype and params. Their examples come first."""
        return self._data.findings

    @property
    def limits(self) -> tuple[SafeLimits, ...]:
        """The safe limits that a run of version 1 or 2 stored. A newer run has none."""
        return self._data.limits

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """One for each path and case."""
        return self._data.measurements

    @property
    def plot(self) -> "Plots":
        """The report's pictures, each on an Axes of your choice: `run.plot.map("y", ax=ax)`."""
        from bnaudit.report.interactive.plotting import Plots

        return Plots(self._data)

    def summary(self) -> dict[str, Any]:
        """The object that `bnaudit sweep --json` prints."""
        return summary_of(self._data)

    def select(self, path: str = "*", dtype: object = None, params: str | None = None) -> "Run":
        """The part of this run about some paths (a name or a glob), dtypes and params."""
        data = self._data
        names = [info.name for info in data.paths]
        paths = [path] if path in names else [name for name in names if fnmatchcase(name, path)]
        if not paths:
            raise unknown("path", path, names)
        dtypes, kinds = parse_dtypes(dtype) or data.plan.dtypes, choose("params", params, PARAMS)

        def wanted(target: Target) -> bool:
            either = target.dtype == "fp32"  # its two kinds of parameters are one
            return target.path in paths and target.dtype in dtypes and (either or target.params in kinds)

        targets = tuple(filter(wanted, data.targets))
        if not targets:
            raise InputError(
                f"this run has no {path} in {', '.join(dtypes)} with {' or '.join(kinds)} parameters"
            )
        findings = {finding.id: finding for finding in data.findings if wanted(finding.target)}
        part = replace(
            data,
            plan=data.plan.but(dtypes=tuple(dict.fromkeys(target.dtype for target in targets))),
            paths=tuple(info for info in data.paths if info.name in paths),
            targets=targets,
            measurements=tuple(m for m in data.measurements if wanted(m.target)),
            findings=tuple(findings.values()),
            root_causes=tuple(filter(None, (root.within(findings) for root in data.root_causes))),
            limits=tuple(limits for limits in data.limits if wanted(limits.target)),
        )
        return Run(part, self.folder)

    def worst(self, output: str | None = None, ranges: str | Sequence[str] = COUNTED_RANGES) -> Measurement:
        """The worst case in one output or in any: by verdict, then any fault such as NaN, then the ratio."""
        outputs, chosen = choose_outputs(output) or EVERY, choose("range", ranges, RANGES)
        cases = [m for group in self._data.by_target.values() for m in group if m.recipe.range in chosen]
        worst = Tally.of(cases, outputs).worst
        if worst is None:
            raise NothingMeasuredError(
                f"this run measured no {output or 'output'} in the {', '.join(chosen)} range"
            )
        return worst

    def tensors(self, case: Measurement | Finding | RootCause | str) -> dict[str, Any]:
        """A case's inputs as torch tensors, with their strides, under the names that `bnaudit.check` takes.

        For a finding, a root cause or an id, this is the smallest input; pass `finding.worst` for the worst.
        """
        from bnaudit.inputs.expansion import digest, expand_distinct, followed_up, with_residual
        from bnaudit.inputs.memory import StridedCase
        from bnaudit.paths.torch_tensors import in_called_shape, tensors_of

        if isinstance(case, str | RootCause):
            case = self._data.finding(case if isinstance(case, str) else case.id)
        measured = case.smallest if isinstance(case, Finding) else case
        (info,) = (info for info in self._data.paths if info.name == measured.path)
        if info.example:
            raise InputError(
                "this kernel's arguments are made from its example, which a run does not store. "
                "A defect's script has them."
            )
        recipe, values = measured.recipe, expand_distinct(measured.recipe)
        values = with_residual(values, recipe) if info.fused else values
        if measured.digest and digest(values) != measured.digest:
            raise InputError("the recipe does not give the tensors that were measured: their digests differ")
        built, _ = StridedCase(followed_up(values.whole(), recipe), recipe).copy()
        return in_called_shape(tensors_of(built), built) | built.options() | built.settings()

    def to_dataframe(self) -> Any:
        """A pandas row for each path, case and output. Its `measurement` indexes `self.measurements`."""
        pandas = require("pandas", "pandas", "to_dataframe, unlike to_csv,")
        return pandas.DataFrame(list(table.rows(self.measurements)), columns=table.COLUMNS)

    def to_csv(self, file: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the rows of `to_dataframe`. Another kind of file is replaced only with `overwrite`."""
        table.write_csv(self.measurements, Path(file).expanduser(), overwrite=overwrite)

    def to_html(self, file: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the report. A file that is not a page of bnaudit's is replaced only with `overwrite`."""
        place = Path(file).expanduser()
        PAGE.check(place, overwrite=overwrite, option="overwrite=True")
        write_report([self._data], place)

    def __repr__(self) -> str:
        """The screen that `bnaudit sweep` prints."""
        return screen(Conclusion.of(self._data), self.folder and self.folder / REPORT)

    def _repr_html_(self) -> str:
        from bnaudit.report.assembly import notebook_display

        return notebook_display(self._data)
