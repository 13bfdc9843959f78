"""The discrete options of a call, and a covering array of them: every pair or triple of values is in a case.

The grid then takes each case in every layout, and with each kind of parameters.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import covertable

from bnaudit.cases.recipe import AUTOGRAD_MODES, PARAMETERS, RANKS, Recipe
from bnaudit.inputs import shapes
from bnaudit.norms.ops import OPS, Op
from bnaudit.results import PathInfo, Plan

SERIES = "options"
Changes = Mapping[str, Any]  # to a recipe

_SIZES = ((3, 12, 15, 7), shapes.VECTORISED)  # with a remainder after any block, and with none
_FROZEN = tuple(names for count in range(4) for names in combinations(("x", *PARAMETERS), count))
_SEVERAL_AXES = (
    (2, 2),
    (2, 3),
    (4, 2),
)  # the rank before the last axis is split, and the axes that it becomes
_MOST_FOR_TRIPLES = 1 << 18  # elements, in a shape of the user's


def _options(op: Op, plan: Plan) -> dict[str, Sequence[Changes]]:
    """Each option's values. Those that rule each other out are one option, so any mix is a valid call."""
    options: dict[str, Sequence[Changes]] = {
        "parameters": [{}, {"weights": "absent"}, *({"omitted": name} for name in PARAMETERS if op.centred)],
        "gradients": [
            *({"frozen": names} for names in _FROZEN),
            *({"autograd": m} for m in AUTOGRAD_MODES[1:]),
        ],
        "z": [{}, {"frozen_z": True}],
        "eps": [{"eps": eps} for eps in (1e-5, 1e-3, 1e-7)],
        "threads": [{"threads": count} for count in (0, 2, 3)],
    }
    if op.has_running:
        options["mode"] = [{}, {"running": "absent"}, {"training": False}]
        options["momentum"] = [{"momentum": momentum} for momentum in (0.1, 0.0, 0.7, 1.0)]
    if not plan.shapes:
        forms = [
            *((rank, 1) for rank in RANKS if rank >= op.least_rank),
            *(() if op.has_channels else _SEVERAL_AXES),
        ]
        options["rank"] = [{"rank": rank, "normalized_axes": axes} for rank, axes in forms]
        options["size"] = [{"size": shape} for shape in _SIZES]
    return options


@cache
def _array(counts: tuple[int, ...], strength: int) -> list[list[int]]:
    rows: list[list[int]] = covertable.make([list(range(count)) for count in counts], strength=strength)
    return rows


def covering(options: Sequence[Sequence[Changes]], strength: int) -> Iterator[dict[str, Any]]:
    """Choices of one value for each option, in which any `strength` values meet."""
    for row in _array(tuple(map(len, options)), strength):
        yield {
            key: value for values, at in zip(options, row, strict=True) for key, value in values[at].items()
        }


def option_cases(plain: Recipe, plan: Plan, strength: int) -> Iterator[Recipe]:
    """`plain` is of the plan's op, and has the user's shape if there is one."""
    # The variance is near eps, and the running statistics near the batch's, so that the use of each shows.
    plain = plain.but(values="drifting", offset=2, scale=-6, gradient="offset", running="matching")
    strength = strength if plain.elements <= _MOST_FOR_TRIPLES else 2
    for changes in covering(list(_options(OPS[plan.op], plan).values()), strength):
        sized = plain if plan.shapes else plain.like(changes.pop("size")).in_rank(changes.pop("rank"))
        frozen = (*changes.pop("frozen", ()), *(["z"] if changes.pop("frozen_z", False) else []))
        yield sized.but(**changes, frozen=frozen)


def within_limits(recipe: Recipe, path: PathInfo, plan: Plan) -> Recipe:
    """The case with each value that the path rules out replaced. Its other values must still meet."""
    if recipe.mode not in path.modes:
        recipe = recipe.but(training=not recipe.training, running="matching")
    if "running_statistics" in path.requires:
        recipe = recipe.but(running="matching")
    if not {*path.requires, *path.lacks}.isdisjoint({*recipe.absent, *recipe.call_kinds} - {"several_axes"}):
        recipe = recipe.but(weights="normal", omitted="")
    if "several_axes" in path.lacks:
        recipe = recipe.but(normalized_axes=1)
    if recipe.rank not in path.ranks and not (plan.shapes or plan.like):
        size = next(shape for shape in _SIZES if math.prod(shape) == recipe.elements)
        recipe = recipe.but(normalized_axes=1).like(size).in_rank(path.usual_rank)
    return recipe


def pairs_in(recipe: Recipe) -> Iterator[Hashable]:
    """Each two of the call's options, with their values."""
    options = {
        "layout": recipe.layout,
        "params": recipe.params,
        "parameters": recipe.parameters,
        "gradients": (recipe.autograd, *(name for name in recipe.frozen if name != "z")),
        "z": "z" in recipe.frozen,
        "eps": recipe.eps,
        "threads": recipe.threads,
        "mode": (recipe.training, recipe.running == "absent"),
        "momentum": recipe.momentum,
        "rank": (recipe.rank, recipe.normalized_axes),
        "size": recipe.elements,
    }
    return combinations(options.items(), 2)
