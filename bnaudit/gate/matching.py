"""`bnaudit.assert_matches`: one call of a kernel, held to the bound that its reference gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bnaudit.bounds.bounded import is_half
from bnaudit.bounds.calls import Call, argument_names, check_callable
from bnaudit.bounds.comparing import allowance_of
from bnaudit.bounds.judge import Exact, Judge
from bnaudit.bounds.kernel_call import NoGradientError, Results, results_of
from bnaudit.bounds.module_state import ModuleState
from bnaudit.bounds.remarks import widening
from bnaudit.cases.case import SignatureError
from bnaudit.conclusion.phrases import Line
from bnaudit.conclusion.screen import WIDTH, labelled, wrapped
from bnaudit.errors import InputError, warn
from bnaudit.paths.user.declaration import taken_apart
from bnaudit.results import OutputError
from bnaudit.system.machine import keeping_subnormals
from bnaudit.wording import abridged_list, capped, digits, joined, percentage

_FEW_ULPS = 4  # at the result's peak size: what a rounding or two leave


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _size_of(error: OutputError, dtype: torch.dtype) -> str:
    steps = f"{capped(error.size_ulps)} {'ULP' if dtype.is_floating_point else 'step'}"
    return (
        f"up to {error.max_abs:.3g}, which at its peak size is {percentage(error.share)}, or "
        f"{steps}{'' if error.size_ulps == 1 else 's'} of {_spelled(dtype)}; "
        f"the relative L2 error is {percentage(error.relative)}"
    )


def _failure(name: str, error: OutputError, got: Tensor, exact: Exact, judge: Judge) -> list[str]:
    if error.fault == "shape":
        return [
            f"{name} has the shape {tuple(got.shape)}, but should have {tuple(exact.bounded.value.shape)}."
        ]
    if error.fault == "dtype":
        advice = f"If that is meant, cast the reference's with .to({got.dtype})."
        return [f"{name} is {_spelled(got.dtype)}, but the reference's is {_spelled(exact.dtype)}. {advice}"]
    element = exact.bounded.each(lambda part: part[error.index].reshape(1))
    value, answer = float(got.detach()[error.index].double()), float(element.value.double())
    allowance = float(allowance_of(element, exact.dtype))
    worst = (
        f"{name}{list(error.index) or ''} is {digits(value, answer)}, but should be {digits(answer, value)}"
    )
    lines = [
        Line(
            "Worst", worst + (f" ± {allowance:.2g}" if exact.dtype.itemsize > 1 and not error.fault else "")
        ),
        Line("Error", _size_of(error, exact.dtype) if error.share else ""),
        Line("Pattern", judge.pattern(got, exact)[0]),
    ]
    trouble = {"non_finite": "has NaN or inf where the answer is finite", "vanished": "lacks a NaN or inf"}
    heading = (
        f"{name} ({_spelled(got.dtype)}, shape {tuple(got.shape)}) {trouble.get(error.fault, 'is off')}:"
    )
    return [heading, *labelled([line for line in lines if line.text], indent=2)]


def _failing_in_reference(judge: Judge, reference: Callable[..., Any]) -> set[str]:
    if judge.interface.has_unnamed_writes:  # which a usual run would leave behind
        return set()
    results = results_of(reference, judge.state, judge.call.copy(), judge.interface, in_kernel=False)
    return {
        name
        for name, (error, _) in judge.errors(results, judge.exact_for(results)).items()
        if error.exceeds()
    }


def _hints(
    failing: Mapping[str, OutputError],
    judge: Judge,
    kernel: object,
    reference: Callable[..., Any],
    state: ModuleState,
) -> Iterator[str]:
    halves = {tensor.dtype for tensor in judge.call.tensors.values() if is_half(tensor.dtype)}
    most = _FEW_ULPS * max((torch.finfo(dtype).eps for dtype in halves), default=0.0)
    is_quantised = any(judge.exact[name].dtype.itemsize == 1 for name in failing)
    if failing and (alike := _failing_in_reference(judge, reference) & failing.keys()):
        yield (
            f"Run as usual, the reference itself is out of bounds in {joined(sorted(alike))}. So one of "
            "PyTorch's own kernels loses digits here, as its norms do on 16-bit tensors, and its long sums. "
            "If yours calls it too, give it fp32 tensors."
        )
    elif failing and not is_quantised and all(not e.fault and e.share < most for e in failing.values()):
        formats = joined(sorted(map(_spelled, halves)), "or")
        yield (
            f"The error is of the size of a rounding to {formats}. A kernel may round only where its "
            "reference does. If yours is meant to round elsewhere, write that cast in the reference too."
        )
    modes = [getattr(each, "training", None) for each in (kernel, reference)]
    if None not in modes and modes[0] != modes[1]:
        yield "One of the two modules is in training mode, and the other in eval mode."
    if renamed := [f"its {key} got {name}" for name, key in state.keys.items() if not key.endswith(name)]:
        yield f"The kernel's tensors were paired with the reference's like this: {joined(renamed)}."
    if state.unpaired:
        kept = abridged_list(list(state.unpaired))
        yield f"The kernel kept its own {kept}, which do not pair with the reference's."


def _unjudged(judge: Judge, results: Results, has_autograd: bool) -> Iterator[str]:
    skipped = [name for name in judge.exact if name not in (*results.tensors, *judge.interface.aliases)]
    if skipped:
        yield f"Not judged, since the kernel does not use the reference's own tensors: {joined(skipped)}."
    if results.constant:
        constant = joined(sorted(results.constant))
        yield f"No gradient was passed through {constant}, since the kernel's has none."
    floats = [own for own in judge.exact.values() if own.dtype.is_floating_point and own.dtype.itemsize > 1]
    wants_gradients = any(tensor.requires_grad for tensor in judge.call.arguments.values())
    if (
        wants_gradients
        and has_autograd
        and len(floats) == len(judge.exact)
        and not judge.interface.differentiated
    ):
        yield "No gradient was judged, since the reference's outputs have none."
    if judge.interface.has_unnamed_writes:
        yield "Not judged: a tensor that the reference captures and updates. To have it judged, pass it in."


def _paragraphs(first: str, *others: Sequence[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in (wrapped(first, WIDTH), *others) if lines)


def _with_gradients(call: Call, given: Tensor | Sequence[Tensor | None]) -> Call:
    own = [given] if isinstance(given, Tensor) else list(given)

    def gradient(at: int, output: Tensor) -> Tensor:
        chosen = own[at] if at < len(own) else None
        if chosen is None or chosen.shape != output.shape:
            raise InputError(f"grad_outputs needs a tensor of shape {tuple(output.shape)} at index {at}")
        return deepcopy(chosen.detach().to(output.dtype))  # with its strides, since a kernel may overwrite it

    return replace(call, gradient=gradient)


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
) -> None:
    """Raise AssertionError unless the kernel gives what its reference does, but for what rounding explains.

    It judges each output, each tensor that the reference updates, and the gradient of each that requires
    one. The tolerance is derived from the reference. If that is too wide to tell, it does not pass.

    kernel, reference: functions or modules. A kernel module gets the reference's parameters and buffers.
    args, kwargs: the arguments of both. Each gets copies, so yours stay as they are.
    grad_outputs: the gradient that reaches each output. By default these are seeded random values.

    Raises ValueError if the reference fails, or uses an operator for which no bound can be derived.
    """
    __tracebackhide__ = True
    kernel, declared = taken_apart(kernel)
    check_callable(kernel=kernel, reference=reference)
    if not isinstance(args, tuple | list):
        raise InputError(
            f"args must be a tuple, such as (x,) or (x, weight), and not a {type(args).__name__}"
        )
    state = ModuleState(kernel, reference)
    call = Call(argument_names(reference, len(args)), tuple(args), dict(kwargs or {}), state.tensors)
    call = call if grad_outputs is None else _with_gradients(call, grad_outputs)
    has_autograd = torch.is_grad_enabled() and not declared.forward_only
    with keeping_subnormals(), torch.set_grad_enabled(has_autograd):
        judge = Judge(reference, state, call)
        try:
            results = results_of(kernel, state, given := call.copy(), judge.interface)
        except NoGradientError as error:
            advice = "If it has no backward pass, call assert_matches under torch.no_grad()."
            raise AssertionError(f"FAIL: {error}. {advice}") from None
        except SignatureError as error:
            raise AssertionError(f"FAIL: {error}.") from None
        exact = judge.exact_for(results)
    compared = judge.errors(results, exact)
    failing = {name: error for name, (error, _) in compared.items() if error.exceeds()}
    changed = [name for name in results.changed if name not in judge.may_overwrite(declared.conventions)]
    changed += [f"the memory next to {name}" for name in call.overrun_in(given)]
    undecided = [name for name, (error, _) in compared.items() if error.too_wide]
    remarks = [*widening(compared), *_unjudged(judge, results, has_autograd)]
    if not (failing or changed or undecided):
        if remarks:
            warn(" ".join(remarks))
        return
    if not (failing or changed):
        first = (
            f"INCONCLUSIVE: the bound is too wide to tell a right {joined(undecided, 'or')} from a wrong one."
        )
        raise AssertionError(_paragraphs(first, list(labelled([Line("Note", text) for text in remarks]))))
    right = [name for name in compared if name not in failing and name not in undecided]
    first = f"FAIL: the kernel does not match its reference in {joined([*failing, *changed])}."
    with torch.set_grad_enabled(has_autograd):
        notes = [Line("Hint", text) for text in _hints(failing, judge, kernel, reference, state)]
    raise AssertionError(
        _paragraphs(
            first + (f" It does in {joined(right)}." if right else ""),
            *(
                _failure(name, error, results.tensors[name], exact[name], judge)
                for name, error in failing.items()
            ),
            [f"The kernel changes {name}, and the reference does not." for name in changed],
            list(labelled([*notes, *(Line("Note", text) for text in remarks)])),
        )
    )
