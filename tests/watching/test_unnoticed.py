"""A watched run is the unwatched one, bit for bit, and what cannot be seen is named."""

import copy
import gc
import pickle
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching.runs import ByHand, Frozen, network, train

import bnaudit
from bnaudit.watching import layer, watcher

EVERYTHING = {"y", "running_mean", "running_var", "dx", "dweight", "dbias"}
watch = partial(bnaudit.watch, quiet=True)


def state_of(model):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
    return [t.contiguous().flatten().view(torch.uint8).tolist() for t in tensors], pickle.dumps(
        (random.getstate(), np.random.get_state())
    )


def checkpointed(model, reentrant):
    return train(model, forward=lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))


def without_relu(model):
    model.relu = nn.Identity()
    return train(model)


RUNS = {
    "plain": (nn.BatchNorm2d, train),
    "channels-last": (nn.BatchNorm2d, lambda model: train(model.to(memory_format=torch.channels_last))),
    "bf16": (nn.BatchNorm2d, partial(train, autocast=torch.bfloat16)),
    "fp16": (nn.BatchNorm2d, lambda m: train(m, autocast=torch.half, scaler=torch.amp.GradScaler("cpu", 64))),
    "checkpoint": (nn.BatchNorm2d, partial(checkpointed, reentrant=False)),
    "reentrant": (nn.BatchNorm2d, partial(checkpointed, reentrant=True)),
    "cumulative": (partial(nn.BatchNorm2d, momentum=None), train),
    "frozen": (Frozen, train),
    "by hand": (ByHand, train),
    "with a ReLU": (partial(ByHand, after=torch.relu), without_relu),
}


@pytest.mark.parametrize("name", RUNS)
def test_it_changes_nothing_and_judges_both_passes(name):
    norm, run = RUNS[name]
    unwatched = state_of(run(network(norm)))
    model = network(norm)
    with watch(model, every=2) as watched:
        run(model)
    assert state_of(model) == unwatched
    summary = watched.summary()
    assert (summary["troubles"], summary["unseen"], summary["steps"]["train"]) == ([], [], 6)
    assert [(each.name, each.grade) for each in watched.layers] == [("bn0", "accurate"), ("bn1", "accurate")]
    owed = {"frozen": {"y", "dx"}, "by hand": EVERYTHING - {"running_mean", "running_var"}}
    assert watched.layers[1].errors.keys() == owed.get(name.replace("with a ReLU", "by hand"), EVERYTHING)


def test_it_leaves_no_trace_on_torch_or_the_model():
    model, operator = network(Frozen), torch.batch_norm
    before = pickle.dumps(model)
    with pytest.raises(KeyError), watch(model):
        assert pickle.dumps(model) == before
        raise KeyError
    assert torch.batch_norm is operator and "__call__" not in vars(Frozen)


def test_its_own_failure_is_told_and_not_raised(monkeypatch):
    monkeypatch.setattr(watcher, "judge", lambda call: 1 / 0)
    with watch() as watched:
        train(network())
    assert "ZeroDivisionError" in str(watched) and not watched.passed


def test_nothing_grows_with_the_steps(monkeypatch):
    monkeypatch.setattr(layer, "MOST_SAMPLES", 8)
    model, outputs = nn.Sequential(nn.BatchNorm1d(3)), []

    def tensors_after(steps):
        for _ in range(steps):
            outputs.append(weakref.ref(y := model(torch.randn(8, 3))))
            y.sum().backward()
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    with watch(model, every=1) as watched:
        assert tensors_after(20) == tensors_after(100)
    assert not any(output() is not None for output in outputs)
    (only,) = watched.layers
    assert only.calls == 120 and 4 <= len(only.history) <= 8 and only.history[-1].step > 100


def test_channels_take_turns():
    model = nn.BatchNorm1d(12)
    with watch(model, every=1, channels=3) as watched, torch.no_grad():
        for _ in range(4):
            model(torch.randn(8, 12))
    assert (watched.layers[0].calls, watched.layers[0].channels_judged) == (4, 12)


def test_only_the_models_own_calls_count_and_each_has_a_name():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.lent, self.twice, self.idle = (nn.BatchNorm1d(3) for _ in range(3))

        def forward(self, x):
            x = nn.functional.batch_norm(x, self.lent.running_mean, self.lent.running_var, training=True)
            return nn.functional.batch_norm(self.twice(self.twice(x)), None, None, training=True)

    model, other = Functional(), nn.Sequential(nn.BatchNorm1d(3))
    with watch(model) as watched, watch() as of_all:
        for _ in range(3):
            model.forward(other(torch.randn(8, 3)))
    assert [(each.name, each.calls_seen) for each in watched.layers] == [
        ("lent", 3),
        ("twice", 6),
        ("(model)", 3),
    ]
    assert watched.summary()["steps"] == {"train": 3, "eval": 0}
    assert [entry["name"] for entry in watched.summary()["unseen"]] == ["idle", "(other models)"]
    assert [each.name for each in of_all.layers][:2] == ["0", "Functional:lent"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, Frozen])
@pytest.mark.parametrize(
    "hide",
    [partial(torch.compile, backend="aot_eager", fullgraph=True), torch.jit.script],
    ids=["compile", "script"],
)
def test_calls_that_cannot_be_seen_are_named_and_never_pass(hide, norm):
    if norm is Frozen and hide is torch.jit.script:
        norm = partial(nn.BatchNorm2d, affine=False)
    torch.compiler.reset()
    unwatched = state_of(train(hide(network(norm)), 2))
    torch.compiler.reset()
    model = network(norm)
    with (
        pytest.raises(AssertionError, match="no norm call was judged"),
        watch(model, strict=True) as watched,
    ):
        hidden = train(hide(model), 2)
    assert state_of(hidden) == unwatched
    assert {"bn0", "bn1"} <= {entry["name"] for entry in watched.summary()["unseen"]}


def test_the_operator_itself_still_compiles_whole():
    def function(x):
        return torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, True)

    x = torch.randn(8, 3)
    with watch() as watched:
        assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x))
    assert watched.layers[0].name.startswith("test_unnoticed.py:") and "torch.compile" in str(watched)


def test_a_layer_that_computes_something_else_is_named_and_not_accused():
    model = network(partial(ByHand, after=nn.functional.silu))
    with watch(model) as watched:
        train(model, 1)
    assert watched.outcome == "inconclusive" and "computes something else" in watched.failures[0]


def test_torch_fx_traces_with_a_hand_written_layer_as_a_leaf():
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, ByHand) or super().is_leaf_module(module, name)

    model = network(ByHand)
    unwatched = str(Tracer().trace(model))
    with watch(model) as watched:
        assert str(Tracer().trace(model)) == unwatched
        train(model, 1)
    assert watched.passed


def test_a_subclass_that_knows_only_its_own_functions_hears_of_no_other():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            heard.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    model, x = nn.Sequential(nn.BatchNorm2d(3), ByHand(3)), torch.randn(4, 3, 2, 2).as_subclass(Logged)
    heard = []
    model(x)
    unwatched, heard = heard, []
    with watch(model):
        model(x)
    assert heard == unwatched


def test_a_subclass_of_tensor_and_inference_mode_are_seen():
    class Tagged(torch.Tensor):
        pass

    model = copy.deepcopy(network())
    with watch(model) as watched:
        train(model, 1, before=lambda step, x: x.as_subclass(Tagged))
        with torch.inference_mode():
            model.eval()(torch.randn(2, 3, 8, 8))
    assert watched.passed and watched.layers[1].calls == 2 and watched.layers[1].errors.keys() == EVERYTHING
    assert watched.summary()["troubles"] == []
