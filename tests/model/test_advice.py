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
    assert (result.advice.verdict, result.advice.code) == ("not_enough", "")
    assert "Within the bound: norms folded" in result.advice.text
    assert result.policy("folded").error < 2e-3 < 0.02 < result.policy("bn_fp32").error


def test_an_input_that_overflows_is_reported_and_no_kernel_is_blamed():
    model = networks.plain()
    model.conv1.weight.data *= 1e5
    audit = bnaudit.audit_model(networks.calibrate(model), inputs(), **QUICK)
    layer = audit.result().layers[1]
    assert layer.overflowing_inputs and layer.kernel_verdict == "unsupported"
    assert (audit.result().fragile, audit.advice.verdict) == (("bn1",), "not_enough")
    assert audit.summary()["results"][0]["policies"][1]["error"] is None
    assert "The input of 'bn1' reaches" in audit.advice.text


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
    given = bnaudit.audit_model(networks.calibrate(model), inputs(), max_error=0.1, **QUICK).advice
    assert given.verdict == "keep" and "the input of 'bn2' loses digits" in given.text


def test_all_safe_owns_up_to_a_near_tie_that_flips():
    x = torch.tensor([[1.0, 1.0001], [2.0, 1.0]])
    given = bnaudit.audit_model(nn.BatchNorm1d(2), x, **QUICK).advice
    assert given.verdict == "all_safe" and "All safe" not in given.text
    assert "top class changes for 1 of 2 samples (1 with all kept): too few samples to tell" in given.text


def test_bad_gradients_are_pointed_out_though_batch_norm_is_safe():
    model = networks.Custom(lambda m, x: (y := m.bn(x)) + (1000 * y).sin() / 1000, bn=nn.BatchNorm2d(3))
    given = bnaudit.audit_model(model, inputs(), train=True, steps=1, **QUICK).result(mode="train").advice
    assert given.verdict == "all_safe" and given.checked.gradient_error > 0.05
    assert "that is large" in given.text


@pytest.mark.parametrize(("gradient_error", "is_blamed"), [(0.025, False), (0.1, True)])
def test_a_chance_flip_of_a_relu_is_not_blamed_on_batch_norm(gradient_error, is_blamed):
    """One flip costs a small network about 0.02 in fp16, under whichever policy it happens."""
    request = bnaudit.audit_model(nn.BatchNorm2d(3), inputs(), **QUICK).request
    bounds = advice.Bounds.of(PolicyResult("bn_fp32", error=5e-4, gradient_error=7e-4), "fp16", request)
    assert bool(bounds.missed(PolicyResult("cast", error=5e-4, gradient_error=gradient_error))) == is_blamed


def test_advice_for_eval_says_what_training_would_meet_and_which_kernel_runs():
    model = nn.Sequential(nn.BatchNorm2d(3, momentum=0.001), nn.BatchNorm2d(3, momentum=1.0))
    x = (inputs() + 1).contiguous(memory_format=torch.channels_last)
    audit = bnaudit.audit_model(model, data=x, dtype="bf16", policy="cast", path="torch.cpu.channels_last")
    assert (
        "Training was not checked" in audit.advice.text and "1 of 2 layers could stall" in audit.advice.text
    )
    assert "the model runs torch.cpu.channels_last in 2 layers, which loses" in str(audit)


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
    missed = advice.Bounds.of(kept, "bf16", request).missed(replace(kept, **figures))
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
