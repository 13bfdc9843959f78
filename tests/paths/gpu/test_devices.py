"""Tensors on a device: what crosses to it and back, how a call is timed, and what is said of the device."""

import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.records import replace

import bnaudit
from bnaudit.cases.case import AuditLimitError
from bnaudit.cases.recipe import ALL_STRIDES, DENSE_LAYOUTS, Recipe, StorageOffsets, Strides
from bnaudit.executor import Call, Job, Supervisor
from bnaudit.executor.in_process import InProcess
from bnaudit.executor.measuring import Measurer, measure_case
from bnaudit.floats.arrays import same_bits
from bnaudit.inputs import expand
from bnaudit.paths import cuda_device, device_time, torch_tensors
from bnaudit.paths.base import KernelPath
from bnaudit.paths.torch_tensors import on_device, to_numpy
from bnaudit.paths.user import path_of

PLAIN = Recipe(shape=(3, 8, 5, 7), running="matching", offset=2)
LAYER = Recipe(
    "fp16", shape=(4, 60, 5, 3), values="trained", gradient="trained", offset=14, running="matching"
)
batch_norm = torch.nn.functional.batch_norm


def on(device, function, **declared):
    return path_of(bnaudit.kernel(function, device=device, **declared))


def timed(path, recipe):
    (seen,) = Measurer({path.name: path}).run(Job((Call(path.name, recipe),), stage="timing", twice=False))
    return seen.measurement


@pytest.fixture
def moved_bytes(monkeypatch):
    counts, moved = {"sent": 0, "fetched": 0}, torch_tensors.moved

    def counting(tensor, device):
        counts["fetched" if device == "cpu" else "sent"] += tensor.nbytes
        return moved(tensor, device)

    monkeypatch.setattr(torch_tensors, "moved", counting)
    return counts


@pytest.mark.parametrize("layout", ALL_STRIDES)
def test_a_transfer_keeps_strides_and_values(device, layout):
    case = expand(PLAIN.but(dtype="bf16", shape=(3, 8, 1, 7), strides=Strides(layout, running="stepped")))
    with on_device(case, device) as placed:
        for name, array in case.tensors().items():
            tensor = placed.tensors[name]
            assert tensor.data_ptr() != array.ctypes.data
            assert tensor.stride() == tuple(step // array.itemsize for step in array.strides)
            assert same_bits(to_numpy(tensor), array)


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
@pytest.mark.parametrize("shape", [(6, 40), (4, 60, 5, 3), (1, 18, 1, 3), (2, 35, 2, 3, 2)])
def test_a_layer_that_is_widened_on_the_device_is_the_hosts_layer(device, layout, shape):
    recipe, given = LAYER.but(shape=shape, strides=Strides.uniform(layout)), []

    def fused(x, *arguments, z):
        given.append([(t.stride(), to_numpy(t).tobytes()) for t in (x, *arguments[:4], z)])
        return torch.relu(batch_norm(x, *arguments) + z)

    path = on(device, fused, fused_add_relu=True)
    widened, whole = (measure_case(recipe, [p])[0] for p in (path, replace(path, accelerated=False)))
    assert given[0] == given[-1]
    assert (widened.digest, widened.outputs) == (whole.digest, whole.outputs)


def test_only_distinct_channels_cross_even_to_be_timed(device, moved_bytes):
    measurement = timed(on(device, batch_norm), LAYER)
    tensor, vector = 17 * LAYER.n * 2, 17 * 4
    assert moved_bytes == {"sent": 2 * tensor + 4 * vector, "fetched": 2 * tensor + 4 * vector}
    assert (measurement.verdict, measurement.outputs["y"].elements) == ("sound", LAYER.elements)
    assert measurement.seconds > 0


def test_inputs_do_not_come_back(device, moved_bytes):
    timed(on(device, batch_norm, forward_only=True), PLAIN)
    assert moved_bytes["fetched"] == PLAIN.elements * 4 + 2 * PLAIN.channels * 4


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
def test_an_error_in_a_later_copy_of_a_channel_is_seen(device, layout):
    def spoilt(*arguments):
        y = batch_norm(*arguments)
        y.data[3, 59, 4, 2] = 1000
        return y

    error = timed(on(device, spoilt), LAYER.but(strides=Strides.uniform(layout))).outputs["y"]
    assert (error.verdict, error.index, error.got) == ("wrong", (3, 59, 4, 2), 1000)


@pytest.mark.parametrize(
    ("change", "fault"),
    [(lambda y: y[:, :17], "shape"), (torch.Tensor.float, "dtype"), (torch.Tensor.bool, "dtype")],
)
def test_an_output_of_the_wrong_kind_is_not_taken_for_one_copy(device, change, fault):
    path = on(device, lambda *arguments: change(batch_norm(*arguments)), forward_only=True)
    assert timed(path, LAYER).outputs["y"].fault == fault


@pytest.mark.parametrize(
    ("recipe", "index"),
    [(PLAIN.but(strides=Strides("cropped")), (0, 0, 0, 0)), (LAYER, (0, 50, 0, 0)), (LAYER, (...,))],
)
def test_an_input_changed_on_the_device_is_seen(device, recipe, index):
    def scribbling(x, *arguments):
        x.data[index] += 8
        return batch_norm(x, *arguments)

    (measurement,) = measure_case(recipe, [on(device, scribbling)])
    assert (measurement.fault, measurement.message) == ("changed_input", "the call changed x")


@pytest.mark.parametrize("overruns", [False, True])
def test_the_gaps_of_strided_running_statistics_are_watched(device, overruns):
    def kernel(x, mean, var, *arguments):
        dense = mean.clone(), var.clone()
        y = batch_norm(x, *dense, *arguments)
        mean.copy_(dense[0]), var.copy_(dense[1])
        if overruns:
            mean.as_strided((2,), (1,))[1] = 0
        return y

    (measurement,) = measure_case(PLAIN.but(strides=Strides(running="stepped")), [on(device, kernel)])
    assert measurement.message == ("the call wrote to the memory next to running_mean" if overruns else "")


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("CUDA error: out of memory", AuditLimitError),
        ("Triton Error [CUDA]: out of memory", AuditLimitError),
        ("CUDA error: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_only_a_full_card_is_a_reason_to_decline(message, raised):
    with pytest.raises(RuntimeError) as caught, on_device(expand(PLAIN), "cpu:0"):
        raise RuntimeError(message)
    assert caught.type is raised


@pytest.mark.parametrize("error", [NotImplementedError, torch.OutOfMemoryError])
def test_a_call_that_cannot_be_timed_keeps_its_verdict(device, error):
    kernel = Mock(side_effect=[torch.zeros(PLAIN.shape, device=device), error], __name__="once")
    measurement = timed(on(device, kernel, forward_only=True), PLAIN)
    assert (measurement.verdict, measurement.seconds) == ("wrong", None)


@pytest.mark.parametrize("shape", [(1, 4), (4, 4)])
def test_after_a_fault_the_device_is_left_alone(monkeypatch, shape):
    fault = Mock(side_effect=RuntimeError("CUDA error: an illegal memory access was encountered"))
    monkeypatch.setattr(torch.cuda, "empty_cache", fault)
    monkeypatch.setattr("bnaudit.executor.measuring._KEPT_ON_DEVICE", 0)
    (seen,) = Measurer({"a": KernelPath("a", fault, device="cuda")}).run(
        Job((Call("a", Recipe(shape=shape)),))
    )
    assert (seen.measurement.verdict, seen.spoils_device) == ("crashed", True)


def test_faults_on_misaligned_views_end_only_those_cases():
    class Faulting(InProcess):
        def observe(self, job):
            seen = super().observe(replace(job, calls=job.calls[:1]))[0]
            is_fatal = bool(seen.measurement.recipe.storage.nonzero())
            return [replace(seen, measurement=replace(seen.measurement, fatal=is_fatal))]

    path = on("cpu:0", batch_norm, name="a")
    executor = Supervisor([Faulting([path])], 1)
    executor.describe(["fp32"])
    recipes = [*(PLAIN.but(storage=StorageOffsets(x=k)) for k in range(1, 6)), PLAIN]
    measured = executor.measure(Job(tuple(Call(path.name, recipe) for recipe in recipes)))
    assert [m.recipe for m in measured] == [*recipes[:3], PLAIN]
    assert executor.remarks[0].endswith("its other cases at a storage offset were not run.")


def test_cuda_events_enclose_the_call_and_the_gpu_is_kept_busy_meanwhile(monkeypatch):
    order, milliseconds = [], iter([3.0, 0.5, 2.0, 4.0, 1.0])

    def event(enable_timing):
        return SimpleNamespace(
            record=partial(order.append, "event"),
            synchronize=partial(order.append, "wait"),
            elapsed_time=lambda end: next(milliseconds),
        )

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: order.append("busy"))
    monkeypatch.setattr(torch, "zeros", lambda *arguments, **options: order.append("flush"))
    assert device_time.device_seconds(partial(order.append, "call"), "cuda:1") == 0.0005
    assert order == ["flush", "busy", "event", "call", "event", "wait"] * 5


@pytest.mark.gpu
def test_the_time_leaves_out_python(gpu):
    x = torch.ones(8, device="cuda")
    assert 0 < device_time.device_seconds(lambda: (x.neg_(), sum(range(50_000)), x.neg_()), "cuda") < 1e-4


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_another_device_is_waited_for_on_both_sides_of_the_call(monkeypatch, kind):
    order = []
    module = getattr(torch, kind)
    signature = {"mps": lambda: order.append("wait"), "xpu": lambda device: order.append("wait")}
    monkeypatch.setattr(module, "synchronize", signature[kind])
    device_time.device_seconds(partial(order.append, "call"), kind)
    assert order == ["wait", "call", "wait"] * 5


def test_miopens_version_is_not_given_as_cudnns(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2.41133")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 3_002_001)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct MI300X")
    assert on("cuda", batch_norm).libraries() == {
        "gpu": "AMD Instinct MI300X",
        "hip": "6.2.41133",
        "miopen": "3.2.1",
    }


def test_other_devices_are_named_and_have_no_cuda_versions(monkeypatch):
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda device: "Intel Arc")
    said = [cuda_device.device_versions(device) for device in ("xpu:0", "mps", "cpu")]
    assert said == [{"gpu": "Intel Arc"}, {"gpu": "mps"}, {}]


def test_the_manuals_lines_for_another_device_run(monkeypatch, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text()
    lines = re.search(r"## Other devices.*?```python\n(.*?)```", page, re.DOTALL)[1]
    brief = {"shape": (2, 4, 3, 3), "range": "narrow", "params": "fp32", "layout": "contiguous", "out": None}
    sweep, names = bnaudit.sweep, {}
    monkeypatch.setattr(bnaudit, "sweep", lambda *kernel, **options: sweep(*kernel, **options | brief))
    exec(lines.replace('"mps"', '"cpu:0"'), names)
    assert [(result.path, result.verdict) for result in names["run"].results] == [("kernel.pytorch", "sound")]
