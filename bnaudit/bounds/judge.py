"""What a reference gives for one call, and a kernel's results beside that."""

from collections.abc import Collection
from dataclasses import dataclass, field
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
    ModuleState,
    Tensors,
    gradients,
    is_differentiable,
    leaves_behind,
    named_tensors,
)
from bnaudit.bounds.comparing import Width, allowance_of, compare, ulp_at
from bnaudit.bounds.shadows import Place
from bnaudit.bounds.wrong_values import pattern_in_tensor
from bnaudit.cases.case import Conventions, SignatureError
from bnaudit.errors import InputError
from bnaudit.floats.arrays import Array
from bnaudit.floats.tensors import equal_bits
from bnaudit.norms.outputs import RETURNED, UPDATED, is_gradient
from bnaudit.results import OutputError
from bnaudit.wording import counted, one_line


class AnalysisError(InputError):
    """There is no result for this call."""


class RefusedError(AnalysisError):
    """The reference itself raised."""


class NoGradientError(SignatureError):
    """The reference differentiates a full-size output, and the kernel does not."""


class Exact(NamedTuple):
    bounded: Bounded
    dtype: torch.dtype
    place: Place | None


@dataclass(frozen=True)
class Interface:
    """What a reference gives, by name."""

    returned: tuple[str, ...]
    aliases: tuple[str, ...]  # those that are its own arguments again
    differentiated: tuple[str, ...]  # those through which gradients pass
    optional: tuple[str, ...]  # those of them that are smaller than the largest, as statistics and scales are
    written: tuple[str, ...]  # the arguments and buffers that it updates
    captured: Tensors  # that require gradients, and are neither
    has_unnamed_writes: bool


@dataclass
class Results:
    """A kernel's."""

    tensors: Tensors
    constant: frozenset[str] = frozenset()  # the optional outputs that it does not differentiate
    changed: list[str] = field(default_factory=list)  # inputs that the reference leaves alone


def _is_among(tensor: Tensor, others: Collection[Tensor]) -> bool:
    return any(tensor.is_set_to(other) for other in others if other.device == tensor.device)


def _check_returned(returned: Any) -> None:
    for leaf in tree_leaves(returned):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise InputError(
                f"the reference returns a {type(leaf).__name__}; it must return tensors, alone or in a "
                "tuple, list or dict"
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
        inputs = call.arguments | held()
        with analysis.running():
            result = self._reference(*call.args, **call.kwargs)
        _check_returned(result)
        returned, after = named_tensors(RETURNED, result), call.arguments | held()
        written = {name: t for name, t in after.items() if t is not inputs[name] or analysis.has_written(t)}
        if not returned | written:
            raise InputError(
                "the reference returns no tensor and updates no argument, so there is nothing to judge"
            )
        outputs = {n: t for n, t in returned.items() if is_differentiable(t) and n not in self.constant}
        captured = (
            t for t in leaves_behind([*outputs.values()]) if not any(t is own for own in inputs.values())
        )
        largest = max(tensor.numel() for tensor in (returned | written).values())
        interface = Interface(
            tuple(returned),
            tuple(name for name, tensor in returned.items() if _is_among(tensor, written.values())),
            tuple(outputs),
            tuple(name for name, tensor in outputs.items() if tensor.numel() < largest),
            tuple(written),
            {f"captured[{at}]": tensor for at, tensor in enumerate(captured)},
            analysis.has_written_other_than(inputs.values()),
        )
        pairs = [(t, call.gradient(at, t)) for at, (n, t) in enumerate(returned.items()) if n in outputs]
        with analysis.running():
            every = (
                returned
                | {UPDATED + name: t for name, t in written.items()}
                | (gradients(inputs | interface.captured, pairs) if pairs else {})
            )
        shadows = analysis.shadows
        for name in (name for name, tensor in every.items() if tensor.is_complex()):
            raise InputError(f"{name} is complex, and bnaudit judges only real tensors")
        return {
            name: Exact(shadows.result(t), t.dtype, shadows.place_of(t)) for name, t in every.items()
        }, interface

    @cached_property
    def _has_finite_inputs(self) -> bool:
        """An `out` buffer may hold anything."""
        floats = (t for name, t in self.call.tensors.items() if name not in self.interface.written)
        return all(t.isfinite().all() for t in floats if not is_discrete(t.dtype))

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
            excuses_nan=excuses_nan,
        )

    def exact_for(self, results: Results) -> dict[str, Exact]:
        """A quantised value belongs with its scale. So where that may differ, the kernel's own stands in."""
        if results.constant != self.constant:
            self.constant = results.constant
            self.exact = self._analysed({})[0]
        quantised = {name: own for name, own in self.exact.items() if own.dtype.itemsize == 1}
        largest = max((own.bounded.value.numel() for own in quantised.values()), default=0)
        pinned = {
            own.place: got.detach()
            for name, own in self.exact.items()
            if own.place and own.bounded.value.numel() < largest and not is_gradient(name)
            if (got := results.tensors.get(name)) is not None and _may_differ(own)
            if not self._compared(name, got, own)[0].exceeds()
        }
        if not pinned:
            return self.exact
        again = self._analysed(pinned)[0]
        return self.exact | {
            n: again[n] for n, own in quantised.items() if own.bounded.value.numel() == largest
        }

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


def _paired(returned: Tensors, inputs: Tensors, interface: Interface) -> Tensors:
    """A kernel's outputs, under the names of the reference's. Either may return an `out` buffer or not."""
    names = list(interface.returned)
    if returned.keys() == set(names):
        return {name: returned[name] for name in names}
    tensors = list(returned.values())
    if len(tensors) != len(names):
        names = [name for name in names if name not in interface.aliases]
        tensors = [tensor for tensor in tensors if not _is_among(tensor, inputs.values())]
    if len(tensors) != len(names):
        raise SignatureError(
            f"the kernel returns {counted(len(returned), 'tensor')}, and its reference "
            f"{len(interface.returned)}; wrap one of them, so that they return the same"
        )
    return dict(zip(names, tensors, strict=True))


def results_of(
    kernel: Function, state: ModuleState, call: Call, interface: Interface, *, in_kernel: bool = True
) -> Results:
    """The kernel gets the call's own tensors."""
    before = {name: t.detach().clone() for name, t in call.tensors.items()}
    with state.holding(call.state, in_kernel=in_kernel) as held:
        inputs = call.arguments | held()
        returned = _paired(named_tensors(RETURNED, kernel(*call.args, **call.kwargs)), inputs, interface)
        wanted = [name for name in interface.differentiated if name in returned]
        constant = frozenset(name for name in wanted if not is_differentiable(returned[name]))
        if lacking := [
            name for name in constant if name not in interface.optional and returned[name].itemsize > 1
        ]:
            raise NoGradientError(f"the kernel's {lacking[0]} has no gradient, though its reference's has")
        outputs = {name: returned[name] for name in wanted if name not in constant}
        reached = leaves_behind([*outputs.values()])
        # A function may use its own copies of a module's tensors, or of those that the reference captures.
        shared = {
            name: tensor
            for name, tensor in (inputs | interface.captured).items()
            if name in call.arguments or name in state.keys or any(tensor is leaf for leaf in reached)
        }
        pairs = [(t, call.gradient(interface.returned.index(name), t)) for name, t in outputs.items()]
        tensors = returned | (gradients(shared, pairs) if wanted else {})
        after = {name: tensor.detach() for name, tensor in (call.arguments | held()).items()}
    changed = [name for name, tensor in after.items() if not equal_bits(tensor, before[name])]
    is_its_own = {*call.arguments, *state.keys, *changed}
    tensors |= {UPDATED + name: after[name] for name in interface.written if name in is_its_own}
    return Results(tensors, constant, [name for name in changed if name not in interface.written])
