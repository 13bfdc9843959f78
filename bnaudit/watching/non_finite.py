"""Finding the first NaN or inf, on every call, and whether a watched layer made it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bnaudit.norms.outputs import RUNNING_STATISTICS
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.modules import ROOT
from bnaudit.tracing.tensors import readable_parts
from bnaudit.watching.judging import is_finite, total
from bnaudit.watching.layer_names import Site
from bnaudit.watching.records import OUTPUT, Explanation, Moment, NonFinite
from bnaudit.watching.snapshot import Snapshot

# Reading a device's answer waits for its queue. So checks are read together, on copies of this much.
_MOST_BYTES, _MOST_CHECKS = 1 << 28, 256
_CHANNELS_EXAMINED = 4
_IN_BACKWARD = Explanation(
    hint="No NaN or inf was seen in that forward pass, so look at the loss and the gradients. "
    "In fp16, use a GradScaler, which skips such a step."
)
_HALVINGS = 24  # of a loss scale, which starts at 2^16

Tensors = dict[str, Tensor]
Examine = Callable[
    [CapturedCall, str], str
]  # judges an output that is not finite, and says whose fault that is


def _first_bad(tensors: Tensors) -> str:
    return next((name for name, tensor in tensors.items() if not is_finite(tensor)), "")


def _are_finite(tensors: Iterable[Tensor | None]) -> bool:
    parts = (part for tensor in tensors for part in readable_parts(tensor))
    return all(is_finite(part.detach()) for part in parts if part.itemsize > 1)  # fp8 has no sum


def _telling(call: CapturedCall, outputs: Tensors, name: str) -> list[Tensor]:
    """The one small output that any NaN or inf in x or dy reaches, where no other is likely to overflow."""
    is_enough = name in outputs and call.boundary is None and call.x.dtype != torch.float16
    return [outputs[name]] if is_enough else []


def _copied(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def bad_units(call: CapturedCall, tensor: Tensor) -> list[int]:
    rows = call.grouping.as_rows(tensor) if tensor.ndim > 1 else tensor[:, None]
    bad = (~rows.isfinite().all(1)).nonzero().flatten()[:_CHANNELS_EXAMINED].tolist()
    return sorted({row % call.units for row in bad})


@dataclass(frozen=True, eq=False)
class _Overflow:
    """One in a backward pass, which loss scaling provokes on purpose. It counts if it reaches the weights."""

    event: NonFinite
    site: Site
    is_fp16: bool


class NonFiniteWatch:
    def __init__(self) -> None:
        self.events: list[NonFinite] = []  # the first, and then the first that batch norm made
        self.skipped_steps = 0
        self._checks: list[tuple[Tensor, Callable[[], None]]] = []
        self._bytes = 0
        self._has_forward_checks = False
        self._overflow: _Overflow | None = None
        self._spoiled: Moment | None = None  # all that follows in this step has it from there
        self._pass = -1
        self._in_a_row = 0  # steps whose gradients have overflowed
        self.spoiled_outputs: dict[bool, tuple[int, int]] = {}  # by the mode: how many, and the last step
        self.snapshot: Snapshot | None = None  # of the pass of the first event

    @property
    def is_done(self) -> bool:
        return any(event.made for event in self.events)

    def forward(self, site: Site, moment: Moment, call: CapturedCall, examine: Examine) -> None:
        if site.during.number != self._pass:
            self._pass = site.during.number
            self.read()
            if self._overflow and moment != self._spoiled:
                self._follow_overflow()
        if self._defers(call.x):
            call = replace(
                call, x=call.x.clone(), vectors=_copied(call.vectors), outputs=_copied(call.outputs)
            )
        checked = [*call.outputs.values(), *([] if call.training else [call.vectors["running_var"]])]
        self._check(
            call.x,
            _telling(call, call.outputs, "running_var") or checked,
            lambda: self._in_forward(site, moment, call, examine),
        )
        self._has_forward_checks = bool(self._checks)

    def backward(
        self, site: Site, moment: Moment, call: CapturedCall, dy: Tensor, gradients: Tensors
    ) -> None:
        if self._has_forward_checks:  # now, while the weights are those that the forward pass used
            self.read()
        if self._defers(dy):
            dy, gradients = dy.clone(), _copied(gradients)
        self._check(
            dy,
            _telling(call, gradients, "dweight") or list(gradients.values()),
            lambda: self._in_backward(site, moment, call, dy, gradients),
        )

    def output(self, site: Site, moment: Moment, autocast: torch.dtype | None, outputs: list[Tensor]) -> None:
        """Of the whole model, which may mask with -inf on purpose."""
        self.read()
        parts = [part for y in outputs for part in readable_parts(y) if part.numel() and part.itemsize > 1]
        if all(part.amax().item() < math.inf for part in parts):
            return
        self.spoiled_outputs[moment.training] = (
            self.spoiled_outputs.get(moment.training, (0, 0))[0] + 1,
            moment.step,
        )
        if not self.events:
            self.snapshot, self._spoiled = Snapshot.of(site, moment, parts[0].device.type, autocast), moment
            self._add(NonFinite(ROOT, *moment, False, OUTPUT))

    def _defers(self, given: Tensor) -> bool:
        """Whether this call's check waits. It then needs copies, which the run cannot change or free."""
        fits = self._bytes + 2 * given.nbytes <= _MOST_BYTES and len(self._checks) < _MOST_CHECKS
        return fits and not self.is_done and not is_read_at_once(given)

    def _check(self, given: Tensor, tensors: list[Tensor], trace: Callable[[], None]) -> None:
        if self.is_done or not tensors:
            return
        totals = [total(tensor) for tensor in tensors]
        if self._defers(given):
            self._checks.append((sum(totals[1:], totals[0]), trace))
            self._bytes += 2 * given.nbytes
            return
        self.read()
        # In Python, since each further operator costs more than a small sum.
        if not self.is_done and not all(math.isfinite(each.item()) for each in totals):
            trace()

    def read(self) -> None:
        checks, self._checks, self._bytes = self._checks, [], 0
        self._has_forward_checks = False
        if (
            checks
            and not torch.stack([sum_.float().to(checks[0][0].device) for sum_, _ in checks]).isfinite().all()
        ):
            for sum_, trace in checks:
                if not self.is_done and not sum_.isfinite():
                    trace()

    def _add(self, event: NonFinite) -> None:
        if not self.events or event.made:
            self.events.append(event)

    def _in_forward(self, site: Site, moment: Moment, call: CapturedCall, examine: Examine) -> None:
        used = {n: t for n, t in call.vectors.items() if not call.training or n not in RUNNING_STATISTICS}
        received, output = _first_bad({"x": call.x, **used}), _first_bad(call.outputs)
        if not received and output in RUNNING_STATISTICS and not is_finite(call.vectors[output]):
            received = output
        if (received or output) and not self.events:
            self.snapshot = Snapshot.of(site, moment, call.x.device.type, call.autocast)
        if received:
            self._spoiled = moment
            self._add(NonFinite(site.name, *moment, False, received, op=call.op))
        elif output and not call.training and (call.vectors["running_var"] < 0).any():
            self._add(
                NonFinite(
                    site.name, *moment, True, output, detail=": a running variance is negative", op=call.op
                )
            )
        elif output:
            detail = examine(call, output)
            self._add(NonFinite(site.name, *moment, True, output, detail=detail, op=call.op))

    def _in_backward(
        self, site: Site, moment: Moment, call: CapturedCall, dy: Tensor, gradients: Tensors
    ) -> None:
        if moment == self._spoiled or not (output := _first_bad(gradients)):
            return
        follows = self._spoiled is not None and self._spoiled.step == moment.step - 1
        self._spoiled, made, self._in_a_row = moment, is_finite(dy), self._in_a_row + 1 if follows else 1
        self.skipped_steps += self._overflow is not None
        event = NonFinite(
            site.name,
            *moment,
            made,
            output if made else "dy",
            backward=True,
            op=call.op,
            explanation=_IN_BACKWARD,
        )
        self._overflow = _Overflow(event, site, dy.dtype == torch.float16)

    def _follow_overflow(self, *, is_last: bool = False) -> None:
        assert self._overflow
        event, root = self._overflow.event, self._overflow.site.root
        parameters = list(model.parameters()) if root and (model := root()) is not None else []
        if not _are_finite(parameters):
            self._add(replace(event, detail="; it reached the weights"))
        elif self._in_a_row == _HALVINGS:
            detail = f"; so it was in {_HALVINGS} steps in a row, which is more than loss scaling explains"
            self._add(replace(event, step=event.step - _HALVINGS + 1, detail=detail))
        elif parameters and _are_finite(parameter.grad for parameter in parameters):
            self.skipped_steps += 1
        elif parameters and not is_last:
            return  # the optimiser has yet to step, or to be skipped
        elif self._overflow.is_fp16:
            self.skipped_steps += 1
        else:
            self._add(event)
        self._overflow = None

    def with_extents(self) -> tuple[NonFinite, ...]:
        extents = (self.spoiled_outputs.get(event.training, (0, 0)) for event in self.events)
        return tuple(
            replace(event, outputs_spoiled=count, last_spoiled=last)
            for event, (count, last) in zip(self.events, extents, strict=True)
        )

    def finish(self) -> None:
        self.read()
        if self._overflow:
            self._follow_overflow(is_last=True)


def is_read_at_once(tensor: Tensor) -> bool:
    return tensor.is_cpu
