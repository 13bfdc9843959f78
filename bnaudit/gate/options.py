"""What users may choose for a gate, checked before anything runs."""

import math
from typing import Any

from bnaudit.engine.request import SweepRequest
from bnaudit.errors import InputError
from bnaudit.gate.baseline.file import LARGEST_CASE
from bnaudit.paths.base import KernelPath
from bnaudit.results import PathInfo, Plan


def plan_for(preset: str = "quick", **chosen: Any) -> Plan:
    """The keywords are those of `bnaudit.sweep`."""
    plan = SweepRequest(preset=preset, **chosen).plan()
    for shape in plan.shapes:
        if math.prod(shape) > LARGEST_CASE:
            raise InputError(f"the shape {shape} is past the limit of {LARGEST_CASE:,} elements")
    return plan


def applies(path: KernelPath | PathInfo, plan: Plan, dtype: str) -> bool:
    """Whether the path, by its own declaration, takes any of the plan's cases in this dtype."""
    declared = PathInfo(path.name, dtypes=path.dtypes, params=path.params)
    takes_dtype = any(not declared.why_not(dtype, params) for params in plan.params_for(dtype))
    return takes_dtype and not set(path.layouts).isdisjoint(plan.layouts)
