"""The workloads' layers with their values stepped up: where each accelerated path gives way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bnaudit.conclusion.path_names import title_of
from bnaudit.inputs.workloads import STEPS, step_name, steps_from, values_of
from bnaudit.results import Measurement, RunData, Target
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import Grading, graded


class Step(NamedTuple):
    grading: Grading
    inaccurate: int  # layers
    ran: int

    @classmethod
    def of(cls, measurements: Sequence[Measurement]) -> "Step":
        ran = [m for m in measurements if not m.is_declined]
        return cls(graded(ran or measurements), sum(graded([m]).grade != "accurate" for m in ran), len(ran))


@dataclass(frozen=True)
class StepTable:
    """One dtype and params."""

    kind: Target
    steps: Sequence[str]
    layers: Sequence[tuple[int, ...]]
    rows: dict[tuple[Target, str], dict[str, Step]]  # by target and title, and then by step


def step_tables(run: RunData) -> Iterator[StepTable]:
    stepped = [m for target in run.targets for m in run.counted(target) if m.series == STEPS]
    for kind, own in grouped(stepped, lambda m: m.target.kind).items():
        rows = {
            key: {step: Step.of(at) for step, at in grouped(row, lambda m: step_name(m.recipe)).items()}
            for key, row in grouped(own, lambda m: (m.target, title_of(run, m.path, m.recipe.layout))).items()
        }
        layer = values_of(run.plan.workloads[0], own[0].recipe.shape, kind.dtype, kind.params, run.plan)
        steps = [
            name for name in map(step_name, steps_from(layer)) if any(name in row for row in rows.values())
        ]
        yield StepTable(kind, steps, sorted({m.recipe.shape for m in own}), rows)
