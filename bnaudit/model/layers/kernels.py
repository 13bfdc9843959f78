"""Judging kernels on one captured call's tensors: the model's own, or those that the user names."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnaudit.cases.case import VECTORS, Case
from bnaudit.cases.recipe import PARAMS, Recipe, Strides
from bnaudit.casting.keeping import torch_dtype
from bnaudit.errors import InputError, listed
from bnaudit.executor import Call, Executor, Job, open_executor
from bnaudit.executor.measuring import measure_values
from bnaudit.floats.arrays import Array
from bnaudit.floats.formats import FP16, Format
from bnaudit.model.records import KernelError
from bnaudit.model.request import AuditRequest
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.paths import matching, resolve
from bnaudit.paths.base import KernelPath
from bnaudit.paths.builtin.torch_cpu import TORCH_CPU
from bnaudit.paths.user import path_of
from bnaudit.results import Measurement, PathInfo
from bnaudit.results.measurement import FAULTS
from bnaudit.tracing.call import CapturedCall

CAPTURED = "captured"  # the layout that has the model's own strides, where they are neither usual kind
_STRIDES = {"contiguous": "contiguous", "channels_last": "channels_last", "strided": "cropped"}
_TORCHS_OWN = [f"{TORCH_CPU}.{layout}" for layout in _STRIDES]

Kernel = str | Callable[..., Any]


def _named_paths(globs: Sequence[str], op: str) -> list[KernelPath]:
    try:
        return list(matching(globs, op))
    except InputError:  # they are for another of the model's ops
        return []


class KernelJudge(ExitStack):
    """It starts the paths of each op when that is first called."""

    def __init__(
        self, patterns: object, kernels: Kernel | Sequence[Kernel] | None, request: AuditRequest
    ) -> None:
        super().__init__()
        given = [kernels] if isinstance(kernels, str) or callable(kernels) else list(kernels or ())
        own = [resolve(kernel) if isinstance(kernel, str) else path_of(kernel) for kernel in given]
        self._own = [path.for_op(request.op) for path in own]
        self._globs, self._dtypes, self._threads = listed(patterns), request.dtypes, request.threads
        if self._globs:
            matching(self._globs, request.op or BATCH_NORM)  # which refuses a pattern that matches nothing
        self._started: dict[str, tuple[Executor, list[KernelPath]]] = {}
        self._infos: list[PathInfo] = []

    def _start(self, op: str) -> tuple[Executor, list[KernelPath]]:
        globs = self._globs or ([] if self._own else _TORCHS_OWN)
        paths = [path.for_op(op) for path in _named_paths(globs, op)] if globs else []
        paths += [path for path in self._own if path.op == op]
        executor = self.enter_context(open_executor(paths))
        self._infos += executor.describe(self._dtypes, op)
        return executor, paths

    def not_run(self, dtype: str) -> dict[str, str]:
        reasons = {
            info.name: info.unavailable.get(dtype) if dtype in info.dtypes else f"it takes no {dtype}"
            for info in self._infos
        }
        idle = (path for path in self._own if path.op not in self._started)
        reasons |= {path.name: f"the model has no {OPS[path.op].title}; --op sets its op" for path in idle}
        return {name: reason for name, reason in reasons.items() if reason}

    def measure(self, call: CapturedCall, fmt: Format) -> tuple[KernelError, ...]:
        if call.op not in self._started:
            self._started[call.op] = self._start(call.op)
        (executor, every), left_out = self._started[call.op], self.not_run(fmt.name)
        chosen = [path for path in every if self._globs or self._own or path.name == call.kernel]
        errors: list[KernelError] = []
        # A kept norm computes in fp32, unless it is a batch norm.
        kinds = PARAMS if self._globs or self._own or call.op == BATCH_NORM else PARAMS[1:]
        for params in PARAMS[:1] if fmt.name == "fp32" else kinds:
            if paths := [path for path in chosen if path.name not in left_out and params in path.params]:
                errors += self._measure(executor, call, fmt, params, paths)
        return tuple(errors)

    def _measure(
        self, executor: Executor, call: CapturedCall, fmt: Format, params: str, paths: Sequence[KernelPath]
    ) -> list[KernelError]:
        values = _rounded(call, fmt, params)
        options = {name: getattr(call, name) for name in ("op", "groups", "training", "eps", "momentum")}
        recipe = Recipe(fmt.name, params, values.x.shape, **options)
        calls = [
            Call(path.name, recipe.but(strides=Strides.uniform(_STRIDES[layout])))
            for path in paths
            for layout in path.layouts
        ]
        # The executor lays tensors out by name, so other strides are put in on the way to the kernel.
        as_captured = call.layout == "strided" and values.x.ndim == call.x.ndim
        restrided = [
            _with_strides_of(call, p)
            for p in paths
            if as_captured and "strided" in p.layouts and not p.isolated
        ]
        try:
            measured = executor.measure(Job(tuple(calls), self._threads, values=values))
            captured = measure_values(values, recipe, restrided, self._threads)
        except InputError as error:  # the format cannot hold the inputs, which the layer's own figures report
            return [
                KernelError(c.path, c.recipe.layout, params, "unsupported", message=str(error)) for c in calls
            ]
        return [_summary(m, m.recipe.layout) for m in measured] + [_summary(m, CAPTURED) for m in captured]


def _rounded(call: CapturedCall, fmt: Format, params: str) -> Case:
    def rounded(name: str, tensor: Tensor) -> Tensor:
        if name == "dy" and fmt == FP16:  # loss scaling: a power of two that brings the largest near 1
            tensor = tensor.double() * 2.0 ** -math.frexp(float(tensor.abs().max()))[1]
        return tensor.to(torch.float32 if name in VECTORS and params == "fp32" else torch_dtype(fmt))

    return replace(call, relu=False).as_case(rounded)


def _with_strides_of(call: CapturedCall, path: KernelPath) -> KernelPath:
    def restrided(values: Array, model: Tensor) -> Array:
        strides = model.stride()
        memory = np.zeros(
            1 + sum((n - 1) * s for n, s in zip(model.shape, strides, strict=True)), values.dtype
        )
        view: Array = np.ndarray(
            values.shape, values.dtype, memory, 0, [s * values.itemsize for s in strides]
        )
        view[...] = values
        return view

    def run(case: Case) -> Any:
        dy = None if case.dy is None or call.dy is None else restrided(case.dy, call.dy)
        return path.run(replace(case, x=restrided(case.x, call.x), dy=dy))

    return replace(path, run=run)


def _summary(measurement: Measurement, layout: str) -> KernelError:
    message = measurement.reason
    error = KernelError(
        measurement.path, layout, measurement.recipe.params, measurement.verdict, message=message
    )
    if not (every := measurement.outputs):
        return error
    name = max(
        every, key=lambda name: (bool(every[name].fault), every[name].exceeds(), every[name].size_ulps)
    )
    worst, y = measurement.outputs[name], measurement.outputs.get("y")
    return replace(
        error,
        ratio=measurement.ratio,
        output=name,
        non_finite=bool(worst.non_finite),
        max_abs=worst.max_abs,
        size_ulps=worst.size_ulps,
        y_max_abs=y.max_abs if y else 0.0,
        message=message or FAULTS.get(worst.fault, ""),
    )
