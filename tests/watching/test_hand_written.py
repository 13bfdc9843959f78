"""Layers that compute the formula themselves are neither accused nor let through."""

from functools import partial

import pytest
import torch
from torch import nn
from watching.runs import ByHand, Frozen, network, train

import bnaudit

watch = partial(bnaudit.watch, quiet=True, every=1)


def test_one_that_gives_nan_from_its_first_call_fails_the_run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(16), ByHand(16))
    model[0].bias.data.fill_(1e4)
    with watch(model) as watched:
        assert model(torch.randn(4, 16, 4, 4)).isnan().any()
    assert not watched.passed and "'1' made NaN or inf" in watched.failures[0]


def test_a_weight_of_zero_does_not_make_training_look_like_eval():
    model = network(ByHand)
    nn.init.zeros_(model.bn1.gamma)
    with watch(model) as watched:
        train(model, 2)
    assert watched.passed and "dweight" in watched.layers[1].errors


@pytest.mark.parametrize("norm", [ByHand, nn.BatchNorm2d])
def test_a_gradient_penalty_is_no_fault(norm):
    model, x = network(norm), torch.randn(4, 3, 8, 8, requires_grad=True)
    with watch(model) as watched:
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (gradient.norm() - 1).square().backward()
    assert watched.passed and all("dx" in layer.errors for layer in watched.layers)


def test_a_skipped_step_is_not_held_against_it():
    model = network(ByHand)
    with watch(model) as watched:
        train(model, 3, autocast=torch.float16, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**24))
    assert watched.summary()["skipped_steps"] and "broken" not in {layer.grade for layer in watched.layers}


def test_a_hook_that_changes_what_goes_in_or_out_is_not_held_against_it():
    model = network(Frozen)
    model.bn0.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    model.bn0.register_forward_hook(lambda module, inputs, y: 1.01 * y)
    with watch(model) as watched:
        train(model, 1)
    assert watched.passed and [layer.name for layer in watched.layers] == ["bn0", "bn1"]
    assert len(model.bn0._forward_hooks) == len(model.bn0._forward_pre_hooks) == 1


@pytest.mark.parametrize(("factor", "outcome"), [(1.02, "fail"), (1.5, "inconclusive")])
def test_a_hook_does_not_hide_its_error(factor, outcome):
    model = network()
    model.bn1 = ByHand(40, after=lambda y: factor * y)
    model.bn1.register_forward_hook(lambda *_: None)
    with watch(model) as watched:
        train(model, 1)
    assert watched.summary()["outcome"] == outcome and "'bn1'" in watched.failures[0]


@pytest.mark.parametrize(
    ("update", "passes"),
    [
        (lambda old, new: old.lerp(new, 0.01), True),
        (lambda old, new: old, False),
        (lambda old, new: old + new, False),
        (lambda old, new: old.lerp(new.abs().sqrt(), 0.1), False),
    ],
)
def test_its_running_statistics_must_be_moving_averages(update, passes):
    class OwnRule(ByHand):
        def forward(self, x):
            old = self.moving_mean.clone(), self.moving_var.clone()
            y = super().forward(x)
            new = torch.var_mean(x.detach(), (0, 2, 3), keepdim=True)[::-1]
            self.moving_mean, self.moving_var = map(update, old, new)
            return y

    model = network(OwnRule)
    with watch(model) as watched:
        train(model, 3)
    assert watched.passed == passes and all("moving averages" in line for line in watched.failures)


class Norm(nn.Module):
    def __init__(self, formula, shape=(8,)):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.rand(shape) + 0.5), 1e-6, formula

    def forward(self, x, *others):
        return self.formula(x, self.weight, *others)


def rms(x, axes=-1):
    return x * (x.square().mean(axes, keepdim=True) + 1e-6).rsqrt()


def standard(x, axes=-1):
    return rms(x - x.mean(axes, keepdim=True), axes)


@pytest.mark.parametrize("name", ["SwitchLayerNorm", "RmsNorm2d", "Scaler"])
@pytest.mark.parametrize(
    ("op", "formula", "shape"),
    [
        ("rms_norm", lambda x, w: rms(x) * w, (8,)),
        ("rms_norm", lambda x, w: rms(x, 1) * w[:, None, None], (8,)),
        ("rms_norm", lambda x, w: rms(x) * (1 + w), (8,)),
        ("layer_norm", lambda x, w: standard(x) * w, (8,)),
        ("layer_norm", lambda x, w: standard(x, 1) * w, (1, 8, 1, 1)),
        ("instance_norm", lambda x, w: standard(x, (2, 3)) * w, (8, 1, 1)),
        ("batch_norm", lambda x, w: standard(x, (0, 2, 3)) * w, (8, 1, 1)),
    ],
)
def test_what_it_computes_decides_its_op_and_not_its_name(name, op, formula, shape):
    torch.manual_seed(0)
    layer, x = type(name, (Norm,), {})(formula, shape), torch.randn(3, 8, 5, 8, requires_grad=True)
    with watch(layer, op="all") as watched:
        layer(x).backward(torch.randn_like(x))
    assert watched.passed
    assert (watched.layers[0].op, watched.layers[0].errors.keys()) == (op, {"y", "dx", "dweight"})


@pytest.mark.parametrize(("op", "formula"), [("rms_norm", rms), ("layer_norm", standard)])
def test_on_centred_rows_the_gradients_decide(op, formula):
    layer, x = Norm(lambda x, w: formula(x) * w), torch.tensor([[1.0, -1, 2, -2] * 2], requires_grad=True)
    with watch(layer, op="all") as watched:
        layer(x).sum().backward()
    assert watched.passed and watched.layers[0].op == op


def test_one_of_another_op_is_named_and_left_alone():
    model = nn.Sequential(Norm(lambda x, w: rms(x) * w), nn.LayerNorm(8))
    with watch(model, op="layer_norm") as watched:
        model(torch.randn(4, 8)).square().sum().backward()
    assert watched.passed and "'0': it computes RMS norm" in str(watched)


@pytest.mark.parametrize(
    ("formula", "others", "reason"),
    [
        (lambda x, w, gate: rms(x) * w * gate.cos(), [torch.ones(8)], "--reference Norm="),
        (lambda x, w: rms(x.mul_(2)) * w, [], "it overwrites its input"),
    ],
)
def test_one_that_cannot_be_read_gives_its_reason_and_no_pass(formula, others, reason):
    sound, layer = nn.RMSNorm(8), Norm(formula)
    with watch(op="rms_norm") as watched, torch.no_grad():
        layer(sound(torch.randn(4, 8)), *others)
    assert watched.summary()["outcome"] == "inconclusive" and reason in watched.failures[0]


def test_a_backward_pass_that_overwrites_dy_is_not_accused():
    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return rms(x)

        @staticmethod
        def backward(ctx, dy):
            return dy.copy_(torch.autograd.functional.vjp(rms, ctx.saved_tensors[0], dy.clone())[1])

    layer, x = Norm(lambda x, w: InPlace.apply(x)), torch.randn(4, 8, requires_grad=True)
    nn.init.ones_(layer.weight).requires_grad_(False)
    with watch(layer, op="rms_norm") as watched:
        layer(x).backward(torch.randn(4, 8))
    assert watched.passed and "dx" in watched.layers[0].errors


def test_the_worst_call_holds_the_convention_that_it_was_judged_by(tmp_path, bnaudit_command):
    torch.manual_seed(0)
    layer = Norm(lambda x, w: w * rms(x.float()).to(x.dtype), (64,)).bfloat16()
    with watch(layer, op="rms_norm", out=tmp_path / "seen") as watched:
        layer(torch.randn(32, 64).bfloat16().requires_grad_()).backward(torch.randn(32, 64).bfloat16())
    done = bnaudit_command("check", tmp_path / "seen" / "worst_call.pt", "--json")
    assert watched.passed and (done.status, done.json["verdict"]) == (0, "sound")
