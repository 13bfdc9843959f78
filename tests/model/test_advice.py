"""The verdicts on layers, and the advice, held against direct calculations."""

import copy
from dataclasses import replace

import pytest
import torch
from model import networks
from model.networks import inputs
from torch import nn
from watching.runs import ByHand, Frozen, network

import bnaudit
from bnaudit.model.policies import advice
from bnaudit.model.policies.bounds import Bounds
from bnaudit.model.records import PolicyResult

QUICK = {"path": "torch.cpu.contiguous"}


def error_of(cast, original, x, dtype=torch.float16):
    with torch.no_grad():
        exact = copy.deepcopy(original).double()(x.double())
        return float((cast(x.to(dtype)).double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_an_ordinary_model_is_all_safe(dtype):
    result = bnaudit.audit_model(networks.plain(), inputs(), dtype=dtype, **QUICK).result()
    assert [layer.name for layer in result.layers] == ["bn0", "bn1", "bn2"]
    assert (result.fragile, result.advice.verdict, result.advice.layers) == ((), "all_safe", ())


@pytest.mark.parametrize("advise", [False, True])
@pytest.mark.parametrize(
    ("build", "word"), [(networks.overflowing, "overflows"), (networks.underflowing, "underflows")]
)
def test_a_planted_layer_is_named_and_the_advice_cures_it(build, word, advise):
    model, x = build(), inputs()
    result = bnaudit.audit_model(model, x.split(4), advise=advise, **QUICK).result()
    assert result.fragile == result.advice.layers == ("bn1",)
    assert word in result.layers[1].reasons[0]
    fixed = eval(result.advice.code, {"bnaudit": bnaudit, "model": copy.deepcopy(model)})
    assert error_of(copy.deepcopy(model).half(), model, x) > 0.1
    assert error_of(fixed, model, x) == pytest.approx(result.advice.checked.error, rel=0.1)
    assert result.advice.checked.error < 2e-3
    assert fixed.bn0.weight.dtype == torch.float16


def test_an_underflow_that_eps_hides_is_counted_but_harmless():
    layer = bnaudit.audit_model(networks.underflowing(eps=1e-5), inputs(), **QUICK).result().layers[1]
    assert layer.underflowing == 6
    assert not layer.fragile


def test_bf16_holds_what_overflows_fp16():
    audit = bnaudit.audit_model(networks.overflowing(), inputs(), dtype="fp16,bf16", **QUICK)
    assert (audit.result("fp16").fragile, audit.result(torch.bfloat16).fragile) == (("bn1",), ())


def test_a_ruined_input_is_not_passed_off_as_cured():
    result = bnaudit.audit_model(networks.offset(), inputs(), policy="folded", advise=True, **QUICK).result()
    assert result.fragile == ("bn1",)
    assert (result.advice.verdict, result.advice.modules) == ("not_enough", ("conv1",))
    fixed = eval(result.advice.code, {"bnaudit": bnaudit, "model": networks.offset()})
    assert error_of(fixed, networks.offset(), inputs()) < 2e-3
    assert result.policy("folded").error < 2e-3 < 0.02 < result.policy("bn_fp32").error


def test_an_input_that_overflows_is_reported_and_no_kernel_is_blamed():
    model = networks.plain()
    model.conv1.weight.data *= 1e5
    audit = bnaudit.audit_model(networks.calibrate(model), inputs(), **QUICK)
    layer = audit.result().layers[1]
    assert layer.overflowing_inputs and layer.kernel_verdict == "unsupported"
    assert (audit.result().fragile, audit.advice.verdict) == (("bn1",), "not_enough")
    assert audit.summary()["results"][0]["policies"][1]["error"] is None
    assert audit.advice.modules == ("conv1",) and "its input reaches" in str(audit)


def test_a_functional_layer_is_kept_by_its_tensors():
    model, x = networks.Functional().eval(), inputs()
    given = bnaudit.audit_model(model, x, **QUICK).advice
    assert (given.verdict, given.layers) == ("keep", ("gamma", "mu", "sigma2"))
    assert error_of(eval(given.code, {"bnaudit": bnaudit, "model": copy.deepcopy(model)}), model, x) < 2e-3


def test_the_search_drops_a_fragile_layer_that_does_no_harm():
    model = networks.overflowing()
    model.conv2.weight.data[0] *= 2000
    model.head[2].weight.data[:, :4] = 0  # nothing reads the channel of bn2 that overflows
    networks.calibrate(model)
    plain, searched = (
        bnaudit.audit_model(model, inputs(), advise=a, **QUICK).result() for a in (False, True)
    )
    assert plain.fragile == plain.advice.layers == ("bn1", "bn2")
    assert searched.advice.layers == ("bn1",)


def test_the_search_does_not_trust_its_ranking():
    layers = bnaudit.audit_model(networks.plain(8), inputs(2), **QUICK).result().layers
    for needed in ({"bn0"}, {"bn7"}, {"bn2", "bn5"}):
        assert set(advice.search(layers, lambda kept, needed=needed: needed <= set(kept))[-1]) == needed
    # Keeping some can be worse than keeping none or all.
    assert len(advice.search(layers, lambda kept: len(kept) == 8)[-1]) == 8


def test_advice_from_the_first_batch_must_hold_on_the_rest():
    """The first batch sits on the running mean, where an infinite variance changes nothing."""
    model = nn.Sequential(nn.BatchNorm2d(3)).eval()
    model[0].running_var.fill_(1e6)
    model[0].bias.data.fill_(1)
    first = bnaudit.audit_model(model, 0 * inputs(), advise=True, **QUICK).advice
    both = bnaudit.audit_model(model, [0 * inputs(), 1000 * inputs()], advise=True, **QUICK).advice
    assert (first.verdict, both.verdict, both.layers) == ("all_safe", "keep", ("0",))


def test_a_stall_is_predicted_and_only_training_must_avoid_it():
    model, x = nn.Sequential(nn.BatchNorm1d(1, momentum=0.01)), torch.tensor([[9.0], [11.0]])
    audit = bnaudit.audit_model(model, x, dtype="bf16", train=True, advise=True, **QUICK)
    trained = audit.result(mode="train")
    assert (audit.result().fragile, trained.fragile, trained.advice.layers) == ((), ("0",), ("0",))
    real, low = copy.deepcopy(model).bfloat16(), x.bfloat16()
    for _ in range(3000):
        real(low)
    assert trained.layers[0].stall_shift == pytest.approx(10 - real[0].running_mean.item(), rel=0.3)


def test_bounds_apply_to_the_chosen_policies():
    def failures(**options):
        return bnaudit.audit_model(networks.overflowing(), inputs(), **options, **QUICK).failures

    assert ["all cast" in line for line in failures(max_error=0.01)] == [True]
    assert failures(max_error=0.01, policy="bn_fp32") == ()
    assert len(failures(max_error=1e-9, policy="bn_fp32")) == 1
    assert len(failures(max_error=1e-12, dtype="fp32")) == 1


def test_an_output_that_overflows_is_not_blamed_on_the_input():
    model = networks.plain()
    model.bn1.weight.data *= 5e4
    model.conv2.weight.data /= 5e4
    result = bnaudit.audit_model(model, inputs(), **QUICK).result()
    assert result.layers[1].reasons == ("its output overflows fp16",)
    assert result.advice.verdict == "not_enough" and "Folding" not in result.advice.text


def test_advice_that_meets_a_loose_bound_still_names_a_ruined_input():
    model = networks.overflowing()
    model.conv2.bias.data += 30
    given = bnaudit.audit_model(networks.calibrate(model), inputs(), max_error=0.1, **QUICK)
    assert given.advice.verdict == "keep" and "'bn2': rounding its input" in str(given)


def test_one_near_tie_that_flips_decides_nothing():
    x = torch.tensor([[1.0, 1.0001], [2.0, 1.0]])
    given = bnaudit.audit_model(nn.BatchNorm1d(2), x, **QUICK).advice
    assert (given.verdict, given.outcome, given.checked.changed) == ("all_safe", "inconclusive", 1)


def test_bad_gradients_are_pointed_out_though_batch_norm_is_safe():
    model = networks.Custom(lambda m, x: (y := m.bn(x)) + (1000 * y).sin() / 1000, bn=nn.BatchNorm2d(3))
    given = bnaudit.audit_model(model, inputs(), train=True, steps=1, **QUICK).result(mode="train").advice
    assert given.verdict == "all_safe" and given.checked.gradient_error > 0.05
    assert given.outcome == "inconclusive"


@pytest.mark.parametrize(("gradient_error", "is_blamed"), [(0.025, False), (0.1, True)])
def test_a_chance_flip_of_a_relu_is_not_blamed_on_batch_norm(gradient_error, is_blamed):
    """One flip costs a small network about 0.02 in fp16, under whichever policy it happens."""
    request = bnaudit.audit_model(nn.BatchNorm2d(3), inputs(), **QUICK).request
    bounds = Bounds.of(PolicyResult("bn_fp32", error=5e-4, gradient_error=7e-4), "fp16", request)
    assert bool(bounds.missed(PolicyResult("cast", error=5e-4, gradient_error=gradient_error))) == is_blamed


def test_training_is_covered_by_default_and_its_layers_at_risk_are_named():
    model = nn.Sequential(nn.BatchNorm2d(3, momentum=0.001), nn.BatchNorm2d(3, momentum=1.0))
    audit = bnaudit.audit_model(model, inputs() + 1, dtype="bf16", max_error=0.02)
    trained = audit.result(mode="train")
    assert (trained.advice.outcome, trained.advice.layers, audit.advice.layers) == ("fail", ("0",), ())
    assert "'0': its running statistics can stall" in str(audit)
    assert audit.outcome == "inconclusive" and audit.failures == ()  # which are of what was asked for


def test_a_model_that_cannot_train_is_audited_in_eval_and_says_so():
    model = nn.BatchNorm1d(2).eval()
    audit = bnaudit.audit_model(model, torch.ones(1, 2))
    assert [result.mode for result in audit.results] == ["eval"]
    assert "Training was not audited" in audit.warnings[0]


def test_the_number_of_samples_that_is_asked_for_is_enough():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)).eval()
    few = bnaudit.audit_model(model, inputs(), train=False).advice
    enough = bnaudit.audit_model(model, inputs(few.samples_needed), train=False).advice
    assert (few.outcome, few.samples_needed, enough.outcome) == ("inconclusive", 130, "pass")
    assert bnaudit.audit_model(model, samples=200, input_shape="3,8,8").outcome == "inconclusive"


def test_a_harm_that_first_shows_in_a_later_batch_is_traced_there():
    batches = [inputs(), 100 * inputs()]
    conv, norm = networks.plain().conv0, nn.BatchNorm2d(6, track_running_stats=False)
    conv.weight.data *= 1e3
    model = networks.Custom(lambda m, x: m.bn(m.conv(x)), conv=conv, bn=norm)
    given = bnaudit.audit_model(model.eval(), batches, train=False).advice
    assert (given.modules, given.checked.detail) == (("conv",), "from batch 2 on")


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"gradient_error": 0.58}, "gradient error"),
        ({"agreement": 0.9}, "100 of 1,000"),
        ({"agreement": 0.987}, ""),
    ],
)
def test_a_policy_that_is_clearly_worse_than_keeping_all_is_not_advised(figures, words):
    request = bnaudit.audit_model(nn.BatchNorm2d(3), inputs(), **QUICK).request
    kept = PolicyResult("bn_fp32", error=0.01, gradient_error=0.34, agreement=0.99, classified=1000)
    missed = Bounds.of(kept, "bf16", request).missed(replace(kept, **figures))
    assert words in missed and bool(words) == bool(missed)


@pytest.mark.parametrize("norm", [Frozen, ByHand])
def test_a_layer_that_calls_no_operator_is_judged_at_its_boundary_and_cured(norm):
    model, x = network(norm).eval(), torch.randn(4, 3, 8, 8)
    model.conv1.weight.data *= 1000
    list(model.bn1.buffers())[-1].fill_(1e6)
    audit = bnaudit.audit_model(model, x, **QUICK)
    result = audit.result()
    assert ([layer.kernel for layer in result.layers], audit.unaudited) == (["its own code"] * 2, ())
    assert result.fragile == result.advice.layers == ("bn1",)
    assert result.layers[0].eps == (1e-3 if norm is Frozen else 1e-5)
    assert (
        error_of(eval(result.advice.code, {"bnaudit": bnaudit, "model": copy.deepcopy(model)}), model, x)
        < 3e-3
    )
    trained = bnaudit.audit_model(network(norm), x, train=True, steps=1, **QUICK).result(mode="train")
    assert [(layer.training, bool(layer.dy_strides)) for layer in trained.layers] == [
        (norm is ByHand, True)
    ] * 2
