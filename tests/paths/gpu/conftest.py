import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from paths.gpu.host_cudnn import HostCudnn

from bnaudit.paths import cuda_device
from bnaudit.paths.builtin.cudnn.library import Cudnn, torchs_cudnn


@pytest.fixture
def gpu():
    if reason := cuda_device.why_no_gpu():
        pytest.skip(reason)


@pytest.fixture
def no_gpu():
    if not cuda_device.why_no_gpu():
        pytest.skip("there is a GPU")


@pytest.fixture
def host(monkeypatch):
    """The stand-in for cuDNN, which also stands in for the profiler."""
    double = HostCudnn()

    def profile_kernels(call):
        double.launched.clear()
        return call(), tuple(double.launched)

    monkeypatch.setattr(cuda_device, "profile_kernels", profile_kernels)
    monkeypatch.setattr(cuda_device, "_kernels_seen", {})
    # torch copies a tensor to "cpu:0", so the transfers that a GPU needs run too.
    yield SimpleNamespace(double=double, cudnn=Cudnn(double), device="cpu:0")
    assert not double.errors, double.errors[0]


@pytest.fixture(params=["host", pytest.param("real", marks=pytest.mark.gpu)])
def backend(request):
    """The same tests run on the stand-in everywhere, and on cuDNN where there is a GPU."""
    if request.param == "host":
        return request.getfixturevalue("host")
    request.getfixturevalue("gpu")
    return SimpleNamespace(cudnn=torchs_cudnn(), device="cuda")


@pytest.fixture
def benchmark_script():
    def load(name):
        return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / f"{name}.py")))

    return load
