"""The figures in docs/gate.md. Each part runs real pytest processes on a scratch project.

python benchmarks/gate.py reruns swaps faults instructions
python benchmarks/gate.py upgrade --other-python /path/to/a/python/with/another/torch
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

DTYPES = ("fp32", "fp16", "bf16")
HEADER = """
import os
import pytest
import torch
from bnaudit.selftest.catalogue import FAULTY, SOUND
DTYPES = ("fp32", "fp16", "bf16")
"""
TORCH_PATHS = """
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", ["contiguous", "channels_last", "strided"])
def test_torch(bn_audit, path, dtype):
    bn_audit(f"torch.cpu.{path}", dtype)
"""


def run_pytest(folder, *arguments, python=sys.executable, **variables):
    """Each test's outcome and gate figures, by name, as JUnit XML gives them."""
    xml = folder / "junit.xml"
    xml.unlink(missing_ok=True)
    command = [python, "-m", "pytest", "-q", "-p", "bnaudit.pytest_plugin", f"--junitxml={xml}", *arguments]
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # so that it works from a bare checkout too
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode not in (0, 1) or not xml.exists():
        sys.exit(done.stdout + done.stderr)
    return {
        case.get("name"): {
            "failed": case.find("failure") is not None,
            **{p.get("name").rpartition(".")[2]: p.get("value") for p in case.iter("property")},
        }
        for case in ElementTree.parse(xml).iter("testcase")
    }


def total(results, key):
    return sum(int(result.get(key, 0)) for result in results.values())


def tally(results):
    counts = ", ".join(
        f"{total(results, key):,} {key}" for key in ("compared", "worse", "better", "not_comparable")
    )
    return f"{total(results, 'failed')} of {len(results)} gates failed; {counts}"


def reruns(folder, options):
    """torch's own kernel, since its known losses move with the thread count."""
    (folder / "test_bn.py").write_text(
        HEADER
        + """
@pytest.mark.parametrize(("dtype", "threads"), [("fp32", 1), ("fp32", 2), ("fp16", 1)])
def test_bn(bn_audit, dtype, threads):
    assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])
    bn_audit(torch.nn.functional.batch_norm, dtype, threads=threads)
"""
    )
    run_pytest(folder, "--bnaudit-update", OMP_NUM_THREADS="2")
    results = {}
    for turn in range(20):
        run = run_pytest(folder, OMP_NUM_THREADS=str(1 + turn % 2), PYTHONHASHSEED=str(turn))
        results |= {(turn, name): result for name, result in run.items()}
    print(f"20 reruns, started on 1 and 2 threads in turn: {tally(results)}")


def swaps(folder, options):
    (folder / "test_bn.py").write_text(
        HEADER
        + """
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index", range(len(SOUND)))
def test_bn(bn_audit, index, dtype):
    bn_audit(list(SOUND.values())[(index + int(os.environ["SHIFT"])) % len(SOUND)], dtype)
"""
    )
    run_pytest(folder, "--bnaudit-update", SHIFT="0")
    results = run_pytest(folder, SHIFT="1")
    worst = max(float(result["worst_ratio"]) for result in results.values())
    print(f"each sound algorithm replaced by the next: {tally(results)}; worst ratio {worst:g}")


def faults(folder, options):
    (folder / "test_bn.py").write_text(
        HEADER
        + """
@pytest.mark.parametrize("dtype", DTYPES)
def test_sound(bn_audit, dtype):
    bn_audit(SOUND["two_pass"], dtype, name="bn")

PAIRS = [(name, dtype) for name in FAULTY for dtype in DTYPES if dtype in FAULTY[name].dtypes]

@pytest.mark.parametrize(("name", "dtype"), PAIRS)
def test_faulty(bn_audit, name, dtype):
    bn_audit(FAULTY[name], dtype, name="bn")
"""
    )
    run_pytest(folder, "--bnaudit-update", "-k", "test_sound")
    results = run_pytest(folder, "-k", "test_faulty")
    worse = {name: int(result["worse"]) for name, result in results.items()}
    kinds = {name.partition("-")[0] for name in results}
    print(f"{len(kinds)} seeded faults, in each dtype that they apply to: {tally(results)}")
    print(f"caught on the fewest cases: {json.dumps(dict(sorted(worse.items(), key=lambda p: p[1])[:8]))}")


def both_ways(folder, sides):
    """Gate torch's paths on each of two sides against the other's baselines."""
    (folder / "test_bn.py").write_text(HEADER + TORCH_PATHS)
    for index, setting in enumerate(sides.values()):
        run_pytest(folder, "--bnaudit-update", f"--bnaudit-machine={index}", **setting)
    for index, (before, after) in enumerate((list(sides), list(sides)[::-1])):
        results = run_pytest(folder, f"--bnaudit-machine={index}", **sides[after])
        print(f"from {before} to {after}: {tally(results)}")
        for name, result in results.items():
            if result["status"] != "same":
                print(f"  {name}: {result['worse']} worse, {result['better']} better")


def instructions(folder, options):
    """Another x86-64 model, as far as one can imitate it: torch, numba and glibc keep off AVX and FMA."""
    plain = {
        "ATEN_CPU_CAPABILITY": "default",
        "NUMBA_CPU_NAME": "generic",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA",
    }
    both_ways(folder, {"this CPU": {}, "plain x86-64": plain})


def upgrade(folder, options):
    ask = ["-c", "import torch; print('torch', torch.__version__)"]
    both_ways(
        folder,
        {
            subprocess.check_output([python, *ask], text=True).strip(): {"python": python}
            for python in (options.other_python, sys.executable)
        },
    )


PARTS = {part.__name__: part for part in (reruns, swaps, faults, instructions, upgrade)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--other-python", help="for `upgrade`; it needs pytest, and bnaudit on its path")
    options = parser.parse_args()
    if "upgrade" in options.parts and not options.other_python:
        parser.error("upgrade needs --other-python")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch), options)
