"""A finding as a script that needs only the framework."""

import io
import json
import textwrap
from dataclasses import replace

import numpy as np

from bnaudit.arrays import Array, encode, format_of
from bnaudit.case import VECTORS, Case
from bnaudit.diagnose.causes import CAUSES
from bnaudit.diagnose.lab import Lab, as_rows
from bnaudit.diagnose.symptom import Symptom
from bnaudit.formats import FP32, Format
from bnaudit.inputs.memory import GAP_VALUE, element_strides
from bnaudit.measure.plain import PlainMeasure
from bnaudit.outputs import BACKWARD, FULL_SIZE, OUTPUTS, RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.recipe import Recipe

_MOST_NUMBERS = 400  # in one tensor; more go to a file beside the script

_FILLED = """\
def filled(rows):  # one row for each channel, repeated to fill the shape
    return numpy.stack([numpy.resize(numpy.float64(row), (shape[0], *shape[2:])) for row in rows], 1)"""
_STRIDED = f"""\
def strided(dense, strides, offset):
    last = offset + sum((size - 1) * step for size, step in zip(dense.shape, strides))
    memory = dense.new_full((last + 1,), {GAP_VALUE})
    memory[torch.arange(last + 1).as_strided(dense.shape, strides, offset)] = dense
    return memory.as_strided(dense.shape, strides, offset)"""


def _number(value: float, fmt: Format | None) -> str:
    """A literal for the value: exact, or with `fmt` the fewest digits that round to it."""
    for digits in range(max(fmt.precision // 4, 1), 10) if fmt else ():
        short = float(f"{value:.{digits}g}")
        # torch rounds to 16 bits by way of fp32, so both routes must agree.
        if fmt and encode(short, fmt) == encode(value, fmt) == encode(encode(short, FP32), fmt):
            value = value if len(repr(value)) <= len(repr(short)) + 2 else short
            break
    return repr(value)


def _pattern(tensor: Array, period: int) -> tuple[Array, Array]:
    """What repeats in each channel, and the (channel, position) of the values that break the pattern."""
    rows = as_rows(tensor)
    n = rows.shape[1]
    for length in (length for length in (1, period) if 0 < length < n / 2):
        pattern = rows[:, length : 2 * length]  # not from the very start, where an outlier may be
        exceptions = np.argwhere(pattern[:, np.arange(n) % length] != rows)
        if len(exceptions) <= (len(rows) if n > 16 else 0):
            return pattern, exceptions
    return rows, np.empty((0, 2), int)


def _strided_tensors(case: Case, recipe: Recipe) -> list[str]:
    """Those that do not lie in memory as a new tensor would."""
    return [
        name
        for name, tensor in case.tensors().items()
        if recipe.storage.of(name)
        or element_strides(recipe.strides.of(name), tensor.shape)
        != element_strides("contiguous", tensor.shape)
    ]


def _input_lines(case: Case, recipe: Recipe, device: str | None, in_file: dict[str, Array]) -> list[str]:
    """Lines that build the tensors: in torch on `device`, or in NumPy as float64 if that is None."""
    lines = []
    for name, tensor in case.tensors().items():
        fmt = format_of(tensor)
        pattern, exceptions = _pattern(tensor, recipe.period)
        if pattern.size > _MOST_NUMBERS:
            in_file[name] = (pattern if tensor.ndim > 1 else pattern[:, 0]).astype(fmt.accumulator.storage)
            values = f'numpy.load(__file__.removesuffix(".py") + ".npz")["{name}"]'
        else:
            rows = [
                ", ".join(_number(value, fmt if device else None) for value in row)
                for row in pattern.tolist()
            ]
            values = f"[{', '.join(rows if tensor.ndim == 1 else (f'[{row}]' for row in rows))}]"
        values = f"filled({values})" if tensor.ndim > 1 else values if device else f"numpy.float64({values})"
        where = "" if device == "cpu" else f", device={device!r}"
        lines.append(
            f"{name} = torch.tensor({values}, dtype=torch.{fmt.long_name}{where})"
            if device
            else f"{name} = {values}"
        )
        for channel, position in exceptions.tolist():
            sample, *place = map(int, np.unravel_index(position, (tensor.shape[0], *tensor.shape[2:])))
            lines.append(f"{name}{[sample, channel, *place]} = {as_rows(tensor)[channel, position].item()!r}")
        if device and name in _strided_tensors(case, recipe):
            layout = recipe.strides.of(name)
            strides, offset = element_strides(layout, tensor.shape)
            offset += recipe.storage.of(name)
            lines.append(f"{name} = strided({name}, {strides}, {offset})  # {layout.replace('_', '-')}")
    wanted = (*VECTORS, *(() if device else ("dy", "z")))
    if absent := [name for name in wanted if getattr(case, name) is None]:
        lines.append(" = ".join([*absent, "None"]))
    return lines


def _torch_call(case: Case, recipe: Recipe, leaves: dict[str, str]) -> list[str]:
    """A call that asks for what the measured one did, since that can pick the kernel."""
    arguments = (
        f"x, running_mean, running_var, weight, bias, {recipe.training}, {recipe.momentum}, {recipe.eps}"
    )
    tracked = list(leaves.values())
    if recipe.autograd != "enabled":
        tracked = [name for name in ("weight", "bias") if name in case.tensors()]
    lines = [f"leaves = [t.requires_grad_() for t in ({', '.join(tracked)},)]"] if tracked else []
    lines += [
        *([f"@torch.{recipe.autograd}()"] if recipe.autograd != "enabled" else []),
        "def outputs():",
        f"    y = batch_norm({arguments}{', z=z' if case.relu else ''})",
        '    named = dict(zip(("y", "save_mean", "save_invstd"), y if isinstance(y, tuple) else (y,)))',
    ]
    if case.dy is not None:
        lines.append(
            f'    gradients = torch.autograd.grad(named["y"], leaves, dy, materialize_grads=True)\n'
            f"    named.update(zip({tuple(leaves)}, gradients))"
        )
    return [*lines, "    return dict(named, running_mean=running_mean, running_var=running_var)"]


def _numpy_call(recipe: Recipe) -> list[str]:
    options = (
        recipe.training,
        recipe.momentum,
        recipe.eps,
        recipe.format.long_name,
        recipe.parameter_format.long_name,
    )
    return [
        "def outputs():",
        f"    return run(x, weight, bias, running_mean, running_var, dy, z, *{options})",
    ]


def _verdict_lines(lab: Lab, symptom: Symptom, case: Case) -> list[str]:
    output, fault = symptom.output, symptom.fault
    if fault == "crashed":
        return ["outputs()  # fails while the fault is there", 'print("got a result, as expected")']
    if fault in ("changed_input", "changed_in_eval"):
        names = [output] if output else [name for name in case.tensors() if name not in RUNNING_STATISTICS]
        return [
            f"inputs = dict({', '.join(f'{name}={name}' for name in names)})",
            "before = {name: t.tolist() for name, t in inputs.items()}",
            "outputs()",
            "changed = [name for name, t in inputs.items() if t.tolist() != before[name]]",
            'print(f"changed by the call: got {changed}, expected []")',
            "sys.exit(1 if changed else 0)",
        ]
    if fault == "second_call":
        return [
            'names = ("y", "dx", "dweight", "dbias")',
            "a, b = ({k: t.tolist() for k, t in outputs().items() if k in names} for _ in (1, 2))",
            "off = [k for k in a if not numpy.allclose(a[k], b[k], 0, 1e-4 * numpy.abs(a[k]).max())]",
            'print(f"outputs that differ on a second call: got {off}, expected []")',
            "sys.exit(1 if off else 0)",
        ]
    if fault:
        model = OUTPUTS[output].input
        dtype = (
            f"{model}.dtype" if lab.path.script_arrays == "torch" and model in case.tensors() else "t.dtype"
        )
        shape = "shape" if output in FULL_SIZE else "shape[1:2]"
        return [
            f't = outputs()["{output}"]',
            f"got, expected = (tuple(t.shape), t.dtype), ({shape}, {dtype})",
            f'print(f"{output}: got {{got}}, expected {{expected}}")',
            "sys.exit(0 if got == expected else 1)",
        ]
    index = symptom.error.index
    stored = case.format if output in FULL_SIZE else symptom.recipe.parameter_format
    if output in SAVED_STATISTICS and (trial := lab.trial(symptom.recipe, output)):
        stored = format_of(trial.arrays[output])
    allowance = PlainMeasure(case, lab.conventions).allowance(output, stored)[index]
    return [
        f'got = float(outputs()["{output}"]{list(index)}.item())',
        f"expected = {symptom.error.exact!r}",
        f"allowance = {allowance:.3g}  # the most that a sound kernel is off",
        f'print(f"{output}{list(index)}: got {{got}}, expected {{expected}} +- {{allowance}}")',
        "sys.exit(0 if abs(got - expected) <= allowance else 1)",
    ]


def _through_bnaudit(lab: Lab, symptom: Symptom) -> list[str]:
    arguments = ["replay", "--case", json.dumps(symptom.recipe.to_json()), "--path", lab.path.name]
    return [
        "import sys",
        "from bnaudit.cli import run  # this path has no short standalone form",
        f"sys.exit(run({[*arguments, '--threads', str(symptom.measurement.threads)]!r}))",
    ]


def standalone_script(lab: Lab, symptom: Symptom, cause: str) -> tuple[str, bytes | None]:
    """The script, and an .npz of the inputs that are too many to spell out in it."""
    recipe, path, threads = symptom.recipe, lab.path, symptom.measurement.threads
    about = f"{ascii(path.name)[1:-1]}: {CAUSES[cause].title}. Input: {recipe.describe()}."
    header = [f"# {line}" for line in textwrap.wrap(f"{about} Exits 1 while the fault is there.", 106)]
    if not path.script:
        return "\n".join([*header, *_through_bnaudit(lab, symptom), ""]), None
    case = replace(lab.values(recipe), frozen=recipe.frozen, autograd=recipe.autograd)
    leaves = case.wanted_gradients() if path.backward else {}
    if not leaves or (symptom.output and symptom.output not in BACKWARD):
        case = replace(case, dy=None)
    in_torch, in_file = path.script_arrays == "torch", dict[str, Array]()
    inputs = _input_lines(case, recipe, path.device if in_torch else None, in_file)
    parts = [
        [*header, "import sys", "import numpy", *(["import torch"] if in_torch else [])],
        [
            f"torch.set_num_threads({threads})"
            if in_torch
            else f"THREADS, ONLY_Y = {threads}, {recipe.autograd != 'enabled'}",
            path.script.rstrip(),
        ],
        [
            f"shape = {recipe.shape}",
            _FILLED,
            *([_STRIDED] if in_torch and _strided_tensors(case, recipe) else []),
        ],
        inputs,
        _torch_call(case, recipe, leaves) if in_torch else _numpy_call(recipe),
        _verdict_lines(lab, symptom, case),
    ]
    archive = io.BytesIO()
    if in_file:
        np.savez_compressed(archive, **in_file)  # type: ignore[arg-type]
    return "\n\n".join("\n".join(part) for part in parts) + "\n", archive.getvalue() or None
