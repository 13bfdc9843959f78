"""Finding each problem's cause once the run has ended, and trying changes that may fix it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from bnaudit.casting.isolation import own_settings
from bnaudit.tracing.intercept_calls import unheard
from bnaudit.watching.diagnosis.kernel_errors import explain_kernels
from bnaudit.watching.diagnosis.lost_digits import explain_lost_digits
from bnaudit.watching.diagnosis.overflow import explain_non_finite
from bnaudit.watching.diagnosis.stalls import explain_stalls
from bnaudit.watching.records import Explanation
from bnaudit.watching.watcher import Watcher
from bnaudit.wording import one_line


def diagnose(watcher: Watcher) -> None:
    """It adds its explanations to the watcher's records. Any failure of its own leaves a cause unknown."""
    layers, events = list(watcher.layers.values()), watcher.non_finite.events

    def first_non_finite() -> None:
        if events and watcher.non_finite.snapshot:
            origin, explanation = explain_non_finite(events[0], watcher.non_finite.snapshot)
            events[0] = replace(events[0], origin=origin, explanation=explanation)

    steps: dict[str, Callable[[], None]] = {
        "non_finite": first_non_finite,
        "stall": partial(explain_stalls, layers),
        "input": partial(explain_lost_digits, layers, watcher.snapshot),
        "kernel": partial(explain_kernels, layers),
    }
    with (
        own_settings(0, torch.get_num_threads()),
        unheard(),
        torch.enable_grad(),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        for kind, step in steps.items():
            try:
                step()
            except Exception as error:  # it runs the user's code, on inputs that that may never have met
                failed = Explanation(
                    hint=f"A copy could not be run again to find the cause: {one_line(error)}"
                )
                for layer in layers:
                    layer.explanations.setdefault(kind, failed)
                if kind == "non_finite":
                    events[0] = replace(events[0], explanation=failed)
