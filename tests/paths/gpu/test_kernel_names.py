"""Learning from the profiler which kernels ran."""

import mmap
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bnaudit.case import Outputs
from bnaudit.inputs import expand
from bnaudit.paths import cuda_device
from bnaudit.recipe import Recipe, Strides


def test_kernel_names_are_shortened():
    names = (
        "void cudnn::bn_fw_tr_1C11_kernel_NCHW<__half, float, int, 512>(cudnnTensorStruct, float)",
        "void cudnn::bn_fw_tr_1C11_kernel_NCHW<float, float, int, 128>(cudnnTensorStruct, float)",
        "void at::native::(anonymous namespace)::unrolled<at::native::Var<float>>(int, at::Array<char*, 2>)",
        "void plain(float const*)",
        "bn_sum_moments",
    )
    assert cuda_device.describe_kernels(names) == "bn_fw_tr_1C11_kernel_NCHW, unrolled, plain, bn_sum_moments"


def test_each_choice_of_kernels_is_profiled_once_and_not_timed_then(host):
    def run(case):
        host.double.launched.append(f"void for_stride_{case.x.strides[1]}<float>()")
        return Outputs({}, "aten::op", seconds=1.0)

    def observed(**changes):
        outputs = cuda_device.run_on_gpu("a.path", expand(Recipe(**changes)), run)
        return outputs.implementation, outputs.seconds

    assert observed() == ("aten::op: for_stride_64", None)
    assert observed(seed=1, scale=3) == ("aten::op: for_stride_64", 1.0)
    assert observed(strides=Strides.uniform("channels_last")) == ("aten::op: for_stride_4", None)
    assert observed(training=False)[1] is None


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_the_real_profiler_does_not_take_cpu_operators_for_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    monkeypatch.setattr(cuda_device, "_MARKER", "")  # every name is a marker, so any event would count as one
    monkeypatch.setattr(cuda_device, "_leading_markers", 0)
    assert cuda_device.profile_kernels(lambda: float(torch.ones(3).sum())) == (3.0, ())
    assert cuda_device._leading_markers == 2 + cuda_device._SPARE_MARKERS


@pytest.fixture
def profile_keeping(monkeypatch):
    """What is seen of two kernels by a profiler that keeps only a slice of each session's records."""
    launched = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: launched.append("at::cuda::spin_kernel(long)"))
    monkeypatch.setattr(cuda_device, "_leading_markers", cuda_device._SPARE_MARKERS)
    monkeypatch.setattr(cuda_device, "_PROFILE_MARGIN", 0)

    def event(start, name):
        kind = {"device_type": torch.autograd.DeviceType.CUDA, "is_user_annotation": False}
        return SimpleNamespace(name=name, time_range=SimpleNamespace(start=start), **kind)

    def profile(kept):
        @contextmanager
        def session(**options):
            launched.clear()
            yield (profiler := SimpleNamespace())
            profiler.function_events = list(starmap(event, enumerate(launched[kept])))

        monkeypatch.setattr(torch.autograd.profiler, "profile", session)
        return cuda_device.profile_kernels(lambda: launched.extend(["first", "Memset (Device)", "second"]))[1]

    return profile


def test_a_profiler_that_loses_ever_more_leading_kernels_still_names_ours(profile_keeping):
    assert {profile_keeping(slice(lost, None)) for lost in range(100)} == {("first", "second")}


@pytest.mark.parametrize("kept", [slice(cuda_device._SPARE_MARKERS + 1, None), slice(-2), slice(0)], ids=str)
def test_a_profile_with_a_gap_names_nothing_and_the_next_recovers(profile_keeping, kept):
    assert profile_keeping(kept) == ()
    assert profile_keeping(slice(kept.start, None)) == ("first", "second")


@pytest.mark.cuda_build
def test_torch_has_the_marker_kernel():
    with (Path(torch.__file__).parent / "lib" / "libtorch_cuda.so").open("rb") as file:
        assert mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(cuda_device._MARKER.encode()) >= 0


@pytest.mark.gpu
def test_every_one_of_many_sessions_sees_its_one_kernel(gpu):
    x = torch.ones(8, device="cuda")
    seen = {cuda_device.describe_kernels(cuda_device.profile_kernels(x.neg_)[1]) for _ in range(200)}
    assert seen == {"vectorized_elementwise_kernel"}
