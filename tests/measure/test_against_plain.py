"""The compiled scorer is held to the plain measure, and to mpmath."""

import os
import subprocess
import sys

import numpy as np
import pytest
from bnaudit_reference import exact
from measure.drawn import NARROW_DTYPES, SMALL_SHAPES, TILED_SHAPES, laid_out, noisy_outputs, wide_recipes

from bnaudit.cases.case import Case, Conventions, Outputs
from bnaudit.cases.recipe import ALL_STRIDES, Recipe, Strides
from bnaudit.floats.arrays import decode, encode, format_of, round_to, ulp
from bnaudit.floats.formats import FORMATS, FP64
from bnaudit.inputs import expand
from bnaudit.inputs.expansion import expand_distinct, with_residual
from bnaudit.measure import scorer
from bnaudit.measure.plain import PlainMeasure, reference_arguments
from bnaudit.measure.repeats import RepeatScorer
from bnaudit.measure.scorer import Scorer
from bnaudit.measure.spot_check import spot_check_case
from bnaudit.results import LIMIT, ULP_BIN_EDGES

CONVENTIONS = (
    Conventions(),
    Conventions(biased_running_var=True, momentum_weights_old=True),
    Conventions(saves_variance=True),
)


def close(value):
    return pytest.approx(value, rel=1e-3, abs=1e-300)  # figures are stored to four digits


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("fused", [False, True])
def test_ratios_agree_on_wide_inputs_in_every_layout(dtype, fused):
    verdicts = set()
    for recipe in wide_recipes(dtype, 105, SMALL_SHAPES + TILED_SHAPES):
        case, conventions = expand(recipe, fused=fused), CONVENTIONS[recipe.seed // 15 % 3]
        outputs = noisy_outputs(
            case, PlainMeasure(case, conventions), (0.3, 3, 3000)[recipe.seed % 7 % 3], recipe.seed
        )
        plain, errors = PlainMeasure(case, conventions, outputs), Scorer(case, conventions).score(outputs)
        assert errors.keys() == outputs.keys()
        for name, error in errors.items():
            ratios = plain.ratios(name, decode(outputs[name]), format_of(outputs[name]))
            assert error.ratio == pytest.approx(ratios.max(), rel=1e-3, abs=1e-4), (name, recipe)
            assert ratios[error.index] == pytest.approx(ratios.max(), rel=1e-3, abs=1e-4), (name, recipe)
            assert error.got == decode(outputs[name])[error.index]
            assert (error.verdict == "sound") == (ratios.max() <= LIMIT)
            verdicts.add(error.verdict)
    assert verdicts == {"sound", "lossy", "wrong"}


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("strides", ALL_STRIDES)
def test_the_plain_figures_agree(dtype, strides):
    case = expand(Recipe(dtype, shape=(5, 10, 11, 13), offset=300, strides=Strides(strides, "channels_last")))
    plain = PlainMeasure(case, Conventions())
    outputs = noisy_outputs(case, plain, 5, seed=0)
    errors = Scorer(case).score(outputs)
    for name in ("y", "dx", "running_var", "dweight"):
        fmt, right, figures = format_of(outputs[name]), plain.exact[name], errors[name]
        error = decode(outputs[name]) - right
        relative, ulps = error / np.maximum(abs(right), fmt.smallest_normal), error / ulp(right, fmt)
        for kind, values in (("abs", error), ("rel", relative), ("ulp", ulps)):
            assert getattr(figures, f"max_{kind}") == close(abs(values).max()), (name, kind)
            assert getattr(figures, f"rms_{kind}") == close(np.sqrt((values**2).mean())), (name, kind)
        assert figures.bias_ulp == close((np.where(right >= 0, ulps, -ulps)).mean())
        assert (
            list(figures.histogram) == np.bincount(np.searchsorted(ULP_BIN_EDGES, abs(ulps).ravel())).tolist()
        )
        assert figures.ill_conditioned == (plain.allowance(name, fmt) >= abs(right)).sum()
        assert figures.elements == right.size
        assert figures.relative == close(np.linalg.norm(error) / np.linalg.norm(right))
    rounding = round_to(plain.exact["y"], case.format) - plain.exact["y"]
    assert errors["y"].rounding == close(np.linalg.norm(rounding) / np.linalg.norm(plain.exact["y"]))


def unsampled(errors):
    sampled = ("rms_abs", "rms_rel", "rms_ulp", "bias_ulp", "histogram", "rounding", "index")
    return {name: {k: v for k, v in e.fields().items() if k not in sampled} for name, e in errors.items()}


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("noise", [0.3, 3000])
def test_going_across_the_channels_changes_no_figure(dtype, fused, noise, monkeypatch):
    monkeypatch.setattr(scorer, "SAMPLE", 2000)  # only a sparse sample is taken that way
    recipe = Recipe(dtype, "cast", (3, 83, 13, 17), offset=4, spread=3)
    case = expand(recipe, fused=fused)
    outputs = noisy_outputs(case, PlainMeasure(case, Conventions()), noise, seed=4)
    outputs["dx"][2, 37, 5, 6] = encode(np.nan, case.format)

    def scored(layout):
        inputs = expand(recipe.but(strides=Strides.uniform(layout)), fused=fused)
        return Scorer(inputs).score({name: laid_out(array, layout) for name, array in outputs.items()})

    along, across = scored("contiguous"), scored("channels_last")
    assert across["dx"].index == (2, 37, 5, 6)
    for name, error in along.items():
        assert (across[name].index, across[name].histogram) == (error.index, error.histogram)
        for figure, value in error.fields().items():
            assert getattr(across[name], figure) == (close(value) if isinstance(value, float) else value), (
                figure
            )


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("spoilt", [None, "y", "dweight"])
def test_repeated_channels_are_judged_as_the_whole_would_be(layout, fused, spoilt):
    recipe = Recipe("fp16", shape=(5, 45, 9, 7), values="trained", offset=14, strides=Strides.uniform(layout))
    case, repeat = expand(recipe, fused=fused), np.arange(45) % recipe.one_copy().channels
    noisy = noisy_outputs(case, PlainMeasure(case, Conventions()), 3, seed=5)
    noisy["dx"][1, 3, 2, 2] = np.nan
    outputs = {name: laid_out(a.take(repeat, int(a.ndim > 1)), layout) for name, a in noisy.items()}
    if spoilt:  # in the last copy alone
        outputs[spoilt][(4, 44, 8, 6) if spoilt == "y" else 44] = 1000
    one = expand_distinct(recipe)
    errors = RepeatScorer(with_residual(one, recipe) if fused else one, Conventions()).score(Outputs(outputs))
    for name, whole in unsampled(Scorer(case).score(outputs)).items():
        assert unsampled(errors)[name] == {
            k: close(v) if isinstance(v, float) else v for k, v in whole.items()
        }
    assert errors["dx"].non_finite == 3
    assert not spoilt or (errors[spoilt].got, errors[spoilt].index[spoilt == "y"]) == (1000, 44)


@pytest.mark.slow
def test_the_figures_are_the_same_without_wide_vectors_or_fp16_instructions(tmp_path):
    plainest = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = "every_16_bit or going_across or ratios_agree"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, env=os.environ | plainest, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("dtype", FORMATS)
def test_mpmaths_answers_score_nothing(dtype):
    for recipe in wide_recipes(dtype, 64):
        assert spot_check_case(expand(recipe, fused=recipe.seed % 3 == 0)).worst_share < 1e-3, recipe


@pytest.mark.parametrize("fused", [False, True])
def test_fp64_ratios_agree_with_mpmath(fused):
    shapes = (*SMALL_SHAPES, (300, 1), (9, 9))
    for recipe in wide_recipes("fp64", 40, shapes, largest_offset_exponent=30):
        case = expand(recipe, fused=fused)
        truth = exact.batch_norm(**reference_arguments(case, Conventions()))
        right = {name: values.astype(float) for name, values in truth.items()}
        # The sensitivities need only a few digits, so float64 can give those.
        sensitivity = PlainMeasure(case, Conventions(), right).sensitivity
        units = {name: FP64.unit_roundoff * s + FP64.smallest_normal for name, s in sensitivity.items()}
        rng = np.random.default_rng(recipe.seed)
        outputs = {
            name: r + rng.uniform(-3, 3, r.shape) * units[name] * (r != 0) for name, r in right.items()
        }
        strided = {name: laid_out(array, recipe.strides.z) for name, array in outputs.items()}
        for name, error in Scorer(case).score(strided).items():
            excess = np.abs(truth[name] - outputs[name]).astype(float) - ulp(right[name], FP64) / 2
            expected = max(0, (excess / units[name]).max())
            assert error.ratio == pytest.approx(expected, rel=2e-3, abs=1e-4), (name, recipe)


def test_fp64_is_not_judged_by_float64():
    case = expand(Recipe("fp64", "cast", (500, 1), offset=1 << 30))
    right = exact.batch_norm(**reference_arguments(case, Conventions()))["y"].astype(float)
    in_float64 = PlainMeasure(case, Conventions()).exact["y"]
    assert Scorer(case).score({"y": right})["y"].max_ulp <= 0.5
    assert Scorer(case).score({"y": in_float64})["y"].max_ulp > 1000


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_16_bit_pattern_is_read_rightly(dtype):
    fmt = FORMATS[dtype]
    patterns = np.arange(1 << 16, dtype=np.uint16).view(fmt.long_name)
    x = patterns[np.isfinite(decode(patterns))].reshape(1, -1)

    means = Scorer(Case(x)).channel_statistics()["mean"]
    np.testing.assert_array_equal(means, decode(x[0]))
    zeros = Case(encode(np.zeros((1 << 16, 1)), fmt))
    assert Scorer(zeros).score({"y": patterns.reshape(-1, 1)})["y"].non_finite == patterns.size - x.size


@pytest.mark.parametrize("strides", ["contiguous", "channels_last"])
def test_threads_change_no_figure(strides, monkeypatch):
    monkeypatch.setattr(scorer, "_TASK_ELEMENTS", 4000)
    case = expand(Recipe(shape=(4, 100, 20, 20), offset=4, strides=Strides.uniform(strides)), fused=True)
    outputs = noisy_outputs(case, PlainMeasure(case, Conventions()), 2, seed=1)
    outputs["dx"][1, 77, 3, 4] = np.nan
    alone = Scorer(case).score(outputs)
    assert alone["dx"].index == (1, 77, 3, 4)
    assert all(Scorer(case, threads=threads).score(outputs) == alone for threads in (2, 5))
    monkeypatch.undo()
    assert Scorer(case).score(outputs) == alone


def test_a_large_tensor_has_exact_maxima_and_a_fair_sample():
    case = expand(Recipe(shape=(32, 8, 40, 40), spread=6))
    plain = PlainMeasure(case, Conventions())
    y = noisy_outputs(case, plain, 0.5, seed=2)["y"]
    error, figures = decode(y) - plain.exact["y"], Scorer(case).score({"y": y})["y"]
    assert scorer.SAMPLE * 0.8 < sum(figures.histogram) < y.size / 4
    assert figures.rms_abs == pytest.approx(np.sqrt((error**2).mean()), rel=0.03)
    assert figures.max_abs == close(abs(error).max())
    assert figures.max_ulp == close(abs(error / ulp(plain.exact["y"], case.format)).max())


def test_negative_strides_and_unaligned_memory_are_read_rightly():
    case = expand(Recipe(shape=(6, 9, 50)))
    y = np.ascontiguousarray(noisy_outputs(case, PlainMeasure(case, Conventions()), 2, seed=3)["y"])
    backwards = y[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1]
    unaligned = np.frombuffer(b"\0" + y.tobytes(), y.dtype, offset=1).reshape(y.shape)
    assert all(
        Scorer(case).score({"y": same}) == Scorer(case).score({"y": y}) for same in (backwards, unaligned)
    )
