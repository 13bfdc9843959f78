"""What an audit costs, against its targets. The figures of docs/speed.md come from it.

    python benchmarks/speed.py [PART...]

The parts are check, other_ops, resnet, linear, memory, threads, small and start. All of them, the default,
need 5 GB. Each time is the best of several, and rivals take turns. Exits 1 if a target is missed.
"""

import ctypes
import math
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import bnaudit
from bnaudit.cases.recipe import PLAIN_SHAPE, Recipe, Strides
from bnaudit.executor.environment import this_machine
from bnaudit.inputs import expand
from bnaudit.inputs.expansion import digest, expand_values
from bnaudit.inputs.shapes import resnet50
from bnaudit.measure.scorer import Scorer
from bnaudit.paths.torch_tensors import to_numpy, to_torch
from bnaudit.system.machine import usable_cores

SHAPE = (32, 64, 56, 56)
LAYOUTS = ("contiguous", "channels_last")
missed = []


def best(*functions, rounds=5, clock=time.process_time):
    times = [math.inf] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            start = clock()
            function()
            times[index] = min(times[index], clock() - start)
    return times


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def against(target, is_met):
    if not is_met:
        missed.append(target)
    return target if is_met else f"{target}: MISSED"


def case_of(shape, dtype="fp32", layout="contiguous"):
    params = "cast" if dtype == "fp64" else "fp32"
    return expand(Recipe(dtype, params, shape, running="initial", strides=Strides.uniform(layout)))


def tensors_of(case):
    return {name: to_torch(array) for name, array in case.tensors().items()}


def batch_norm(x, weight, bias, running_mean, running_var, dy):
    """torch's forward and backward, under the names that `bnaudit.check` takes."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    mean, var = running_mean.clone(), running_var.clone()
    y = F.batch_norm(leaves[0], mean, var, *leaves[1:], training=True)
    gradients = dict(zip(("dx", "dweight", "dbias"), torch.autograd.grad(y, leaves, dy), strict=True))
    return {"y": y.detach(), "new_running_mean": mean, "new_running_var": var, **gradients}


def outputs_of(case):
    return {name.removeprefix("new_"): to_numpy(t) for name, t in batch_norm(**tensors_of(case)).items()}


def hand_written_check(inputs, outputs):
    """The tolerance is loose, since composing a failure's message would slow it further."""
    for name, right in batch_norm(**{name: tensor.double() for name, tensor in inputs.items()}).items():
        torch.testing.assert_close(outputs[name].double(), right, rtol=0.1, atol=0.1)


def check():
    title = f"bnaudit.check on {SHAPE}, forward and backward, one thread; ns an element"
    heading(title, "dtype", "layout", "by hand", "bnaudit.check", "times as fast", "target")

    def compare(dtype, layout):
        inputs = tensors_of(case_of(SHAPE, dtype, layout))
        outputs = batch_norm(**inputs)
        by_hand, ours = best(
            lambda: hand_written_check(inputs, outputs),
            lambda: bnaudit.check(**inputs, **outputs, threads=1),
            rounds=4,
        )
        target = "none" if dtype == "fp64" else against("at least 20", by_hand / ours >= 20)
        each = (f"{seconds * 1e9 / math.prod(SHAPE):.1f}" for seconds in (by_hand, ours))
        row(dtype, layout, *each, f"{by_hand / ours:.1f}", target)

    for dtype in ("fp32", "fp16", "bf16", "fp64"):
        for layout in LAYOUTS:
            compare(dtype, layout)


def other_ops():
    title = "bnaudit.check on 4096 rows of 4096, forward and backward, one thread; ns an element"
    heading(title, "op", "dtype", "by hand", "bnaudit.check", "times as fast", "target")
    calls = {
        "layer_norm": lambda x, **parameters: F.layer_norm(x, x.shape[-1:], **parameters),
        "rms_norm": lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-5),
        "group_norm": lambda x, **parameters: F.group_norm(x, 32, **parameters),
        "instance_norm": F.instance_norm,
    }

    def run(op, x, dy, **parameters):
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in {"x": x, **parameters}.items()}
        y = calls[op](leaves["x"], **{name: leaves[name] for name in parameters})
        gradients = torch.autograd.grad(y, list(leaves.values()), dy)
        return {"y": y.detach(), **{f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}}

    def compare(op, dtype):
        shape = {"group_norm": (128, 128, 32, 32), "instance_norm": (32, 128, 64, 64)}.get(op, (4096, 4096))
        inputs = tensors_of(
            expand(
                Recipe(dtype, "cast" if op == "rms_norm" else "fp32").but(
                    op=op, shape=shape, groups=32, running="absent"
                )
            )
        )
        # From wider arithmetic, since a kernel's faults would add the time of the hints.
        outputs = run(op, **{name: tensor.double() for name, tensor in inputs.items()})
        outputs = {
            name: t.to(inputs[name.removeprefix("d").replace("y", "x")].dtype) for name, t in outputs.items()
        }

        def by_hand():
            for name, right in run(op, **{name: tensor.double() for name, tensor in inputs.items()}).items():
                torch.testing.assert_close(outputs[name].double(), right, rtol=0.1, atol=0.1)

        groups = {"num_groups": 32} if op == "group_norm" else {}
        usual, ours = best(
            by_hand, lambda: bnaudit.check(**inputs, **outputs, op=op, **groups, threads=1), rounds=3
        )
        each = (f"{seconds * 1e9 / math.prod(shape):.1f}" for seconds in (usual, ours))
        row(op, dtype, *each, f"{usual / ours:.1f}", against("at least 15", usual / ours >= 15))

    for op in calls:
        for dtype in ("fp32", "fp16"):
            compare(op, dtype)


def resnet():
    title = "ResNet-50's shapes at batch 32, fp32, contiguous, one thread; ns an element"
    heading(title, "shape", "torch", "scoring", "ratio", "target", "expansion", "target")

    def compare(shape):
        case = case_of(shape)
        inputs, outputs = tensors_of(case), outputs_of(case)
        times = best(
            lambda: batch_norm(**inputs),
            lambda: Scorer(case).score(outputs),
            lambda: expand_values(Recipe(shape=shape)),
        )
        kernel, scoring, expansion = (seconds * 1e9 / case.x.size for seconds in times)
        row(
            *(shape, f"{kernel:.1f}", f"{scoring:.1f}", f"{scoring / kernel:.2f}"),
            against("at most 2", scoring <= 2 * kernel),
            *(f"{expansion:.1f}", against("under 5", expansion < 5)),
        )

    for shape in resnet50():
        compare(shape)


def linear():
    heading("Scoring as the batch grows, fp32, one thread", "shape", "elements", "ns an element", "target")

    def per_element(shape):
        case = expand_values(Recipe(shape=shape, running="initial"))
        outputs = outputs_of(case)
        return best(lambda: Scorer(case).score(outputs), rounds=3)[0] * 1e9 / case.x.size

    first = None
    for shape in ((batch, 64, 112, 112) for batch in (4, 16, 64, 256)):
        cost = per_element(shape)
        first = first or cost
        row(
            shape,
            f"{math.prod(shape):,}",
            f"{cost:.1f}",
            against("at most 1.5 times the first", cost <= 1.5 * first),
        )


def resident_bytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def memory():
    title = f"Growth of the peak resident size during bnaudit.check on {SHAPE}, on all cores"
    heading(title, "dtype", "layout", "tensors, MB", "growth, MB", "share", "target")
    small = tensors_of(case_of(PLAIN_SHAPE))
    bnaudit.check(**small, **batch_norm(**small))  # loads the compiled code
    for dtype, layout in (("fp32", "contiguous"), ("fp16", "channels_last"), ("bf16", "contiguous")):
        tensors = tensors_of(case_of(SHAPE, dtype, layout))
        tensors |= batch_norm(**tensors)
        held = sum(tensor.nbytes for tensor in tensors.values())
        ctypes.CDLL(None).malloc_trim(0)  # or a temporary could hide in memory that was freed earlier
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes("VmRSS")
        bnaudit.check(**tensors)
        growth = max(0, resident_bytes("VmHWM") - before)
        sizes = f"{held / 1e6:.0f}", f"{growth / 1e6:.1f}", f"{growth / held:.1%}"
        row(dtype, layout, *sizes, against("under 10%", growth < held / 10))


def threads():
    cores = usable_cores()
    heading(f"Scoring {SHAPE} in fp32; wall-clock ms", "layout", "1 thread", f"{cores} threads", "speed-up")

    def compare(layout):
        case = case_of(SHAPE, layout=layout)
        outputs = outputs_of(case)
        alone, shared = best(
            lambda: Scorer(case).score(outputs),
            lambda: Scorer(case, threads=cores).score(outputs),
            clock=time.perf_counter,
            rounds=9,
        )
        row(layout, f"{alone * 1e3:.1f}", f"{shared * 1e3:.1f}", f"{alone / shared:.2f}")

    for layout in LAYOUTS:
        compare(layout)


def small():
    heading(f"A small case, {PLAIN_SHAPE} in fp16; microseconds", "expansion", "digest", "scoring")
    recipe = Recipe("fp16", shape=PLAIN_SHAPE)
    case = expand_values(recipe)
    outputs = outputs_of(case)
    steps = lambda: expand_values(recipe), lambda: digest(case), lambda: Scorer(case).score(outputs)
    row(*(f"{seconds * 1e6:.0f}" for seconds in best(*steps, rounds=500, clock=time.perf_counter)))


def start():
    heading("Whole commands; wall-clock seconds", "command", "seconds", "target")
    with tempfile.TemporaryDirectory() as folder:

        def seconds(*arguments, status=0, rounds=5):
            def run():
                environment = {**os.environ, "NUMBA_CACHE_DIR": folder}
                command = [sys.executable, "-m", "bnaudit", *arguments]
                done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
                if done.returncode != status:
                    sys.exit(f"{command} ended with {done.returncode}: {done.stderr}")

            return best(run, rounds=rounds, clock=time.perf_counter)[0]

        helping = seconds("--help")
        row("`bnaudit --help`", f"{helping:.2f}", against("at most 0.3", helping <= 0.3))
        refusing = seconds("sweep", "--shape", "4096,4096,512,512", status=2)
        row("`bnaudit sweep` with a shape that cannot fit", f"{refusing:.2f}", "none")
        case = case_of(PLAIN_SHAPE)
        outputs = outputs_of(case)
        np.savez(Path(folder, "small.npz"), **case.tensors(), y=outputs["y"], dx=outputs["dx"])
        row("`bnaudit check`, the first time", f"{seconds('check', 'small.npz', rounds=1):.1f}", "none")
        row("`bnaudit check`, from then on", f"{seconds('check', 'small.npz'):.2f}", "none")


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (check, other_ops, resnet, linear, memory, threads, small, start)
    }
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    torch.set_num_threads(1)
    setting = "Measured on {cpu} ({cores} cores, {instructions}) with Python {python}, torch {torch}"
    print(f"{setting.format(**this_machine())} and numba {version('numba')}.")
    for name in sys.argv[1:] or parts:
        parts[name]()
    sys.exit(f"\n{len(missed)} missed" if missed else 0)
