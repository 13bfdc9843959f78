"""Each policy's figures, against the same thing done by hand."""

import copy
import pickle

import pytest
import torch
from model import networks
from model.networks import Custom, inputs, seeded
from torch import nn
from torch.nn import functional

import bnaudit
from bnaudit.casting.arithmetic import Arithmetic
from bnaudit.errors import InputError
from bnaudit.model.policies.operators import LowPrecisionOperators

QUICK = {"path": "torch.cpu.contiguous"}


def distance(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_eval_figures_match_direct_runs(dtype):
    model, x = networks.plain(), inputs()
    exact = copy.deepcopy(model).double()(x.double())
    kept, fused = copy.deepcopy(model).to(dtype), copy.deepcopy(model)
    for index in range(3):
        conv, norm = f"conv{index}", f"bn{index}"
        kept.add_module(norm, getattr(model, norm))
        fused.add_module(conv, nn.utils.fuse_conv_bn_eval(getattr(model, conv), getattr(model, norm)))
        fused.add_module(norm, nn.Identity())
    by_operator = x
    for layer in (*model[:-1], *model.head):
        is_low = isinstance(layer, nn.Conv2d | nn.Linear)
        by_operator = (
            copy.deepcopy(layer).to(dtype)(by_operator.to(dtype)).float() if is_low else layer(by_operator)
        )
    direct = {
        "fp32": model(x),
        "cast": copy.deepcopy(model).to(dtype)(x.to(dtype)),
        "bn_fp32": kept(x.to(dtype)),
        "autocast": torch.autocast("cpu", dtype)(model)(x),
        "ops": by_operator,
        "folded": fused.to(dtype)(x.to(dtype)),
    }
    result = bnaudit.audit_model(model, x, dtype=dtype, policy="all", native=True, **QUICK).result()
    expected = {name: pytest.approx(distance(y, exact), rel=1e-6) for name, y in direct.items()}
    assert {policy.policy: policy.error for policy in result.policies} == expected


def test_training_figures_match_direct_runs():
    model, batches = networks.plain(), [(inputs(seed=seed), torch.arange(8)) for seed in (3, 4)]
    gradients, models = (
        [],
        [copy.deepcopy(model).to(dtype).train() for dtype in (torch.bfloat16, torch.float64)],
    )
    for each in models:
        dtype, steps = each.bn0.weight.dtype, []
        for x, labels in batches:
            logits = each(x.to(dtype))
            loss = functional.cross_entropy(logits.to(torch.promote_types(dtype, torch.float32)), labels)
            steps += [gradient.flatten() for gradient in torch.autograd.grad(loss, list(each.parameters()))]
        each(x.to(dtype))
        gradients.append(torch.cat(steps))
    shifts = []
    for name in ("bn0", "bn1", "bn2"):
        got, exact = (getattr(each, name) for each in models)
        std = (exact.running_var + 1e-5).sqrt()
        shifts += [
            (got.running_mean - exact.running_mean) / std,
            (got.running_var.double() + 1e-5).sqrt() / std - 1,
        ]
    audit = bnaudit.audit_model(model, batches, dtype="bf16", train=True, steps=3, native=True, **QUICK)
    cast = audit.result(mode="train").policy("cast")
    assert cast.gradient_error == pytest.approx(distance(*gradients), rel=1e-6)
    assert cast.drift[2:] == (pytest.approx(float(torch.cat(shifts).abs().max())),)


def test_loss_scaling_saves_small_fp16_gradients_and_backs_off_from_large_ones():
    for gain in (1e-4, 100.0):
        model = Custom(
            lambda m, x, gain=gain: m.conv(m.bn(x)) * gain, conv=nn.Conv2d(3, 3, 1), bn=nn.BatchNorm2d(3)
        )
        result = bnaudit.audit_model(model, inputs(), train=True, steps=1, **QUICK).result(mode="train")
        assert result.policy("cast").gradient_error < 5e-3


def test_every_format_drops_the_same_units():
    def forward(m, x):
        y = m.drop(m.bn(x))
        return y * (1 + torch.rand(8, 1, 1, 1, dtype=y.dtype)) + torch.randn_like(y)

    model = Custom(forward, bn=nn.BatchNorm2d(3), drop=nn.Dropout())
    result = bnaudit.audit_model(model, inputs(), train=True, steps=1, policy="autocast", **QUICK).results[1]
    assert max(policy.error for policy in result.policies) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_widened_convolution_is_the_exact_one_rounded(dtype):
    x, weight = inputs().to(dtype), inputs(4, seed=3)[:, :, :3, :3].to(dtype)
    with Arithmetic():
        y = functional.conv2d(x, weight)
        with pytest.raises(RuntimeError):
            functional.conv2d(x, weight.float())
    assert y.dtype == dtype
    assert (y == functional.conv2d(x.double(), weight.double()).to(dtype)).float().mean() > 0.99


def test_accuracy_and_agreement_are_counted():
    model, x = networks.overflowing(), inputs(32)
    with torch.no_grad():
        truth, broken = model(x).argmax(1), copy.deepcopy(model).half()(x.half()).argmax(1)
    labels = torch.cat([truth[:16], (truth[16:24] + 1) % 10, torch.full((8,), -1)])
    audit = bnaudit.audit_model(model, (x, labels), max_accuracy_drop=5, **QUICK)
    result, right = audit.result(), int((broken == labels).sum())
    assert (result.labelled, result.reference_accuracy) == (24, 16 / 24)
    assert result.policy("cast").agreement == (broken == truth).sum().item() / 32
    assert result.policy("cast").accuracy_drop == pytest.approx(100 * (16 - right) / 24)
    assert ["accuracy drop" in line for line in audit.failures] == [True]


def test_a_small_output_is_not_hidden_by_a_large_one():
    model = Custom(lambda m, x: {"large": 1000 * x, "rest": [m.net(x)]}, net=networks.overflowing())
    assert bnaudit.audit_model(model, inputs(), **QUICK).result().policy("cast").error > 0.1


def test_a_policy_that_cannot_run_is_a_result_and_fails_the_bound():
    def forward(m, x):
        return m.conv(m.bn(x) + torch.ones(8))

    audit = bnaudit.audit_model(
        Custom(forward, bn=nn.BatchNorm2d(3), conv=nn.Conv2d(3, 3, 1)), inputs(), max_error=1, **QUICK
    )
    assert "RuntimeError" in audit.result().policy("cast").failure
    assert (len(audit.failures), audit.advice.verdict) == (2, "not_enough")


def test_operators_run_low_in_every_spelling_and_statistics_still_move():
    x, norm = torch.full((2, 1), 1 / 3), nn.BatchNorm1d(1)
    rounded = (x.half() + x.half()).float()
    with LowPrecisionOperators({"add", "batch_norm"}, torch.float16):
        in_place = x.clone()
        in_place += x
        sums = [x + x, torch.add(x, other=x), in_place]
        product = x * x
        norm(x)
    assert all(torch.equal(total, rounded) for total in sums) and torch.equal(product, x * x)
    assert norm.running_mean.item() == pytest.approx(1 / 30, rel=2e-3)


def test_an_operator_that_is_never_called_is_refused():
    with pytest.raises(InputError, match=r"never calls the operator 'conv'; it calls .*conv2d"):
        bnaudit.audit_model(networks.plain(), inputs(), low_precision_ops="conv", **QUICK)


@pytest.mark.parametrize(
    ("forward", "detail"),
    [
        (lambda m, x: m.b(m.up(m.a(m.conv(x)))), "2 of 2"),
        (lambda m, x: m.c(m.linear(m.a(m.conv(x)).mean((2, 3)))), "2 of 2"),
        (lambda m, x: m.b(m.up(m.a(m.conv(x).relu_()))), "1 of 2"),
        (lambda m, x: m.b(m.up(m.a(y := m.conv(x)) + y)), "1 of 2"),
        (lambda m, x: (y := m.conv(x), m.b(m.up(m.a(y)))), "1 of 2"),
        (lambda m, x: m.b(m.up(m.a(m.a(m.conv(x))))), "1 of 3"),
        (lambda m, x: m.b(m.up(m.a(m.conv(x)) + m.conv(-x))), "1 of 2"),
    ],
)
def test_folding_follows_the_data(forward, detail):
    def build():
        layers = {"conv": nn.Conv2d(3, 4, 1, bias=False), "up": nn.ConvTranspose2d(4, 6, 2, groups=2)}
        norms = {
            "a": networks.WithActivation(4),
            "b": nn.BatchNorm2d(6, affine=False),
            "c": nn.BatchNorm1d(2),
        }
        for norm in norms.values():
            norm.running_var.uniform_(0.5, 2), norm.running_mean.normal_()
        return Custom(forward, linear=nn.Linear(4, 2), **layers, **norms)

    folded = bnaudit.audit_model(seeded(build), inputs(), policy="folded", **QUICK).result().policy("folded")
    assert (folded.detail, folded.failure) == (f"{detail} calls folded", "")
    assert folded.error < 2e-3


def test_kept_layers_are_never_rounded():
    model = networks.overflowing().train()
    model(inputs()).sum().backward()
    before = copy.deepcopy(model.state_dict())
    assert bnaudit.keep_batchnorm_fp32(model, "bf16") is model
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[name] if name.startswith("bn") else before[name].bfloat16())
        assert (tensor.dtype == before[name].dtype) == name.startswith("bn")
    assert all(parameter.grad.dtype == parameter.dtype for parameter in model.parameters())
    assert model(inputs().bfloat16()).dtype == torch.bfloat16


def test_subclasses_and_frozen_layers_still_run_when_kept():
    model = nn.Sequential(
        nn.Sequential(networks.WithActivation(3), networks.Frozen(3)), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
    )
    model = pickle.loads(pickle.dumps(bnaudit.keep_batchnorm_fp32(model, torch.half, "0")))
    dtypes = [
        model[0][0].weight,
        model[0][1].running_var,
        model[0][0].act.weight,
        model[2].weight,
        model(inputs().half()),
    ]
    assert [tensor.dtype for tensor in dtypes] == [torch.float32] * 2 + [torch.float16] * 3


@pytest.mark.parametrize(
    ("layer", "message"), [("bn11", "did you mean bn1"), ("conv0", "no batch norm"), (1, "by name")]
)
def test_a_bad_layer_name_changes_nothing(layer, message):
    model = networks.plain()
    with pytest.raises(InputError, match=message):
        bnaudit.keep_batchnorm_fp32(model, "fp16", ["bn0", layer])
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_model_that_is_already_rounded_gets_a_warning():
    assert (
        "already in 16 bits" in bnaudit.audit_model(networks.plain(1).half(), inputs(), **QUICK).warnings[0]
    )
    with pytest.warns(UserWarning, match="recovers nothing"):
        bnaudit.keep_batchnorm_fp32(networks.plain(1).half(), "fp16")


def test_the_reference_stays_float64_where_the_model_asks_for_fp32():
    def forward(m, x):
        padded = torch.zeros(8, 3, 8, 8).index_add(0, torch.arange(8), m.bn(m.conv(x).float()))
        return padded @ m.mixer

    model = seeded(lambda: Custom(forward, conv=nn.Conv2d(3, 3, 1), bn=nn.BatchNorm2d(3)))
    model.mixer, x = inputs()[0, 0], inputs()  # a plain attribute, which no cast reaches
    wide = copy.deepcopy(model).double()
    with torch.no_grad():
        direct = distance(copy.deepcopy(model)(x), wide.bn(wide.conv(x.double())) @ model.mixer.double())
    result = bnaudit.audit_model(model, x, train=True, steps=1, **QUICK).result(mode="train")
    assert result.policy("fp32").error == pytest.approx(direct, rel=1e-6)
    assert 0 < result.policy("fp32").gradient_error < 1e-5
    assert result.policy("cast").failure and not result.policy("bn_fp32").failure


def test_autocast_reaches_into_torchs_attention():
    layer = seeded(lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    audit = bnaudit.audit_model(
        nn.Sequential(nn.BatchNorm1d(8), layer), inputs()[:, 0], policy="autocast", **QUICK
    )
    assert audit.result().policy("autocast").error > 100 * audit.result().policy("fp32").error
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("name", ["bn1", "module.bn1"])
def test_a_parallel_model_takes_names_with_or_without_its_prefix(name):
    model = bnaudit.keep_batchnorm_fp32(nn.DataParallel(networks.plain()), "fp16", name).module
    assert (model.bn0.weight.dtype, model.bn1.weight.dtype) == (torch.float16, torch.float32)


def test_keeping_nothing_is_not_silent():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    with pytest.warns(UserWarning, match=r"no batch-norm layer.*layers=\['1', \.\.\.\]"):
        bnaudit.keep_batchnorm_fp32(model, "bf16")


def test_an_output_that_is_masked_with_minus_inf_has_finite_gradients():
    model = Custom(lambda m, x: m.bn(x).masked_fill(x > 1, -torch.inf), bn=nn.BatchNorm2d(3))
    assert bnaudit.audit_model(model, inputs()).result(mode="train").policy("cast").gradient_error < 0.01
