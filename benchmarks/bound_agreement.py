"""Hold the bound that is derived from a reference to the hand-derived measure, on the five plain norms.

python benchmarks/bound_agreement.py [OP...]

Both judge the same outputs of the self-test's kernels, on the quick grid's cases of one call. For the other
ops, tests/other_norms/kernels.py puts those kernels together. A kernel's verdict is whether any case fails.
"""

import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bnaudit.bounds.calls import Call
from bnaudit.bounds.comparing import allowance_of
from bnaudit.bounds.judge import Judge
from bnaudit.bounds.kernel_call import Results
from bnaudit.bounds.module_state import ModuleState
from bnaudit.cases.case import Conventions
from bnaudit.executor.base import Call as PathCall
from bnaudit.executor.base import Job
from bnaudit.executor.measuring import Measurer
from bnaudit.floats.arrays import format_of
from bnaudit.inputs import expand
from bnaudit.inputs.grid import grid
from bnaudit.measure.plain import PlainMeasure
from bnaudit.norms.ops import NORMS
from bnaudit.paths.torch_tensors import tensors_of, to_torch
from bnaudit.paths.user import path_of
from bnaudit.results import Plan
from bnaudit.selftest import catalogue

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from other_norms import kernels as others

MOST_ELEMENTS = 1 << 19
EVERY_NTH = 4  # of the grid's cases, which come in three layouts
NAMES = {"y": "output", "dx": "x.grad", "dweight": "weight.grad", "dbias": "bias.grad"}
NAMES |= {name: f"updated {name}" for name in ("running_mean", "running_var")}


def reference_for(case):
    """The op's formula as people write it, on x as (samples, groups, members, image)."""
    grouping, centred = case.grouping, NORMS[case.op].centred
    axes = (0, 2, 3) if grouping.spans_batch else (2, 3)

    def reference(x, weight, bias, running_mean, running_var):
        def spread(vector):
            return vector.float().reshape(1, *grouping.view[1:3], 1)

        h = x.float().reshape(grouping.view)
        if case.training:
            mean = h.mean(axes, keepdim=True) if centred else 0
            var = (h - mean).square().mean(axes, keepdim=True)
        else:
            mean, var = spread(running_mean), spread(running_var)
        if case.training and running_mean is not None:
            with torch.no_grad():
                for old, new in ((running_mean, mean), (running_var, var * (case.n / (case.n - 1)))):
                    old.copy_((1 - case.momentum) * old.float() + case.momentum * new.mean(0).flatten())
        y = (h - mean) * torch.rsqrt(var + case.eps)
        y = y if weight is None else y * spread(weight)
        return (y if bias is None else y + spread(bias)).reshape(x.shape).to(x.dtype)

    return reference


def judge_of(case):
    tensors, names = tensors_of(case), ("x", "weight", "bias", "running_mean", "running_var")
    for name in tensors.keys() & names[:3]:
        tensors[name].requires_grad_()
    reference = reference_for(case)
    call = Call(names, tuple(map(tensors.get, names)), {}, {}, lambda at, output: tensors["dy"])
    return Judge(reference, ModuleState(reference, reference), call)


def kernels_of(op):
    """By name, with the dtypes in which each is tried, and whether it is faulty."""
    if op == "batch_norm":
        return {
            name: (k, k.dtypes, bool(k.cause)) for name, k in (catalogue.SOUND | catalogue.FAULTY).items()
        }
    return {
        k.__name__: (others.kernel(op, k), k.dtypes, bool(k.cause)) for k in (*others.SOUND, *others.FAULTY)
    }


def cases_of(op, dtype):
    points = grid(Plan(dtypes=(dtype,), params=("fp32",), preset="quick", op=op))
    recipes = (r for point in points for r in point.recipes if r.n > 1 and r.elements <= MOST_ELEMENTS)
    plain = [r for r in recipes if not (r.sequence or r.follow_up or r.nan_around or r.normalized_axes > 1)]
    return plain[::EVERY_NTH]


def verdicts(op, dtype, kernels, allowances):
    """For each kernel, whether it fails by hand and by the reference."""
    paths = {name: replace(path_of(kernel), name=name) for name, kernel in kernels.items()}
    measurer, failed = Measurer(paths), {name: [False, False] for name in kernels}
    for recipe in cases_of(op, dtype):
        case = expand(recipe.values_only())
        judge, left = judge_of(case), [name for name in paths if not all(failed[name])]
        seen = measurer.run(
            Job(tuple(PathCall(name, recipe) for name in left), keep_outputs=True, twice=False)
        )
        for name, observation in zip(left, seen, strict=True):
            m = observation.measurement
            arrays = {
                NAMES[key]: to_torch(array) for key, array in observation.arrays.items() if key in NAMES
            }
            errors = judge.errors(Results(arrays), judge.exact).values()
            is_of_call = m.exceeds(outputs=()) or any(
                e.fault == "changed_in_eval" for e in m.outputs.values()
            )
            failed[name][0] |= m.exceeds()
            failed[name][1] |= is_of_call or any(error.exceeds() for error, _ in errors)
        if dtype == "fp32" and recipe.range != "wide" and recipe.elements < 1 << 14:
            by_hand = PlainMeasure(case, Conventions())
            for key in (key for key in by_hand.exact if NAMES.get(key) in judge.exact):
                derived = allowance_of(judge.exact[NAMES[key]].bounded, torch.float32).numpy()
                allowances[key].append(np.median(derived / by_hand.allowance(key, format_of(case.x))))
    return failed


def main(*ops):
    torch.set_num_threads(1)
    for op in ops or NORMS:
        kernels, allowances, counts = kernels_of(op), defaultdict(list), defaultdict(int)
        for dtype in ("fp32", "fp16", "bf16"):
            own = {name: kernel for name, (kernel, dtypes, _) in kernels.items() if dtype in dtypes}
            for name, (by_hand, derived) in verdicts(op, dtype, own, allowances).items():
                counts[
                    "both fail" if by_hand and derived else "disagree" if by_hand or derived else "both pass"
                ] += 1
                if by_hand != derived or by_hand != kernels[name][2]:
                    print(
                        f"  {name} in {dtype}: fails by hand: {by_hand}; by the reference: {derived}",
                        flush=True,
                    )
        print(f"{op}: {', '.join(f'{what} {count}' for what, count in sorted(counts.items()))}")
        ratios = (f"{key} {statistics.median(each):.2g}" for key, each in allowances.items())
        print(f"  the derived allowance in fp32, over that by hand: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
