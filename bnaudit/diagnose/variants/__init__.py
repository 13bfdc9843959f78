"""Faulty formulas, each a change to a step or two. One that predicts a kernel's outputs names its fault."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from bnaudit.diagnose.causes import is_named
from bnaudit.diagnose.formula import total
from bnaudit.diagnose.variants import logic, reductions, rounding
from bnaudit.diagnose.variants.base import Variant
from bnaudit.formats import Format
from bnaudit.inputs.shapes import Shape
from bnaudit.ops import OPS, Grouping
from bnaudit.outputs import BACKWARD, GRADIENT_SUMS, OUTPUTS, STAGES
from bnaudit.recipe import Recipe

__all__ = ["Variant", "variants"]

_LONG = 1 << 14  # values in a channel, past which roundings are tried only one at a time
_OF_THE_MEAN = (
    "mean",
    "mean_sum",
    "mean_count",
    "used_mean",
    "inputs",
    "update",
    "other_mode_statistics",
    "other_centring",
)
_OF_DBIAS = ("dbias_sum", "returned_dbias", "inputs", "result", "relu_masks_gradient")


def _touches(variant: Variant, output: str) -> bool:
    if output not in STAGES[variant.stage]:
        return False
    steps = _OF_THE_MEAN if OUTPUTS[output].statistic == "mean" else _OF_DBIAS if output == "dbias" else None
    return not steps or any(getattr(variant.steps, s) != getattr(type(variant.steps), s) for s in steps)


@lru_cache(maxsize=16)
def _for_any_shape(data: Format, is_long: bool) -> list[Variant]:
    roundings = (v for v in rounding.variants(data) if not is_long or v.words.count(" and ") == 0)
    return [*logic.variants(), *roundings]


@lru_cache(maxsize=64)
def _for_shape(shape: Shape, threads: int, data: Format) -> list[Variant]:
    return list(reductions.variants(shape, threads, data))


def _of_batch_norm(shape: Shape, threads: int, data: Format) -> list[Variant]:
    is_long = math.prod(shape) // shape[1] > _LONG
    return [*logic.conventions(shape), *_for_any_shape(data, is_long), *_for_shape(shape, threads, data)]


def _is_of_sums(variant: Variant) -> bool:
    return variant.steps.dbias_sum is not total or variant.steps.dweight_sum is not total


def _carried_over(op: str, grouping: Grouping, threads: int, data: Format) -> Iterator[Variant]:
    """Its rows are a batch norm's channels. The sums for dx run along them, and the parameters' across."""
    yield from logic.of_other_ops(OPS[op])
    for variant in _of_batch_norm((1, grouping.rows, grouping.n), threads, data):
        if _is_of_sums(variant):
            steps = variant.steps
            steps = replace(
                steps, g_sum=steps.dbias_sum, g_xh_sum=steps.dweight_sum, dbias_sum=total, dweight_sum=total
            )
            yield replace(variant, stage="dx", mechanism="", words=f"{variant.words}, for dx", steps=steps)
        elif OPS[op].has_running or "running" not in variant.words:
            yield variant
    across = grouping.view[0], grouping.width, grouping.view[3]
    for variant in filter(_is_of_sums, _of_batch_norm(across, threads, data)):
        if "each channel" not in variant.words and "each row" not in variant.words:
            words = variant.words.replace("sample", "row") if OPS[op].axis == -1 else variant.words
            yield replace(variant, words=f"{words}, for the parameters")


@lru_cache(maxsize=64)
def _of_other_op(op: str, grouping: Grouping, threads: int, data: Format) -> list[Variant]:
    return list(_carried_over(op, grouping, threads, data))


@lru_cache(maxsize=256)
def _touching(output: str, op: str, grouping: Grouping, threads: int, data: Format) -> list[Variant]:
    if grouping.pools:
        every = _of_batch_norm(grouping.shape, threads, data)
    else:
        every = [
            v
            for v in _of_other_op(op, grouping, threads, data)
            if output in GRADIENT_SUMS or not _is_of_sums(v)
        ]
    touching = [variant for variant in every if _touches(variant, output) and is_named(variant.cause, op)]
    return sorted(touching, key=lambda v: output in BACKWARD and v.stage not in ("backward_sums", "dx"))


def variants(output: str, recipe: Recipe, threads: int) -> list[Variant]:
    """Those that could touch `output`. Of two that predict the same, the earlier is the likelier.

    For a gradient, those of the backward pass lead: a fault of the forward pass would have shown in y.
    """
    return _touching(output, recipe.op, recipe.grouping, threads, recipe.format)
