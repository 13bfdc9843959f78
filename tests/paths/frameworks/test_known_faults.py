"""The faults that docs/frameworks.md lists, on inputs small enough to check by hand.

A library may fix any of them, so each test asserts that bnaudit agrees with a direct call, and not that the
library stays broken.
"""

from dataclasses import replace

import numpy as np
import pytest
from paths.frameworks.direct import direct_path

from bnaudit.cases.case import Case
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.executor.measuring import measure_values
from bnaudit.floats.arrays import decode, encode, format_of
from bnaudit.floats.formats import FORMATS, FP32
from bnaudit.paths import resolve

pytestmark = pytest.mark.frameworks


def case_of(x, dtype="fp32", *, dy=None, cast=False, shape=(-1, 1), training=True, **vectors):
    """A freshly initialised layer, unless `vectors` says otherwise."""
    fmt = FORMATS[dtype]
    x = np.reshape(x, shape)
    vectors = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1} | vectors
    return Case(
        encode(x, fmt),
        dy=encode(np.ones_like(x) if dy is None else np.reshape(dy, shape), fmt),
        training=training,
        **{name: encode(np.full(x.shape[1], v), fmt if cast else FP32) for name, v in vectors.items()},
    )


def private(case):
    return replace(case, **{name: tensor.copy() for name, tensor in case.tensors().items()})


CONSTANT = case_of(np.full(2 * 4096, 100.1), shape=(4096, 2))
# The path, the case, the output, its right value, and a difference from that which no rounding explains.
FAULTS = {
    "one-pass variance": ("flax.fast_variance", case_of([4096, 4097]), "y", [-1, 1], 0.01),
    "no one-pass variance": ("flax.two_pass", case_of([4096, 4097]), "y", [-1, 1], 0.01),
    "terms of dx in fp16": ("flax.two_pass", case_of([0, 0.01], "fp16", dy=[500, 500]), "dx", [0, 0], 1),
    "terms of dx in fp32": ("flax.two_pass", case_of([0, 0.01], dy=[500, 500]), "dx", [0, 0], 1),
    "one value": ("paddle.nchw", case_of([5, 7], shape=(1, 2, 1, 1)), "y", [0, 0], 0.01),
    "one value, NHWC": ("paddle.nhwc", case_of([5, 7], shape=(1, 2, 1, 1)), "y", [0, 0], 0.01),
    **{
        f"serial sum, {name}": (name, CONSTANT, "y", 0, 0.2)
        for name in ("keras.eager", "keras.xla", "paddle.nchw", "paddle.nhwc", "onnxruntime.unoptimized")
    },
    "merged constants": ("onnxruntime.optimized", case_of([9, 11], "fp16", cast=True), "y", [-1, 1], 0.01),
    "merged constants, only y wanted": (
        "onnxruntime.optimized",
        replace(case_of([9, 11]), autograd="no_grad"),
        *("y", [-1, 1], 0.01),
    ),
    "unmerged constants": (
        "onnxruntime.unoptimized",
        case_of([9, 11], "fp16", cast=True),
        "y",
        [-1, 1],
        0.01,
    ),
    "folded in fp16": (
        "onnxruntime.after_conv",
        case_of(
            [1000], "fp16", cast=True, shape=(1, 1, 1, 1), training=False, running_mean=1000, running_var=2
        ),
        *("y", [0], 0.01),
    ),
    "saved mean in bf16": (
        "torch.compile.cpu",
        case_of([100, 100.5] * 32, "bf16"),
        "dweight",
        [0],
        0.01,
    ),
}


@pytest.mark.parametrize(("name", "case", "output", "right", "margin"), FAULTS.values(), ids=FAULTS)
def test_bnaudit_agrees_with_a_direct_call(name, case, output, right, margin):
    path = resolve(name)
    params = "fp32" if format_of(case.weight) == FP32 else "cast"
    strides = Strides.uniform(path.layouts[0])
    recipe = Recipe(case.format.name, params, case.x.shape, training=case.training, strides=strides)
    (measurement,) = measure_values(case, recipe.but(autograd=case.autograd), [path])
    if case.training and case.n == 1 and measurement.verdict == "unsupported":
        with pytest.raises(Exception):  # noqa: B017  (any refusal is right)
            direct_path(name).run(private(case))
        return
    direct = decode(direct_path(name).run(private(case)).arrays[output])
    print(name, output, direct.ravel()[:3])
    np.testing.assert_array_equal(decode(path.run(private(case)).arrays[output]), direct)
    is_off = not np.allclose(direct.ravel(), right, rtol=0, atol=margin)
    assert measurement.outputs[output].exceeds() == is_off


def test_onnxruntime_is_right_without_its_constant_sharing():
    _, case, output, right, margin = FAULTS["merged constants"]
    outputs = direct_path("onnxruntime.optimized", disabled=["ConstantSharing"]).run(case)
    np.testing.assert_allclose(decode(outputs.arrays[output]).ravel(), right, atol=margin)


def test_flax_nnx_has_the_same_variance_as_linen():
    case = FAULTS["one-pass variance"][1]
    linen = resolve("flax.fast_variance").run(private(case)).arrays["y"]
    from flax import nnx

    y = nnx.jit(lambda layer, x: layer(x))(nnx.BatchNorm(1, rngs=nnx.Rngs(0)), case.x)
    np.testing.assert_array_equal(y, linen)
