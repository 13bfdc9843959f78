"""The error along the grid's axes: the data of the heat maps and of the curves against n."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bnaudit.conclusion.common_cases import on_grid, shared
from bnaudit.inputs.other_ops import TERMS
from bnaudit.norms.outputs import GRADIENT_SUMS
from bnaudit.report.cells import EVERY_OUTPUT, Cell, outputs_in
from bnaudit.results import Measurement, RunData, Target
from bnaudit.results.tally import grouped
from bnaudit.wording import compact, number


@dataclass(frozen=True)
class HeatMap:
    rows: Sequence[object]  # text, or targets
    columns: Sequence[str]
    cells: Sequence[Sequence[Cell | None]]

    def __bool__(self) -> bool:
        return any(cell for row in self.cells for cell in row)


def offset_maps(run: RunData, outputs: Sequence[str]) -> dict[Target, dict[str, HeatMap]]:
    """|mean|/std by n, for each output. The maps of one dtype have the same axes."""
    maps = {}
    for dtype in run.plan.dtypes:
        cases = {t: on_grid(group, "map") for t, group in run.by_target.items() if t.dtype == dtype}
        recipes = [m.recipe for group in cases.values() for m in group]
        offsets, sizes = sorted({r.offset for r in recipes}, reverse=True), sorted({r.n for r in recipes})
        rows, columns = [compact(offset) for offset in offsets], [compact(n) for n in sizes]
        for target, group in cases.items():
            at = grouped(group, lambda m: (m.recipe.offset, m.recipe.n))
            if at:
                grid = [[at.get((offset, n), []) for n in sizes] for offset in offsets]
                maps[target] = {output: HeatMap(rows, columns, _losses(grid, output)) for output in outputs}
    return maps


def magnitude_map(rows: Mapping[Target, Sequence[Measurement]], output: str) -> HeatMap:
    """Each row's cases by their scale."""
    at = {row: grouped(_magnitudes(group), lambda m: m.recipe.scale) for row, group in rows.items()}
    at = {row: by_scale for row, by_scale in at.items() if by_scale}
    scales = sorted(set().union(*at.values()))
    return HeatMap(
        list(at),
        [number(scale) for scale in scales],
        [[Cell.over(at[row].get(scale, []), output) for scale in scales] for row in at],
    )


def _magnitudes(measurements: Sequence[Measurement]) -> list[Measurement]:
    """The cases that vary the scale. The grid measures a recipe once, so unit scale is in its map."""
    scaled = on_grid(measurements, "magnitude")
    shapes = {m.recipe.shape for m in scaled}
    return scaled + [
        m for m in on_grid(measurements, "map") if m.recipe.shape in shapes and not m.recipe.offset
    ]


def growth(measurements: Sequence[Measurement]) -> dict[str, dict[int, Cell]]:
    """Each output's worst loss at each n."""
    at = _typical_by_n(measurements)
    curves = {output: _curve(at, output) for output in outputs_in([m for own in at.values() for m in own])}
    return {output: curve for output, curve in curves.items() if curve}


def growth_with_terms(measurements: Sequence[Measurement]) -> dict[int, Cell]:
    """The worse of dweight and dbias, at each number of terms."""
    at = grouped(on_grid(measurements, TERMS), lambda m: m.recipe.terms)
    curves = [_curve(at, output) for output in GRADIENT_SUMS]
    cells = grouped((pair for curve in curves for pair in curve.items()), lambda pair: pair[0])
    return {
        terms: max((cell for _, cell in cells[terms]), key=lambda cell: cell.height)
        for terms in sorted(cells)
    }


def worst_growth(groups: Mapping[Target, Sequence[Measurement]]) -> dict[Target, dict[int, Cell]]:
    """Each target's worst loss at each n, on the cases and outputs that all of its dtype have."""
    curves: dict[Target, dict[int, Cell]] = {}
    for targets in grouped((t for t in groups if _typical_by_n(groups[t])), lambda t: t.dtype).values():
        alike = shared({target: on_grid(groups[target]) for target in targets})
        curves |= {target: _curve(_typical_by_n(group), EVERY_OUTPUT) for target, group in alike.items()}
    return {target: curve for target, curve in curves.items() if curve}


def _typical_by_n(measurements: Sequence[Measurement]) -> dict[int, list[Measurement]]:
    """The map's typical cases, or without a map the whole grid's. One n alone makes no curve."""

    def typical(series: str) -> list[Measurement]:
        return [m for m in on_grid(measurements, series) if m.recipe.range == "typical"]

    at = grouped(typical("map") or typical(""), lambda m: m.recipe.n)
    return at if len(at) > 1 else {}


def _curve(at: Mapping[int, Sequence[Measurement]], output: str) -> dict[int, Cell]:
    return {n: loss for n in sorted(at) if (loss := Cell.over(at[n], output))}


def _losses(grid: Sequence[Sequence[Sequence[Measurement]]], output: str) -> list[list[Cell | None]]:
    return [[Cell.over(cell, output) if cell else None for cell in row] for row in grid]
