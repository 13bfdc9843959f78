"""That torch.compile's path runs Inductor's code, and never eager code under its name."""

import pytest
import torch
from paths.frameworks.cases import measured, ratios, recipe_for

from bnaudit.cases.recipe import Strides
from bnaudit.floats.arrays import same_bits
from bnaudit.inputs.expansion import expand_values
from bnaudit.paths import resolve
from bnaudit.paths.torch_bridge import run_callable

CPU, CUDA = resolve("torch.compile.cpu"), resolve("torch.compile.cuda")


def eager_kernels(path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert measured(path).outputs
    return {event.name for event in profiler.events() if "batch_norm" in event.name}


@pytest.mark.frameworks
def test_fp32_is_sound_in_every_output():
    measurement = measured(CPU)
    assert ratios(measurement).keys() == {"y", "running_mean", "running_var", "dx", "dweight", "dbias"}
    assert measurement.verdict == "sound"
    assert measurement.implementation.startswith("Inductor C++")


@pytest.mark.frameworks
def test_no_eager_kernel_runs_forward_or_backward():
    measured(CPU)  # tracing calls the operator on fake tensors
    assert not eager_kernels(CPU)
    assert "aten::native_batch_norm_backward" in eager_kernels(resolve("torch.cpu.contiguous"))


@pytest.mark.frameworks
def test_it_goes_on_compiling_past_the_recompile_limit():
    with torch._dynamo.config.patch(cache_size_limit=1, accumulated_cache_size_limit=1):
        assert measured(CPU).verdict == "sound"
        strides = Strides("channels_last", "stepped", parameters="stepped")
        assert measured(CPU, "bf16", "cast", training=False, strides=strides).verdict == "sound"
        assert torch._dynamo.config.cache_size_limit == 1


@pytest.mark.frameworks
def test_a_silent_fall_back_to_eager_is_declined():
    with torch.compiler.set_stance("force_eager"):
        measurement = measured(CPU)
    assert measurement.verdict == "unsupported"
    assert "ran eager code" in measurement.message


@pytest.mark.frameworks
def test_the_script_gives_the_paths_own_bits():
    namespace, recipe = {"__name__": "script"}, recipe_for(CPU)
    exec(CPU.script, namespace)
    scripted = run_callable(namespace["batch_norm"], expand_values(recipe)).arrays
    assert all(same_bits(a, scripted[name]) for name, a in CPU.run(expand_values(recipe)).arrays.items())


@pytest.mark.gpu
def test_on_a_gpu_triton_kernels_run():
    if reason := CUDA.why_unavailable("fp32"):
        pytest.skip(reason)
    measurement = measured(CUDA)
    assert measurement.verdict == "sound", measurement.message
    assert "triton_" in measurement.implementation
