"""The end of a finding's script: the call, and the check that makes it exit 1."""

import numpy as np

from bnaudit.cases.calls import SMALLER_SIZES
from bnaudit.cases.case import Case
from bnaudit.diagnose.lab import CHEAP, Lab
from bnaudit.diagnose.symptom import CLEAR, Symptom
from bnaudit.floats.arrays import decode, format_of, round_to
from bnaudit.floats.formats import Format
from bnaudit.measure.plain import PlainMeasure
from bnaudit.norms.outputs import (
    FULL_SIZE,
    GRADIENT_SUMS,
    OUTPUTS,
    RUNNING_STATISTICS,
    SAVED_STATISTICS,
    channel_of,
)

_CALLS_FOR_OTHER_BITS = 200


def _stored_format(lab: Lab, symptom: Symptom) -> Format:
    output = symptom.output
    if output in SAVED_STATISTICS and (trial := lab.trial(symptom.recipe, output)):
        return format_of(trial.arrays[output])
    return symptom.recipe.format if output in FULL_SIZE else symptom.recipe.parameter_format


def _allowance(lab: Lab, symptom: Symptom, case: Case, stored: Format) -> float:
    """`case` may be one copy of values that repeat."""
    output, index = symptom.output, symptom.error.index
    if not case.grouping.spans_batch:
        allowances = PlainMeasure(case, lab.conventions).allowance(output, stored)
        copies = symptom.recipe.elements / case.x.size if output in GRADIENT_SUMS else 1
        return float(allowances[index[0] % len(allowances), *index[1:]]) * copies
    channel = channel_of(output, index) % case.channels
    alone = {name: t.take([channel], int(t.ndim > 1)) for name, t in case.tensors().items()}
    allowances = PlainMeasure(case.with_tensors(alone), lab.conventions).allowance(output, stored)
    return float(allowances[(index[0], 0, *index[2:]) if output in FULL_SIZE else 0])


def at_first_wrong_element(lab: Lab, symptom: Symptom) -> Symptom:
    """For a kernel that may read freed memory, of which the allocator overwrites only the start for sure."""
    output, m = symptom.output, symptom.measurement
    trial = lab.trial(symptom.recipe, output) if not symptom.fault and m.recipe.elements <= CHEAP else None
    if not trial:
        return symptom
    got, exact = trial.arrays[output], trial.measure.exact[output]
    is_near = np.abs(decode(got) - exact) <= CLEAR * trial.measure.allowance(output, format_of(got))
    if is_near.all():
        return symptom
    index = tuple(map(int, np.argwhere(~is_near)[0]))
    error = symptom.error.but(index=index, exact=float(exact[index]))
    return Symptom(m.but(outputs=m.outputs | {output: error}), output)


def comparing_calls(lab: Lab, case: Case, call: list[str], calls: int, tolerance: float = 1e-4) -> list[str]:
    """Lines that make the same call so many times, and exit 1 once it gives another result."""
    before, value = [], "outputs.values()"
    if lab.path.script_arrays == "torch":
        leaves = list(case.wanted_gradients().values())
        running = [name for name in RUNNING_STATISTICS if name in case.tensors()]
        before = [f"old_{name} = {name}.clone()" for name in running]
        call = [*(f"{name}.grad = None" for name in leaves), *(f"{n}.copy_(old_{n})" for n in running), *call]
        value = f"[{', '.join(('y', *running, *(f'{name}.grad' for name in leaves)))}]"
    loop = [
        *call,
        f"now = [numpy.array(t.tolist()) for t in {value}]",
        "first = first or now",
        "pairs = zip(first, now)",
        f"if not all(numpy.allclose(a, b, 0, {tolerance:g} * abs(a).max(), True) for a, b in pairs):",
        '    print(f"call {count}: got other results, expected those of call 1")',
        "    sys.exit(1)",
    ]
    return [
        *before,
        "first = None",
        f"for count in range(1, {calls + 1}):",
        *(f"    {line}" for line in loop),
        'print("got the same results every time, as expected")',
        "sys.exit(0)",
    ]


def _in_smaller_batches(lab: Lab, case: Case, call: list[str], y: str) -> list[str]:
    copy = "clone" if lab.path.script_arrays == "torch" else "copy"
    names = [name for name, tensor in case.tensors().items() if tensor.ndim > 1]
    detach = ".detach()" if copy == "clone" else ""
    return [
        *call,
        f"batch, whole = [{', '.join(names)}], {y}.tolist()",
        f"for size in {[size for size in SMALLER_SIZES if size < len(case.x)]}:",
        "    for start in range(0, len(whole) - size + 1, size):",
        f"        [{', '.join(names)}] = [t[start : start + size]{detach}.{copy}() for t in batch]",
        *(f"        {line}" for line in call),
        f"        if {y}.tolist() != whole[start : start + size]:",
        '            print(f"x[{start}:{start + size}] alone: got another y, expected it as in the batch")',
        "            sys.exit(1)",
        'print("got the same y in every batch, as expected")',
        "sys.exit(0)",
    ]


def around_call(
    lab: Lab, symptom: Symptom, case: Case, call: list[str], value: str
) -> tuple[list[str], list[str]]:
    """The lines before any workaround, and those after it: the call and its verdict."""
    output, fault = symptom.output, symptom.fault
    if fault == "crashed":
        return [], [*call, 'print("got a result, as expected")']
    if fault in ("changed_input", "changed_in_eval"):
        names = [output] if output else [name for name in case.tensors() if name not in RUNNING_STATISTICS]
        before = [
            f"inputs = dict({', '.join(f'{name}={name}' for name in names)})",
            "before = {name: t.tolist() for name, t in inputs.items()}",
        ]
        return before, [
            *call,
            "changed = [name for name, t in inputs.items() if t.tolist() != before[name]]",
            'print(f"changed by the call: got {changed}, expected []")',
            "sys.exit(1 if changed else 0)",
        ]
    if fault == "second_call":
        return [], comparing_calls(lab, case, call, 2)
    if fault == "other_bits":
        return [], comparing_calls(lab, case, call, _CALLS_FOR_OTHER_BITS, 0)
    if fault == "batch_dependence":
        return [], _in_smaller_batches(lab, case, call, value)
    if fault == "overrun":
        return [], [
            *call,
            "overrun = [name for name, is_intact in guards.items() if not is_intact()]",
            'print(f"written next to: got {overrun}, expected []")',
            "sys.exit(1 if overrun else 0)",
        ]
    if fault == "vanished":
        return [], [
            *call,
            f"is_finite = numpy.isfinite({value}.tolist()).all()",
            'got = "finite numbers" if is_finite else "NaN or inf"',
            f'print(f"{output}: got {{got}}, expected NaN or inf")',
            "sys.exit(1 if is_finite else 0)",
        ]
    if fault == "missing":
        return [], [
            *call,
            f'print("{output}: got", {value}, "and expected a tensor")',
            f"sys.exit(1 if {value} is None else 0)",
        ]
    if fault == "single_value":
        return [], [
            *call,
            f"got = {value}.tolist()",
            f'print(f"{output}: got {{got}}, expected finite numbers")',
            'sys.exit(0 if all(abs(each) < float("inf") for each in got) else 1)',
        ]
    if fault and not symptom.error.index:
        model, shape = OUTPUTS[output].input, case.shape_of(output)
        if output not in SAVED_STATISTICS:
            shape = (*shape[:-1], *case.options().get("normalized_shape", shape[-1:]))
        shape = (0, *shape[1:]) if fault == "empty_batch" and output in FULL_SIZE else shape
        is_typed = lab.path.script_arrays == "torch" and model in case.tensors()
        dtype = f"torch.{format_of(case.tensors()[model]).long_name}" if is_typed else "t.dtype"
        return [], [
            *call,
            f"t = {value}",
            f"got, expected = (tuple(t.shape), t.dtype), ({shape}, {dtype})",
            f'print(f"{output}: got {{got}}, expected {{expected}}")',
            "sys.exit(0 if got == expected else 1)",
        ]
    index, stored, exact = list(symptom.index), _stored_format(lab, symptom), symptom.error.exact
    allowance = 0.0 if fault == "empty_batch" else _allowance(lab, symptom, case, stored)
    is_right = f"abs(got - expected) <= {allowance:.3g}"
    if exact and np.isinf(rounded := round_to(exact, stored)):  # so the right answer is an overflow
        is_right += f' or got == float("{rounded}")'
    return [], [
        *call,
        f"got, expected = {value}{index}.item(), {exact!r}",
        f'print(f"{output}{index}: got {{got}}, expected {{expected}}")',
        f"sys.exit(0 if {is_right} else 1)  # the most that rounding can explain",
    ]
