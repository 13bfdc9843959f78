"""A user's Triton kernel without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bnaudit

EXAMPLE = f"{Path(__file__).parents[2]}/examples/triton_kernel.py:batch_norm"
KERNELS = """
import torch, triton, triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def copy(x, y, exotic: tl.constexpr):
    value = tl.load(x)
    tl.store(y, libdevice.cyl_bessel_i0(value) if exotic else value)

def launching(programs, exotic=False):
    def kernel(x, *others):
        copy[(programs,)](x, torch.empty(1), exotic)
        return torch.nn.functional.batch_norm(x, *others)
    return kernel

plain, wide, exotic = launching(1), launching(257), launching(1, True)
"""
SMALL = "--preset", "quick", "--shape", "3,4,5,7", "--params", "fp32", "--jobs", 1, "--out", "run"


def test_it_is_for_a_kernel_that_a_new_process_can_import(bnaudit_command):
    with pytest.raises(ValueError, match="top level of a file"):
        bnaudit.assert_accurate(lambda *arguments: None, interpret=True)
    assert "name it with --kernel" in bnaudit_command("sweep", "--interpret").err


@pytest.mark.cuda_build
def test_the_example_is_labelled_diagnosed_and_never_run_in_bf16(bnaudit_command):
    done = bnaudit_command(
        "sweep", "--kernel", EXAMPLE, "--interpret", "--dtype", "fp32,bf16", *SMALL, "--json"
    )
    fp32, bf16 = done.json["results"]
    assert (fp32["path"], fp32["verdict"], bf16["verdict"]) == (
        "kernel.batch_norm.interpreted",
        "wrong",
        "unavailable",
    )
    assert "interpreted, on at most 32,768 elements" in fp32["coverage"]["text"]
    assert [root["cause"] for root in done.json["root_causes"]] == ["one_pass_variance"]
    assert not any(m.seconds for m in bnaudit.load("run").measurements)
    script = subprocess.run(
        [sys.executable, f"run/{done.json['root_causes'][0]['repro']}"], capture_output=True
    )
    assert (script.returncode, script.stderr) == (1, b"")
    again = bnaudit_command("replay", "run", "R1")
    assert again.status == 1 and "kernel.batch_norm.interpreted on" in again.out


@pytest.mark.cuda_build
def test_what_the_interpreter_lacks_or_cannot_afford_is_declined(bnaudit_command):
    Path("mine.py").write_text(KERNELS)
    kernels = (part for name in ("plain", "wide", "exotic") for part in ("--kernel", f"mine.py:{name}"))
    done = bnaudit_command(
        "sweep", *kernels, "--interpret", "--dtype", "fp32", "--range", "narrow", *SMALL, "--json"
    )
    plain, wide, exotic = done.json["results"]
    assert plain["verdict"] == "sound"
    assert "over 256 programs" in wide["reason"] and "no libdevice.cyl_bessel_i0" in exotic["reason"]


LOGIC = """
import torch, triton, triton.language as tl

@triton.jit
def rms(x, y, M, N, eps):
    r, c = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
    mask = {mask}
    v = tl.load(x + r * N + c, mask=mask, other=0.0)
    tl.store(y + r * N + c, v / tl.sqrt(tl.sum(v * v, 1)[:, None] / N + eps), mask=mask)

def kernel(x, normalized_shape, weight, eps):
    y = torch.empty_like(x)
    rms[(triton.cdiv(len(x), 4),)](x, y, *x.shape, eps)
    return y if weight is None else y * weight
"""


@pytest.mark.cuda_build
@pytest.mark.filterwarnings("ignore:.*passes on")
@pytest.mark.parametrize("mask", ["c < N and r < M", "not (c >= N or r >= M)"])
def test_logical_operators_work_on_each_element_as_when_compiled(tmp_path, mask):
    declared = 'import bnaudit\nkernel = bnaudit.kernel(kernel, forward_only=True, layouts="contiguous")'
    (tmp_path / "mine.py").write_text(LOGIC.format(mask=mask) + declared)
    options = {"op": "rms_norm", "shape": (5, 3), "range": "typical", "interpret": True}
    bnaudit.assert_accurate(f"{tmp_path}/mine.py:kernel", "fp32", **options)


@pytest.mark.cuda_build
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_the_option_a_triton_kernel_is_pointed_to_it(bnaudit_command):
    Path("mine.py").write_text(KERNELS)
    done = bnaudit_command(
        "sweep", "--kernel", "mine.py:plain", "--kernel", EXAMPLE, "--dtype", "fp32", *SMALL, "--json"
    )
    assert "--interpret" in done.json["root_causes"][0]["remedy"]
    assert "--interpret" in done.json["results"][1]["reason"]
