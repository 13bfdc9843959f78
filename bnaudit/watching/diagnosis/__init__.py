"""Finding each problem's cause once the run has ended, and trying changes that may fix it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from bnaudit.casting.isolation import own_settings, without_collectives
from bnaudit.system.forking import in_a_fork
from bnaudit.tracing.intercept_calls import unheard
from bnaudit.watching.diagnosis.kernel_errors import explain_kernels
from bnaudit.watching.diagnosis.lost_digits import explain_lost_digits
from bnaudit.watching.diagnosis.overflow import explain_non_finite
from bnaudit.watching.diagnosis.stalls import explain_stalls
from bnaudit.watching.records import Explanation
from bnaudit.watching.watcher import Watcher
from bnaudit.wording import one_line

T = TypeVar("T")
_TIMEOUT = 180  # seconds


def _with_the_model(task: Callable[[], T]) -> T:
    """A model's forward may change anything that it can reach, such as a global generator or list."""

    def on_one_thread() -> T:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        return task()

    return in_a_fork(on_one_thread, _TIMEOUT)


def _failed(error: Exception) -> Explanation:
    why = error if isinstance(error, ChildProcessError) else one_line(error)
    return Explanation(hint=f"A copy could not be run again to find the cause: {why}")


def diagnose(watcher: Watcher) -> None:
    """It adds its explanations to the watcher's records. Any failure of its own leaves a cause unknown."""
    layers, events = list(watcher.layers.values()), watcher.non_finite.events

    def lost_digits() -> None:
        if lossy := [layer for layer in layers if layer.lost_digits]:
            explanations = _with_the_model(partial(explain_lost_digits, lossy, watcher.snapshot))
            for layer, explanation in zip(lossy, explanations, strict=True):
                layer.explanations["input"] = explanation

    steps: dict[str, Callable[[], None]] = {
        "input": lost_digits,
        "stall": partial(explain_stalls, layers),
        "kernel": partial(explain_kernels, layers),
    }
    with (
        own_settings(0, torch.get_num_threads()),
        unheard(),
        without_collectives(),
        torch.enable_grad(),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        if snapshot := watcher.non_finite.snapshot:
            try:
                origin, explanation = _with_the_model(partial(explain_non_finite, snapshot))
            except OSError as error:
                origin, explanation = "", _failed(error)
            events[0] = replace(events[0], origin=origin, explanation=explanation)
        for kind, step in steps.items():
            try:
                step()
            except Exception as error:  # it runs the user's code, on inputs that it may never have met
                for layer in layers:
                    layer.explanations.setdefault(kind, _failed(error))
