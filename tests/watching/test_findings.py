"""What a watch finds, held against direct calculations."""

import copy
import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from watching.runs import ByHand, network, train

import bnaudit
from bnaudit.watching import non_finite

watch = partial(bnaudit.watch, quiet=True)


@pytest.fixture(params=["at once", "deferred, as on a GPU"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(non_finite, "is_read_at_once", lambda tensor: request.param == "at once")


@pytest.mark.parametrize("after", [nn.ReLU6(inplace=True), lambda y: y.add_(1), torch.Tensor.zero_])
@pytest.mark.parametrize("weight", [1, 6e4])
def test_an_accelerators_route_gives_the_cpus_answers_whatever_is_done_in_place(after, weight, monkeypatch):
    def summary(is_at_once):
        monkeypatch.setattr(non_finite, "is_read_at_once", lambda tensor: is_at_once)
        torch.manual_seed(0)
        layer = nn.BatchNorm1d(5)
        with watch(layer, every=100) as watched, torch.no_grad():
            for step in range(3):
                layer.weight[2] = weight if step == 1 else 1
                x = torch.randn(64, 5).half()
                after(layer(x))
                x.zero_()
        # An explanation needs the weights of that pass, which a later check no longer has here.
        unexplained = re.sub(
            r'"(cause|remedy|words|hint|origin)": (null|".*?")', "", json.dumps(watched.summary())
        )
        return re.sub(r'"(own_)?seconds": [^,]*|"failures": \[.*?\]', "", unexplained), watched

    on_the_cpu, watched = summary(True)
    assert summary(False)[0] == on_the_cpu
    assert (watched.outcome, watched.layers[0].verdict) == ("pass" if weight == 1 else "fail", "sound")


def test_the_error_is_that_of_a_direct_calculation_and_check_agrees(tmp_path, bnaudit_command):
    model = nn.Sequential(ByHand(4))
    x = torch.randn(8, 4, 5, 5, generator=torch.Generator().manual_seed(0)) + 200
    exact = copy.deepcopy(model).double()(x.double())
    with watch(model, out=tmp_path / "out") as watched:
        y = model(x)
    (layer,) = watched.layers
    assert layer.errors["y"] == pytest.approx(((y - exact).norm() / exact.norm()).item(), rel=1e-3)
    assert (layer.grade, layer.n, layer.offset) == ("degraded", 200, pytest.approx(210, rel=0.1))
    done = bnaudit_command("check", tmp_path / "out" / "worst_call.pt", "--json")
    assert (done.json["verdict"], done.json["outputs"]["y"]["relative"]) == (layer.verdict, layer.errors["y"])


def test_a_wrong_gradient_is_found():
    class Leaky(ByHand):
        def forward(self, x):
            return super().forward(x) + 0.2 * (x - x.detach())

    model = network(Leaky)
    with pytest.raises(AssertionError, match="dx of 2 batch norms is off"), watch(model, strict=True):
        train(model, 1)


def followed(dtype, steps=400):
    """The layer, the watch, and a float64 twin that had the same batches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(5, momentum=0.01))
    twin = copy.deepcopy(model).double()
    with watch(model.to(dtype)) as watched, torch.no_grad():
        for _ in range(steps):
            x = (torch.randn(256, 5) + torch.tensor([0, 0, 0, 10, 0])).bfloat16()
            model(x), twin(x.double())
    return model[0], watched, twin[0]


def test_a_bf16_running_mean_that_stalls_is_reported():
    real, watched, twin = followed(torch.bfloat16)
    (layer,) = watched.layers
    assert (layer.grade, watched.passed) == ("degraded", False)
    assert (layer.drift.statistic, layer.drift.channel, layer.drift.stalled) == ("running_mean", 3, True)
    assert (layer.drift.got, layer.drift.exact) == pytest.approx(
        (real.running_mean[3].item(), twin.running_mean[3].item()), 1e-3
    )


def test_fp32_statistics_do_not_drift():
    watched = followed(torch.float32, 60)[1]
    assert watched.passed and 0 < watched.layers[0].drift.shift < 1e-4


def test_statistics_that_something_else_sets_are_no_drift():
    model = nn.BatchNorm1d(3)
    with watch(model) as watched:
        for _ in range(8):
            model(torch.randn(8, 3) + 5)
            model.reset_running_stats()
    assert watched.passed


def test_every_layer_has_its_turn_at_being_followed():
    model = nn.Sequential(*(nn.BatchNorm1d(2, momentum=0.5) for _ in range(6)))
    with watch(model) as watched, torch.no_grad():
        for _ in range(60):
            model(torch.randn(4, 2))
    followed = [layer.drift.steps_followed for layer in watched.layers]
    assert min(followed) > 0 and sum(followed) < 5 * 60


def first_of(watched):
    event = watched.summary()["non_finite"][0]
    return tuple(event[name] for name in ("layer", "step", "made", "tensor"))


def test_a_planted_overflow_is_traced_to_its_layer_and_step(either_way):
    def plant(step, x):
        model.bn1.weight.data[37] = 6e4 if step == 3 else 1
        return x

    model = network()
    with watch(model, every=100) as watched:
        train(model, autocast=torch.half, scaler=torch.amp.GradScaler("cpu", 1), before=plant)
    assert first_of(watched) == ("bn1", 3, True, "y") and "too large for fp16" in watched.failures[0]
    assert [layer.grade for layer in watched.layers] == ["accurate", "broken"]
    assert watched.summary()["worst_call"] == {"layer": "bn1", "step": 3, "channels": [37]}


def test_a_running_variance_that_overflows_is_foreseen_and_then_traced(either_way):
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=1.0)).half()
    x = torch.tensor([[-1.0, 0], [1, 1]]).half()
    with watch(model) as watched:
        model(100 * x)
        assert (watched.layers[0].nearest_overflow, watched.summary()["non_finite"]) == ("running_var", [])
        assert watched.layers[0].headroom == pytest.approx((65504 / 20000) ** 0.5, rel=0.01)
        model(200 * x)
    assert first_of(watched) == ("0", 1, True, "running_var")


def test_a_nan_in_the_data_is_not_blamed_on_batch_norm(either_way):
    model = network()
    with watch(model) as watched:
        train(model, before=lambda step, x: x / (step != 2))
    assert first_of(watched) == ("bn0", 2, False, "x") and watched.outcome == "fail"
    (event,) = watched.summary()["non_finite"]
    assert event["explanation"]["cause"] == "non_finite_input"
    assert [(layer.grade, layer.cause) for layer in watched.layers] == [("accurate", None)] * 2


def test_a_kernels_own_nan_is_told_from_an_overflow():
    model = nn.Sequential(ByHand(2))
    with watch(model, every=100) as watched:
        for offset in (0, 1e20):
            model(torch.randn(4, 2, 3, 3) + offset)
    assert first_of(watched) == ("0", 1, True, "y") and "the kernel's fault" in watched.failures[0]


def test_a_skipped_step_of_loss_scaling_is_no_fault(either_way):
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**22)
    with watch(model) as watched:
        train(model, 12, autocast=torch.half, scaler=scaler)
    summary = watched.summary()
    assert watched.passed and summary["non_finite"] == [] and "dx" in watched.layers[1].errors
    assert 3 <= summary["skipped_steps"] <= 22 - torch.tensor(scaler.get_scale()).log2()


def test_an_overflow_of_the_gradient_that_reaches_the_weights_is_the_first(either_way):
    def forward(x):
        y = model(x)
        y.register_hook(lambda dy: dy * float("inf") if next(steps) == 2 else dy)
        return y

    model, steps = network(), iter(range(9))
    with watch(model) as watched:
        train(model, forward=forward)
    assert first_of(watched) == ("bn1", 2, False, "dy") and "it reached the weights" in watched.failures[0]


def test_a_stored_watch_is_swept_as_a_workload():
    stored = Path(__file__).with_name("watch_v1.json")
    run = bnaudit.sweep(
        path="torch.cpu.contiguous", dtype="fp32", preset="quick", shape=(2, 2), workload=stored
    )
    rows = {row["name"]: row for row in run.summary()["workloads"]}
    assert rows["watched"]["layers"] == json.loads(stored.read_text())["shapes"]["batch_norm"]["train"]
    assert rows["watched"]["grade"] == rows["watched-eval"]["grade"] == "accurate"


def test_bad_options_are_refused_before_the_run(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(ValueError, match="not part of a watch"), watch(out=tmp_path):
        pytest.fail("it began")
    with pytest.raises(ValueError, match="every must be a whole number"):
        watch(every=0)
    with pytest.raises(ValueError, match=r"must be a torch\.nn\.Module"):
        watch("model")


def test_a_negative_running_variance_is_named():
    model = network().eval()
    model.bn1.running_var[1] = -1
    with watch(model) as watched:
        model(torch.randn(4, 3, 8, 8))
    assert "'bn1' made NaN" in watched.failures[0] and "variance is negative" in watched.failures[0]


def test_a_gradient_that_underflows_is_told_though_the_kernel_is_accurate():
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(64, 4).half().mul(8).requires_grad_()
    with watch(model) as watched:
        model(x).backward(2.0**-22 * torch.randn_like(x))
    assert watched.passed and "underflows fp16" in str(watched)
