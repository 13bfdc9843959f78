"""The calls that need no more than a count and a look for NaN, as most of a run's calls do.

They are those of torch's batch norm in training, with fp32 statistics and data that is not fp16. Any NaN or
inf in x reaches the running variance. One in a gradient reaches the first layer, which is never routine.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from bnaudit.norms.ops import BATCH_NORM
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.intercept_calls import LiveCall
from bnaudit.watching import non_finite
from bnaudit.watching.layer import LayerWatch, Stream
from bnaudit.watching.layer_names import Site


def _form(x: Tensor) -> tuple[object, ...]:
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad, torch.is_grad_enabled()


@dataclass(frozen=True, eq=False)
class Routine:
    """A layer's latest call that was heard in full."""

    layer: LayerWatch
    stream: Stream
    root: object
    running_var: "weakref.ref[Tensor]"
    form: tuple[object, ...]

    @classmethod
    def of(cls, live: LiveCall, site: Site, layer: LayerWatch, stream: Stream) -> "Routine | None":
        call, x = live.call, live.inputs["dx"]
        if not isinstance(call, CapturedCall) or call.op != BATCH_NORM or "running_var" not in call.outputs:
            return None
        running_var = call.outputs["running_var"]
        if running_var.itemsize < 4 or x.dtype == torch.float16 or not non_finite.is_read_at_once(x):
            return None
        with torch.set_grad_enabled(live.y.requires_grad):
            return cls(layer, stream, site.root, weakref.ref(running_var), _form(x))

    def is_like(self, x: Tensor, running_var: Tensor) -> bool:
        is_same = self.running_var() is running_var and self.form == _form(x)
        return is_same and not self.stream.is_behind and not self.layer.exact_copy.is_following
