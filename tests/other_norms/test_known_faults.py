"""Faults of real kernels. A direct call says whether this version has one, and a sweep must then name it."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import bnaudit


def dbias_stalls():
    x, bias = torch.tensor([-1.0, 1.0]).repeat(4096, 1).bfloat16(), torch.zeros(2, requires_grad=True)
    functional.layer_norm(x, (2,), torch.ones(2), bias).sum().backward()
    return bias.grad[0] != 4096


def channels_last_cancels():
    x = torch.tensor([4096.0, 4097.0]).repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last)
    return functional.group_norm(x, 2).abs().max() > 1.1


def fp16_dx(values, eps):
    x = torch.tensor([values], dtype=torch.float16, requires_grad=True)
    y = functional.layer_norm(x, (2,), x.new_ones(2), x.new_zeros(2), eps)
    return torch.autograd.grad(y, x, x.new_tensor([[1, 0]]))[0]


def in_flax():
    from flax import linen

    x = np.array([[4096, 4097]], np.float32)
    return abs(linen.LayerNorm(use_bias=False, use_scale=False).apply({}, x)).max() > 1.1


def in_onnx_runtime():
    from onnx import parser
    from onnxruntime import InferenceSession

    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 15]> g (float[1,1,256,256] x) => (float[1,1,256,256] y)'
        "<float[1] w = {1}, float[1] b = {0}> { y = InstanceNormalization(x, w, b) }"
    )
    x = np.full((1, 1, 256, 256), 100.1, np.float32)
    return abs(InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]).max() > 0.1


def fault(is_there, op, path, dtype, params, shape, cause, mark=pytest.mark.slow):
    options = {"op": op, "path": path, "dtype": dtype, "params": params, "shape": shape}
    return pytest.param(is_there, options, cause, marks=mark, id=f"{path}-{op}-{cause}")


DENSE, LAST, OTHERS = "torch.cpu.contiguous", "torch.cpu.channels_last", pytest.mark.frameworks
KNOWN = [
    fault(dbias_stalls, "layer_norm", DENSE, "bf16", "fp32", (4096, 8), "low_precision_accumulation"),
    fault(channels_last_cancels, "group_norm", LAST, "fp32", "fp32", (2, 6, 5, 7), "one_pass_variance"),
    fault(lambda: fp16_dx([1024, 1025], 1e-5).abs().max() > 0.5,
          "layer_norm", DENSE, "fp16", "cast", (4, 24), "degraded_saved_value"),
    fault(in_flax, "layer_norm", "flax.fast_variance", "fp32", "fp32", (4, 24), "one_pass_variance", OTHERS),
    fault(in_onnx_runtime, "instance_norm",
          "onnxruntime.optimized", "fp32", "fp32", (1, 2, 256, 256), "serial_summation", OTHERS),
]  # fmt: skip


@pytest.mark.parametrize(("is_there", "options", "cause"), KNOWN)
def test_a_sweep_names_what_a_direct_call_shows(is_there, options, cause, tmp_path):
    if not is_there():
        pytest.skip("this version does not have the fault")
    run = bnaudit.sweep(**options, preset="quick", workload="none", out=tmp_path)
    (root,) = (root for root in run.root_causes if root.cause == cause)
    # In 16 bits, PyTorch's layer norm also has the accumulation that `dbias_stalls` shows.
    assert {each.cause for each in run.root_causes} <= {
        # With no parameters, it saves the statistics in the data's format.
        *(["degraded_saved_value"] if is_there is dbias_stalls else []),
        cause,
        "unknown",
        "crash",
        "low_precision_accumulation",
    }
    done = subprocess.run([sys.executable, tmp_path / root.repro], capture_output=True, text=True)
    assert done.returncode == 1 and "expected" in done.stdout, done.stderr


@pytest.mark.slow
def test_torchs_rms_norm_is_sound():
    bnaudit.assert_accurate("torch.cpu.contiguous", "bf16", op="rms_norm", params="cast")


@pytest.mark.frameworks
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "group_norm", "instance_norm"])
@pytest.mark.filterwarnings("ignore:.*passes (on|in)")
def test_each_framework_computes_the_op(op):
    paths = ["onnxruntime.unoptimized", "flax.two_pass"]
    if op == "layer_norm":
        paths.append("torch.compile.cpu")
    options = {"dtype": "fp32", "range": "narrow", "layout": "contiguous,channels_last", "preset": "quick"}
    run = bnaudit.sweep(op=op, path=paths, **options, shape=(3, 4, 6), jobs=1)
    assert {result.path: result.verdict for result in run.results} == dict.fromkeys(paths, "sound")
