"""PyTorch's CUDA paths, and what only a GPU can show of the support that all GPU paths share."""

import re
from functools import partial

import pytest
import torch
from support.records import replace

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.executor.measuring import measure_case
from bnaudit.paths import cuda_device, resolve
from bnaudit.paths.builtin.torch_cpu import run_dispatched
from bnaudit.paths.builtin.torch_cuda import run_native
from bnaudit.paths.torch_bridge import run_callable

PLAIN = Recipe(shape=(3, 8, 5, 7), running="matching", offset=2, eps=1e-3, momentum=0.3)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("name", "run"), [("native", run_native), ("default", run_dispatched), ("add_relu", run_dispatched)]
)
def test_a_path_and_its_script_are_sound_on_plain_fp32(device, training, name, run):
    path, names = resolve(f"torch.cuda.{name}"), {"torch": torch}
    if device != "cuda":
        path = replace(path, name="on_cpu", run=partial(run, device=device), libraries=dict)
    exec(path.script, names)
    script = replace(path, name="script", run=partial(run_callable, names["batch_norm"], device=device))
    direct, scripted = measure_case(PLAIN.but(training=training), [path, script])
    assert direct.verdict == "sound", direct
    assert scripted.outputs == direct.outputs


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("name", "dtype", "params", "ran"),
    [
        ("torch.cuda.native", "fp32", "fp32", "aten::native_batch_norm"),
        ("torch.cuda.default", "fp16", "fp32", "aten::cudnn_batch_norm"),
        ("torch.cuda.default", "fp16", "cast", "aten::native_batch_norm"),
        ("torch.cuda.add_relu", "bf16", "cast", "aten::native_batch_norm, add, relu"),
    ],
)
def test_each_result_says_what_ran(gpu, layout, name, dtype, params, ran):
    (measurement,) = measure_case(
        PLAIN.but(dtype=dtype, params=params, strides=Strides.uniform(layout)), [resolve(name)]
    )
    assert measurement.verdict in ("sound", "lossy"), measurement
    assert measurement.implementation == ran


@pytest.mark.gpu
def test_the_versions_are_known(gpu):
    versions = cuda_device.device_versions()
    assert versions.pop("gpu") == torch.cuda.get_device_name()
    assert versions.keys() == {"compute_capability", "driver", "cuda", "cudnn"}
    assert all(re.fullmatch(r"\d+(\.\d+)+", version) for version in versions.values()), versions


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch.cuda.native", "cudnn.spatial", "triton.fused_add_relu"])
def test_a_case_too_large_for_the_card_is_unsupported(gpu, name):
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (32 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties("cuda").total_memory)
    try:
        (measurement,) = measure_case(PLAIN.but(shape=(32, 64, 56, 56)), [resolve(name)])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (measurement.verdict, measurement.message) == (
        "unsupported",
        "the case does not fit in the GPU's memory",
    )
    assert measure_case(PLAIN, [resolve(name)])[0].verdict == "sound"
