"""A user's kernel that comes with a reference and an example, as a path. It imports torch.

A case has the tensors of a layer norm's, and `arguments` puts those in the example's places.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bnaudit.bounds.calls import Call, Function, Tensors
from bnaudit.bounds.comparing import allowance_of
from bnaudit.bounds.judge import AnalysisError, Judge, RefusedError
from bnaudit.bounds.kernel_call import NoGradientError, Results, results_of
from bnaudit.bounds.remarks import causes_of_widening
from bnaudit.cases.case import (
    AuditLimitError,
    CallSource,
    Case,
    Conventions,
    Expected,
    Outputs,
    SignatureError,
)
from bnaudit.cases.recipe import MODES
from bnaudit.norms.ops import ON_IMAGES, ON_ROWS
from bnaudit.paths.sequences import in_sequence
from bnaudit.paths.torch_bridge import autograd_mode
from bnaudit.paths.torch_tensors import OnDevice, moved, on_device, to_numpy, to_torch
from bnaudit.paths.user.declaration import Declaration
from bnaudit.paths.user.reference.probing import Probe
from bnaudit.paths.user.reference.source import source_of_call
from bnaudit.results import OutputError
from bnaudit.results.declarations import NO_GRADIENT
from bnaudit.results.measurement import REFUSED


class ReferenceScorer:
    """Of one case. It analyses the reference once, however many layouts and calls are scored."""

    def __init__(self, path: "WithReference", case: Case) -> None:
        self._path, self._case = path, case
        self.notes: tuple[str, ...] = ()  # on the outputs that were scored last

    @cached_property
    def _judge(self) -> Judge | AnalysisError:
        arguments, case = self._path.arguments, self._case
        case = case if self._path.differentiates else replace(case, dy=None, dsum=None)
        call = arguments.call(case, OnDevice(case, self._path.device).tensors)
        try:
            with autograd_mode(case), warnings.catch_warnings(action="ignore"):  # about sizes that we chose
                return Judge(self._path.probe.reference, self._path.probe.state, call)
        except AnalysisError as error:
            return error

    @property
    def refusal(self) -> str:
        if isinstance(self._judge, Judge):
            return ""
        return REFUSED if isinstance(self._judge, RefusedError) else str(self._judge)

    def on(self, case: Case) -> "ReferenceScorer":
        return ReferenceScorer(self._path, case)

    def _results(self, outputs: Outputs) -> tuple[Judge, Results, dict[str, Any]]:
        assert isinstance(self._judge, Judge)
        tensors = {name: to_torch(array) for name, array in outputs.arrays.items() if array is not None}
        # A call that wants no gradients cannot show which outputs have them.
        results = Results(tensors, self._judge.constant if outputs.constant is None else outputs.constant)
        with torch.set_grad_enabled(self._path.differentiates):
            return self._judge, results, self._judge.exact_for(results)

    def score(self, outputs: Outputs) -> dict[str, OutputError]:
        judge, results, exact = self._results(outputs)
        compared = judge.errors(results, exact, getattr(torch, self._case.format.long_name))
        self.notes = tuple(causes_of_widening(compared))
        return {name: error for name, (error, _) in compared.items()}

    def expected(self, outputs: Outputs) -> dict[str, Expected]:
        """For each output that is off."""
        judge, results, exact = self._results(outputs)
        return {
            name: Expected(
                to_numpy(exact[name].bounded.value.double()),
                to_numpy(allowance_of(exact[name].bounded, exact[name].dtype)),
                *judge.pattern(results.tensors[name], exact[name]),
            )
            for name, (error, _) in judge.errors(results, exact).items()
            if error.exceeds() and error.elements and not exact[name].viewed_as
        }


class WithReference:
    """It answers what `Calling` does for a kernel with a formula."""

    modes, requires, signature_mismatch = tuple(MODES), (), ""
    lacks: Mapping[str, str] = {}

    def __init__(self, function: Function, declared: Declaration, implementation: str) -> None:
        self._function, self._implementation = function, implementation
        self.probe = Probe(function, declared)
        self.arguments, self.example = self.probe.arguments, self.probe.example()
        self.op = ON_IMAGES if self.arguments.channel_axis == 1 else ON_ROWS
        self.device = str(self.arguments.x.device) if declared.device == "cpu" else declared.device
        self.differentiates = not self.example.why_no_gradients
        written = {f"overwrites_{slot}": True for slot in self.example.written}
        self.conventions: Conventions = replace(declared.conventions, **written)

    def scorer(self, case: Case) -> ReferenceScorer:
        return ReferenceScorer(self, case)

    def source(self, case: Case) -> CallSource:
        return source_of_call(self.probe, case, self.device)

    def _in_sequence(self, function: Function, case: Case, call: Call, tensors: Tensors) -> Function:
        """The other calls get the same parameters, and leave a module's buffers as they were."""
        slots = [name for name in ("weight", "bias") if name in tensors]
        buffers = [call.state[name].data for name in self.probe.interface.written if name in call.state]

        def one_call(x: Tensor, *_: Any, **fused: Tensor) -> Any:
            if x is tensors["x"]:
                return function(*call.args)
            before = [buffer.clone() for buffer in buffers]
            other = self.arguments.call(case, {"x": x, **fused, **{name: tensors[name] for name in slots}})
            returned = function(*other.args)
            for buffer, values in zip(buffers, before, strict=True):
                buffer.data.copy_(values)
            return returned

        first = [None] if self.op.has_channels else [tensors["x"].shape[-1:]]
        others = [t for t in call.tensors.values() if t.requires_grad and t.ndim == 1]
        fused = {"z": tensors["z"]} if "z" in tensors else {}
        return lambda *_: in_sequence(one_call, case.sequence)(tensors["x"], *first, *others, **fused)

    def run(self, case: Case) -> Outputs:
        arguments, probe = self.arguments, self.probe
        function: Callable[..., Any] = self._function
        with on_device(case, self.device) as placed, autograd_mode(case):
            call = arguments.call(case, placed.tensors)
            function = self._in_sequence(function, case, call, placed.tensors) if case.sequence else function
            interface = probe.interface
            if not (torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors.values())):
                interface = replace(interface, differentiated=())
            elif case.frozen:  # so an output may rightly have no gradient
                interface = replace(interface, optional=interface.differentiated)
            try:
                results = results_of(function, probe.state, call, interface)
            except NoGradientError:
                raise SignatureError(NO_GRADIENT) from None
            except Exception:
                if not probe.takes(call):  # as it may not with other strides than those it was analysed on
                    raise AuditLimitError(REFUSED) from None
                raise
            damage = placed.outputs({})
        arrays = {
            n: to_numpy(t if t.is_cpu else moved(t.detach(), "cpu")) for n, t in results.tensors.items()
        }
        spared = {*arguments.slots.values(), *(arguments.like_x if self.conventions.overwrites_z else ())}
        return replace(
            damage,
            arrays=dict(arrays),
            implementation=self._implementation,
            changed=(*damage.changed, *(name for name in results.changed if name not in spared)),
            constant=results.constant.intersection(probe.interface.optional)
            if interface.differentiated
            else None,
        )
