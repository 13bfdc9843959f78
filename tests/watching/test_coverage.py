"""A pass covers what really ran."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from watching.runs import ByHand, network, train

import bnaudit
from bnaudit.watching import layer as layers
from bnaudit.watching import watcher

watch = partial(bnaudit.watch, quiet=True)


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    @staticmethod
    def backward(ctx, dy):
        return 100 * dy, torch.zeros(dy.shape[1]), torch.zeros(dy.shape[1])


def test_a_wrong_backward_pass_around_torchs_operator_fails():
    class Layer(nn.BatchNorm2d):
        def forward(self, x):
            return WrongBackward.apply(x, self.weight, self.bias)

    model = network(Layer)
    with watch(model) as watched:
        train(model, 1)
    assert watched.summary()["outcome"] == "fail" and watched.layers[0].errors["dx"] > 1


def test_the_same_outside_any_layer_does_not_pass():
    x, weight = torch.randn(8, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    with watch() as watched:
        WrongBackward.apply(x, weight, weight).sum().backward()
    assert watched.summary()["outcome"] == "inconclusive" and "autograd.Function" in watched.failures[0]


class Synced(nn.SyncBatchNorm):
    """As across ranks: its training calls no operator that a watch hears, and has other statistics."""

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        whole = torch.cat([x, x + 1])
        return torch.native_batch_norm(whole, self.weight, self.bias, None, None, True, 0.1, 1e-5)[0][
            : len(x)
        ]


def bypassing_call(model):
    def forward(x):
        for part in model:
            x = part.forward(x)
        return x

    return forward


compiled = partial(torch.compile, backend="aot_eager")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_given", [True, False], ids=["given", "built in the watch"])
@pytest.mark.parametrize(
    ("norm", "hide"),
    [
        (nn.BatchNorm2d, compiled),
        (partial(nn.BatchNorm2d, affine=False), compiled),
        (ByHand, compiled),
        (nn.BatchNorm2d, torch.jit.script),
        (Synced, lambda model: model),
        (ByHand, bypassing_call),
    ],
)
def test_training_that_was_never_seen_is_not_covered_by_an_eval_pass(norm, hide, is_given):
    torch.compiler.reset()
    model = network(norm) if is_given else None
    with watch(model) as watched:
        model = model or network(norm)
        train(model, 1, forward=hide(model))
        model.eval()(torch.randn(2, 3, 8, 8))
    summary = watched.summary()
    assert summary["outcome"] == "inconclusive" and any(entry["ran"] for entry in summary["unseen"])
    assert summary["troubles"] == [] and all(layer.calls for layer in watched.layers)


def test_nor_is_training_that_was_compiled_before_the_watch():
    torch.compiler.reset()
    model = network()
    train(model, 1, forward=(forward := compiled(model)))
    with watch(model) as watched:
        train(model, 1, forward=forward)
        model.eval()(torch.randn(2, 3, 8, 8))
    assert not watched.passed


def test_an_eager_training_step_covers_it():
    torch.compiler.reset()
    model = network()
    with watch(model) as watched:
        train(model, 1)
        train(model, 1, forward=compiled(model))
    assert watched.passed and "torch.compile" in str(watched)


def test_a_layer_that_never_ran_costs_no_pass():
    model = network()
    model.head.unused = nn.BatchNorm1d(3)
    with watch(model) as watched:
        train(model, 1)
    assert watched.passed and "'head.unused'" in str(watched)


def test_gradients_that_always_overflowed_were_never_judged():
    model = network()
    with watch(model) as watched:
        train(model, 2, autocast=torch.half, scaler=torch.amp.GradScaler("cpu", 2.0**40))
    assert watched.summary()["outcome"] == "inconclusive" and "dx" in watched.failures[0]


def test_the_gradients_of_a_large_layer_norms_parameters_are_judged_too(monkeypatch):
    monkeypatch.setattr(layers, "WHOLE", 0)
    monkeypatch.setattr(watcher, "_MOST_WAITING", 0)
    model = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
    with watch(model, op="layer_norm") as watched:
        model(torch.randn(64, 8)).backward(torch.randn(64, 8))
        assert not watched.passed and "dbias and dweight" in watched.failures[0]
        model(torch.randn(64, 8)).backward(torch.randn(64, 8))
    assert watched.passed and all("dweight" in layer.errors for layer in watched.layers)


def test_an_input_that_cannot_tell_right_from_garbage_is_inconclusive():
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(4)
    with watch(layer) as watched:
        layer(torch.randn(4, 4, 2, 2) + 1e6)
    assert watched.summary()["outcome"] == "inconclusive" and "ill-conditioned" in watched.failures[0]


def test_an_rms_norm_with_no_eps_is_judged_by_the_one_that_torch_takes():
    layer = nn.RMSNorm(64).bfloat16()
    with watch(layer, op="rms_norm") as watched:
        layer(torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).mul(0.1).bfloat16())
    assert watched.layers[0].errors["y"] < 0.01


def _rms(x):
    return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()


class Wired(nn.Module):
    def __init__(self, formula, name="weight"):
        super().__init__()
        self.formula, self.name, self.eps = formula, name, 1e-6
        self.register_parameter(name, nn.Parameter(torch.rand(16) + 0.5))

    def forward(self, x):
        return self.formula(x, getattr(self, self.name))


class UpdatesCopies(nn.BatchNorm1d):
    def forward(self, x):
        vectors = (t.double() for t in (self.running_mean, self.running_var, self.weight, self.bias))
        return nn.functional.batch_norm(x.double(), *vectors, self.training).to(x.dtype)


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        (Wired(lambda x, w: (_rms(x) * w).detach()), "no gradient can reach its input or weight"),
        (Wired(lambda x, w: _rms(x.detach()) * w), "no gradient can reach its input,"),
        (Wired(lambda x, w: _rms(x) * w.data), "no gradient can reach its weight"),
        (Wired(lambda x, w: nn.functional.rms_norm(x.bfloat16(), (16,)) * w), "normalises in torch.bfloat16"),
        (Wired(lambda x, w: x * (_rms(x) / x).detach() * w, "g"), "in dx"),
        (UpdatesCopies(16), "a copy of its running statistics"),
    ],
)
def test_what_a_layer_loses_around_its_arithmetic_is_no_pass(layer, said):
    first = nn.Linear(16, 16)
    with bnaudit.watch(layer, op="all", quiet=True) as watched:
        x = first(torch.randn(32, 16))
        (x + layer(x)).square().sum().backward()
    assert watched.outcome != "pass" and said in " ".join(watched.failures)


def test_a_file_that_the_run_writes_under_our_name_is_kept(tmp_path):
    layer = nn.BatchNorm1d(4)
    with bnaudit.watch(layer, out=tmp_path, quiet=True):
        layer(torch.randn(8, 4)).sum().backward()
        (tmp_path / "index.html").write_text("mine")
        layer(torch.randn(8, 4)).sum().backward()
    assert (tmp_path / "index.html").read_text() == "mine"
    assert [file.parent.name for file in tmp_path.rglob("watch.json")] == ["bnaudit"]
