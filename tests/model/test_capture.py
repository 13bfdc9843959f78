"""Every call is seen as it really is, and the user's model and process are left alone."""

import copy
import gc
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from model import networks
from model.networks import Custom, inputs
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from watching.runs import ByHand

import bnaudit
from bnaudit.errors import InputError, NothingMeasuredError
from bnaudit.model.layers.capture import Capture
from bnaudit.model.running.module_tracer import ModuleTracer

QUICK = {"path": "torch.cpu.contiguous"}


def calls_of(model, x, dy=None):
    calls, place = [], ModuleTracer(model)
    with Capture(place, calls.append, ["batch_norm"]).capturing(), torch.set_grad_enabled(dy is not None):
        with place.following():
            y = model(x)
        if dy is not None:
            y.backward(dy)
    return {call.name: call for call in calls}


def test_a_layer_called_twice_has_each_calls_own_tensors():
    model, x, dy = Custom(lambda m, x: m.bn(m.bn(x).square()), bn=nn.BatchNorm2d(3)), inputs(), inputs(seed=5)
    twin = copy.deepcopy(model).bn
    first = twin(x)
    between = twin.running_mean.clone()
    (dfirst,) = torch.autograd.grad(twin(first.square()), first, dy)
    calls = calls_of(model, x, dy)
    assert torch.equal(calls["bn"].x, x) and torch.equal(calls["bn#2"].x, first.square())
    assert torch.equal(calls["bn"].dy, dfirst) and torch.equal(calls["bn#2"].dy, dy)
    assert not calls["bn"].vectors["running_mean"].any()
    assert torch.equal(calls["bn#2"].vectors["running_mean"], between)


def test_dy_is_from_before_a_built_in_activation():
    model, x = nn.Sequential(networks.WithActivation(3)), inputs()
    slope = torch.where(functional.batch_norm(x, None, None, training=True) > 0, 1, 0.25)
    assert torch.equal(calls_of(model, x, torch.ones_like(x))["0"].dy, slope)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, mean, var: functional.batch_norm(x, running_var=var, running_mean=mean, eps=0.5),
        lambda x, mean, var: torch.batch_norm(x, None, None, mean, var, False, 0.1, 0.5, False),
        lambda x, mean, var: torch.native_batch_norm(x, None, None, mean, var, False, 0.1, 0.5)[0],
        lambda x, *stats: torch.ops.aten._native_batch_norm_legit_no_training(
            x, None, None, *stats, 0.1, 0.5
        )[0],
        torch.inference_mode()(lambda x, mean, var: functional.batch_norm(x, mean, var, eps=0.5)),
    ],
)
def test_every_spelling_of_the_operator_is_caught(spelling):
    model = Custom(lambda m, x: spelling(x, m.bn.running_mean, m.bn.running_var), bn=nn.BatchNorm2d(3))
    (call,) = calls_of(model, inputs()).values()
    assert (call.name, call.eps, call.training) == ("bn", 0.5, False)


def test_checkpointing_does_not_double_the_calls():
    model = Custom(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=networks.plain()).train()
    calls = calls_of(model, inputs(), torch.ones(8, networks.CLASSES))
    assert sorted(calls) == ["net.bn0", "net.bn1", "net.bn2"]
    assert all(call.dy is not None for call in calls.values())


@pytest.mark.parametrize("wrap", [torch.jit.script, lambda model: torch.compile(model, backend="eager")])
def test_scripted_and_compiled_models_are_audited(wrap):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        model = wrap(networks.overflowing())
    audit = bnaudit.audit_model(model, inputs(), train=True, steps=1, **QUICK)
    assert [result.advice.layers for result in audit.results] == [("bn1",)] * 2
    assert audit.results[1].layers[0].dy_strides and all(p.grad is None for p in model.parameters())


def test_layer_figures_are_the_worst_over_the_batches():
    x = torch.tensor([[9.0, 0.0], [11.0, 4.0]])
    (layer,) = bnaudit.audit_model(nn.BatchNorm1d(2), [x, -2 * x, x / 4], **QUICK).result().layers
    assert (layer.name, layer.n, layer.largest, layer.smallest_std, layer.largest_std) == (
        "(model)",
        2,
        22,
        0.25,
        4,
    )
    assert layer.offset == pytest.approx(10, rel=1e-4)


def test_kernels_get_the_models_own_strides_and_every_layout():
    seen = set()

    def spy(x, *rest):
        seen.add(x.stride())
        return functional.batch_norm(x, *rest)

    def biased(*arguments):
        return functional.batch_norm(*arguments) * 1.05

    model = Custom(lambda m, x: m.bn(x[:, :, ::2].transpose(2, 3)), bn=nn.BatchNorm2d(3))
    (layer,) = bnaudit.audit_model(model, inputs(), kernel=[spy, biased]).result().layers
    assert layer.strides == (192, 64, 1, 16) and layer.strides in seen and len(seen) == 4
    assert {(k.path, k.verdict) for k in layer.kernels if k.params == "fp32"} == {
        ("kernel.spy", "sound"),
        ("kernel.biased", "wrong"),
    }
    assert {k.layout for k in layer.kernels} == {"contiguous", "channels_last", "strided", "captured"}


def test_a_kernel_with_a_wrong_gradient_is_caught_only_in_training():
    def detached(x, *rest):
        return functional.batch_norm(x.detach(), *rest) + 0 * x

    audit = bnaudit.audit_model(
        networks.plain(1), inputs(), dtype="fp32", train=True, steps=1, kernel=detached
    )
    evaluated, trained = (result.layers[0] for result in audit.results)
    assert evaluated.kernel_verdict == "sound"
    assert {(kernel.verdict, kernel.output) for kernel in trained.kernels} == {("wrong", "dx")}


def test_other_normalisation_is_named():
    model = Custom(
        lambda m, x: m.anonymous(m.layer(m.instance(m.frozen(m.bn(x))))),
        bn=nn.BatchNorm2d(3),
        frozen=networks.Frozen(3),
        instance=nn.InstanceNorm2d(3),
        layer=nn.LayerNorm(8),
        anonymous=Custom(lambda m, x: x / x.std((0, 2, 3), keepdim=True)),
        spare=nn.BatchNorm2d(3),
    )
    every = bnaudit.audit_model(model, inputs(), **QUICK)
    assert [layer.name for layer in every.result().layers] == ["bn", "frozen", "instance", "layer"]
    assert [entry.name for entry in every.unaudited] == ["anonymous", "spare"]
    audit = bnaudit.audit_model(model, inputs(), op="batch_norm", **QUICK)
    assert [layer.name for layer in audit.result().layers] == ["bn", "frozen"]
    assert [entry.name for entry in audit.unaudited] == ["instance", "layer", "anonymous", "spare"]
    assert not any(policy.failure for policy in audit.result().policies)


def test_a_model_whose_layers_compute_something_else_has_nothing_to_audit():
    with pytest.raises(NothingMeasuredError, match=r"no norm call.*ByHand.*something else"):
        bnaudit.audit_model(nn.Sequential(ByHand(3, after=torch.sin)), inputs(), **QUICK)


def test_a_head_that_runs_only_in_training_is_audited_there():
    model = Custom(
        lambda m, x: m.aux(m.bn(x)) if m.training else m.bn(x), bn=nn.BatchNorm2d(3), aux=nn.BatchNorm2d(3)
    )
    assert [entry.name for entry in bnaudit.audit_model(model, inputs(), train=False).unaudited] == ["aux"]
    assert bnaudit.audit_model(model, inputs()).unaudited == ()


def test_the_model_and_the_process_are_left_as_they_were():
    def noisy(m, x):
        return m.drop(m.net(x.mul_(1 + random.random() + np.random.rand())))

    model, x = Custom(noisy, net=networks.plain(), drop=nn.Dropout()).train(), inputs()
    model.net.bn0.eval()
    model(inputs()).sum().backward()

    def state():
        return (
            {name: (value.dtype, value.tolist()) for name, value in model.state_dict().items()},
            [(p.data_ptr(), p.requires_grad, p.grad.tolist()) for p in model.parameters()],
            [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
            (torch.get_rng_state().tolist(), np.random.get_state()[1:3][0].tolist(), random.getstate()),
            (torch.get_num_threads(), torch.is_grad_enabled(), x.tolist()),
        )

    before = state()
    loader = torch.utils.data.DataLoader(x, batch_size=8, shuffle=True)
    threads = 1 + (torch.get_num_threads() == 1)
    audit = bnaudit.audit_model(model, loader, train=True, steps=2, policy="all", threads=threads, **QUICK)
    assert state() == before
    assert [layer.training for layer in audit.result(mode="train").layers] == [False, True, True]


def test_a_closure_over_the_original_is_refused_before_it_does_harm():
    norm = nn.BatchNorm2d(3)
    with pytest.raises(InputError, match="closure"):
        bnaudit.audit_model(Custom(lambda m, x: norm(x), bn=norm), inputs(), **QUICK)
    assert not norm.running_mean.any() and norm.num_batches_tracked == 0


def test_the_callers_autocast_and_inference_mode_change_nothing():
    model, options = networks.plain(1), {"train": True, "steps": 1, **QUICK}
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = bnaudit.audit_model(model, inputs(), **options)
    assert inside.results == bnaudit.audit_model(model, inputs(), **options).results


def test_no_batch_is_held_once_the_next_has_passed():
    storages, alive = [], []

    def batches():
        for seed in range(5):
            gc.collect(0)
            alive.append(sum(storage() is not None for storage in storages))
            array = inputs(seed=seed).numpy().copy()
            storages.append(weakref.ref(array))
            yield torch.from_numpy(array)

    audit = bnaudit.audit_model(networks.plain(1), batches(), train=True, **QUICK)
    assert (audit.data.batches, max(alive)) == (5, 1)


def test_training_says_which_layers_it_did_not_cover():
    def warnings_of(model):
        return bnaudit.audit_model(model, inputs(), train=True, steps=1, **QUICK).warnings

    assert warnings_of(networks.plain(1)) == warnings_of(nn.DataParallel(networks.plain(1))) == ()
    (frozen,) = warnings_of(nn.Sequential(networks.plain(1)))  # a new container is training; its child is not
    assert "'0.bn0' stayed in eval mode" in frozen
    (cut_off,) = warnings_of(
        Custom(lambda m, x: m.b(m.a(x).detach()), a=nn.BatchNorm2d(3), b=nn.BatchNorm2d(3))
    )
    assert "No gradient was seen at 'a'," in cut_off


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_by_default_only_the_kernel_that_the_model_runs_is_judged(layout):
    x = inputs().contiguous(memory_format=getattr(torch, layout.replace("contiguous", "contiguous_format")))
    result = bnaudit.audit_model(nn.BatchNorm2d(3), x).result()
    assert {kernel.path for kernel in result.layers[0].kernels} == {f"torch.cpu.{layout}"}
    assert result.unavailable == {}
