"""The choices that a user has, each as pairs of paths on the same inputs."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from bnaudit.paths import siblings_of
from bnaudit.report.maps import on_grid
from bnaudit.report.pairing import Key, Pairing, pair_up
from bnaudit.results import Measurement, RunData, Target

Side = tuple[Target, str]  # with the layout to take, or "" for all
Candidates = Iterator[tuple[Side, Side]]


def _parameters(run: RunData, target: Target) -> Candidates:
    if target.params == "fp32":
        yield (target, ""), (target._replace(params="cast"), "")


def _layouts(run: RunData, target: Target) -> Candidates:
    other = siblings_of(target.path).channels_last or target.path
    yield (target, "contiguous"), (target._replace(path=other), "channels_last")


def _modes(run: RunData, target: Target) -> Candidates:
    if persistent := siblings_of(target.path).persistent:
        for layout in run.plan.layouts:
            yield (target, layout), (target._replace(path=persistent), layout)


def _fusion(run: RunData, target: Target) -> Candidates:
    unfused = [path.name for path in run.paths if siblings_of(path.name).without_add_relu]
    if run.path_info(target.path).fused and target.path not in unfused:
        for name in unfused:
            yield (target._replace(path=name), ""), (target, "")


def _residual(run: RunData, target: Target) -> Candidates:
    if alone := siblings_of(target.path).without_add_relu:
        yield (target._replace(path=alone), ""), (target, "")


# Tuples, since making a changed Recipe checks every field again.
def _but_for_parameters(m: Measurement) -> Hashable:
    return tuple({**vars(m.recipe), "params": None}.values())


def _but_for_layout(m: Measurement) -> Hashable:
    strides = m.recipe.strides if m.recipe.layout == "strided" else None
    return tuple({**vars(m.recipe), "strides": strides}.values())


@dataclass(frozen=True)
class Choice:
    question: str
    first: str
    second: str
    with_second: str  # ends the words "12 are worse"
    candidates: Callable[[RunData, Target], Candidates]
    key: Key = _but_for_layout
    caveat: str = ""


CHOICES = (
    Choice(
        "Must batch norm stay fp32?",
        "fp32 parameters",
        "cast parameters",
        "with the parameters cast to the data's dtype",
        _parameters,
        _but_for_parameters,
        "That is the kernel's arithmetic alone: rounding the parameters is not charged to it.",
    ),
    Choice("Contiguous or channels-last?", "contiguous", "channels-last", "in channels-last", _layouts),
    Choice("Spatial or persistent?", "spatial", "persistent", "in persistent mode", _modes),
    Choice("Unfused or fused?", "three operators", "one fused kernel", "fused", _fusion),
    Choice(
        "What does a separate add and ReLU cost?",
        "batch norm alone",
        "batch norm, add and ReLU",
        "with an add and a ReLU as operators of their own",
        _residual,
        caveat="The output of batch norm is rounded before the add; a fused kernel need not do that.",
    ),
)


@dataclass(frozen=True)
class ChoiceRow:
    first: Side
    second: Side
    pairing: Pairing

    @property
    def second_name(self) -> str:
        """The second path's name, without the prefix that it shares with the first."""
        return self.second[0].path.removeprefix(self.first[0].path.rpartition(".")[0] + ".")


def more_accurate(choice: Choice, rows: Sequence[ChoiceRow]) -> str:
    """The side that wins by more than three standard deviations of a coin's toss, if one does."""
    worse, better = (sum(getattr(row.pairing, count) for row in rows) for count in ("worse", "better"))
    if abs(worse - better) <= 3 * math.sqrt(worse + better):
        return ""
    return choice.first if worse > better else choice.second


def compare(run: RunData, choice: Choice) -> list[ChoiceRow]:
    def cases(side: Side) -> list[Measurement]:
        target, layout = side
        return [m for m in on_grid(run.by_target.get(target, [])) if layout in ("", m.recipe.layout)]

    rows = (
        ChoiceRow(first, second, pair_up(cases(first), cases(second), choice.key))
        for target in run.targets
        for first, second in choice.candidates(run, target)
        if first[0] in run.by_target and second[0] in run.by_target
    )
    return [row for row in rows if row.pairing.cases]
