"""Faulty formulas, each a change to a step or two. One that predicts a kernel's outputs names its fault."""

import math
from functools import lru_cache

from bnaudit.diagnose.variants import logic, reductions, rounding
from bnaudit.diagnose.variants.base import Variant
from bnaudit.formats import Format
from bnaudit.inputs.shapes import Shape
from bnaudit.outputs import BACKWARD, OUTPUTS, STAGES

__all__ = ["Variant", "variants"]

_LONG = 1 << 14  # values in a channel, past which roundings are tried only one at a time
_OF_THE_MEAN = ("mean", "mean_sum", "mean_count", "used_mean", "inputs", "update", "other_mode_statistics")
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


@lru_cache(maxsize=256)
def variants(output: str, shape: Shape, threads: int, data: Format) -> list[Variant]:
    """Those that could touch `output`. Of two that predict the same, the earlier is the likelier.

    For a gradient, those of the backward pass lead: a fault of the forward pass would have shown in y.
    """
    is_long = math.prod(shape) // shape[1] > _LONG
    every = [*logic.conventions(shape), *_for_any_shape(data, is_long), *_for_shape(shape, threads, data)]
    touching = [variant for variant in every if _touches(variant, output)]
    return sorted(touching, key=lambda v: output in BACKWARD and v.stage not in ("backward_sums", "dx"))
