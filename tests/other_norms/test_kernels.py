"""Users' kernels for the other ops: sound ones, modules, and the conventions."""

import pytest
import torch
from other_norms import kernels
from other_norms.kernels import OTHER_OPS
from torch import nn
from torch.nn import functional

import bnaudit

pytestmark = pytest.mark.filterwarnings("ignore:.*passes (on|in)")
SHAPE = (3, 4, 5, 14)
SMALL = {"shape": SHAPE, "preset": "quick", "layout": "contiguous"}
FP16 = {"dtype": "fp16", "params": "cast", **SMALL}


def normalised(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def llama(x, normalized_shape, weight, eps):
    xh = normalised(x.float(), eps).to(x.dtype)
    return xh if weight is None else weight * xh


def gemma(x, normalized_shape, weight, eps):
    return (normalised(x.float(), eps) * (1 if weight is None else 1 + weight.float())).to(x.dtype)


def add_then_norm(x, normalized_shape, weight, eps, *, z):
    total = x.float() + z.float()
    return (normalised(total, eps) * (1 if weight is None else weight.float())).to(x.dtype), total.to(x.dtype)


def add_round_norm(x, normalized_shape, weight, eps, *, z):
    return add_then_norm(x + z, normalized_shape, weight, eps, z=torch.zeros_like(z))[0]


@pytest.mark.parametrize("op", OTHER_OPS)
@pytest.mark.parametrize("kind", kernels.SOUND)
def test_a_sound_algorithm_is_not_accused(op, kind):
    bnaudit.assert_accurate(kernels.kernel(op, kind), "fp32,fp16,bf16,fp64", **SMALL, range="wide")


@pytest.mark.slow
@pytest.mark.parametrize(("op", "dtype"), [("group_norm", "fp16"), ("instance_norm", "fp64")])
def test_a_sound_algorithm_is_not_accused_on_the_whole_grid(op, dtype):
    bnaudit.assert_accurate(kernels.kernel(op, kernels.SOUND[0]), dtype, params="cast", layout="strided")


@pytest.mark.parametrize(
    ("function", "base", "declared"),
    [
        (llama, {}, "rounds_before_weight"),
        (gemma, {}, "one_plus_weight"),
        (add_round_norm, {"fused_add": True}, "rounds_sum"),
    ],
)
def test_a_convention_is_recognised_and_is_sound_once_declared(function, base, declared):
    with pytest.raises(AssertionError, match=f"{declared}=True"):
        bnaudit.assert_accurate(bnaudit.kernel(function, op="rms_norm", **base), **FP16)
    bnaudit.assert_accurate(bnaudit.kernel(function, op="rms_norm", **base, **{declared: True}), **FP16)


def test_a_declared_rounding_may_carry_a_value_past_a_power_of_two():
    kernel = bnaudit.kernel(llama, op="rms_norm", rounds_before_weight=True)
    bnaudit.assert_accurate(kernel, **FP16 | {"dtype": "bf16", "shape": (40000, 2), "range": "typical"})


def test_a_slight_fault_is_not_taken_for_that_rounding():
    kernel = kernels.kernel("layer_norm", kernels.logic.NormalisesUnbiased)
    options = FP16 | {"dtype": "bf16", "shape": (16, 768)}
    with pytest.raises(AssertionError) as failure:
        bnaudit.assert_accurate(kernel, **options)
    x, weight = torch.randn(16, 768).bfloat16(), torch.randn(768).bfloat16()
    result = bnaudit.check(x=x, weight=weight, y=kernel(x, None, weight, None, 1e-5), op="layer_norm")
    assert not result and "rounds_before_weight" not in f"{failure.value} {result.hints}"


def test_a_wrong_forward_pass_is_not_taken_for_a_degraded_saved_value():
    def interleaved(x, num_groups, weight, bias, eps):
        order = torch.arange(x.shape[1]).view(-1, num_groups).T.flatten()
        xh = functional.group_norm(x.double()[:, order].contiguous(), num_groups, eps=eps)[:, order.argsort()]
        y = xh.movedim(1, -1) * (1 if weight is None else weight) + (0 if bias is None else bias)
        return y.movedim(-1, 1).to(x.dtype)

    run = bnaudit.sweep(interleaved, dtype="fp32", groups=3, **SMALL | {"shape": (3, 12, 5, 5)})
    assert {root.cause for root in run.root_causes} == {"unknown"}


def test_a_row_that_is_padded_to_a_power_of_two_is_said_to_be():
    kernel = kernels.kernel("layer_norm", kernels.CountsPadding)
    (root,) = bnaudit.sweep(kernel, dtype="fp32", **SMALL | {"shape": (20, 96)}).root_causes
    assert (
        "power of two" in root.title
        and root.when == "only when the number of values per row is not a power of 2"
    )


def test_a_sum_may_be_returned_in_fp32():
    def kernel(x, *arguments, z):
        total = x.float() + z.float()
        return add_then_norm(total, *arguments, z=torch.zeros(()))[0].to(x.dtype), total

    bnaudit.assert_accurate(bnaudit.kernel(kernel, op="rms_norm", fused_add=True), **FP16)


def test_a_group_norm_may_take_its_channels_first():
    def build(num_channels, num_groups, eps):
        return nn.GroupNorm(num_groups, num_channels, eps)

    bnaudit.assert_accurate(build, "fp32", groups=2, range="narrow", **SMALL)


def test_a_declared_convention_does_not_hide_a_wrong_eps():
    def kernel(x, shape, weight, eps):
        return llama(x, shape, weight, 2 * eps)

    with pytest.raises(AssertionError, match="adds eps twice"):
        bnaudit.assert_accurate(bnaudit.kernel(kernel, op="rms_norm", rounds_before_weight=True), **FP16)


def test_a_fused_add_is_judged_with_its_sum_and_that_sums_gradient():
    def loses_gradient(*arguments, z):
        y, total = add_then_norm(*arguments, z=z)
        return y, total.detach() + 0 * total

    (result,) = bnaudit.sweep(bnaudit.kernel(add_then_norm, op="rms_norm", fused_add=True), **FP16).results
    assert (result.verdict, set(result.coverage.outputs)) == (
        "sound",
        {"y", "x_plus_z", "dx", "dz", "dweight"},
    )
    with pytest.raises(AssertionError, match="dx"):
        bnaudit.assert_accurate(bnaudit.kernel(loses_gradient, op="rms_norm", fused_add=True), **FP16)


def test_an_input_may_be_overwritten_once_that_is_declared():
    kind = kernels.logic.OverwritesGradient
    with pytest.raises(AssertionError, match='overwrites="dy"'):
        bnaudit.assert_accurate(kernels.kernel("layer_norm", kind), **FP16)
    bnaudit.assert_accurate(kernels.kernel("layer_norm", kind, overwrites="dy"), **FP16)


@pytest.mark.parametrize(
    ("kernel", "op"),
    [
        (nn.LayerNorm, "layer_norm"),
        (nn.RMSNorm, "rms_norm"),
        (nn.InstanceNorm2d, "instance_norm"),
        (functional.layer_norm, "layer_norm"),
        pytest.param(nn.GroupNorm, "group_norm", marks=pytest.mark.slow),  # it runs in a worker
    ],
)
def test_torchs_own_needs_no_declaration(kernel, op):
    run = bnaudit.sweep(kernel, dtype="fp32", range="narrow", **SMALL)
    (result,) = run.results
    assert (run.summary()["op"], result.verdict) == (op, "sound")
    assert {"y", "dx", "dweight"} <= set(result.coverage.outputs)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("model", "declared"), [("llama", "rounds_before_weight"), ("gemma", "one_plus_weight")]
)
def test_transformers_rms_norms_are_sound_once_declared(model, declared):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    layer = getattr(module, f"{model.title()}RMSNorm")
    with pytest.raises(AssertionError, match=f"{declared}=True"):
        bnaudit.assert_accurate(layer, op="rms_norm", **FP16)
    declared_layer = bnaudit.kernel(layer, op="rms_norm", **{declared: True})
    bnaudit.assert_accurate(declared_layer, "bf16", params="cast", layout="contiguous")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "weight_norm"}, "unknown op"),
        ({"op": "layer_norm,rms_norm"}, "one op"),
        ({"op": "layer_norm", "groups": 4}, "group"),
        ({"op": "group_norm", "groups": 3, "shape": (2, 8, 4)}, "divide"),
        ({"op": "layer_norm", "workload": "resnet50"}, "is for --op batch_norm"),
        ({"op": "layer_norm", "path": "torch.cpu.onednn"}, "unknown layer_norm path"),
        ({"op": "rms_norm", "kernel": nn.LayerNorm}, "computes layer_norm"),
        ({"kernel": [nn.RMSNorm, nn.LayerNorm]}, "one op"),
    ],
)
def test_a_bad_choice_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bnaudit.sweep(**options, preset="quick")
