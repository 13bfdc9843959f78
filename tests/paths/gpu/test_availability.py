"""What the GPU paths say where they cannot run, and the support that they share."""

import json
import subprocess
import sys

import pytest
import torch

from bnaudit import cli
from bnaudit.paths import cuda_device, matching, resolve
from bnaudit.paths.builtin import cudnn, triton_fused

NAMES = {
    *("cudnn.spatial", "cudnn.persistent", "cudnn.fused_add_relu", "triton.fused_add_relu"),
    *("torch.cuda.native", "torch.cuda.default", "torch.cuda.add_relu"),
}


def test_a_bare_sweep_includes_them_and_keeps_them_in_workers():
    paths = [path for path in matching([]) if path.device == "cuda"]
    assert {path.name for path in paths} == NAMES
    assert all(path.isolated and "not yet run on a GPU" in path.summary for path in paths)


def test_declaring_them_loads_neither_torch_nor_triton():
    code = "import sys, bnaudit.paths as p; p.registered(); assert not {'torch', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("hip", "cuda", "remedy"),
    [(None, None, "install a CUDA build"), (None, "13.0", "nvidia-smi"), ("6.2", None, "use an NVIDIA GPU")],
)
def test_each_lack_has_its_remedy(monkeypatch, hip, cuda, remedy):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: hip is not None)
    for path in map(resolve, NAMES):
        info = path.info()
        assert (set(info.unavailable), info.libraries) == (set(path.dtypes), {})
        assert all(
            remedy in reason and "not yet run on a GPU" in reason for reason in info.unavailable.values()
        )


def test_an_older_gpu_lacks_only_bf16(monkeypatch):
    monkeypatch.setattr(cuda_device, "why_no_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    assert cuda_device.why_no_gpu_for("fp16") is None
    assert cuda_device.why_no_gpu_for("bf16").startswith("Tesla T4 has no bf16")


@pytest.mark.parametrize(
    ("error", "reason"), [(OSError, "did not load libcudnn"), (AttributeError, "dropped its legacy")]
)
def test_a_gpu_without_the_right_cudnn_is_unavailable(monkeypatch, error, reason):
    def load():
        raise error

    monkeypatch.setattr(cudnn, "why_no_gpu_for", lambda dtype: None)
    monkeypatch.setattr(cudnn.library, "torchs_cudnn", load)
    assert reason in resolve("cudnn.spatial").why_unavailable("fp16")


@pytest.mark.cuda_build
def test_the_interpreter_never_stands_in_for_the_gpu(monkeypatch):
    from bnaudit.paths.builtin.triton_fused import kernels

    monkeypatch.setattr(triton_fused, "why_no_gpu_for", lambda dtype: None)
    assert resolve("triton.fused_add_relu").why_unavailable("fp16") is None
    monkeypatch.setattr(kernels, "INTERPRETED", True)
    assert "only be simulated" in resolve("triton.fused_add_relu").why_unavailable("fp16")


@pytest.mark.cuda_build
def test_a_sweep_of_only_cudnn_measures_nothing(no_gpu, tmp_path, capsys):
    options = "--dtype", "fp16", "--jobs", "1", "--json", "--out", str(tmp_path / "run")
    assert cli.run(["sweep", "--path", "cudnn.*", *options]) == 3
    printed = capsys.readouterr()
    assert {(r["verdict"], r["cases"]) for r in json.loads(printed.out)["results"]} == {("unavailable", 0)}
    assert "nvidia-smi" in printed.out
