"""How batch-norm kernels are usually tested, for comparison."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from bnaudit.cases.case import Case
from bnaudit.cases.recipe import Recipe
from bnaudit.floats.arrays import decode
from bnaudit.inputs import expand
from bnaudit.paths.torch_bridge import run_callable
from bnaudit.paths.torch_tensors import to_torch

Kernel = Callable[..., Any]
Tensors = dict[str, torch.Tensor]

CHECKS = {
    "assert_close_narrow": "assert_close, narrow inputs",
    "assert_close_wide": "assert_close, wide inputs",
    "dynamo_same": "torch._dynamo's same(), wide inputs",
}


def _outputs(kernel: Kernel, case: Case) -> Tensors:
    arrays = run_callable(kernel, case).arrays
    return {name: to_torch(array) for name, array in arrays.items() if array is not None}


class _Expected:
    """PyTorch's own answers, on contiguous tensors."""

    def __init__(self, recipe: Recipe) -> None:
        self._case = expand(recipe)

    def _answers(self, convert: Callable[[Any], Any]) -> Tensors:
        tensors: dict[str, Any] = {name: convert(t).copy("C") for name, t in self._case.tensors().items()}
        return _outputs(torch.nn.functional.batch_norm, replace(self._case, storage_offsets={}, **tensors))

    @cached_property
    def in_float64(self) -> Tensors:
        return self._answers(decode)

    @cached_property
    def in_eager(self) -> Tensors:
        return self._answers(lambda tensor: tensor)


def _is_close(got: Tensors, expected: _Expected) -> bool:
    try:
        for name, tensor in got.items():
            torch.testing.assert_close(tensor, expected.in_float64[name].to(tensor.dtype))
    except AssertionError:
        return False
    return True


def _is_same(got: Tensors, expected: _Expected) -> bool:
    """Whether it is close to eager PyTorch, or at most a few times as far from float64 as that is."""
    from torch._dynamo.utils import same

    return bool(same(expected.in_eager, got, expected.in_float64, log_error=lambda *_: None))


def alarms(kernels: Mapping[str, Kernel], recipes: Iterable[Recipe]) -> dict[str, set[str]]:
    """For each of CHECKS, the kernels that fail it on some recipe, at its default tolerances."""
    failed: dict[str, set[str]] = {check: set() for check in CHECKS}
    wide_rules = {"assert_close_wide": _is_close, "dynamo_same": _is_same}
    for recipe in (recipe for recipe in recipes if recipe.n > 1):
        rules = wide_rules | ({"assert_close_narrow": _is_close} if recipe.range == "narrow" else {})
        expected = None
        for name, kernel in kernels.items():
            if pending := [check for check in rules if name not in failed[check]]:
                expected, got = expected or _Expected(recipe), _outputs(kernel, expand(recipe))
                for check in pending:
                    if not rules[check](got, expected):
                        failed[check].add(name)
    return failed
