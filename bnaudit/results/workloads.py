"""A path's grade on the layers of a real network."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bnaudit.cases.recipe import Recipe
from bnaudit.norms.outputs import FULL_SIZE, OUTPUT_NAMES, SAVED_STATISTICS
from bnaudit.results.measurement import FAULTS, Measurement, OutputError, Target
from bnaudit.results.plan import PathInfo, Workload
from bnaudit.wording import dimensions

OWN = "shape"  # the workload that --shape makes
GRADES = ("accurate", "degraded", "not_run", "broken")  # a later one stands over an earlier
ROUNDINGS_ALLOWED = 2
BROKEN_ABOVE = 0.05


class Grading(NamedTuple):
    """A grade, with the one figure that stands beside it."""

    grade: str
    error: float | None = None  # relative, in `output`; None for a fault, or where nothing ran
    output: str = ""
    reason: str = ""  # of a fault, or of not running
    trouble: str = ""  # the kind of fault in one word

    @property
    def rank(self) -> tuple[int, bool, float]:
        return GRADES.index(self.grade), bool(self.trouble), self.error or 0.0


def worst_grading(gradings: Iterable[Grading]) -> Grading:
    return max(gradings, key=lambda grading: grading.rank)


def rounding_of(measurements: Sequence[Measurement]) -> float | None:
    """What rounding the exact y to the data's format costs, on the worst layer."""
    return max((e.rounding for m in measurements if (e := m.outputs.get("y")) and e.elements), default=None)


def grade_of(name: str, error: OutputError, rounding: float) -> Grading:
    if error.fault:
        trouble = "NaN" if error.non_finite else "fault"
        return Grading("broken", None, name, f"{name} has {FAULTS[error.fault]}", trouble)
    if error.verdict == "sound" or error.relative <= ROUNDINGS_ALLOWED * rounding:
        # An answer that cancels or underflows may be further off than the tensors, and rightly so.
        is_telling = name in FULL_SIZE and error.relative <= BROKEN_ABOVE
        return Grading("accurate", error.relative if is_telling else None, name)
    return Grading("broken" if error.relative > BROKEN_ABOVE else "degraded", error.relative, name)


def _each_output(errors: Mapping[str, OutputError], outputs: Sequence[str] = OUTPUT_NAMES) -> list[Grading]:
    """Saved statistics are left out, since they matter only through the gradients."""
    rounding = errors["y"].rounding if "y" in errors else 0.0
    names = (name for name in outputs if name in errors and name not in SAVED_STATISTICS)
    return [Grading("accurate"), *(grade_of(name, errors[name], rounding) for name in names)]


def _of_call(m: Measurement, outputs: Sequence[str] = OUTPUT_NAMES) -> list[Grading]:
    if m.is_declined:
        return [Grading("not_run", reason=f"it declined {dimensions(m.recipe.shape)}: {m.reason}")]
    if m.verdict == "crashed" or m.fault:
        reason = f"on {dimensions(m.recipe.shape)}, {m.reason}"
        return [Grading("broken", reason=reason, trouble="fault" if m.fault else "crash")]
    return _each_output(m.outputs, outputs)


def graded_outputs(errors: Mapping[str, OutputError]) -> Grading:
    """The grade of one call, with the output that gives it."""
    return worst_grading(_each_output(errors))


def largest_error(
    measurements: Sequence[Measurement], outputs: Sequence[str] = OUTPUT_NAMES
) -> Grading | None:
    """That of y, of dx or of any output that is not accurate, on any layer."""
    each = (grading for m in measurements for grading in _of_call(m, outputs))
    return max(each, key=lambda grading: (bool(grading.trouble), grading.error or 0.0), default=None)


def graded(measurements: Sequence[Measurement]) -> Grading:
    """The grade of the worst output on the worst layer."""
    return worst_grading(grading for m in measurements for grading in _of_call(m))


@dataclass(frozen=True)
class WorkloadResult:
    """One path, dtype and params on one workload and thread count."""

    name: str
    path: str
    dtype: str
    params: str
    threads: int
    by_layout: dict[str, Grading] = field(repr=False)
    measurements: Sequence[Measurement] = field(repr=False)

    @property
    def target(self) -> Target:
        return Target(self.path, self.dtype, self.params)

    @property
    def _grading(self) -> Grading:
        return worst_grading(self.by_layout.values())

    @property
    def grade(self) -> str:
        return self._grading.grade

    @property
    def reason(self) -> str:
        return self._grading.reason

    @property
    def errors(self) -> dict[str, float | None]:
        """Each output's relative error on its worst layer. None where it has a fault, such as NaN."""
        seen = {
            name: [m.outputs[name] for m in self.measurements if name in m.outputs] for name in OUTPUT_NAMES
        }
        return {
            name: None if any(e.fault for e in each) else max(e.relative for e in each)
            for name, each in seen.items()
            if each
        }

    @property
    def rounding(self) -> float | None:
        return rounding_of(self.measurements)

    def to_json(self) -> dict[str, Any]:
        names = ("name", "path", "dtype", "params", "threads", "grade", "errors", "rounding")
        return {
            **{name: getattr(self, name) for name in names},
            "reason": self.reason or None,
            "by_layout": {layout: grading.grade for layout, grading in self.by_layout.items() if layout},
            "layers": [
                list(shape) for shape in dict.fromkeys(m.recipe.shape for m in self.measurements if m.outputs)
            ],
        }


def graded_layers(
    workload: Workload, path: PathInfo, measurements: Sequence[Measurement], why_missing: str
) -> Grading:
    each = [graded(measurements)] if measurements else []
    tried = {m.recipe.shape for m in measurements}
    if missing := [shape for shape in workload.layers if shape not in tried]:
        why = path.rules_out_call(Recipe(shape=missing[0], training=workload.training))
        each.append(Grading("not_run", reason=why or f"{dimensions(missing[0])} was not run: {why_missing}"))
    return worst_grading(each)
