import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from paths.gpu.host_cudnn import HostCudnn
from paths.gpu.host_profiler import LossyProfiler

from bnaudit.paths import cuda_device, profiler
from bnaudit.paths.builtin.cudnn.library import Cudnn, torchs_cudnn


@pytest.fixture
def gpu():
    if reason := cuda_device.why_no_gpu():
        pytest.skip(reason)


@pytest.fixture
def no_gpu():
    if not cuda_device.why_no_gpu():
        pytest.skip("there is a GPU")


@pytest.fixture(params=["cpu:0", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """torch copies a tensor to "cpu:0" as it does to a GPU."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def host(monkeypatch):
    """The stand-ins for cuDNN and for the profiler."""
    double, fresh = HostCudnn(), profiler.Profiler()
    recorder = LossyProfiler(double.launched)
    recorder.install(monkeypatch.setattr)
    monkeypatch.setattr(profiler, "this_process", lambda: fresh)
    monkeypatch.delenv(profiler.BUDGET_VARIABLE, raising=False)
    # torch copies a tensor to "cpu:0", so the transfers that a GPU needs run too.
    yield SimpleNamespace(double=double, recorder=recorder, cudnn=Cudnn(double), device="cpu:0")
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
