"""What a reference gives for one call, and a kernel's results beside that."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bnaudit.bounds.analysis import Analysis
from bnaudit.bounds.bounded import Bounded, is_discrete
from bnaudit.bounds.calls import (
    Call,
    Function,
    gradients,
    is_differentiable,
    leaves_behind,
    named_tensors,
)
from bnaudit.bounds.comparing import Width, allowance_of, compare, ulp_at
from bnaudit.bounds.kernel_call import Interface, Results, is_among, is_one_of
from bnaudit.bounds.module_state import ModuleState
from bnaudit.bounds.shadows import Place, Shadows
from bnaudit.bounds.wrong_values import pattern_in_tensor
from bnaudit.cases.case import Conventions
from bnaudit.errors import InputError
from bnaudit.floats.arrays import Array
from bnaudit.norms.outputs import RETURNED, UPDATED, is_gradient
from bnaudit.results import OutputError
from bnaudit.wording import one_line

_FEWER = 16  # times, as the scales of groups are


class AnalysisError(InputError):
    """There is no result for this call."""


class RefusedError(AnalysisError):
    """The reference itself raised."""


class Exact(NamedTuple):
    bounded: Bounded
    dtype: torch.dtype
    place: Place | None
    viewed_as: torch.dtype | None  # when it is returned
    is_scale: bool = False  # for which the kernel's own stood in, so that a step at a tie is no harm


def _check_returned(returned: Any) -> None:
    for leaf in tree_leaves(returned):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise InputError(
                f"the reference returns a value of type {type(leaf).__name__}; it must return tensors, "
                "alone or in a tuple, list or dict"
            )


def _is_a_statistic(output: Tensor, largest: Tensor) -> bool:
    """By its shape: as a mean or a scale is, and as the keys beside more queries are not."""
    has_one_for_each_row = output.ndim < largest.ndim or output.shape[-1:] == (1,)
    return output.numel() * (2 if has_one_for_each_row else _FEWER) <= largest.numel()


def _exact(name: str, tensor: Tensor, shadows: Shadows) -> Exact:
    """A view as another dtype, such as fp8 as uint8, is judged in the dtype that it was computed in."""
    dtype = shadows.dtype_of(tensor)
    if tensor.is_complex() or dtype.itemsize != tensor.itemsize or "float4" in str(tensor.dtype):
        raise InputError(
            f"bnaudit cannot judge {name}, which is {tensor.dtype}; return it unpacked, and real"
        )
    own = tensor.detach().view(dtype)
    return Exact(
        shadows.result(own), dtype, shadows.place_of(own), tensor.dtype if dtype != tensor.dtype else None
    )


class Judge:
    """The call's own tensors are never changed."""

    def __init__(self, reference: Function, state: ModuleState, call: Call) -> None:
        self._reference, self.state, self.call = reference, state, call
        self.constant: frozenset[str] = frozenset()
        self.exact, self.interface = self._analysed({})

    def _analysed(self, pinned: dict[Place, Tensor]) -> tuple[dict[str, Exact], Interface]:
        call, analysis = self.call.copy(), Analysis(pinned)
        try:
            with self.state.holding(call.state, in_kernel=False) as held:
                return self._in_both_passes(call, analysis, held)
        except InputError:
            raise
        except Exception as error:
            self._run_as_usual()
            raise AnalysisError(
                f"the reference runs, but bnaudit cannot analyse it: {one_line(error)}"
            ) from error
        finally:
            analysis.undo_writes(but_for=call.tensors.values())

    def _run_as_usual(self) -> None:
        call = self.call.copy()
        try:
            with self.state.holding(call.state, in_kernel=False):
                returned = named_tensors(RETURNED, self._reference(*call.args, **call.kwargs))
                outputs = list(filter(is_differentiable, returned.values()))
                leaves = {str(at): leaf for at, leaf in enumerate(leaves_behind(outputs))}
                gradients(leaves, [(output, torch.ones_like(output)) for output in outputs])
        except Exception as error:
            raise RefusedError(f"the reference itself raises {one_line(error)}") from error

    def _in_both_passes(
        self, call: Call, analysis: Analysis, held: Any
    ) -> tuple[dict[str, Exact], Interface]:
        inputs, leaves = call.arguments | held(), call.leaves(held())
        memories = {name: tensor.untyped_storage() for name, tensor in inputs.items()}
        with analysis.running():
            result = self._reference(*call.args, **call.kwargs)
        _check_returned(result)
        returned, after = named_tensors(RETURNED, result), call.arguments | held()
        written = {
            name: tensor
            for name, tensor in after.items()
            if tensor.untyped_storage() is not memories[name] or analysis.has_written(tensor)
        }
        if not returned | written:
            raise InputError(
                "the reference returns no tensor and updates no argument, so there is nothing to judge"
            )
        outputs = {n: t for n, t in returned.items() if is_differentiable(t) and n not in self.constant}
        reached = leaves_behind([*outputs.values()])
        captured = (leaf for leaf in reached if not is_one_of(leaf, leaves.values()))
        if not self.state.is_of_reference:  # a function may have copies of its own
            leaves = {n: t for n, t in leaves.items() if n not in call.state or is_one_of(t, reached)}
        largest = max((returned | written).values(), key=Tensor.numel)
        interface = Interface(
            tuple(returned),
            tuple(name for name, tensor in returned.items() if is_among(tensor, written.values())),
            tuple(outputs),
            tuple(name for name, tensor in outputs.items() if _is_a_statistic(tensor, largest)),
            tuple(written),
            {f"captured[{at}]": tensor for at, tensor in enumerate(captured)},
            analysis.has_written_other_than(inputs.values()),
        )
        pairs = [(t, call.gradient(at, t)) for at, (n, t) in enumerate(returned.items()) if n in outputs]
        with analysis.running():
            every = (
                returned
                | {UPDATED + name: t for name, t in written.items()}
                | (gradients(leaves | interface.captured, pairs) if pairs else {})
            )
        return {name: _exact(name, tensor, analysis.shadows) for name, tensor in every.items()}, interface

    @cached_property
    def _has_finite_inputs(self) -> bool:
        return all(t.isfinite().all() for t in self.call.tensors.values() if not is_discrete(t.dtype))

    def _compared(
        self, name: str, got: Tensor, exact: Exact, data: torch.dtype | None = None
    ) -> tuple[OutputError, Width]:
        if got.dtype == exact.dtype == torch.float64:
            raise InputError(
                f"{name} is float64, which a float64 analysis cannot judge; use fp32, fp16 or bf16"
            )
        excuses_nan = bool(exact.bounded.value.double().sum().isnan()) and self._has_finite_inputs
        return compare(
            got,
            exact.bounded,
            exact.dtype,
            data or exact.dtype,
            is_gradient=is_gradient(name),
            is_scale=exact.is_scale,
            excuses_nan=excuses_nan,
        )

    def exact_for(self, results: Results) -> dict[str, Exact]:
        """A quantised value belongs with its scale. So where that may differ, the kernel's own stands in."""
        if results.constant != self.constant:
            self.constant = results.constant
            self.exact = self._analysed({})[0]
        for name, own in self.exact.items():
            if name in results.tensors and results.tensors[name].dtype == own.viewed_as:
                results.tensors[name] = results.tensors[name].detach().view(own.dtype)
        quantised = {name: own for name, own in self.exact.items() if own.dtype.itemsize == 1}
        largest = max((own.bounded.value.numel() for own in quantised.values()), default=0)
        scales = {
            name: own._replace(is_scale=True)
            for name, own in self.exact.items()
            if own.bounded.value.numel() < largest and not is_gradient(name) and _may_differ(own)
            if name in results.tensors and not self._compared(name, results.tensors[name], own)[0].exceeds()
        }
        if not scales:
            return self.exact
        again = self._analysed(
            {own.place: results.tensors[n].detach() for n, own in scales.items() if own.place}
        )[0]
        values = {
            name: again[name] for name, own in quantised.items() if own.bounded.value.numel() == largest
        }
        return self.exact | scales | values

    def errors(
        self, results: Results, exact: dict[str, Exact], data: torch.dtype | None = None
    ) -> dict[str, tuple[OutputError, Width]]:
        """Their `size_ulps` are those of `data`, or else of each result's own dtype."""
        return {
            name: self._compared(name, results.tensors[name], own, data)
            for name, own in exact.items()
            if name in results.tensors
        }

    def pattern(self, got: Tensor, exact: Exact) -> tuple[str, str]:
        """As `pattern_in_tensor` gives it."""
        own, inputs = exact.bounded, self.call.tensors.items()
        ulps = ulp_at(own.value.double().abs(), exact.dtype)
        alike = {name: _array(tensor) for name, tensor in inputs if tensor.shape == got.shape}
        allowance = _array(allowance_of(own, exact.dtype))
        return pattern_in_tensor(
            _array(got),
            _array(own.value),
            allowance,
            _array(ulps),
            alike,
            is_quantised=exact.dtype.itemsize == 1,
        )

    def may_overwrite(self, conventions: Conventions) -> list[str]:
        """A declaration calls the first tensor x, and any other of its shape z."""
        tensors = self.call.arguments
        alike = [name for name, t in tensors.items() if t.shape == next(iter(tensors.values())).shape]
        return [name for at, name in enumerate(alike) if conventions.overwrites("z" if at else "x")]


def _array(tensor: Tensor) -> Array:
    return tensor.detach().double().cpu().numpy()


def _may_differ(scale: Exact) -> bool:
    """By more than fp32's last digits."""
    if (total := scale.bounded.total) is None:
        return False
    return scale.dtype.itemsize == 2 or bool((total > 2.0**-12 * scale.bounded.size).any())
