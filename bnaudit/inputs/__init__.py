"""The inputs that kernels are audited on: which recipes, and the tensors that each stands for."""

from dataclasses import replace

from bnaudit.cases.case import Case
from bnaudit.cases.recipe import Recipe
from bnaudit.system.machine import keeping_subnormals


@keeping_subnormals()
def expand(recipe: Recipe, *, fused: bool = False) -> Case:
    """The recipe's tensors, with its strides. `fused` adds z and the ReLU."""
    # Imported here, so that planning a sweep does not wait for numba.
    from bnaudit.inputs.expansion import expand_values, with_residual
    from bnaudit.inputs.memory import StridedCase

    values = expand_values(recipe)
    case, _ = StridedCase(with_residual(values, recipe) if fused else values, recipe).copy()
    return replace(case, guards={})
