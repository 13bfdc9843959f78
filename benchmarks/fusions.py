"""Score `assert_matches` and the usual checks on fused kernels that were written without sight of any.

python benchmarks/fusions.py [FOLDER]

Each file of the folder has `reference`, `DTYPES`, `inputs(dtype)`, `SOUND` and `FAULTY`. A trial is one
kernel in one dtype, and a check accuses it if it fails on any of those inputs.
"""

import runpy
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch

import bnaudit
from bnaudit.bounds.calls import Call, argument_names
from bnaudit.bounds.judge import Judge
from bnaudit.bounds.kernel_call import results_of
from bnaudit.bounds.module_state import ModuleState

KERNELS = Path(__file__).with_name("fusion_kernels")
OWN, ONE_INPUT = "assert_matches", "assert_close with 1e-2, on the first input alone"


def is_close(got, eager, **tolerances):
    if got.is_floating_point() and got.itemsize == 1:  # which assert_close compares only bit for bit
        got, eager, tolerances = got.float(), eager.float(), tolerances or {"rtol": 0, "atol": 0}
    try:
        torch.testing.assert_close(got, eager, **tolerances)
    except AssertionError:
        return False
    return True


def is_within_twice(got, eager, exact):
    def error(tensor):
        return (tensor.double() - exact).abs().max()

    return got.shape == eager.shape and error(got) <= 2 * error(eager)


def usual_alarms(kernel, judge, eager):
    """The usual checks get the same outputs and gradients, and bnaudit's float64 values as the exact ones."""
    try:
        got = results_of(kernel, judge.state, judge.call.copy(), judge.interface).tensors
    except Exception:
        got = {}
    rules = {
        "assert_close": lambda name: is_close(got[name], eager[name]),
        "assert_close with 1e-2": lambda name: is_close(got[name], eager[name], rtol=1e-2, atol=1e-2),
        "twice the eager error": lambda name: is_within_twice(
            got[name], eager[name], judge.exact[name].bounded.value.double()
        ),
    }
    return {check: not got or not all(map(passes, got)) for check, passes in rules.items()}


def outcome_of(kernel, reference, args):
    try:
        bnaudit.assert_matches(kernel, reference, args)
    except AssertionError as error:
        return str(error).partition(":")[0]
    except bnaudit.errors.InputError:
        raise
    except Exception:  # the kernel's own
        return "FAIL"
    return "PASS"


def trials(fusion, dtype):
    """Each kernel's name, whether it is faulty, the checks that accuse it, and our outcome on each input."""
    reference, inputs = fusion["reference"], fusion["inputs"](dtype)
    state = ModuleState(reference, reference)
    judges = [
        Judge(reference, state, Call(argument_names(reference, len(a)), tuple(a), {}, {})) for a in inputs
    ]
    eager = [results_of(reference, state, judge.call.copy(), judge.interface).tensors for judge in judges]
    faulty = {name: kernel for name, (kernel, dtypes, _) in fusion["FAULTY"].items() if dtype in dtypes}
    for name, kernel in (*fusion["SOUND"].items(), *faulty.items()):
        alarms = [usual_alarms(kernel, *pair) for pair in zip(judges, eager, strict=True)]
        outcomes = [outcome_of(kernel, reference, args) for args in inputs]
        accused = {OWN: "FAIL" in outcomes} | {
            check: any(each[check] for each in alarms) for check in alarms[0]
        }
        yield name, name in faulty, accused | {ONE_INPUT: alarms[0]["assert_close with 1e-2"]}, outcomes


def main(folder=KERNELS):
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(folder))
    files = sorted(Path(folder).glob("[!_]*.py"))
    totals, alarms, sound_calls = Counter(), Counter(), Counter()
    for file in files:
        fusion = runpy.run_path(str(file))
        for dtype in fusion["DTYPES"]:
            for name, is_faulty, accused, outcomes in trials(fusion, dtype):
                totals[is_faulty] += 1
                alarms.update({(check, is_faulty): int(fails) for check, fails in accused.items()})
                sound_calls.update(() if is_faulty else outcomes)
                if accused[OWN] != is_faulty or (not is_faulty and "INCONCLUSIVE" in outcomes):
                    kind = "faulty" if is_faulty else "sound"
                    print(f"{kind} {file.stem}.{name} in {dtype}: {' '.join(outcomes)}")
    print(f"{len(files)} fusions. Calls of sound kernels: {dict(sound_calls)}")
    for check in dict.fromkeys(check for check, _ in alarms):
        caught, accused = (f"{alarms[check, kind]:3} of {totals[kind]}" for kind in (True, False))
        print(f"{check:<52} caught {caught}, accused {accused}")


if __name__ == "__main__":
    main(*sys.argv[1:])
