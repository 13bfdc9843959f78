"""For the other ops: the compiled scorer against the plain one and mpmath, and those against autograd."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bnaudit_reference import exact, float64

from bnaudit.cases.case import Case, Conventions
from bnaudit.cases.recipe import ALL_STRIDES, BASIC_VALUES, WEIGHTS, Recipe, Strides
from bnaudit.floats.arrays import decode, encode
from bnaudit.floats.formats import BF16
from bnaudit.inputs import expand
from bnaudit.measure import row_scorer
from bnaudit.measure.plain import PlainMeasure, by_reference
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.measure.spot_check import spot_check_case
from bnaudit.norms.ops import NORMS
from bnaudit.norms.outputs import FULL_SIZE

OTHERS = list(NORMS)[1:]
each_op = pytest.mark.parametrize("op", OTHERS)
SHAPES = [
    (3, 6, 5),
    (2, 4, 3, 7),
    (5, 12, 1, 2),
    (1, 6, 16),
    (2, 2, 1100),
    (70, 6, 8),
    (2, 6, 2, 3, 4),
    (9, 24, 1),
    (2, 6, 19, 37),
]


def drawn(op, seed, dtypes=("fp32", "fp16", "bf16"), shapes=SHAPES):
    pick = random.Random(seed).choice
    dtype = pick(dtypes)
    return Recipe(dtype, "cast" if dtype == "fp64" else pick(["fp32", "cast"])).but(
        op=op, shape=pick(shapes), groups=pick([1, 2, 3, 6]),
        values=pick([*BASIC_VALUES, "outlier_features"]),
        offset=pick([0, 3, 200]), scale=pick([-9, 0, 4]), weights=pick(WEIGHTS), running="matching",
        strides=Strides(pick(ALL_STRIDES), pick(ALL_STRIDES)), seed=seed,
    )  # fmt: skip


@each_op
def test_the_references_agree_with_autograd(op):
    case = expand(
        Recipe("fp64", "cast").but(op=op, shape=(3, 6, 5), groups=2, offset=2, running="matching"), fused=True
    )
    t = {name: torch.tensor(a, requires_grad="running" not in name) for name, a in case.tensors().items()}
    total = t["x"] + t["z"]
    y = getattr(F, op)(*(({**t, "x": total} | case.options())[name] for name in NORMS[op].arguments))
    torch.autograd.backward([y, total], [t["dy"], t["dsum"]])
    right = {"y": y, "x_plus_z": total, **{name: t[name] for name in t if "running" in name}}
    right |= {f"d{name}": t[name].grad for name in t.keys() & {"x", "z", "weight", "bias"}}
    for reference in (float64, exact):
        answers = by_reference(reference, case, Conventions())
        assert answers.keys() - {"save_mean", "save_invstd"} == right.keys()
        for name, tensor in right.items():
            np.testing.assert_allclose(answers[name].astype(float), tensor.detach(), rtol=1e-11, atol=1e-13)


@each_op
@pytest.mark.parametrize("seed", range(40))
def test_the_fused_scorer_agrees_with_the_plain_one(op, seed, monkeypatch):
    monkeypatch.setattr(row_scorer, "_BATCH_ELEMENTS", 300)  # so that there are several batches and threads
    recipe, flags = drawn(op, seed), random.Random(-seed)
    names = (
        "rounds_before_weight",
        "one_plus_weight",
        "rounds_sum",
        "saves_variance",
        "momentum_weights_old",
    )
    conventions = Conventions(**{name: flags.random() < 0.3 for name in names})
    case = expand(recipe, fused=seed % 3 == 0)
    plain, noise = PlainMeasure(case, conventions), np.random.default_rng(seed)
    formats = {name: recipe.format if name in FULL_SIZE else recipe.parameter_format for name in plain.exact}
    outputs = {
        name: encode(
            np.clip(
                right + 3 * plain.allowance(name, formats[name]) * noise.uniform(-1, 1, right.shape),
                -6e4,
                6e4,
            ),
            formats[name],
        )
        for name, right in plain.exact.items()
    }
    errors = scorer_for(case, conventions, threads=1 + seed % 2).score(outputs)
    assert errors.keys() == outputs.keys()
    for name, error in errors.items():
        ratios = plain.ratios(name, decode(outputs[name]), formats[name])
        assert error.ratio == pytest.approx(ratios.max(), rel=2e-3, abs=1e-3), name
        assert ratios[error.index] == pytest.approx(ratios.max(), rel=2e-3, abs=1e-3), name


@each_op
@pytest.mark.parametrize("seed", range(6))
def test_it_agrees_with_mpmath_in_fp64_too(op, seed):
    case = expand(drawn(op, seed, ["fp64"] if seed % 3 else ["fp32"], SHAPES[:4]), fused=not seed)
    assert spot_check_case(case).worst_share < 1e-3


@pytest.mark.parametrize("op", ["group_norm", "instance_norm"])
@pytest.mark.parametrize("image", [2, 15, 16, 17, 255, 700, 1024, 1025, 2500])
def test_each_value_gets_its_own_channels_parameters(op, image):
    case = expand(Recipe().but(op=op, shape=(2, 6, image), groups=2))
    exact_answers = PlainMeasure(case, Conventions()).exact
    errors = scorer_for(case).score({name: right.astype(np.float32) for name, right in exact_answers.items()})
    assert errors.keys() >= {"y", "dx", "dweight", "dbias"}
    assert max(error.ratio for error in errors.values()) <= 1


@each_op
def test_an_error_of_a_few_hundred_fp64_roundings_is_seen_in_each_output(op):
    case = expand(Recipe("fp64", "cast").but(op=op, shape=(3, 6, 5), groups=2, offset=2, gradient="offset"))
    right = {name: values.astype(float) for name, values in by_reference(exact, case, Conventions()).items()}
    errors = scorer_for(case).score({name: values * (1 + 2.0**-40) for name, values in right.items()})
    assert {error.verdict for error in errors.values()} == {"lossy"}


def test_inputs_without_an_exact_answer_are_refused():
    case = expand(Recipe().but(op="layer_norm", shape=(4, 8)))
    case.x[2] = 1
    with pytest.raises(ValueError, match="row 2 has variance 0"):
        scorer_for(replace(case, eps=0.0)).score({"y": case.x})
    case.x[3, 0] = np.nan
    with pytest.raises(ValueError, match=r"NaN or inf in the inputs \(x\)"):
        scorer_for(case).score({"y": case.x})


LLAMA = Conventions(rounds_before_weight=True)


def test_a_declared_rounding_excuses_no_sum():
    x, dy = np.ones((32768, 1)), np.tile([256.0, 1, -256, 0], 8192)[:, None]
    tensors = {name: encode(t, BF16) for name, t in {"x": x, "dy": dy, "weight": np.ones(1)}.items()}
    scorer = scorer_for(Case(op="rms_norm", **tensors), LLAMA)
    verdicts = [scorer.score({"dweight": encode(np.array([v]), BF16)})["dweight"].verdict for v in (8192, 0)]
    assert verdicts == ["sound", "wrong"]


def test_nor_a_sum_for_dx():
    x, dy = np.ones((1, 4096)), np.tile([256.0, 1, -256, 0], (1, 1024))
    tensors = {name: encode(t, BF16) for name, t in {"x": x, "dy": dy, "weight": np.ones(4096)}.items()}
    scorer = scorer_for(Case(op="rms_norm", **tensors), LLAMA)
    verdicts = [scorer.score({"dx": encode(dx, BF16)})["dx"].verdict for dx in (dy - 0.25, dy)]
    assert verdicts == ["sound", "lossy"]


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("seed", range(30))
def test_autograd_through_the_declared_rounding_is_sound(op, seed):
    recipe = drawn(op, seed, ("fp16", "bf16"), [*SHAPES, (3000, 8), (2, 5000)]).but(params="cast")
    case = expand(recipe.but(weights="normal") if recipe.weights == "absent" else recipe)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[recipe.dtype]
    x, dy, weight = (torch.tensor(decode(t)).to(dtype) for t in (case.x, case.dy, case.weight))
    wide = x.requires_grad_().float()
    c = wide - wide.mean(-1, keepdim=True) if op == "layer_norm" else wide
    xh = (c * torch.rsqrt(c.square().mean(-1, keepdim=True) + case.eps)).to(dtype)
    (xh * weight).backward(dy)
    dweight = (dy * xh.detach()).double().reshape(-1, len(weight)).sum(0)
    got = {"dx": x.grad.double(), "dweight": dweight}
    errors = scorer_for(case, LLAMA).score({name: encode(t.numpy(), case.format) for name, t in got.items()})
    assert {error.verdict for error in errors.values()} == {"sound"}
