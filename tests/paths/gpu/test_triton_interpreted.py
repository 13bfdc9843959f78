"""The fused op's logic, in Triton's interpreter. That is chosen on import, hence the processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cuda_build

ROOT = Path(__file__).parents[3]


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def test_the_gpu_tests_of_the_op_pass_in_the_interpreter():
    tests = "-q", "-m", "gpu", "tests/paths/gpu/test_triton_op.py"
    printed = python("-m", "pytest", *tests, TRITON_INTERPRET="1", INTERPRETER_ELEMENTS="1000000")
    assert re.fullmatch(r"\d+ passed(, \d+ warnings?)? in .*", printed.splitlines()[-1])


def test_a_real_sweep_finds_it_sound(tmp_path):
    kernel = "--kernel", "benchmarks/gpu_interpreter.py:triton_interpreter"
    options = "--preset quick --shape 3,4,5,7 --dtype bf16 --params fp32 --layout channels_last --jobs 1"
    sweep = "sweep", *kernel, *options.split(), "--json", "--out", tmp_path / "run"
    printed = python("-m", "bnaudit", *sweep, INTERPRETER_ELEMENTS="512")  # ends the search for the largest n
    (result,) = json.loads(printed)["results"]
    assert (result["path"], result["verdict"]) == ("kernel.triton_interpreter", "sound")
    assert {"narrow", "typical", "wide"} <= result["by_range"].keys()
    assert not result["declined"]
