"""Hypothesis strategies for the inputs of a batch norm, or of another op.

They draw recipes, a few small integers and names, and never single elements. A failing case thus shrinks
quickly at any size, and prints in one line.
"""

import math
from typing import Any

from hypothesis import strategies as st

from bnaudit.cases import recipe as axes
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.errors import InputError, choose
from bnaudit.floats.formats import FORMATS, parse_dtypes
from bnaudit.inputs import grid
from bnaudit.inputs.other_ops import carried_over
from bnaudit.norms.ops import BATCH_NORM, OPS, parse_op
from bnaudit.results import Plan

__all__ = ["cases", "recipes", "tensors"]


def recipes(
    *,
    dtype: object = None,
    params: object = None,
    range: object = axes.COUNTED_RANGES,
    layout: object = None,
    max_elements: int = 1 << 14,
    op: str | None = None,
) -> st.SearchStrategy[Recipe]:
    """Recipes for `tensors`. Each choice takes a name or several, as `bnaudit.sweep` does.

    range: each recipe is drawn within one of these, and may happen to fit a narrower one too.
    max_elements: the most that x may hold.
    op: "layer_norm", "rms_norm", "group_norm" or "instance_norm", in place of batch norm.
    """
    plan = Plan(parse_dtypes(dtype) or tuple(FORMATS), choose("params", params, axes.PARAMS))
    kinds = [(name, chosen) for name in plan.dtypes for chosen in plan.params_for(name)]
    if not kinds:
        raise InputError("fp64 data has only cast parameters")
    if max_elements < 2:
        raise InputError(f"max_elements must be 2 or more, not {max_elements}")
    drawn = _recipes(
        kinds, choose("range", range, axes.RANGES), choose("layout", layout, axes.LAYOUTS), max_elements
    )
    name = parse_op(op) or BATCH_NORM
    return drawn.map(lambda recipe: carried_over(recipe, name))


def tensors(recipe: Recipe) -> dict[str, Any]:
    """The recipe's inputs as torch tensors with their strides, under the names that `bnaudit.check` takes."""
    from bnaudit.inputs import expand
    from bnaudit.paths.torch_tensors import tensors_of

    case, op = expand(recipe), OPS[recipe.op]
    present = tensors_of(case)
    options = case.options() | ({} if recipe.op == BATCH_NORM else {"op": recipe.op})
    return {name: present.get(name) for name in ("x", *op.vectors, "dy")} | options


def cases(**choices: Any) -> st.SearchStrategy[dict[str, Any]]:
    """`tensors` of `recipes(**choices)`."""
    return recipes(**choices).map(tensors)


def _shape(draw: st.DrawFn, max_elements: int) -> tuple[int, ...]:
    sizes: list[int] = []
    for _ in range(draw(st.integers(2, 5))):
        room = max_elements // 2 // math.prod(sizes)
        near_a_power_of_two = (1 << draw(st.integers(0, room.bit_length()))) + draw(
            st.sampled_from((0, 1, -1, 3))
        )
        sizes.append(min(max(near_a_power_of_two, 1), room))
    if math.prod(sizes) == sizes[1]:
        sizes[0] = 2
    return tuple(sizes)


def _strides(draw: st.DrawFn, layouts: tuple[str, ...], uniform: bool) -> Strides:
    layout = draw(st.sampled_from(layouts))
    if layout != "strided":
        return Strides.uniform(layout)
    if not uniform:
        options = (*[axes.TENSOR_STRIDES] * 3, axes.PARAMETER_STRIDES, axes.RUNNING_STRIDES)
        strides = Strides(*(draw(st.sampled_from(names)) for names in options))
        if strides.layout == "strided":
            return strides
    return Strides.uniform(draw(st.sampled_from(axes.TENSOR_STRIDES[2:])))


@st.composite
def _recipes(
    draw: st.DrawFn,
    kinds: list[tuple[str, str]],
    ranges: tuple[str, ...],
    layouts: tuple[str, ...],
    most: int,
) -> Recipe:
    def one_of(options: Any) -> Any:
        return draw(st.sampled_from(options))

    (dtype, params), name = one_of(kinds), one_of(ranges)
    narrow, typical = name == "narrow", name == "typical"
    recipe = Recipe(
        dtype,
        params,
        _shape(draw, min(most, axes.NARROW_ELEMENTS) if narrow else most),
        training=not draw(st.booleans()),
        strides=_strides(draw, layouts, narrow),
        seed=draw(st.integers(0, 99)),  # from 100 on, Hypothesis mixes in constants of the loaded modules
    )
    if narrow:
        return recipe.but(values="uniform", weights="uniform", gradient="uniform", running="initial")
    # Exponents, since target() climbs small integers well.
    offset_bits = draw(st.integers(0, 5 if typical else grid.largest_offset_exponent(dtype) + 1))
    scales = range(-4, axes.TYPICAL_SCALE + 1) if typical else grid.scales(dtype)
    if name == "extreme" and dtype != "fp16":
        scales = range(-140, 125 - offset_bits)
    running = axes.RUNNING if recipe.training else ("matching",) if typical else axes.RUNNING[:3]
    gradient_scales = (-axes.TYPICAL_SCALE, axes.TYPICAL_SCALE) if typical else (axes.GRADIENT_SCALES[0], 13)
    recipe = recipe.but(
        values=one_of(axes.TYPICAL_VALUES if typical else axes.BASIC_VALUES),
        scale=draw(st.integers(scales[0], scales[-1])),
        offset=1 << offset_bits >> 1,
        spread=draw(st.integers(0, 4 if typical else 16)),
        weights=one_of(axes.TYPICAL_WEIGHTS if typical else axes.WEIGHTS),
        running=one_of(running),
        gradient=one_of(axes.GRADIENTS[: 4 if typical else None]),
        gradient_scale=draw(st.integers(*gradient_scales)),
        eps=one_of((1e-5, 1e-3) if typical else (1e-5, 1e-3, 1e-8, 1e-12, 0.1)),
        momentum=one_of((0.1, 0.01, 0.5, 0.9, 1.0, 0.0)),
    )
    return recipe.but(eps=one_of((1e-20, 1e-36))) if name == "extreme" else grid.fitted(recipe)
