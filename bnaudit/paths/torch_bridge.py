"""Running a torch callable on a case, strides and all. Import this only inside a path's functions."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import torch

from bnaudit.cases.case import AuditLimitError, Case, NoBackwardError, Outputs, SignatureError
from bnaudit.floats.tensors import gradients_of
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.paths.device_time import device_seconds
from bnaudit.paths.sequences import in_sequence
from bnaudit.paths.torch_tensors import in_called_shape, on_device
from bnaudit.results.declarations import NO_GRADIENT


def autograd_mode(case: Case) -> AbstractContextManager[object]:
    if case.autograd == "inference_mode":
        return torch.inference_mode()
    return torch.set_grad_enabled(case.dy is not None and case.autograd == "enabled")


def _unpacked(returned: Any, case: Case) -> dict[str, Any]:
    """By name. Anything else is refused, or some of it would go unjudged."""
    values, forms = (
        returned if isinstance(returned, tuple) else (returned,),
        OPS[case.op].returns(case.z is not None),
    )
    if values and isinstance(y := values[0], torch.Tensor) and y.is_floating_point() and y.itemsize == 1:
        raise AuditLimitError(
            f"it returns {y.dtype}; to judge a quantised output, give reference= and example="
        )
    usable = len(values) in forms and isinstance(values[0], torch.Tensor)
    if not usable or not all(value is None or isinstance(value, torch.Tensor) for value in values):
        kinds = ", ".join(type(value).__name__ for value in values)
        what = f"a tuple of {len(values)} ({kinds})" if isinstance(returned, tuple) else kinds
        others = " or ".join(f"({', '.join(form)})" for form in forms.values() if form[1:])
        raise SignatureError(f"the kernel returned {what}; it must return a tensor y, or {others}")
    results = dict(zip(forms[len(values)], values, strict=True))
    for name in results.keys() & SAVED_STATISTICS:
        if not case.training:
            del results[name]
        elif results[name] is not None and not case.grouping.spans_batch:  # such as (N, G), or (B, T, 1)
            results[name] = results[name].flatten()
    return results


def _with_one_axis(name: str, result: Any, case: Case) -> Any:
    """A result with its normalised axes joined again. Any other shape gains an axis, to stay wrong."""
    if result is None or name in SAVED_STATISTICS:
        return result
    sizes = case.options()["normalized_shape"]
    return result.flatten(-len(sizes)) if result.shape[-len(sizes) :] == sizes else result[None]


def run_callable(
    function: Callable[..., Any],
    case: Case,
    *,
    device: str = "cpu",
    momentum: float | None = None,
    implementation: str = "",
) -> Outputs:
    """Call `function` as the op's own in torch.nn.functional would be called, and differentiate it."""
    function = in_sequence(function, case.sequence) if case.sequence else function
    with on_device(case, device) as placed, ExitStack() as stack:
        tensors = in_called_shape(placed.tensors, case)
        stack.enter_context(autograd_mode(case))
        leaves = {gradient: tensors[name] for gradient, name in case.wanted_gradients().items()}
        # A module's parameters require gradients even where none is being recorded.
        parameters = [tensors[n] for n in ("weight", "bias") if n in tensors and case.autograd != "enabled"]
        for leaf in (*leaves.values(), *parameters):
            leaf.requires_grad_()
        given = {**tensors, **case.options(), "momentum": case.momentum if momentum is None else momentum}
        arguments = [given.get(name) for name in OPS[case.op].arguments]
        fused = {"z": tensors.get("z")} if case.relu or case.z is not None else {}

        def step() -> tuple[dict[str, torch.Tensor | None], NotImplementedError | None]:
            results = _unpacked(function(*arguments, **fused), case)
            y, total = results["y"], results.get("x_plus_z")
            if leaves and y.shape == tensors["dy"].shape and y.is_floating_point():
                if not y.requires_grad:
                    raise SignatureError(NO_GRADIENT)
                outputs = [(y, tensors["dy"])]
                if total is not None and total.shape == y.shape and "dsum" in tensors:
                    outputs.append((total, tensors["dsum"]))
                try:
                    results |= gradients_of(leaves, *outputs)
                except NotImplementedError as error:
                    return results, error
            return results, None

        start = time.perf_counter()
        results, refusal = step()
        seconds = time.perf_counter() - start if device == "cpu" else None
        if case.normalized_axes > 1:
            results = {name: _with_one_axis(name, result, case) for name, result in results.items()}
        outputs = placed.outputs(
            results | {name: tensors[name] for name in RUNNING_STATISTICS if name in tensors}
        )
        if case.timed and device != "cpu" and not refusal:
            del results
            seconds = device_seconds(step, device)
    if refusal:
        raise NoBackwardError(replace(outputs, implementation=implementation)) from refusal
    return replace(outputs, implementation=implementation, seconds=seconds)
