"""What a user can read off a call's arguments. Conditions are stated on these, never on a recipe's names."""

import math
from functools import lru_cache
from typing import NamedTuple

from bnaudit.cases.calls import EARLIER_CALLS, NON_FINITE, OVERLAPPING_CALLS
from bnaudit.cases.recipe import PARAMETERS, Recipe
from bnaudit.cases.strides import element_strides, lies_as
from bnaudit.norms.ops import OPS

Facts = dict[str, float]

_OUTLIER = 1000  # standard deviations, as the generator draws it
_TAIL, _HEAVY_TAIL = 4, 32  # about how many standard deviations the other values reach
_FEW_VALUES = 8  # so few may lie any distance from 0, in units of their own spread
_FEW_IF_SPARSE = 64
_VECTOR_BYTES = 16


class Flag(NamedTuple):
    """The words for each value. Without words, that value is never a condition."""

    true: str
    false: str = ""


# Sizes, which have thresholds and divisors, and then other quantities, which have thresholds.
# In their words and the flags', {unit} is the op's channel, row or group.
SIZES = {
    "n": "the number of values per {unit}",
    "C": "C",
    "N": "N",
    "HW": "H·W",
    "W": "W",
    "elements": "x.numel()",
}
# Each is 0 for an op that does not have it.
SIZES |= {"rows": "the number of rows", "NHW": "N·H·W", "groups": "the number of groups", "K": "C/groups"}
QUANTITIES = {
    **SIZES,
    "rank": "x.ndim",
    "threads": "the thread count",
    "offset": "|mean|/std",
    "largest_std": "some {unit}'s std",
    "smallest_std": "the smallest std of a {unit}",
    "largest_x": "the largest |x|",
    "largest_dy": "the largest |dy|",
    "eps": "eps",
    "momentum": "momentum",
}
LAYOUT_FLAGS = {
    "x_contiguous": Flag("x is contiguous", "x is not contiguous"),
    "x_channels_last": Flag("x is channels-last"),
    "channels_innermost": Flag("x is channels-last or H·W = 1", "H·W > 1 and x is not channels-last"),
    "x_like_channels_last": Flag("no axis of x has a smaller stride than C, as in channels-last"),
    "x_dense": Flag("x is contiguous or channels-last", "x is neither contiguous nor channels-last"),
    "dy_contiguous": Flag("dy is contiguous", "dy is not contiguous"),
    "dy_channels_last": Flag("dy is channels-last"),
    "dy_dense": Flag("", "dy is neither contiguous nor channels-last"),
    "one_dense_layout": Flag(
        "x and dy share a layout (contiguous or channels-last)",
        "x and dy do not share a layout (contiguous or channels-last)",
    ),
    "one_memory_format": Flag("", "x and dy do not share a torch.memory_format"),
    "same_strides": Flag("x and dy have the same strides", "x and dy have different strides"),
}
# Of two that tell the same cases apart, the earlier is chosen.
FLAGS = {
    "training": Flag("it is training", "it is in eval mode"),
    "half": Flag("x is 16-bit", "x is not 16-bit"),
    "fp16": Flag("x is fp16", "x is not fp16"),
    "bf16": Flag("x is bf16", "x is not bf16"),
    "fp32": Flag("x is fp32"),
    "all_half": Flag("all the tensors are 16-bit"),
    "mixed": Flag("x is 16-bit and the parameters are fp32"),
    "has_weight": Flag("there is a weight", "there is no weight"),
    "has_bias": Flag("there is a bias", "there is no bias"),
    "has_running": Flag("there are running statistics", "there are no running statistics"),
    "negative_weight": Flag("a weight is negative"),
    "zero_weight": Flag("a weight is 0"),
    "small_weight": Flag("a weight is at or near 0"),
    "large_weight": Flag("a weight is in the thousands"),
    "trained_weight": Flag("a parameter is not at its initial value"),
    **LAYOUT_FLAGS,
    "x_expanded": Flag("x has a stride of 0"),
    "dy_expanded": Flag("dy has a stride of 0"),
    "strided_parameters": Flag("the weight and bias are not contiguous"),
    "strided_running": Flag("the running statistics are not contiguous"),
    "strided_vectors": Flag("the parameters or the running statistics are not contiguous"),
    "size_one_axis": Flag("x has an axis of size 1"),
    "square": Flag("", "H ≠ W"),
    "x_offset": Flag("x.storage_offset() > 0"),
    "dy_offset": Flag("dy.storage_offset() > 0"),
    "any_offset": Flag("a tensor has a storage offset"),
    "x_unaligned": Flag(f"x is not aligned to {_VECTOR_BYTES} bytes"),
    "any_unaligned": Flag(f"a tensor is not aligned to {_VECTOR_BYTES} bytes"),
    "frozen_x": Flag("x needs no gradient"),
    "frozen_weight": Flag("the weight needs no gradient"),
    "frozen_bias": Flag("the bias needs no gradient"),
    "fixed_weight": Flag("the weight is absent or needs no gradient"),
    "fixed_parameter": Flag("the weight or the bias is absent or needs no gradient"),
    "no_autograd": Flag("no gradients are requested"),
    "several_axes": Flag("normalized_shape has several axes"),
    "overlapping_call": Flag("the layer has another forward call whose backward pass is still to come"),
    "earlier_call": Flag("the layer has been called before"),
    "after_longer": Flag("the call before had a larger x"),
    "after_shorter": Flag("the call before had a smaller batch"),
    "after_other_mode": Flag("the call before was in the other mode"),
    "other_shape": Flag("the shape changes between calls"),
    "empty_batch": Flag("the batch is empty"),
    "non_finite": Flag("an input has NaN or inf"),
    "non_finite_x": Flag("x has NaN or inf"),
    "non_finite_dy": Flag("dy has NaN or inf"),
    "non_finite_z": Flag("z has NaN or inf"),
    "non_finite_dsum": Flag("the gradient of x + z has NaN or inf"),
    "has_nan": Flag("an input has NaN"),
    "has_inf": Flag("an input has inf"),
    "nan_around": Flag("the memory next to a tensor holds NaN or inf"),
    "outlier_first": Flag("a {unit} starts with an outlier"),
    "usual_eps": Flag("", "eps is not 1e-5"),
    "usual_momentum": Flag("", "momentum is not 0.1"),
}
OF_VALUES = ("offset", "largest_std", "smallest_std", "largest_x", "largest_dy")
OF_DTYPE = ("half", "fp16", "bf16", "fp32")
OF_DY = (
    "dy_contiguous", "dy_channels_last", "dy_dense", "dy_expanded", "dy_offset", "largest_dy",
    "one_dense_layout", "one_memory_format", "same_strides", "non_finite_dy",
)  # fmt: skip


def _of_values(recipe: Recipe) -> Facts:
    """Estimates from how the values are drawn. Where chance decides, each takes its harshest value."""
    width, batch = 2.0**recipe.scale, recipe.shape[0]
    shared = {"pooled": batch, "expanded": recipe.n // batch}.get(recipe.strides.x, recipe.n)
    if not recipe.grouping.spans_batch:
        is_pooled = recipe.strides.x == "pooled" and len(recipe.shape) > 2
        shared = (recipe.grouping.view[2] if recipe.groups else 1) if is_pooled else recipe.n
    distinct = 1 if recipe.values == "constant" else min(shared, recipe.period or shared)
    may_be_constant = distinct < (_FEW_IF_SPARSE if recipe.values == "sparse" else _FEW_VALUES)
    weight = recipe.weights if "weight" in recipe.parameters else "absent"
    tail = _OUTLIER if recipe.has_outlier else _HEAVY_TAIL if recipe.values == "heavy_tailed" else _TAIL
    return {
        "offset": math.inf if may_be_constant else recipe.offset,
        "largest_std": width * max(1, recipe.has_outlier * _OUTLIER / math.sqrt(recipe.n)),
        "smallest_std": 0 if may_be_constant else width / 2.0**recipe.spread,
        "largest_x": width * (recipe.offset + tail),
        "largest_dy": 2.0**recipe.gradient_scale * _TAIL,
        "outlier_first": recipe.values == "outlier_first",
        "negative_weight": weight in ("negative", "uniform"),
        "zero_weight": weight == "zero",
        "small_weight": weight in ("zero", "tiny", "uniform"),
        "large_weight": weight == "large",
        "trained_weight": recipe.weights not in ("initial", "absent"),
    }


def _of_memory(recipe: Recipe) -> Facts:
    shape, strides = recipe.shape, recipe.strides
    (x_steps, x_start), (dy_steps, dy_start) = (element_strides(s, shape) for s in (strides.x, strides.dy))
    x_first, dy_first = (lies_as(s, "contiguous", shape) for s in (strides.x, strides.dy))
    x_last, dy_last = (lies_as(s, "channels_last", shape) for s in (strides.x, strides.dy))
    starts = {**recipe.storage.fields(), "x": x_start + recipe.storage.x, "dy": dy_start + recipe.storage.dy}
    formats = dict.fromkeys(("parameters", "running"), recipe.parameter_format)
    unaligned = {
        name: start * formats.get(name, recipe.format).itemsize % _VECTOR_BYTES > 0
        for name, start in starts.items()
    }
    parameters = strides.parameters != "contiguous" and recipe.weights != "absent"
    running = strides.running != "contiguous" and recipe.running != "absent"
    return {
        "x_contiguous": x_first,
        "x_channels_last": x_last and not x_first,
        "channels_innermost": (x_last and not x_first)
        or (math.prod(shape[2:]) == 1 and OPS[recipe.op].has_channels),
        # Torch's group norm takes such an x as channels-last, dense or not.
        "x_like_channels_last": recipe.groups > 0 and x_steps[1] == min(x_steps[1:]),
        "x_dense": x_first or x_last,
        "dy_contiguous": dy_first,
        "dy_channels_last": dy_last and not dy_first,
        "dy_dense": dy_first or dy_last,
        "one_dense_layout": (x_first and dy_first) or (x_last and dy_last),
        "one_memory_format": x_steps == dy_steps and (x_first or (x_last and len(shape) > 3)),
        "same_strides": x_steps == dy_steps,
        "x_expanded": 0 in x_steps,
        "dy_expanded": 0 in dy_steps,
        "strided_parameters": parameters,
        "strided_running": running,
        "strided_vectors": parameters or running,
        "x_offset": starts["x"] > 0,
        "dy_offset": starts["dy"] > 0,
        "any_offset": any(starts.values()),
        "x_unaligned": unaligned["x"],
        "any_unaligned": any(unaligned.values()),
    }


def _of_further_calls(recipe: Recipe) -> Facts:
    tensor, value = NON_FINITE.get(recipe.follow_up, ("", 0.0))
    kinds = ("several_axes", "other_shape", "empty_batch", "non_finite", "nan_around")
    return {
        **{kind: kind in recipe.call_kinds for kind in kinds},
        "overlapping_call": recipe.sequence in OVERLAPPING_CALLS,
        "earlier_call": recipe.sequence in (*EARLIER_CALLS, "second_of_two"),
        **{name: recipe.sequence == name for name in ("after_shorter", "after_other_mode")},
        "after_longer": recipe.sequence in ("after_longer", "after_other_size"),
        **{f"non_finite_{name}": tensor == name for name in ("x", "dy", "z", "dsum")},
        "has_nan": math.isnan(value),
        "has_inf": math.isinf(value),
    }


def _of_axes(recipe: Recipe) -> Facts:
    shape, (_, groups, members, image) = recipe.shape, recipe.grouping.view
    has_channels = OPS[recipe.op].has_channels
    named = {"C": recipe.channels, "N": shape[0], "HW": image, "W": shape[-1] if shape[2:] else 1}
    return {
        **{name: size * has_channels for name, size in named.items()},
        "elements": recipe.elements,
        "rows": recipe.rows * (not has_channels),
        "NHW": recipe.terms if has_channels and not OPS[recipe.op].spans_batch else 0,
        "groups": groups * bool(recipe.groups),
        "K": members * bool(recipe.groups),
    }


@lru_cache(maxsize=1 << 14)
def facts_of(recipe: Recipe, threads: int) -> Facts:
    """A value for each of QUANTITIES and FLAGS."""
    shape, is_half = recipe.shape, recipe.format.itemsize == 2
    has_weight, has_bias = (name in recipe.parameters for name in PARAMETERS)
    has_running = recipe.running != "absent"
    is_mixed = is_half and recipe.params == "fp32" and (has_weight or has_bias or has_running)
    return {
        "n": recipe.n,
        **_of_axes(recipe),
        "rank": recipe.rank,
        "size_one_axis": 1 in shape,
        "square": len(shape) < 4 or not OPS[recipe.op].has_channels or shape[-1] == shape[-2],
        "threads": threads,
        "training": recipe.training,
        "half": is_half,
        **{name: recipe.dtype == name for name in ("fp16", "bf16", "fp32")},
        "all_half": is_half and not is_mixed,
        "mixed": is_mixed,
        "has_weight": has_weight,
        "has_bias": has_bias,
        "has_running": has_running,
        "frozen_x": "x" in recipe.frozen,
        "frozen_weight": has_weight and "weight" in recipe.frozen,
        "frozen_bias": has_bias and "bias" in recipe.frozen,
        "fixed_weight": not has_weight or "weight" in recipe.frozen,
        "fixed_parameter": "parameters" in recipe.absent or not set(PARAMETERS).isdisjoint(recipe.frozen),
        "no_autograd": recipe.autograd != "enabled",
        "eps": recipe.eps,
        "momentum": recipe.momentum,
        "usual_eps": recipe.eps == 1e-5,
        "usual_momentum": recipe.momentum == 0.1,
        **_of_values(recipe),
        **_of_memory(recipe),
        **_of_further_calls(recipe),
    }
