"""A copy of a model and its batch, from the pass in which something went wrong, to run again later."""

import io
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from bnaudit.casting.arithmetic import Arithmetic
from bnaudit.casting.dispatch import Interceptor
from bnaudit.casting.isolation import private_copy, seeded, without_collectives
from bnaudit.errors import InputError
from bnaudit.tracing.modules import HALVES, float_tensors
from bnaudit.tracing.nested_tensors import floats_in, map_floats, map_tensors, tensors_in
from bnaudit.tracing.tensors import are_readable
from bnaudit.watching.layer_names import Site
from bnaudit.watching.records import Moment

_MOST_PARAMETERS, _MOST_INPUTS = 1 << 30, 1 << 25  # elements
_BYTES_NEEDED = 24  # for each parameter: three copies in fp32, and as much again to spare

Observer = Callable[
    [str, bool, list[Tensor]], None
]  # hears a module's name, whether it is leaving, and the tensors


@dataclass(frozen=True, eq=False)
class Snapshot:
    moment: Moment
    why_missing: str = ""
    model: nn.Module = field(default_factory=nn.Identity)
    inputs: Any = ((), {})
    device: str = "cpu"
    autocast: torch.dtype | None = None

    @classmethod
    def of(cls, site: Site, moment: Moment, device: str, autocast: torch.dtype | None) -> "Snapshot":
        model, inputs = site.root() if site.root else None, site.during.inputs
        if model is None or inputs is None:
            return cls(moment, "the model was not called as model(...), on plain tensors")
        if not are_readable(float_tensors(model).values()):
            return cls(moment, "the model is sharded")
        size = sum(parameter.numel() for parameter in model.parameters())
        room = min(_MOST_PARAMETERS, psutil.virtual_memory().available // _BYTES_NEEDED)
        if size > room or sum(tensor.numel() for tensor in tensors_in(inputs)) > _MOST_INPUTS:
            return cls(moment, "the model or its batch is too large to run on the CPU")
        try:
            copies = (
                private_copy(model, None, has_users_hooks=False),
                deepcopy(map_tensors(Tensor.cpu, inputs)),
            )
        except (InputError, RuntimeError, TypeError):
            return cls(moment, "the model or its batch cannot be copied")
        return cls(moment, "", *copies, device, autocast)

    @property
    def low(self) -> torch.dtype | None:
        """The 16-bit dtype that the run computes in."""
        return self.autocast or next((p.dtype for p in self.model.parameters() if p.dtype in HALVES), None)

    def run(
        self,
        change: Callable[[nn.Module], object] = lambda model: None,
        low: torch.dtype | None = None,
        seed: int = 0,
        observer: Observer | None = None,
    ) -> list[Tensor]:
        """On a new copy, once that is changed. `low` takes the place of the run's own 16-bit dtype."""
        change(model := deepcopy(self.model))
        args, kwargs = map_floats(
            lambda t: t.to(low) if low and t.dtype in HALVES else t, deepcopy(self.inputs)
        )
        autocast = low or self.autocast
        with ExitStack() as stack:
            for name, module in () if observer is None else model.named_modules():
                assert observer is not None
                module.register_forward_pre_hook(
                    lambda _, given, name=name: observer(name, False, floats_in(given))
                )
                module.register_forward_hook(
                    lambda _, given, y, name=name: observer(name, True, floats_in(y))
                )
            for context in (
                without_collectives(),
                Arithmetic(),
                seeded(seed),
                torch.no_grad(),
                torch.autocast(
                    "cpu",
                    autocast if autocast in HALVES else None,
                    bool(self.autocast) and autocast in HALVES,
                ),
                observer if isinstance(observer, Interceptor) else nullcontext(),
                redirect_stdout(io.StringIO()),
            ):
                stack.enter_context(context)
            return floats_in(model(*args, **kwargs))

    def run_in_fp32(self, seed: int = 0, observer: Observer | None = None) -> list[Tensor]:
        return self.run(nn.Module.float, torch.float32, seed, observer)
