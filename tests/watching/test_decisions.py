"""Each problem has its step and cause, and its fix works in a new run."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from watching.runs import ByHand, network, train

import bnaudit
from bnaudit.watching import non_finite

watch = partial(bnaudit.watch, quiet=True, every=1)
OLD = Path(__file__).with_name("watch_v1.json")


def applied(code, model):
    exec(code, {"model": model, "torch": torch})
    return model


def distance(got, exact):
    return float(((got.double() - exact).norm() / exact.norm()).detach())


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_stall_leads_and_its_fix_ends_it(by_hand):
    class Moving(ByHand):
        momentum = 0.1

        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    def run(model):
        with watch(model, every=50) as watched, torch.no_grad():
            for step in range(120):
                model((normal(64, 4, 2, 2, seed=step) + 12).bfloat16())
        return watched

    model = nn.Sequential(Moving(4) if by_hand else nn.BatchNorm2d(4, momentum=0.1))
    watched = run(copy.deepcopy(model).bfloat16())
    (layer,) = watched.layers
    assert layer.cause == "stalled_statistics" and "fp32" in layer.remedy and "stall" in watched.failures[0]
    assert layer.drift.first_step == next(step for step, shift in layer.drift.history if shift > 0.1) > 5
    fixed = run(applied(layer.drift.explanation.fixes[0].code, model)).layers[0]
    assert fixed.drift is None or fixed.drift.shift < 1e-4
    assert float(next(model.buffers()).mean()) == pytest.approx(12, abs=0.05)


def test_a_kernels_error_has_its_first_step_and_the_facts_of_its_own_call():
    model = nn.Sequential(ByHand(4))
    with watch(model) as watched:
        for step in range(8):
            model(normal(8, 4, 5, 5, seed=step) + (0 if step < 3 else 100 * step))
        model.eval()(normal(64, 4, 5, 5))
    (layer,) = watched.layers
    assert (layer.first_step, layer.worst.n, layer.cause) == (3, 200, "one_pass_variance")
    assert layer.worst.offset == pytest.approx(100 * layer.step, rel=0.15)
    x = normal(8, 4, 5, 5) + 700
    exact = copy.deepcopy(model).double().train()(x.double())
    assert distance(model.train()(x), exact) > 1e-2
    applied(layer.explanation.fixes[0].code, model)
    assert distance(model(x), exact) < 1e-4


def test_an_accurate_layer_has_no_step_cause_or_remedy():
    with watch() as watched:
        train(network(), 2)
    assert {(layer.first_step, layer.cause, layer.remedy) for layer in watched.layers} == {(None, None, None)}


def test_torchs_channels_last_kernel_gets_its_cause_and_a_contiguous_input():
    model, x = (
        nn.Sequential(nn.BatchNorm2d(3)),
        (normal(32, 3, 64, 64) + 20).to(memory_format=torch.channels_last),
    )
    with watch(model) as watched:
        model(x)
    assert watched.layers[0].cause == "serial_summation" and "contiguous()" in watched.layers[0].remedy
    with watch(applied(watched.layers[0].explanation.fixes[0].code, model)) as again:
        model(x)
    assert again.passed


def test_an_input_that_has_lost_its_digits_is_not_blamed_on_the_kernel():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 64)), normal(256, 8).bfloat16()
    model[0].bias.data += 53
    exact = copy.deepcopy(model).double()(x.double())
    with watch(kept := bnaudit.keep_batchnorm_fp32(copy.deepcopy(model), "bf16")) as watched:
        before = distance(kept(x), exact)
    (layer,) = watched.layers
    assert (layer.verdict, layer.cause, layer.first_step, watched.outcome) == (
        "sound",
        "input_rounding",
        0,
        "fail",
    )
    assert layer.lost_digits.error == pytest.approx(before, rel=0.5)
    assert distance(applied(layer.lost_digits.explanation.fixes[0].code, model)(x), exact) < before / 10


def test_a_constant_channel_has_lost_nothing():
    x = normal(64, 4).index_fill(1, torch.tensor(0), 3.0).bfloat16()
    with watch(layer := nn.BatchNorm1d(4)) as watched:
        layer(x)
    assert watched.layers[0].lost_digits is None


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Linear(8, 8)

    def forward(self, x):
        return self.left(x) * x


def overflowing():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(8), Product(), nn.LayerNorm(8), nn.Linear(8, 64))


@pytest.mark.parametrize("is_at_once", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_an_overflow_is_traced_to_the_module_that_made_it_and_each_fix_holds(
    autocast, is_at_once, monkeypatch
):
    monkeypatch.setattr(non_finite, "is_read_at_once", lambda tensor: is_at_once)
    model, x, heard = overflowing(), normal(32, 8), []
    model[1].register_forward_hook(lambda *_: heard.append(1))
    model, x = (model, x) if autocast else (model.half(), x.half())
    with watch(model) as watched, torch.autocast("cpu", torch.half, enabled=autocast, cache_enabled=False):
        for step in range(3):
            model[1].left.weight.data *= 1e5 if step == 2 else 1
            model(x).float().sum().backward()
    event = watched.summary()["non_finite"][0]
    assert (event["step"], event["layer"], event["explanation"]["cause"]) == (2, "2", "range_overflow")
    assert (
        event["origin"].startswith("1")
        and len(heard) == 3
        and str(watched).startswith("FAIL  bnaudit watch: NaN")
    )
    fresh = overflowing()
    fresh[1].left.weight.data *= 1e5
    exact = copy.deepcopy(fresh).double()(x.double())
    with torch.autocast("cpu", torch.half, enabled=autocast):
        assert (
            distance(
                applied(
                    next(fix["code"] for fix in event["explanation"]["fixes"] if "keep_fp32" in fix["code"]),
                    fresh,
                )(x),
                exact,
            )
            < 0.01
        )


def test_a_nan_that_fp32_gives_too_is_not_put_down_to_fp16():
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    model = nn.Sequential(Root(), nn.LayerNorm(8)).half()
    with watch(model) as watched:
        model(normal(4, 8).half())
    event = watched.summary()["non_finite"][0]
    assert (event["origin"], event["explanation"]["cause"], event["explanation"]["fixes"]) == (
        "0",
        "invalid_operation",
        [],
    )


def test_an_overflow_after_the_last_norm_is_found_though_every_step_is_skipped():
    model, scaler = overflowing(), torch.amp.GradScaler("cpu")
    model[3].weight.data *= 1e5
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, every=100) as watched:
        for _ in range(3):
            with torch.autocast("cpu", torch.half):
                loss = model(normal(32, 8)).float().logsumexp(1).mean()
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
    event = watched.summary()["non_finite"][0]
    assert (watched.outcome, event["origin"], event["step"]) == ("fail", "3", 0)
    assert (event["outputs_spoiled"], event["last_spoiled"]) == (3, 2)


def test_gradients_that_overflow_whatever_the_loss_scale_fail_the_run():
    model = nn.Sequential(nn.LayerNorm(8))
    with watch(model, every=100) as watched:
        for _ in range(30):
            model(normal(4, 8)).backward(torch.full((4, 8), torch.inf))
            model.zero_grad()
    assert (watched.outcome, watched.summary()["non_finite"][0]["step"]) == ("fail", 0)


def test_running_the_model_again_leaves_all_that_its_forward_can_reach():
    generator, log = torch.Generator().manual_seed(0), []

    class Noisy(Product):
        def forward(self, x):
            log.append(torch.rand(1, generator=generator).item())
            return super().forward(x * 1e3)

    model = nn.Sequential(Noisy(), nn.LayerNorm(8)).half()
    with watch(model) as watched:
        model(normal(32, 8).half())
        state = generator.get_state()
    assert watched.summary()["non_finite"][0]["origin"] == "0"
    assert len(log) == 1 and torch.equal(generator.get_state(), state)


def test_widening_an_input_does_not_bring_its_digits_back():
    class Widening(nn.Module):
        def forward(self, x):
            return x.float()

    torch.manual_seed(0)
    model, causes = nn.Sequential(nn.Linear(8, 8), Widening(), nn.BatchNorm1d(8)), []
    model[0].bias.data += 100
    for is_mixed in (True, False):
        with watch(model) as watched, torch.autocast("cpu", enabled=is_mixed):
            model(normal(256, 8))
        causes.append(watched.layers[0].cause)
    assert causes == ["input_rounding", None]


def test_a_new_forward_goes_only_to_the_layers_that_it_was_tried_on():
    def build():
        faulty = [ByHand(4, lambda y: 1.02 * y) for _ in range(4)]
        return nn.Sequential(*faulty, ByHand(4, torch.relu))

    with watch(model := build()) as watched:
        model(normal(8, 4, 5, 5))
    with watch(applied(watched.layers[0].explanation.fixes[0].code, model)) as again:
        assert model(normal(8, 4, 5, 5)).min() == 0
    assert again.passed


def test_a_nan_between_samples_is_placed_exactly_in_a_deep_network():
    class Spoiler(nn.Module):
        def forward(self, x):
            return x / (step != 7)

    model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(8)), Spoiler(), nn.BatchNorm1d(3))
    with watch(model, every=100) as watched:
        for step in range(9):
            model(normal(8, 3, seed=step)).square().sum().backward()
    event = watched.summary()["non_finite"][0]
    assert (event["layer"], event["step"]) == ("9", 7)
    assert {layer.calls_seen for layer in watched.layers} == {9}


def test_errors_of_a_few_roundings_are_one_line_beside_a_nan():
    model = network().half()
    with watch(model) as watched:
        train(model, 3, before=lambda step, x: (x + 3).half() / (step != 2))
    assert any(layer.grade == "degraded" for layer in watched.layers)
    assert str(watched).startswith("FAIL  bnaudit watch: NaN or inf at step 2, from the data\n")
    assert str(watched).count("small errors") == 1


class GatedNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(normal(32).abs() + 0.5), 1e-6, formula

    def forward(self, x, gate=None):
        return self.formula(self, x, gate)


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def gated(layer, x, gate):
    return (layer.weight * rms(x.float()).to(x.dtype) * functional.silu(gate.float())).to(x.dtype)


def unusual(layer, x, gate):
    return (layer.weight * rms(x.float()) * gate.float().cos()).to(x.dtype)


def watched_gated(formula, dtype=torch.bfloat16, scale=1, **options):
    layer = GatedNorm(formula).to(dtype)
    layer.register_forward_hook(lambda *_: None)
    with watch(layer, **options) as watched:
        x, gate = (
            (normal(4, 6, 32, seed=k) * size).to(dtype).requires_grad_() for k, size in enumerate((scale, 1))
        )
        layer(x, gate=gate).float().square().sum().backward()
    return watched


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "formula",
    [
        gated,
        lambda m, x, gate: (m.weight * rms(x.float() * functional.silu(gate.float()))).to(x.dtype),
        lambda m, x, gate: ((1 + m.weight.float()) * rms(x.float()) * gate.sigmoid()).to(x.dtype),
        lambda m, x, gate: (m.weight * rms((x + gate).float()).to(x.dtype), x + gate)[0],
    ],
)
def test_a_sound_gated_layer_passes_with_its_gradients_judged(formula, dtype):
    watched = watched_gated(formula, dtype)
    assert watched.passed and watched.layers[0].errors.keys() == {"y", "dx", "dgate", "dweight"}


@pytest.mark.parametrize(
    ("formula", "scale", "output"),
    [
        (lambda m, x, gate: m.weight * rms(x) * functional.silu(gate), 300, "y"),
        (lambda m, x, gate: gated(m, x, gate.detach() + 0.5 * (gate - gate.detach())), 1, "dgate"),
    ],
)
def test_a_faulty_gated_layer_fails_with_a_fix(formula, scale, output):
    (layer,) = watched_gated(formula, torch.float16, scale).layers
    assert layer.grade == "broken" and layer.errors[output] > 0.3 and layer.explanation.fixes


def test_an_unknown_formula_passes_only_through_its_reference():
    def halved(layer, x, gate):
        return unusual(layer, x, gate) / 2

    outcomes = [
        watched_gated(formula, reference=reference).outcome
        for reference in (None, {GatedNorm: unusual}, {"Misspelt": unusual})
        for formula in (unusual, halved)
    ]
    assert outcomes == ["inconclusive", "inconclusive", "pass", "fail", "inconclusive", "inconclusive"]


@bnaudit.kernel(reference=lambda layer, x: x / x.abs().amax(-1, keepdim=True))
class Shrink(nn.Module):
    def forward(self, x):
        return x / x.amax(-1, keepdim=True)


def test_a_reference_on_the_class_judges_a_layer_that_does_not_look_like_a_norm():
    with watch() as watched:
        nn.Sequential(Shrink())(normal(4, 8))
    assert (watched.outcome, watched.layers[0].name) == ("fail", "0")


def test_a_stored_watch_opens_as_it_was_and_so_does_an_old_one(tmp_path, bnaudit_command):
    model = network(lambda width: ByHand(width, lambda y: 1.02 * y))
    with watch(model, out=tmp_path / "new") as watched:
        train(model, 3, before=lambda step, x: x / (step != 2))
    assert bnaudit.load(tmp_path / "new").summary() == json.loads(json.dumps(watched.summary()))
    old, stored = bnaudit.load(OLD), json.loads(OLD.read_text())
    assert old.passed == stored["passed"]
    assert [(each.name, each.errors) for each in old.layers] == [
        (x["name"], x["errors"]) for x in stored["layers"]
    ]
    for place in (OLD, tmp_path / "new"):
        assert bnaudit_command("report", place, "--out", tmp_path / "page.html").status == 0
        assert bnaudit.load(place).outcome.upper() in (tmp_path / "page.html").read_text()
