"""A finding as a script that needs only the framework."""

import io
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bnaudit import paths
from bnaudit.cases.calls import EMPTY_BATCH, NON_FINITE, SEQUENCES
from bnaudit.cases.case import GAP_VALUE, GUARD, INPUTS, VECTORS, Case
from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.experiments.bounds import read_beyond
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Proof
from bnaudit.diagnose.symptom import Symptom
from bnaudit.diagnose.write_up.reference_script import reference_script
from bnaudit.diagnose.write_up.script_tensors import Source, laid_out
from bnaudit.diagnose.write_up.script_verdicts import around_call, at_first_wrong_element, comparing_calls
from bnaudit.diagnose.write_up.try_workarounds import code_for
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.norms.outputs import (
    BACKWARD,
    FULL_SIZE,
    GRADIENT_OF,
    MEANS,
    RUNNING_STATISTICS,
    SAVED_STATISTICS,
)
from bnaudit.paths.standalone import functions_in
from bnaudit.paths.workarounds import Change
from bnaudit.results.root_causes import WORKAROUND_FLAG

_PAIRS = (("weight", "bias"), RUNNING_STATISTICS)
_LINE = 110
_SEQUENCES = Path(paths.__file__).with_name("sequences.py")
_GUARDED = """\
def guarded(t, fill, length):
    # t between guard zones, and a test of whether all but its own elements still hold `fill`.
    own = t.untyped_storage().nbytes() // t.itemsize
    memory = t.new_full((length + own + t.numel() + length,), fill)
    is_guard = torch.ones_like(memory, dtype=torch.bool)
    places = torch.arange(len(memory)).as_strided(t.shape, t.stride(), length + t.storage_offset())
    memory[length : length + own] = t.as_strided((own,), (1,), 0)
    is_guard[places] = False
    before = memory[is_guard].nan_to_num()
    storage = memory.untyped_storage()[length * t.itemsize :]
    t = t.new_empty(0).set_(storage, t.storage_offset(), t.shape, t.stride())
    return t, lambda: torch.equal(memory[is_guard].nan_to_num(), before)"""


def _changing_values(case: Case, recipe: Recipe, is_torch: bool) -> Iterator[str]:
    """Lines that repeat the values up to the recipe's shape, and make them those of its follow-up."""
    full_size = [name for name, tensor in case.tensors().items() if tensor.ndim > 1]
    if case.x.shape != recipe.shape:
        axis = recipe.grouping.independent_axis
        library = "torch" if is_torch else "numpy"
        yield f"index = {library}.arange({recipe.shape[axis]}) % {case.x.shape[axis]}"
        yield from (f"{name} = {name}[{':, ' if axis else ''}index]" for name in full_size)
        yield from (f"{name} = {name}[index]" for name in case.tensors() if axis and name not in full_size)
    if recipe.follow_up == EMPTY_BATCH:
        yield from (f"{name} = {name}[:0]" for name in full_size)
    tensor, value = NON_FINITE.get(recipe.follow_up, ("", 0.0))
    if tensor in full_size:
        yield " = ".join([*(f"{tensor}{list(index)}" for index in recipe.non_finite_at), f'float("{value}")'])


def _between_guards(case: Case, recipe: Recipe) -> Iterator[str]:
    yield _GUARDED
    yield "guards = {}"
    for name in case.tensors():
        fill = 'float("nan")' if name in recipe.nan_around else f"{GAP_VALUE:g}"
        yield f'{name}, guards["{name}"] = guarded({name}, {fill}, {GUARD})'


def _needs_guards(lab: Lab, symptom: Symptom, proof: Proof | None) -> bool:
    """Whether the result depends on what lies next to the tensors, which the script must then set."""
    if symptom.fault == "overrun" or symptom.recipe.nan_around:
        return True
    may_misread = proof and proof.cause in ("out_of_bounds", "stride_handling", "storage_offset")
    return bool(may_misread and not symptom.fault and read_beyond(lab, symptom))


def _sequences(symptom: Symptom, proof: Proof | None) -> list[str]:
    """A kernel with global state fails in a sweep with no sequence, but a new process has had no call."""
    if symptom.recipe.sequence:
        return [symptom.recipe.sequence]
    return ["updated", "after_longer"] if proof and proof.mechanism == "history" and not symptom.fault else []


def _input_lines(
    case: Case, recipe: Recipe, source: Source, is_torch: bool, named: Sequence[str]
) -> list[str]:
    """`case` may be one copy of values that repeat."""
    tensors, lines = case.tensors(), []
    for name in (name for name in tensors if name not in VECTORS):
        lines += source.tensor(name, tensors[name], case.grouping)
    for pair in filter(None, ([name for name in pair if name in tensors] for pair in _PAIRS)):
        values = [source.vector(name, tensors[name]) for name in pair]
        both = f"{', '.join(pair)} = {', '.join(values)}"
        lines += [both] if len(both) <= _LINE else [f"{n} = {v}" for n, v in zip(pair, values, strict=True)]
    lines += _changing_values(case, recipe, is_torch)
    for name, tensor in tensors.items() if is_torch and recipe.follow_up != EMPTY_BATCH else ():
        shape = recipe.shape if tensor.ndim > 1 else (recipe.channels,)
        if moved := laid_out(name, shape, recipe.strides.of(name), recipe.storage.of(name)):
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
        shape = recipe.called_shape if output in FULL_SIZE else recipe.normalized_shape
        split = f".reshape({shape})" if recipe.normalized_axes > 1 else ""
        return path.script, [line], f'outputs["{output or "y"}"]{split}'
    is_ordinary = path.ordinary_script and output not in SAVED_STATISTICS
    returns_saved = not is_ordinary and any(name in symptom.measurement.outputs for name in SAVED_STATISTICS)
    leaves = list(replace(case, dy=case.x).wanted_gradients().values()) if path.backward else []
    needs_leaves = case.dy is not None or not is_ordinary or recipe.sequence
    results = (
        "y"
        + (", x_plus_z" if "x_plus_z" in symptom.measurement.outputs else "")
        + (", *saved" if returns_saved else "")
    )
    call = _torch_call(case, recipe, leaves if needs_leaves else [], results, momentum)
    if not is_ordinary and not returns_saved and not recipe.training:
        call.insert(len(call) - (case.dy is not None), "y = y[0] if isinstance(y, tuple) else y")
    return path.ordinary_script if is_ordinary else path.script, call, _in_torch(output or "y", case)


def standalone_script(
    lab: Lab,
    symptom: Symptom,
    title: str,
    change: Change | None = None,
    *,
    calls: int = 1,
    proof: Proof | None = None,
) -> tuple[str, bytes | None]:
    """The script, and an .npz of the inputs that are too many to spell out. Several `calls` must agree."""
    recipe, path, threads = symptom.recipe, lab.path_for(symptom.recipe), symptom.measurement.threads
    about = f"{title}. This script exits 1 while the defect is there."
    header = [f"# {line}" for line in textwrap.wrap(about, 2 * _LINE)]
    is_torch, is_guarded = path.script_arrays == "torch", _needs_guards(lab, symptom, proof)
    if lab.op.has_reference:
        lines, data = reference_script(
            lab, symptom, calls, is_plain=not (is_guarded or _sequences(symptom, proof))
        )
        return "\n".join([*header, *lines, ""]), data
    if not path.script or (is_guarded and not is_torch):
        return "\n".join([*header, *_through_bnaudit(symptom), ""]), None
    case = lab.values(recipe.one_copy() if recipe.distinct else recipe)
    case = replace(
        case, frozen=recipe.frozen, autograd=recipe.autograd, normalized_axes=recipe.normalized_axes
    )
    is_of_forward = symptom.output not in BACKWARD if symptom.output else symptom.fault == "batch_dependence"
    if not (path.backward and case.wanted_gradients()) or is_of_forward:
        case = replace(case, dy=None)
    if case.dy is None or "x_plus_z" not in symptom.measurement.outputs:
        case = replace(case, dsum=None)
    workaround = code_for(lab, change) if change else ""
    named = compile(workaround, "<workaround>", "exec").co_names
    moves_momentum = "momentum" in named
    source = Source(path.device if is_torch else None, recipe.period)
    inputs = _input_lines(case, recipe, source, is_torch, named)
    inputs += _between_guards(case, recipe) if is_guarded else []
    if is_torch and recipe.normalized_axes > 1:
        inputs += (f"{name} = {name}.unflatten(-1, {recipe.normalized_shape})" for name in case.tensors())
    if moves_momentum:
        inputs.append(f"momentum = {recipe.momentum}")
    kernel, call, value = _call_lines(
        lab, symptom, case, "momentum" if moves_momentum else str(recipe.momentum)
    )
    if is_torch and (around := _sequences(symptom, proof)):
        kernel += f"\n{functions_in(_SEQUENCES)['in_sequence']}"
        kernel += "".join(
            f'\n{case.op} = in_sequence({case.op}, "{name}")  # {SEQUENCES[name]}' for name in around
        )
    if change and change.reshapes and symptom.output in FULL_SIZE:
        value += f".reshape({recipe.shape})"
    if calls > 1:
        before, after = list[str](), comparing_calls(lab, case, call, calls)
    else:
        is_misread = proof and proof.cause == "stride_handling"
        checked = at_first_wrong_element(lab, symptom) if is_misread else symptom
        before, after = around_call(lab, checked, case, call, value)
    if is_torch:
        setting = f"torch.set_num_threads({threads})"
    else:
        setting = f"THREADS, ONLY_Y = {threads}, {recipe.autograd != 'enabled'}"
        if recipe.op != BATCH_NORM:
            setting += f"\nOP = {(recipe.op, recipe.groups)}"
        if recipe.normalized_axes > 1:
            setting += f"\nNORMALIZED_SHAPE = {recipe.normalized_shape}"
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
