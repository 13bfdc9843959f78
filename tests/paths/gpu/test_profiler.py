"""Learning from the profiler which kernels ran, within a budget."""

import mmap
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from bnaudit.paths import profiler, resolve
from bnaudit.paths.builtin import cudnn
from bnaudit.paths.profiler import BUDGET, BUDGET_VARIABLE, NoProfileError, short_names

BOTH = [("first", "second"), ("third",)]


@pytest.fixture
def ask(host):
    def launch(*names):
        return lambda: host.double.launched.extend(names)

    def kernels(choice, is_workload=True):
        launches = [launch("first", "Memset (Device)", "second", "first"), launch("third")]
        return profiler.this_process().kernels(choice, launches, is_workload=is_workload)

    return kernels


def test_kernel_names_are_shortened():
    names = (
        "void cudnn::bn_fw_tr_1C11_kernel_NCHW<__half, float, int, 512>(cudnnTensorStruct, float)",
        "void cudnn::bn_fw_tr_1C11_kernel_NCHW<float, float, int, 128>(cudnnTensorStruct, float)",
        "void at::native::(anonymous namespace)::unrolled<at::native::Var<float>>(int, at::Array<char*, 2>)",
        "void plain(float const*)",
        "bn_sum_moments",
    )
    assert short_names(names) == ("bn_fw_tr_1C11_kernel_NCHW", "unrolled", "plain", "bn_sum_moments")


def test_every_session_of_the_budget_names_the_kernels_though_ever_more_is_lost(host, ask):
    assert all(ask(choice) == BOTH for choice in range(BUDGET))
    with pytest.raises(NoProfileError, match="has used its sessions"):
        ask("one more")
    assert ask(7) == BOTH  # which is known already
    assert host.recorder.sessions == BUDGET


def test_small_cases_leave_most_sessions_to_the_workloads(host, ask, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "8")
    assert [ask(choice, is_workload=False) for choice in "ab"] == [BOTH] * 2
    with pytest.raises(NoProfileError, match="has used its sessions"):
        ask("c", is_workload=False)
    assert ask("c") == BOTH


def test_a_profiler_that_keeps_failing_is_given_up(host, ask):
    host.recorder.kept = lambda session: slice(0)
    for _ in range(20):
        with pytest.raises(NoProfileError):
            ask("a")
    assert host.recorder.sessions == 4


@pytest.mark.parametrize(
    ("said", "raised"), [("CUPTI is busy", NoProfileError), ("CUDA error: x", RuntimeError)]
)
def test_the_profilers_own_error_is_not_the_kernels(host, ask, monkeypatch, said, raised):
    monkeypatch.setattr(torch.autograd.profiler, "profile", Mock(side_effect=RuntimeError(said)))
    with pytest.raises(raised, match=said):
        ask("a")


def test_it_can_be_turned_off(host, ask, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "0")
    with pytest.raises(NoProfileError, match="is off"):
        ask("a")
    assert (host.recorder.sessions, host.double.launched) == (0, [])


@pytest.mark.parametrize("text", ["off", "-1", "1.5"])
def test_a_bad_budget_is_named_before_anything_runs(monkeypatch, text):
    monkeypatch.setattr(cudnn, "why_no_gpu_for", lambda dtype: None)
    monkeypatch.setenv(BUDGET_VARIABLE, text)
    assert f"{BUDGET_VARIABLE} must be a whole number" in resolve("cudnn.spatial").why_unavailable("fp16")


@pytest.mark.parametrize(
    "kept", [slice(16, None), slice(17, None), slice(21, None), slice(-1), slice(-2), slice(0)], ids=str
)
def test_a_profile_with_a_gap_names_nothing_and_the_next_recovers(host, ask, kept):
    host.recorder.kept = lambda session: slice(kept.start, None) if session else kept
    with pytest.raises(NoProfileError, match="lost some"):
        ask("a")
    assert ask("a") == BOTH


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_the_real_profiler_does_not_take_cpu_operators_for_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    sums = []
    assert profiler._recorded([lambda: sums.append(float(torch.ones(3).sum()))], 1) == []
    assert sums == [3.0]


@pytest.mark.cuda_build
def test_torch_has_the_marker_kernel():
    with (Path(torch.__file__).parent / "lib" / "libtorch_cuda.so").open("rb") as file:
        assert mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(profiler.MARKER.encode()) >= 0


@pytest.mark.gpu
def test_every_one_of_many_sessions_sees_its_one_kernel(gpu):
    x = torch.ones(8, device="cuda")
    seen = {short_names(*profiler.this_process().profile([x.neg_])) for _ in range(200)}
    assert seen == {("vectorized_elementwise_kernel",)}
