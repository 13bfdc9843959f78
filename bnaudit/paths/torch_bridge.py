"""Running a torch callable on a case, strides and all. Import this only inside a path's functions."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from bnaudit.case import NO_GRADIENT, Case, MisfitError, NoBackwardError, Outputs
from bnaudit.outputs import RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.paths.device_time import device_seconds
from bnaudit.paths.torch_tensors import on_device


def _autograd_mode(case: Case) -> AbstractContextManager[object]:
    if case.autograd == "inference_mode":
        return torch.inference_mode()
    return torch.set_grad_enabled(case.dy is not None and case.autograd == "enabled")


def _unpacked(returned: Any) -> tuple[torch.Tensor, tuple[torch.Tensor | None, ...]]:
    """y and the saved statistics. Anything else is refused, or some of it would go unjudged."""
    values = returned if isinstance(returned, tuple) else (returned,)
    usable = len(values) in (1, 3) and isinstance(values[0], torch.Tensor)
    if not usable or not all(value is None or isinstance(value, torch.Tensor) for value in values):
        kinds = ", ".join(type(value).__name__ for value in values)
        what = f"a tuple of {len(values)} ({kinds})" if isinstance(returned, tuple) else kinds
        raise MisfitError(
            f"the kernel returned {what}; it must return a tensor y, or (y, save_mean, save_invstd)"
        )
    return values[0], values[1:]


def run_callable(
    function: Callable[..., Any],
    case: Case,
    *,
    device: str = "cpu",
    momentum: float | None = None,
    implementation: str = "",
) -> Outputs:
    """Call `function` as torch.nn.functional.batch_norm would be called, and differentiate it with autograd.

    It returns y, or (y, save_mean, save_invstd).
    """
    with on_device(case, device) as placed, _autograd_mode(case):
        tensors = placed.tensors
        leaves = {gradient: tensors[name] for gradient, name in case.wanted_gradients().items()}
        # A module's parameters require gradients even where none is being recorded.
        parameters = [tensors[n] for n in ("weight", "bias") if n in tensors and case.autograd != "enabled"]
        for leaf in (*leaves.values(), *parameters):
            leaf.requires_grad_()
        arguments = [tensors.get(name) for name in ("x", "running_mean", "running_var", "weight", "bias")]
        fused = {"z": tensors.get("z")} if case.relu else {}
        options = case.training, case.momentum if momentum is None else momentum, case.eps

        def step() -> tuple[dict[str, torch.Tensor | None], NotImplementedError | None]:
            y, saved = _unpacked(function(*arguments, *options, **fused))
            results: dict[str, torch.Tensor | None] = {"y": y}
            if case.training and saved:
                results |= dict(zip(SAVED_STATISTICS, saved, strict=True))
            if leaves and y.shape == tensors["dy"].shape and y.is_floating_point():
                try:
                    results |= _gradients(y, leaves, tensors["dy"])
                except NotImplementedError as error:
                    return results, error
            return results, None

        start = time.perf_counter()
        results, refusal = step()
        seconds = time.perf_counter() - start if device == "cpu" else None
        outputs = placed.outputs(
            results | {name: tensors[name] for name in RUNNING_STATISTICS if name in tensors}
        )
        if case.timed and device != "cpu" and not refusal:
            del results
            seconds = device_seconds(step, device)
    if refusal:
        raise NoBackwardError(replace(outputs, implementation=implementation)) from refusal
    return replace(outputs, implementation=implementation, seconds=seconds)


class _Loss(torch.autograd.Function):
    """A scalar whose gradient is dy, strides and all. Handing dy to autograd itself would import SymPy."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        ctx.dy = dy
        return y.new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.dy, None


def _gradients(
    y: torch.Tensor, leaves: dict[str, torch.Tensor], dy: torch.Tensor
) -> dict[str, torch.Tensor | None]:
    if not y.requires_grad:
        raise MisfitError(NO_GRADIENT)
    gradients = torch.autograd.grad(_Loss.apply(y, dy), list(leaves.values()), allow_unused=True)  # type: ignore[no-untyped-call]
    # To autograd, no gradient means zero, which is the right answer at times: for x when n is 1, say.
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }
