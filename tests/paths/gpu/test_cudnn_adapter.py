"""The cuDNN adapter (buffers, strides, reserve space, conventions, fallbacks), through the real measure."""

import gc
from dataclasses import replace

import pytest
import torch

from bnaudit.cases.recipe import Recipe, StorageOffsets, Strides
from bnaudit.executor import Call, Job
from bnaudit.executor.measuring import Measurer
from bnaudit.paths import profiler, resolve
from bnaudit.paths.builtin.cudnn import adapter
from bnaudit.paths.torch_bridge import run_callable

NHWC = Strides.uniform("channels_last")
PLAIN = Recipe(shape=(3, 8, 5, 7), running="matching", offset=2, gradient="offset", eps=1e-3, momentum=0.3)
FORWARD = {"y", "save_mean", "save_invstd", "running_mean", "running_var"}
BACKWARD = {"dx", "dweight", "dbias"}
RUNS = {
    "spatial": adapter.run_spatial,
    "persistent": adapter.run_persistent,
    "fused_add_relu": adapter.run_fused,
}


def observe(backend, name, recipe, run=None, stage="grid"):
    run = run or (lambda case: RUNS[name](backend.cudnn, case, backend.device))
    path = replace(resolve(f"cudnn.{name}"), name="under_test", run=run, libraries=dict)
    return next(Measurer({path.name: path}).run(Job((Call(path.name, recipe),), stage=stage)))


def measure(*arguments, **options):
    return observe(*arguments, **options).measurement


def assert_sound(measurement, outputs):
    assert measurement.verdict == "sound", measurement
    assert measurement.outputs.keys() == outputs


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("strides", [Strides(), NHWC], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    "shape", [(6, 5), (3, 4, 5), (3, 8, 5, 7), (2, 3, 2, 3, 4), (5, 1, 3, 2), (4, 3, 1, 1)]
)
def test_spatial_mode_is_sound_in_every_rank_and_layout(backend, dtype, strides, shape):
    recipe = PLAIN.but(dtype=dtype, shape=shape, strides=strides)
    assert_sound(measure(backend, "spatial", recipe), FORWARD | BACKWARD)
    assert_sound(measure(backend, "spatial", recipe.but(training=False)), {"y"})


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("shape", [(3, 8, 5, 7), (2, 4, 2, 3, 4)])
@pytest.mark.parametrize(("name", "more"), [("persistent", set()), ("fused_add_relu", {"dz"})])
def test_persistent_kernels_are_sound_and_named(backend, dtype, shape, name, more):
    measurement = measure(backend, name, PLAIN.but(dtype=dtype, shape=shape, strides=NHWC), stage="timing")
    if backend.device == "cuda" and more and dtype != "fp16" and measurement.is_declined:
        pytest.skip(f"cuDNN documents the fused op for fp16 only: {measurement.reason}")
    assert_sound(measurement, FORWARD | BACKWARD | more)
    assert measurement.implementation.count("semiPersist<") == 2
    assert measurement.seconds > 0
    assert measurement.notes == (
        "cuDNN's overflow flag after the forward pass: clear",
        "cuDNN's overflow flag after the backward pass: clear",
    )


def test_absent_tensors_have_no_outputs(backend):
    measurement = measure(backend, "spatial", PLAIN.but(weights="absent", running="absent"))
    assert_sound(measurement, {"y", "save_mean", "save_invstd", "dx"})


@pytest.mark.parametrize(
    ("name", "recipe", "reason"),
    [
        ("spatial", PLAIN.but(dtype="fp16", params="cast"), "fp32 parameters"),
        ("spatial", PLAIN.but(dtype="fp64", params="cast"), "fp32, fp16 or bf16"),
        ("spatial", PLAIN.but(strides=Strides(running="stepped")), "contiguous"),
        ("spatial", PLAIN.but(strides=Strides(x="stepped")), "packed"),
        ("spatial", PLAIN.but(strides=Strides(dy="channels_last")), "packed"),
        ("fused_add_relu", PLAIN.but(strides=NHWC.but(z="contiguous")), "packed"),
        ("fused_add_relu", PLAIN.but(strides=NHWC, training=False), "eval mode"),
        ("persistent", PLAIN.but(strides=NHWC, storage=StorageOffsets(parameters=1)), "aligned"),
        ("fused_add_relu", PLAIN.but(strides=NHWC, storage=StorageOffsets(z=1)), "aligned"),
        ("persistent", PLAIN.but(training=False), "gave spatial mode's very bits"),
    ],
)
def test_what_cudnn_cannot_do_is_declined(backend, name, recipe, reason):
    measurement = measure(backend, name, recipe)
    assert measurement.verdict == "unsupported"
    assert reason in measurement.message


def test_persistent_mode_that_fell_back_gets_no_verdict(host):
    host.double.persistent_passes = set()  # and the plain kernel has "Persistent" among its parameters' types
    measurement = measure(host, "persistent", PLAIN.but(strides=NHWC))
    assert (measurement.verdict, measurement.outputs) == ("unsupported", {})
    assert "fell back to the plain kernel (bn_fw_tr_1C11_kernel_NCHW)" in measurement.message


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 1, 1), (3, 1, 5, 7)])
def test_a_tensor_in_both_layouts_never_backs_a_contiguous_verdict_on_persistent_mode(backend, shape):
    contiguous = measure(backend, "persistent", PLAIN.but(shape=shape))
    assert (contiguous.verdict, "judged as channels-last" in contiguous.message) == ("unsupported", True)
    assert "may take it as NHWC" in measure(backend, "spatial", PLAIN.but(shape=shape)).notes[0]
    assert "at once" not in measure(backend, "persistent", PLAIN.but(shape=shape, strides=NHWC)).message


def test_only_a_verdict_that_needs_a_name_opens_a_session(host):
    for name, strides in (
        ("spatial", Strides()),
        ("spatial", NHWC),
        ("persistent", Strides()),
        ("fused_add_relu", NHWC),
    ):
        measure(host, name, PLAIN.but(strides=strides))
    assert host.recorder.sessions == 0
    for seed in range(3):  # the double's two modes give the same bits
        assert_sound(measure(host, "persistent", PLAIN.but(strides=NHWC, seed=seed)), FORWARD | BACKWARD)
    assert host.recorder.sessions == 1


def test_a_workload_has_its_kernels_whole_names_and_is_judged_as_called_once(host):
    layer = PLAIN.but(shape=(3, 40, 5, 7), values="trained")
    measurement = measure(host, "spatial", layer, stage="timing")
    assert_sound(measurement, FORWARD | BACKWARD)
    assert measurement.implementation == (
        "void cudnn::bn_fw_tr_1C11_kernel_NCHW<float, 512>(PersistentParams, float*); "
        "void cudnn::bn_bw_1C11_kernel_new<float, 512>(PersistentParams, float*)"
    )
    assert measurement.notes == ()


@pytest.mark.parametrize(
    ("own", "other", "outputs"), [("forward", "backward", FORWARD), ("backward", "forward", BACKWARD)]
)
def test_a_pass_that_fell_back_alone_is_left_out(host, own, other, outputs):
    host.double.persistent_passes = {own}
    measurement = measure(host, "persistent", PLAIN.but(strides=NHWC), stage="timing")
    assert_sound(measurement, outputs)
    assert measurement.seconds is None
    assert "bn_" not in measurement.implementation
    assert f"the {other} pass fell back" in measurement.notes[0]


def test_an_overflow_under_the_plain_kernels_name_is_still_caught(host):
    host.double.nchw_persistent_limit = 1000
    huge = PLAIN.but(scale=12)
    measurement = measure(host, "persistent", huge)
    assert (measurement.verdict, measurement.outputs["y"].fault) == ("wrong", "non_finite")
    assert "cuDNN's overflow flag after the forward pass: raised" in measurement.notes
    assert measure(host, "persistent", PLAIN).verdict == "unsupported"
    assert measure(host, "spatial", huge).verdict == "sound"


def test_a_raised_flag_is_kept_even_where_the_bits_are_spatial_modes(host):
    host.double.overflowed = True
    measurement = measure(host, "persistent", PLAIN)
    assert_sound(measurement, FORWARD)
    assert "cuDNN's overflow flag after the forward pass: raised" in measurement.notes


def test_a_pass_that_differs_only_on_the_first_call_is_no_fault(host):
    host.double.persistent_passes, host.double.overflowed = {"backward"}, True
    assert_sound(measure(host, "persistent", PLAIN.but(strides=NHWC)), FORWARD | BACKWARD)


def test_a_card_that_fills_between_the_two_calls_is_no_fault(host):
    def run(case):
        outputs = adapter.run_spatial(host.cudnn, case, host.device)
        host.double.statuses["cudnnBatchNormalizationForwardTrainingEx"] = 4004
        return outputs

    assert_sound(measure(host, "spatial", PLAIN, run), FORWARD | BACKWARD)


def test_a_blind_profiler_is_no_proof_that_persistent_mode_ran(host, monkeypatch):
    monkeypatch.setenv(profiler.BUDGET_VARIABLE, "0")
    measurement = measure(host, "persistent", PLAIN.but(strides=NHWC))
    assert measurement.verdict == "unsupported"
    assert "very bits, and the profiler is off" in measurement.message
    host.double.one_pass_when_persistent = True
    assert measure(host, "persistent", PLAIN.but(strides=NHWC, offset=4096)).verdict == "wrong"
    workload = measure(host, "spatial", PLAIN, stage="timing")
    assert (workload.verdict, "no names" in workload.notes[0]) == ("sound", True)
    assert host.recorder.sessions == 0


def test_a_flag_that_timing_raised_is_not_left_to_the_next_case(host, monkeypatch):
    monkeypatch.setenv(profiler.BUDGET_VARIABLE, "0")
    host.double.nchw_persistent_limit = 1000
    assert measure(host, "persistent", PLAIN.but(scale=12), stage="timing").verdict == "wrong"
    assert not host.double.overflowed


def test_one_kernel_for_both_modes_is_judged_and_noted(host):
    host.double.always_persistent = True
    assert_sound(measure(host, "persistent", PLAIN.but(strides=NHWC)), FORWARD | BACKWARD)
    notes = measure(host, "spatial", PLAIN.but(strides=NHWC), stage="timing").notes
    assert "though spatial mode was asked for" in notes[0]


def test_a_fused_op_that_silently_ran_unfused_is_not_called_wrong(host):
    odd_channels = measure(host, "fused_add_relu", PLAIN.but(shape=(3, 6, 5, 7), strides=NHWC))
    assert (odd_channels.verdict, host.double.launched) == ("unsupported", [])
    host.double.fuses = False
    measurement = measure(host, "fused_add_relu", PLAIN.but(strides=NHWC))
    assert measurement.verdict == "unsupported"
    assert "fell back to bn_fw_tr" in measurement.message


def test_an_unwritten_output_shows(host):
    assert measure(host, "spatial", PLAIN).verdict == "sound"  # and leaves right answers in freed memory
    host.double.writes_y = False
    assert measure(host, "spatial", PLAIN).outputs["y"].non_finite == PLAIN.elements


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        (3002, "unsupported"),
        (4004, "unsupported"),
        (4000, "crashed"),
        (5003, "crashed"),
    ],
)
def test_a_refusal_is_not_a_crash(host, status, verdict):
    host.double.statuses["cudnnBatchNormalizationBackwardEx"] = status
    measurement = measure(host, "spatial", PLAIN)
    assert measurement.verdict == verdict
    assert "cudnnBatchNormalizationBackwardEx returned CUDNN_STATUS_" in measurement.message
    assert "the failed condition" in measurement.message


@pytest.mark.parametrize(
    ("name", "dtype", "verdict"),
    [
        ("spatial", "bf16", "crashed"),
        ("fused_add_relu", "fp16", "crashed"),
        ("fused_add_relu", "fp32", "unsupported"),
    ],
)
def test_a_bad_parameter_in_a_documented_call_is_our_bug(host, name, dtype, verdict):
    host.double.statuses["cudnnBatchNormalizationBackwardEx"] = 2006
    seen = observe(host, name, PLAIN.but(dtype=dtype, strides=NHWC))
    assert (seen.measurement.verdict, seen.spoils_device) == (verdict, False)
    assert ("a bug in bnaudit" in seen.measurement.reason) == (verdict == "crashed")
    host.double.statuses["cudnnBatchNormalizationBackwardEx"] = 5003
    assert observe(host, name, PLAIN.but(dtype=dtype, strides=NHWC)).spoils_device


def test_nothing_runs_after_a_failed_create(host):
    host.double.statuses["cudnnCreate"] = 1001
    for _ in range(2):
        assert "cudnnCreate returned" in measure(host, "spatial", PLAIN).message
    assert host.double.launched == []


@pytest.mark.parametrize("status", [3000, 4006])
@pytest.mark.parametrize("name", ["persistent", "fused_add_relu"])
def test_an_unreadable_overflow_flag_is_only_noted(host, name, status):
    host.double.statuses["cudnnQueryRuntimeError"] = status
    measurement = measure(host, name, PLAIN.but(strides=NHWC))
    assert measurement.verdict == "sound"
    assert f"unreadable (status {status})" in measurement.notes[0]


def test_descriptors_are_destroyed(host):
    measure(host, "persistent", PLAIN)
    gc.collect()  # a process's first call can leave its frames in a cycle
    assert host.double.descriptors == {}


def test_a_case_too_large_for_the_card_is_unsupported(host, monkeypatch):
    def full(*arguments, **keywords):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, "new_empty_strided", full)
    measurement = measure(host, "spatial", PLAIN)
    assert (measurement.verdict, measurement.message) == (
        "unsupported",
        "the case does not fit in the GPU's memory",
    )


@pytest.mark.parametrize(
    ("name", "more"), [("spatial", set()), ("persistent", set()), ("fused_add_relu", {"dz"})]
)
@pytest.mark.parametrize("weights", ["normal", "absent"])
def test_the_standalone_script_is_the_same_kernel(backend, name, more, weights):
    script, names = resolve(f"cudnn.{name}").script, {}
    assert "bnaudit" not in script
    exec(script, names)
    if backend.device != "cuda":
        names["torchs_cudnn"] = lambda: backend.cudnn

    def run(case):
        return run_callable(names["batch_norm"], case, device=backend.device)

    recipe = PLAIN.but(dtype="fp16", strides=NHWC, weights=weights)
    scripted = measure(backend, name, recipe, run)
    assert_sound(
        scripted, (FORWARD | BACKWARD | more) - ({"dweight", "dbias"} if weights == "absent" else set())
    )
    assert scripted.outputs == measure(backend, name, recipe).outputs
