"""`assert_matches`, as a kernel's author calls it."""

import copy
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from references import kernels as k
from references.kernels import normal, rms
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import bnaudit
from bnaudit import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:The bound is widened", "ignore:No gradient was passed")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def failure(*arguments, **keywords):
    with pytest.raises(AssertionError) as raised:
        assert_matches(*arguments, **keywords)
    return " ".join(str(raised.value).split())


def once(x, weight):
    return (rms(x.float()) * weight.float()).to(x.dtype)


def llama(x, weight):
    return weight * rms(x.float()).to(x.dtype)


def rows(dtype=torch.bfloat16, count=32, grad=True):
    return normal(count, 64, dtype=dtype, grad=grad), normal(64, dtype=dtype, seed=1, grad=grad)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sound_kernel_passes_in_silence_and_leaves_the_arguments_alone(dtype):
    args = k.gated_example(dtype)
    with warnings.catch_warnings(action="error"):
        assert_matches(k.gated_sound, k.gated, args[:3], {"eps": 1e-3})
    assert all(
        a.grad is None and torch.equal(a, b) for a, b in zip(args[:3], k.gated_example(dtype), strict=False)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_failure_names_the_result_the_element_the_error_and_the_pattern(dtype):
    text = failure(k.gated_tail, k.gated, k.gated_example(dtype, width=70))
    assert re.search(r"output\[\d+, 6\d\] is 0, but should be", text) and "ULPs of" in text
    assert "in the last 6 of 70 places along axis 1. Those values are 0." in text
    text = failure(k.gated_dgate, k.gated, k.gated_example(dtype))
    assert "reference in gate.grad. It does in output, x.grad and weight.grad." in text


def test_the_manuals_example_fails_as_shown():
    page = (Path(__file__).parents[2] / "docs" / "references.md").read_text()
    code, shown = (re.search(rf"(?ms)^```{kind}\n(.*?)^```", page)[1] for kind in ("python", "text"))
    with pytest.raises(AssertionError) as raised:
        exec(code, {})
    assert (
        re.sub(r"[-\d.,e]+", "", shown).split()
        == re.sub(r"[-\d.,e]+", "", f"AssertionError: {raised.value}").split()
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_kernel_may_leave_out_a_rounding_and_may_not_add_one(dtype):
    assert_matches(once, llama, rows(dtype))
    assert_matches(llama, llama, rows(dtype))
    assert "write that cast in the reference" in failure(llama, once, rows(dtype))


@pytest.mark.parametrize("values", ["normal", "equal", "two"])
def test_roundings_in_a_long_sum_excuse_themselves_and_no_16_bit_accumulator(values):
    x, weight = rows(count=4096)
    x = {"normal": x, "equal": x[:1].repeat(4096, 1), "two": x[:2].repeat(2048, 1)}[values].detach()
    dy = normal(4096, 64, seed=2, grad=False) if values == "normal" else torch.full_like(x, 1.3)

    class Summing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, total):
            ctx.x_hat, ctx.total = rms(x.float()).to(x.dtype), total
            return ctx.x_hat * weight

        @staticmethod
        def backward(ctx, dy):
            return None, ctx.total(dy.float() * ctx.x_hat).bfloat16(), None

    for kernel in (once, llama, lambda x, weight: Summing.apply(x, weight, lambda terms: terms.sum(0))):
        assert_matches(kernel, llama, (x, weight), grad_outputs=dy)
    serial = lambda x, weight: Summing.apply(x, weight, lambda terms: sum(terms.bfloat16().unbind()))  # noqa: E731
    assert "reference in weight.grad." in failure(serial, llama, (x, weight), grad_outputs=dy)


def test_a_wide_bound_is_said_and_a_useless_one_does_not_pass():
    def in_16_bits(x, weight):
        return rms(x) * weight

    def one_pass(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * torch.rsqrt(x.square().mean(-1, keepdim=True) - mean * mean + 1e-5)

    def sound(x):
        return F.layer_norm(x.double(), (64,)).float()

    with pytest.warns(UserWarning, match="widened by the reference's own roundings to 16 bits, and allows"):
        assert_matches(once, in_16_bits, rows(grad=False))
    x = normal(8, 64, dtype=torch.float32, grad=False)
    with pytest.warns(UserWarning, match="widened by cancellation"):
        assert_matches(sound, one_pass, (x + 100,))
    for kernel in (sound, torch.zeros_like):
        assert failure(kernel, one_pass, (x + 1e4,)).startswith("INCONCLUSIVE")
    assert failure(torch.zeros_like, lambda x: x.softmax(-1), (x.repeat(1, 64),)).startswith("FAIL")


def test_updates_in_place_are_judged_and_others_are_faults():
    args = k.add_norm_example()

    def keeps_residual(out, x, residual, weight, scale):
        k.add_norm_into(out, x, residual.clone(), weight, scale)
        return out

    def spoils_x(out, x, residual, weight, scale):
        k.add_norm_into(out, x, residual, weight, scale)
        x.zero_()

    assert_matches(k.add_norm_into, k.add_norm_reference, args)
    assert torch.equal(args[2], k.add_norm_example()[2])
    text = failure(keeps_residual, k.add_norm_reference, args)
    assert "in updated residual." in text and "the values that residual had before the call" in text
    assert "The kernel changes x" in failure(spoils_x, k.add_norm_reference, args)


def test_outputs_are_paired_and_must_agree_in_number_shape_and_dtype():
    def both(x, weight):
        return {"y": once(x, weight), "rstd": x.float().square().mean(-1).rsqrt()}

    assert_matches(lambda *args: dict(reversed(both(*args).items())), both, rows())
    assert_matches(lambda x, w: (once(x, w), both(x, w)["rstd"].detach()), both, rows())
    assert "output['rstd']" in failure(lambda x, w: (once(x, w), both(x, w)["rstd"] * 1.001), both, rows())
    assert "returns 1 tensor, and its reference 2" in failure(once, both, rows())
    assert "has the shape (2048,)" in failure(lambda *args: once(*args).flatten(), once, rows())
    assert "output is float32, but" in failure(lambda *args: once(*args).float(), once, rows())


def test_a_missing_gradient_fails_unless_none_is_asked_for():
    def detached(x, weight):
        return once(x, weight).detach()

    assert "has no gradient" in failure(detached, once, rows())
    assert "in weight.grad." in failure(lambda x, weight: once(x, weight.detach()), once, rows())
    assert_matches(bnaudit.kernel(detached, forward_only=True), once, rows())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_matches(detached, once, rows())
            assert "reference in output." in failure(llama, once, rows())


def test_a_kernel_module_gets_the_references_state_and_both_keep_their_own():
    reference, kernel, args = k.NormReLU(6), k.FusedNormReLU(6), k.image_example()
    for tensor in (*reference.parameters(), reference.norm.running_mean):
        tensor.detach().copy_(normal(6, dtype=torch.float32, seed=tensor.data_ptr() % 97))
    before = copy.deepcopy([module.state_dict() for module in (kernel, reference)])
    assert_matches(kernel, reference, args)
    torch.testing.assert_close(
        [module.state_dict() for module in (kernel, reference)], before, rtol=0, atol=0
    )
    kernel.updates = False
    assert "in updated norm.running_mean and updated norm.running_var." in failure(kernel, reference, args)


def test_captured_tensors_and_other_names_get_their_gradients_judged():
    x, weight = rows()
    layer = nn.RMSNorm(64, 1e-6, dtype=x.dtype)
    layer.weight.data = weight.detach()

    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(64, dtype=x.dtype))

        def forward(self, x):
            return once(x, self.gain)

    def doubling(tensor):
        return 2 * tensor - tensor.detach()

    renamed = Renamed()
    assert_matches(renamed, layer, (x,))
    assert_matches(renamed, lambda x: once(x, renamed.gain), (x,))
    assert "in weight.grad." in failure(lambda x: once(x, doubling(layer.weight)), layer, (x,))
    assert "in captured[0].grad." in failure(
        lambda x: once(x, doubling(weight)), lambda x: once(x, weight), (x,)
    )


def test_a_captured_buffer_is_put_back_and_said_to_be_unjudged():
    total = torch.zeros(64)

    def counting(x):
        return x * total.add_(x.mean(0))

    with pytest.warns(UserWarning, match="captures and updates"):
        assert_matches(lambda x: x * (total + x.mean(0)), counting, rows(torch.float32, grad=False)[:1])
    assert not total.any()


def test_folding_is_judged():
    torch.manual_seed(0)
    conv, norm = nn.Conv2d(3, 8, 3).eval(), nn.BatchNorm2d(8).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.001, 0.01)
    x, reference = (torch.randn(2, 3, 9, 9),), nn.Sequential(conv, norm).eval()
    other_eps = copy.deepcopy(norm)
    other_eps.eps = 1e-6
    with torch.no_grad():
        assert_matches(fuse_conv_bn_eval(conv, norm), reference, x)
        assert_matches(nn.Sequential(fuse_conv_bn_eval(conv, norm)), reference, x)  # which has a 0.weight too
        assert "reference in output." in failure(fuse_conv_bn_eval(conv, other_eps), reference, x)


def test_nan_and_inf_must_be_where_the_reference_has_them():
    x, weight = rows(torch.float16, grad=False)
    assert "has NaN or inf" in failure(
        lambda x, w: x * 1e4 * 1e4 / 1e4, lambda x, w: (x.float() * 1e4).half(), (x, weight)
    )
    assert_matches(once, once, (x, weight * 2e4))  # where y rightly overflows
    x[3, 5] = torch.nan
    assert_matches(once, once, (x, weight))
    assert "lacks a NaN" in failure(lambda x, w: once(x, w).nan_to_num(), once, (x, weight))


@pytest.mark.parametrize(
    "saturate", [lambda y: y.clamp(-65504, 65504).half(), lambda y: y.half().nan_to_num()]
)
def test_an_overflow_that_the_reference_saturates_fails(saturate):
    def reference(x):
        return saturate(x.float() * 1e5)

    x = rows(torch.float16, grad=False)[:1]
    assert_matches(reference, reference, x)
    assert "has NaN or inf" in failure(lambda x: (x.float() * 1e5).half(), reference, x)


def test_nan_never_passes_for_another_value():
    x = normal(64, 64, dtype=torch.float32, grad=False)
    mask = x > 1
    assert "FAIL" in failure(
        lambda x: x.masked_fill(mask, torch.nan), lambda x: x.masked_fill(mask, -torch.inf), (x,)
    )
    x[0] = 77777.7  # on which the bound is infinite

    def spoilt(x):
        return F.layer_norm(x, (64,)).index_fill(0, torch.tensor(0), torch.nan)

    assert failure(spoilt, lambda x: F.layer_norm(x, (64,)), (x,)).startswith("INCONCLUSIVE")


def test_only_a_statistic_may_go_without_its_gradient():
    def both(queries, keys):
        return rms(queries), rms(keys), keys.mean(-1)

    args = normal(4, 8, 16, dtype=torch.float32), normal(4, 1, 16, dtype=torch.float32, seed=1)
    assert "output[1] has no gradient" in failure(lambda q, k: both(q, k.detach()), both, args)
    with pytest.warns(UserWarning, match=r"No gradient was passed through output\[2\]"):
        assert_matches(lambda q, k: (*both(q, k)[:2], k.detach().mean(-1)), both, args)


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_residual_may_be_updated_in_place_under_autograd(is_leaf):
    def reference(x, residual, share=1):
        return rms(residual.add_(x).float() * share + residual.detach() * (1 - share)).to(x.dtype)

    x = normal(8, 64, dtype=torch.float32)
    args = x, normal(8, 64, dtype=x.dtype, seed=1, grad=not is_leaf) * 1
    assert_matches(reference, reference, args)
    text = failure(lambda x, residual: reference(x, residual, 0.5), reference, args)
    assert f"reference in x.grad{'' if is_leaf else ' and residual.grad'}." in text


def test_a_write_next_to_a_view_and_a_missed_assignment_fail():
    def into(x, out):
        torch.mul(x, 3, out=out)

    def past_its_end(x, out):
        into(x, out)
        out.as_strided((5, 8), (8, 1))[4] = 1

    class Tracking(nn.Module):
        def __init__(self, tracks):
            super().__init__()
            self.tracks = tracks
            self.register_buffer("largest", torch.zeros(()))

        def forward(self, x):
            if self.tracks:
                self.largest.data = x.abs().amax()
            return x * 2

    args = normal(4, 8, grad=False), torch.zeros(6, 8, dtype=torch.bfloat16)[:4]
    assert_matches(into, into, args)
    assert "the memory next to out" in failure(past_its_end, into, args)
    assert_matches(Tracking(True), Tracking(True), args[:1])
    assert "in updated largest." in failure(Tracking(False), Tracking(True), args[:1])


def test_a_sum_that_overflows_fp32_in_the_reference_too_accuses_no_kernel():
    assert failure(rms, rms, (torch.full((2, 64), 1e19),)).startswith("INCONCLUSIVE")


def test_dy_is_not_x_again_under_a_usual_seed():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="error"):
        assert_matches(rms, rms, (torch.randn(8, 64, requires_grad=True),))


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x.sort().values, "aten.sort"),
        (lambda x: F.dropout(x, 0.5), "pass in any random numbers"),
        (lambda x: x / (x * 2).max().item(), ".item()"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "Tensor.numpy"),
        (lambda x: (x * 3).view(torch.int32) + 1, "another dtype"),
        (lambda x: x.view(7, -1), "the reference itself raises RuntimeError"),
        (lambda x: 3, "must return tensors"),
        (lambda x: None, "nothing to judge"),
        (lambda x: x.double(), "float64"),
        (nn.ReLU, "is a class"),
    ],
)
def test_what_cannot_be_judged_is_an_error_that_names_it(reference, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        assert_matches(lambda x: reference(x), reference, rows(torch.float32, grad=False)[:1])
