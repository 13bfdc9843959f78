"""A finding as a script that needs only the framework."""

import io
import json
import textwrap
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bnaudit.cases.case import INPUTS, VECTORS, Case
from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import Symptom
from bnaudit.diagnose.write_up.script_tensors import Source, laid_out
from bnaudit.diagnose.write_up.try_workarounds import code_for
from bnaudit.floats.arrays import format_of, round_to
from bnaudit.floats.formats import Format
from bnaudit.measure.plain import PlainMeasure
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.norms.outputs import (
    BACKWARD,
    FULL_SIZE,
    GRADIENT_OF,
    MEANS,
    OUTPUTS,
    RUNNING_STATISTICS,
    SAVED_STATISTICS,
    channel_of,
)
from bnaudit.paths.workarounds import Change
from bnaudit.results.root_causes import WORKAROUND_FLAG

_PAIRS = (("weight", "bias"), RUNNING_STATISTICS)
_LINE = 110


def _input_lines(
    case: Case, recipe: Recipe, source: Source, is_torch: bool, named: Sequence[str]
) -> list[str]:
    tensors, lines = case.tensors(), []
    for name in (name for name in tensors if name not in VECTORS):
        lines += source.tensor(name, tensors[name], case.grouping)
    for pair in filter(None, ([name for name in pair if name in tensors] for pair in _PAIRS)):
        values = [source.vector(name, tensors[name]) for name in pair]
        both = f"{', '.join(pair)} = {', '.join(values)}"
        lines += [both] if len(both) <= _LINE else [f"{n} = {v}" for n, v in zip(pair, values, strict=True)]
    for name, tensor in tensors.items() if is_torch else ():
        if moved := laid_out(name, tensor.shape, recipe.strides.of(name), recipe.storage.of(name)):
            lines.append(f"{name} = {moved}")
    passed = OPS[case.op].vectors if is_torch else INPUTS[:-1]
    is_needed = (name for name in INPUTS if name in passed or name in named)
    absent = [name for name in is_needed if name not in tensors]
    return [*lines, *([" = ".join([*absent, "None"])] if absent else [])]


def _torch_call(case: Case, recipe: Recipe, leaves: list[str], results: str, momentum: str) -> list[str]:
    """A call that asks for what the measured one did, since that can pick the kernel."""
    options = case.options() | {"eps": recipe.eps, "momentum": momentum}
    arguments = ", ".join(str(options.get(name, name)) for name in OPS[case.op].arguments)
    residual = "" if case.z is None else ", z=z"
    call = f"{results} = {case.op}({arguments}{residual})"
    if recipe.autograd != "enabled":
        leaves = [name for name in ("weight", "bias") if name in case.tensors()]
    lines = [", ".join(f"{name}.requires_grad_()" for name in leaves)] if leaves else []
    lines += [call] if recipe.autograd == "enabled" else [f"with torch.{recipe.autograd}(): {call}"]
    backward = "y.backward(dy)" if case.dsum is None else "torch.autograd.backward([y, x_plus_z], [dy, dsum])"
    return [*lines, *([backward] if case.dy is not None else [])]


def _in_torch(output: str, case: Case) -> str:
    if output in SAVED_STATISTICS:
        return (
            f"saved[{SAVED_STATISTICS.index(output)}]"
            if case.grouping.spans_batch
            else f"saved[{0 if output in MEANS else -1}].flatten()"
        )
    return f"{GRADIENT_OF[output]}.grad" if output in GRADIENT_OF else output


def _stored_format(lab: Lab, symptom: Symptom) -> Format:
    output = symptom.output
    if output in SAVED_STATISTICS and (trial := lab.trial(symptom.recipe, output)):
        return format_of(trial.arrays[output])
    return symptom.recipe.format if output in FULL_SIZE else symptom.recipe.parameter_format


def _allowance(lab: Lab, symptom: Symptom, case: Case, stored: Format) -> float:
    output, index = symptom.output, symptom.error.index
    if not case.grouping.spans_batch:
        return float(PlainMeasure(case, lab.conventions).allowance(output, stored)[index])
    channel = channel_of(output, index)
    alone = {name: t.take([channel], int(t.ndim > 1)) for name, t in case.tensors().items()}
    allowances = PlainMeasure(case.with_tensors(alone), lab.conventions).allowance(output, stored)
    return float(allowances[(index[0], 0, *index[2:]) if output in FULL_SIZE else 0])


def _comparing_calls(lab: Lab, case: Case, call: list[str], calls: int) -> list[str]:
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
        "if not all(numpy.allclose(a, b, 0, 1e-4 * numpy.abs(a).max(), True) for a, b in zip(first, now)):",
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


def _around_call(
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
        return [], _comparing_calls(lab, case, call, 2)
    if fault == "single_value":
        return [], [
            *call,
            f"got = {value}.tolist()",
            f'print(f"{output}: got {{got}}, expected finite numbers")',
            'sys.exit(0 if all(abs(each) < float("inf") for each in got) else 1)',
        ]
    if fault:
        model, shape = OUTPUTS[output].input, case.shape_of(output)
        is_typed = lab.path.script_arrays == "torch" and model in case.tensors()
        dtype = f"torch.{format_of(case.tensors()[model]).long_name}" if is_typed else "t.dtype"
        return [], [
            *call,
            f"t = {value}",
            f"got, expected = (tuple(t.shape), t.dtype), ({shape}, {dtype})",
            f'print(f"{output}: got {{got}}, expected {{expected}}")',
            "sys.exit(0 if got == expected else 1)",
        ]
    index, stored, exact = list(symptom.error.index), _stored_format(lab, symptom), symptom.error.exact
    is_right = f"abs(got - expected) <= {_allowance(lab, symptom, case, stored):.3g}"
    if exact and np.isinf(rounded := round_to(exact, stored)):  # so the right answer is an overflow
        is_right += f' or got == float("{rounded}")'
    return [], [
        *call,
        f"got, expected = {value}{index}.item(), {exact!r}",
        f'print(f"{output}{index}: got {{got}}, expected {{expected}}")',
        f"sys.exit(0 if {is_right} else 1)  # the most that rounding can explain",
    ]


def _through_bnaudit(symptom: Symptom) -> list[str]:
    arguments = ["replay", "--case", json.dumps(symptom.recipe.to_json()), "--path", symptom.measurement.path]
    return [
        "import sys",
        "from bnaudit.cli import run  # this path has no short standalone form",
        f"sys.exit(run({[*arguments, '--threads', str(symptom.measurement.threads)]!r}))",
    ]


def _call_lines(lab: Lab, symptom: Symptom, case: Case, momentum: str) -> tuple[str, list[str], str]:
    """The source that defines the kernel, the lines that call it, and the expression for the output."""
    recipe, output, path = symptom.recipe, symptom.output, lab.path_for(symptom.recipe)
    if path.script_arrays != "torch":
        options = f"{recipe.training}, {momentum}, {recipe.eps}, dtype, parameter_dtype"
        line = f"outputs = run(x, weight, bias, running_mean, running_var, dy, z, {options})"
        return path.script, [line], f'outputs["{output}"]'
    is_ordinary = path.ordinary_script and output not in SAVED_STATISTICS
    returns_saved = not is_ordinary and any(name in symptom.measurement.outputs for name in SAVED_STATISTICS)
    leaves = list(replace(case, dy=case.x).wanted_gradients().values()) if path.backward else []
    needs_leaves = case.dy is not None or not is_ordinary
    results = (
        "y"
        + (", x_plus_z" if "x_plus_z" in symptom.measurement.outputs else "")
        + (", *saved" if returns_saved else "")
    )
    call = _torch_call(case, recipe, leaves if needs_leaves else [], results, momentum)
    if not is_ordinary and not returns_saved and not recipe.training:
        call.insert(len(call) - (case.dy is not None), "y = y[0] if isinstance(y, tuple) else y")
    return path.ordinary_script if is_ordinary else path.script, call, _in_torch(output, case)


def standalone_script(
    lab: Lab, symptom: Symptom, title: str, change: Change | None = None, *, calls: int = 1
) -> tuple[str, bytes | None]:
    """The script, and an .npz of the inputs that are too many to spell out. Several `calls` must agree."""
    recipe, path, threads = symptom.recipe, lab.path_for(symptom.recipe), symptom.measurement.threads
    about = f"{title}. This script exits 1 while the defect is there."
    header = [f"# {line}" for line in textwrap.wrap(about, 2 * _LINE)]
    if not path.script:
        return "\n".join([*header, *_through_bnaudit(symptom), ""]), None
    case = replace(lab.values(recipe), frozen=recipe.frozen, autograd=recipe.autograd)
    if not (path.backward and case.wanted_gradients()) or (symptom.output and symptom.output not in BACKWARD):
        case = replace(case, dy=None)
    if case.dy is None or "x_plus_z" not in symptom.measurement.outputs:
        case = replace(case, dsum=None)
    workaround = code_for(lab, change) if change else ""
    named = compile(workaround, "<workaround>", "exec").co_names
    is_torch, moves_momentum = path.script_arrays == "torch", "momentum" in named
    source = Source(path.device if is_torch else None, recipe.period)
    inputs = _input_lines(case, recipe, source, is_torch, named)
    if moves_momentum:
        inputs.append(f"momentum = {recipe.momentum}")
    kernel, call, value = _call_lines(
        lab, symptom, case, "momentum" if moves_momentum else str(recipe.momentum)
    )
    if change and change.reshapes and symptom.output in FULL_SIZE:
        value += f".reshape({recipe.shape})"
    if calls > 1:
        before, after = list[str](), _comparing_calls(lab, case, call, calls)
    else:
        before, after = _around_call(lab, symptom, case, call, value)
    if is_torch:
        setting = f"torch.set_num_threads({threads})"
    else:
        setting = f"THREADS, ONLY_Y = {threads}, {recipe.autograd != 'enabled'}"
        if recipe.op != BATCH_NORM:
            setting += f"\nOP = {(recipe.op, recipe.groups)}"
        inputs.append(
            f"dtype, parameter_dtype = {recipe.format.long_name!r}, {recipe.parameter_format.long_name!r}"
        )
    optional = (
        [f'if "{WORKAROUND_FLAG}" in sys.argv:', textwrap.indent(workaround, "    ")] if workaround else []
    )
    body = "\n".join([*inputs, *before, *optional, *after])
    modules = [
        "sys",
        *(["numpy"] if "numpy." in body or not is_torch else []),
        *(["torch"] if is_torch else []),
    ]
    archive = io.BytesIO()
    if source.in_file:
        np.savez_compressed(archive, **source.in_file)  # type: ignore[arg-type]
    opening = "\n".join([*header, f"import {', '.join(modules)}", kernel.rstrip()])
    return f"{opening}\n\n{setting}\n{body}\n", archive.getvalue() or None
