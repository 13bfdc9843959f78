"""Faulty formulas, each a change to a step or two. One that predicts a kernel's outputs names its fault."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.formulas import logic, reductions, rounding
from bnaudit.diagnose.formulas.reductions import Sums
from bnaudit.diagnose.formulas.steps import Steps, total, unchanged
from bnaudit.diagnose.formulas.variant import Variant
from bnaudit.floats.formats import Format
from bnaudit.norms.ops import OPS, Grouping
from bnaudit.norms.outputs import BACKWARD, GRADIENT_SUMS, OUTPUTS, STAGES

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
    if variant.steps.returned_sum is not unchanged:
        return output == "x_plus_z"
    steps = _OF_THE_MEAN if OUTPUTS[output].statistic == "mean" else _OF_DBIAS if output == "dbias" else None
    return not steps or any(getattr(variant.steps, s) != getattr(type(variant.steps), s) for s in steps)


@lru_cache(maxsize=16)
def _for_any_shape(data: Format, is_long: bool) -> list[Variant]:
    return [*logic.variants(), *rounding.variants(data, most_at_once=1 if is_long else 3)]


@lru_cache(maxsize=64)
def _for_shape(sums: Sums, threads: int, data: Format) -> list[Variant]:
    return list(reductions.variants(sums, threads, data))


def _of_batch_norm(sums: Sums, threads: int, data: Format) -> list[Variant]:
    any_shape = _for_any_shape(data, sums.n > _LONG)
    return [*logic.conventions(sums.shape), *any_shape, *_for_shape(sums, threads, data)]


def _is_of_sums(variant: Variant) -> bool:
    return variant.steps.dbias_sum is not total or variant.steps.dweight_sum is not total


def _rounds_the_mean(variant: Variant) -> bool:
    is_changed = (variant.steps.mean, variant.steps.used_mean) != (Steps.mean, Steps.used_mean)
    return is_changed and variant.cause == "low_precision_statistics"


def _carried_over(op: str, grouping: Grouping, threads: int, data: Format) -> Iterator[Variant]:
    """Its rows are a batch norm's channels. The sums for dx run along them, and the parameters' across."""
    yield from logic.of_other_ops(OPS[op])
    along = Sums((1, grouping.rows, grouping.n), ((OPS[op].unit, grouping.n),))
    for variant in _of_batch_norm(along, threads, data):
        if _is_of_sums(variant):
            steps = variant.steps
            steps = replace(
                steps, g_sum=steps.dbias_sum, g_xh_sum=steps.dweight_sum, dbias_sum=total, dweight_sum=total
            )
            yield replace(variant, stage="dx", mechanism="", words=f"{variant.words}, for dx", steps=steps)
        elif OPS[op].centred or not _rounds_the_mean(variant):
            yield variant
    samples, _, _, image = grouping.view
    sample = "sample" if OPS[op].has_channels else "row"
    across = Sums((samples, grouping.width, image), (("image", image),), sample)
    for variant in filter(_is_of_sums, _of_batch_norm(across, threads, data)):
        yield replace(variant, words=f"{variant.words}, for the parameters' gradients")


@lru_cache(maxsize=64)
def _of_other_op(op: str, grouping: Grouping, threads: int, data: Format) -> list[Variant]:
    return list(_carried_over(op, grouping, threads, data))


@lru_cache(maxsize=256)
def _touching(output: str, op: str, grouping: Grouping, threads: int, data: Format) -> list[Variant]:
    if grouping.spans_batch:
        shape = grouping.shape
        runs = ("channel", grouping.n), ("image", grouping.view[3]), ("row", shape[-1] if shape[2:] else 1)
        every = _of_batch_norm(Sums(shape, runs), threads, data)
    else:
        every = [
            v
            for v in _of_other_op(op, grouping, threads, data)
            if output in GRADIENT_SUMS or not _is_of_sums(v)
        ]
    touching = [
        variant
        for variant in every
        if _touches(variant, output) and CAUSES[variant.cause].is_named_for(OPS[op])
    ]
    return sorted(touching, key=lambda v: output in BACKWARD and v.stage not in ("backward_sums", "dx"))


def variants(output: str, recipe: Recipe, threads: int) -> list[Variant]:
    """Those that could touch `output`. Of two that predict the same, the earlier is the likelier.

    For a gradient, those of the backward pass lead: a fault of the forward pass would have shown in y.
    """
    return _touching(output, recipe.op, recipe.grouping, threads, recipe.format)
