"""examples/, on the real libraries."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bnaudit

pytestmark = [pytest.mark.examples, pytest.mark.filterwarnings("ignore:.*passes (on|in)")]
EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = {"preset": "quick", "shape": (3, 4, 5, 7), "workload": "none"}


def script_status(folder, root):
    done = subprocess.run([sys.executable, folder / root.repro], capture_output=True, text=True)
    assert "expected" in done.stdout, done.stderr
    return done.returncode


def test_mlx_is_sound_in_fp32_on_ordinary_inputs():
    kernel = f"{EXAMPLES}/mlx_layer.py:batch_norm"
    run = bnaudit.sweep(kernel, dtype="fp32", range="narrow", preset="quick")
    (result,) = run.results
    assert (result.verdict, result.coverage.modes) == ("sound", ("train", "eval"))
    assert set(result.coverage.outputs) == {"y", "running_mean", "running_var", "dx", "dweight", "dbias"}


def test_an_overflow_of_mlxs_variance_is_named(tmp_path):
    import mlx.core as mx
    from mlx import nn

    if np.asarray(nn.BatchNorm(1)(mx.array([[-256], [256]], mx.float16))).any():
        pytest.skip("this MLX does not have the fault")
    run = bnaudit.sweep(
        f"{EXAMPLES}/mlx_layer.py:batch_norm", dtype="fp16", params="fp32", **SMALL, out=tmp_path
    )
    (root,) = (root for root in run.root_causes if root.title == "The variance overflows")
    assert (root.cause, root.stage, script_status(tmp_path, root)) == ("range_overflow", "statistics", 1)
    assert not any("fixed point" in other.title for other in run.root_causes)


def test_openvino_is_sound_in_fp32_and_judged_as_a_direct_call_is_in_bf16(tmp_path):
    import ml_dtypes

    example = runpy.run_path(EXAMPLES / "openvino_op.py")
    run = bnaudit.sweep(f"{EXAMPLES}/openvino_op.py:batch_norm", **SMALL, out=tmp_path)
    verdicts = {result.dtype: result.verdict for result in run.results if result.cases}
    assert list(verdicts) == example["dtypes"] and verdicts["fp32"] == "sound"
    if "bf16" in verdicts:
        x, mean, var, weight, bias = (
            np.array(v, ml_dtypes.bfloat16) for v in ([[101]], [100], [3], [1], [0])
        )
        y = example["batch_norm"](x, mean, var, weight, bias, False, 0.1, 1e-5)
        assert (verdicts["bf16"] != "sound") == (abs(float(y[0, 0]) - 3**-0.5) > 0.01)
        assert all(script_status(tmp_path, root) == 1 for root in run.root_causes)


def test_the_c_kernel_is_sound_and_its_float_sums_are_named(tmp_path, monkeypatch, bnaudit_command):
    kernel = f"{EXAMPLES}/c/through_ctypes.py:batch_norm"
    bnaudit.assert_accurate(kernel, require_all=True)
    monkeypatch.setenv("CFLAGS", "-DSUM=float")
    run = bnaudit.sweep(
        kernel, dtype="fp32", **SMALL | {"shape": (8, 2, 56, 56)}, jobs=1, out=tmp_path / "run"
    )
    assert run.root_causes[0].cause == "serial_summation"
    assert script_status(tmp_path / "run", run.root_causes[0]) == 1


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_ligers_layer_and_rms_norm_are_sound_in_the_interpreter(op):
    options = SMALL | {"shape": (3, 70), "dtype": "fp32", "layout": "contiguous", "interpret": True}
    (result,) = bnaudit.sweep(f"{EXAMPLES}/liger.py:{op}", **options).results
    assert (result.path, result.verdict) == (f"kernel.{op}.interpreted", "sound")
    assert {"y", "dx", "dweight"} <= set(result.coverage.outputs)


def test_the_cancellation_in_ligers_group_norm_is_named(tmp_path):
    options = SMALL | {"shape": (1, 2, 32), "groups": 1, "dtype": "fp32", "layout": "contiguous"}
    run = bnaudit.sweep(f"{EXAMPLES}/liger.py:group_norm", **options, interpret=True, out=tmp_path)
    if run.results[0].verdict == "sound":
        pytest.skip("this Liger does not have the fault")
    (root,) = (root for root in run.root_causes if root.cause == "one_pass_variance")
    assert script_status(tmp_path, root) == 1


def test_ligers_fused_add_and_rms_norm_matches_its_reference_in_the_interpreter():
    options = {"preset": "quick", "shape": (2, 70), "layout": "contiguous", "interpret": True}
    run = bnaudit.sweep(f"{EXAMPLES}/fused/liger_kernels.py:add_rms_norm", **options)
    assert run.outcome == "pass"
    assert run.results[0].coverage.outputs == (
        "output[0]",
        "output[1]",
        "x.grad",
        "residual.grad",
        "weight.grad",
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_block_matches_the_eager_one():
    example = runpy.run_path(f"{EXAMPLES}/fused/compiled_block.py")
    bnaudit.assert_matches(example["compiled"], example["block"], example["example"]())


def test_the_gated_norm_of_transformers_has_a_rounding_that_a_fused_one_lacks():
    example = runpy.run_path(f"{EXAMPLES}/fused/gated_norm.py")
    fused, theirs = (
        bnaudit.sweep(example[name], preset="quick", shape=(2, 3, 256)) for name in ("fused", "zamba")
    )
    assert (fused.outcome, [root.cause for root in theirs.root_causes]) == ("pass", ["output_rounding"])
