"""The fused op on a GPU. Without one, test_triton_interpreted.py runs this file in Triton's interpreter."""

import os
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.executor.measuring import measure_case
from bnaudit.paths import resolve
from bnaudit.paths.torch_bridge import run_callable
from bnaudit.paths.user import load_kernel

pytestmark = pytest.mark.gpu

INTERPRETED = "TRITON_INTERPRET" in os.environ
NHWC = Strides.uniform("channels_last")


@pytest.fixture
def path(request):
    if INTERPRETED:
        return load_kernel(f"{Path(__file__).parents[3]}/benchmarks/gpu_interpreter.py:triton_interpreter")
    request.getfixturevalue("gpu")
    return resolve("triton.fused_add_relu")


@pytest.fixture
def op(path):
    from bnaudit.paths.builtin.triton_fused.function import batch_norm_add_relu

    return batch_norm_add_relu


def assert_sound(path, recipe):
    (measurement,) = measure_case(recipe, [path])
    assert measurement.verdict == "sound", measurement
    assert measurement.repeatable
    assert {"y", "dx", "dz"} <= measurement.outputs.keys()


@pytest.mark.parametrize(
    "recipe",
    [
        # Both tiles, in both layouts, with a ragged last block, tile and part
        Recipe("fp32", shape=(3, 65, 7, 7), offset=1000, strides=NHWC),
        Recipe("bf16", shape=(3, 72, 7, 7), offset=8, gradient="offset", strides=NHWC),
        Recipe("fp16", shape=(3, 65, 7, 7), values="outlier_first"),
        Recipe("fp16", shape=(3, 5, 29, 29), values="sorted", gradient="correlated", strides=NHWC),
        Recipe("bf16", "cast", shape=(9, 5, 16, 16), values="outlier_last", spread=12),
        # Other ranks, strides and absent tensors
        Recipe(shape=(2, 1), weights="absent", running="absent"),
        Recipe(shape=(2, 3, 2, 3, 4), strides=Strides("channels_last", "reversed", "expanded")),
        Recipe(
            shape=(3, 4, 5),
            running="matching",
            strides=Strides("cropped", "pooled", "stepped", "expanded", "stepped"),
        ),
        Recipe(shape=(1, 3, 4, 1), strides=Strides("ambiguous", "unsqueezed", "channels_last")),
        Recipe("fp16", "cast", training=False, running="matching", offset=100, strides=NHWC),
        # The ends of the wide range
        Recipe(scale=-32, eps=1e-12, gradient_scale=-24),
        Recipe("bf16", scale=32, weights="large", gradient_scale=16),
        Recipe("fp16", scale=13, gradient_scale=13),
        Recipe("fp16", scale=-24, weights="tiny", gradient_scale=-20),
        Recipe(values="constant", offset=1 << 20, gradient="constant", momentum=1.0, running="matching"),
    ],
    ids=Recipe.describe,
)
def test_it_is_sound(path, recipe):
    assert_sound(path, recipe)


def test_a_long_reduction_is_sound(path):
    """At this n and offset, one serial fp32 sum is thousands of times over the limit."""
    assert_sound(path, Recipe(shape=(11, 3, 97, 101), offset=100, gradient="offset", strides=NHWC))


def test_the_longest_parts_merged_in_several_rounds_are_sound(path, monkeypatch):
    """Only tensors of millions of elements get there with the real tiles, so these are smaller."""
    from bnaudit.paths.builtin.triton_fused import tiling

    for name, size in {"_TILE": 8, "_PROGRAMS": 1}.items():
        monkeypatch.setattr(tiling, name, size)
    arguments = property(
        lambda self: {"channels": self.channels, "parts": self.parts, "BLOCK_C": 2, "BLOCK_P": 2}
    )
    monkeypatch.setattr(tiling.Tiling, "merge_arguments", arguments)
    recipe = Recipe(shape=(3, 3, 7, 7), values="sorted", offset=50, gradient="offset")
    chosen = tiling.Tiling.of(recipe.shape, False)
    assert (chosen.steps, chosen.parts) == (16, 5)
    assert_sound(path, recipe)


def random(path, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(path.device, dtype)


def test_it_trains_as_the_three_operators_do(path, op):
    def unfused(*arguments, z):
        return torch.relu(torch.nn.functional.batch_norm(*arguments) + z)

    def trained(function):
        layer, x = torch.nn.BatchNorm2d(3, device=path.device), random(path, 4, 3, 5, 5).requires_grad_()
        for _ in range(2):
            vectors = layer.running_mean, layer.running_var, layer.weight, layer.bias
            function(x, *vectors, True, z=x).sum().backward()  # dy arrives with stride 0
            for leaf in (x, *layer.parameters()):
                leaf.data, leaf.grad = leaf.data - 0.01 * leaf.grad, None
        return x, layer.state_dict()

    torch.testing.assert_close(trained(op), trained(unfused), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_is_passed_on_and_stays_in_its_channel(path, op, dtype):
    x, running_var = random(path, 4, 2, 3, dtype=dtype), torch.ones(2, device=path.device)
    x[1, 0, 2] = torch.nan
    y = op(x, torch.zeros_like(running_var), running_var, training=True, z=torch.zeros_like(x))
    assert y[:, 0].isnan().all() and y[:, 1].isfinite().all()
    assert running_var.isnan().tolist() == [True, False]


def test_y_keeps_the_layout_of_x(path, op):
    x = random(path, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        assert op(x, None, None, training=True, z=x.contiguous()).stride() == x.stride()


def test_an_empty_batch_gives_an_empty_y_and_leaves_the_running_statistics(path, op):
    x, mean, var = random(path, 4, 3)[:0], random(path, 3), random(path, 3)
    before = torch.stack([mean, var])
    assert op(x, mean, var, training=True, z=x).shape == (0, 3)
    assert torch.equal(torch.stack([mean, var]), before)


def test_bad_arguments_are_refused_before_any_launch(path, op):
    x, vector = random(path, 4, 3), random(path, 3)
    good = {"x": x, "running_mean": vector, "running_var": vector, "training": True, "z": x}
    for change, cause in (
        ({"x": x.double()}, "x must be float32"),
        ({"x": x[0]}, r"x must be \(N, C"),
        ({"z": x[:2]}, "z must have"),
        ({"z": x.half()}, "z must have"),
        ({"weight": vector[:2]}, "weight must hold 3 floats"),
        ({"running_var": vector.int()}, "running_var must hold 3 floats"),
        ({"x": x[:1], "z": x[:1]}, "more than one value"),
        ({"training": False, "running_var": None}, "eval mode needs"),
        ({"eps": -1.0}, "eps must not be negative"),
    ):
        with pytest.raises(ValueError, match=cause):
            op(**good | change)


def test_the_standalone_script_is_the_same_kernel(path, tmp_path):
    script = tmp_path / "script.py"  # Triton reads a kernel's source from its file
    script.write_text(resolve("triton.fused_add_relu").script)
    assert "bnaudit" not in script.read_text()
    batch_norm = runpy.run_path(str(script))["batch_norm"]
    scripted = replace(
        path, name="script", run=lambda case: run_callable(batch_norm, case, device=path.device)
    )
    direct, standalone = measure_case(Recipe("bf16", offset=4), [path, scripted])
    assert (standalone.verdict, standalone.outputs) == ("sound", direct.outputs)
