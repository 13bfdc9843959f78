"""What the scorer concludes, on errors placed by hand and on faults seen in real kernels."""

import numpy as np
import pytest
import torch
from measure.drawn import laid_out, rounded_outputs
from support.records import replace

from bnaudit.cases.case import Case, Conventions
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.errors import InputError
from bnaudit.floats.arrays import decode, encode
from bnaudit.floats.formats import BF16, FORMATS, FP16, FP32
from bnaudit.inputs import expand
from bnaudit.measure.plain import PlainMeasure
from bnaudit.measure.scorer import Scorer
from bnaudit.results import LIMIT


def column(values, fmt):
    return encode(np.reshape(values, (-1, 1)), fmt)


def right_outputs(case):
    return rounded_outputs(case, PlainMeasure(case, Conventions()).exact)


def judged(case, **outputs):
    (error,) = Scorer(case).score(outputs).values()
    return error


def test_a_ratio_worked_by_hand():
    # With eps = 0: mean 2, var 1, s_mean 2, s_var 5, r 1, rho 3.5. At x = 3, s = (3 + 2) + 3.5 = 8.5.
    case, u = Case(column([1, 3], FP32), eps=0.0), 2.0**-24
    for off, verdict in ((272, "sound"), (274, "lossy")):
        error = judged(case, y=column([-1, 1 + off * u], FP32))
        assert (error.ratio, error.verdict) == (pytest.approx((off - 1) / 8.5, rel=3e-4), verdict)
        assert (error.index, error.max_ulp, error.size_ulps) == ((1, 0), off / 2, off / 2)


@pytest.mark.parametrize(
    ("fmt", "x", "got", "right"),
    [
        (FP32, [100.1] * 4096, [0.776] * 4096, [0] * 4096),
        (FP16, [1024, 1025], [0, 2], [-1, 1]),
        (BF16, [100, 100.5], [0, 1.41], [-1, 1]),
        (FP32, [-2e19, 2e19], [0, 0], [-1, 1]),
        (FP32, [4096, 4097], [-158, 158], [-0.99998, 0.99998]),
        (FP32, [5], [5], [0]),
    ],
)
def test_faults_of_real_kernels_are_wrong_and_the_right_values_sound(fmt, x, got, right):
    case = Case(column(x, fmt))
    assert judged(case, y=column(got, fmt)).verdict == "wrong"
    assert judged(case, y=column(right, fmt)).verdict == "sound"


def test_a_backward_sum_kept_in_fp16_is_wrong():
    case = Case(column([-300, 0, 300], FP16), dy=column([-200, 100, 200], FP16))
    error = judged(case, dx=column([np.inf, np.nan, -np.inf], FP16))
    assert (error.verdict, error.fault, error.non_finite, error.got) == ("wrong", "non_finite", 3, None)
    assert judged(case, dx=column([-0.136083, 0.272166, -0.136083], FP16)).verdict == "sound"


@pytest.mark.parametrize(
    ("values", "offset", "shape"), [("normal", 100, (8, 2, 224, 224)), ("relu", 0, (16, 4, 112, 112))]
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_verdict_on_torch_agrees_with_a_direct_calculation(values, offset, shape, layout):
    case = expand(Recipe(shape=shape, values=values, offset=offset, strides=Strides(layout)))
    case, x = Case(case.x), torch.from_numpy(case.x)
    y, right = (
        torch.nn.functional.batch_norm(t, None, None, training=True) for t in (x, x.double().contiguous())
    )
    error, off = judged(case, y=y.numpy()), float((y - right).abs().max())
    assert error.max_abs == pytest.approx(off, rel=1e-3)
    ratio = PlainMeasure(case, Conventions()).ratios("y", y.numpy(), FP32).max()
    assert (error.verdict == "sound") == (ratio <= LIMIT)
    assert off < 1e-3 or error.verdict != "sound"


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("strides", ["contiguous", "channels_last", "stepped"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_non_finite_element_is_found_in_any_output_and_hides_no_other_error(dtype, strides, value):
    case = expand(Recipe(dtype, "cast", (3, 9, 200), strides=Strides.uniform(strides)))
    scorer = Scorer(case)
    for name, array in right_outputs(case).items():
        index = (2, 8, 150) if array.ndim > 1 else (8,)
        beside = (*index[:-1], index[-1] - 1)
        values = decode(array)
        values[index], values[beside] = value, values[beside] + 100
        fmt = case.format.accumulator if name.startswith("save") else case.format
        error = scorer.score({name: laid_out(encode(values, fmt), strides)})[name]
        assert (error.verdict, error.fault, error.non_finite, error.index) == (
            "wrong",
            "non_finite",
            1,
            index,
        )
        assert error.max_abs == pytest.approx(100, rel=0.02)
        assert sum(error.histogram) == array.size - 1


@pytest.mark.parametrize(
    ("weight", "y", "verdict", "overflowed"),
    [
        (1e5, [-np.inf, np.inf], "sound", 2),
        (1e5, [np.inf, np.inf], "wrong", 1),
        (1e5, [np.nan, np.inf], "wrong", 1),
        (1e5, [-65504, 65504], "wrong", 0),
        (65510, [-np.inf, np.inf], "sound", 2),  # within its allowance of 65520, where fp16 rounds to inf
        (65510, [-65504, 65504], "sound", 0),
        (65400, [-np.inf, np.inf], "wrong", 0),
    ],
)
def test_inf_is_right_only_where_the_answer_does_not_fit(weight, y, verdict, overflowed):
    case = Case(column([-100, 100], FP16), weight=np.float32([weight]))
    error = judged(case, y=column(y, FP16))
    assert (error.verdict, error.overflowed) == (verdict, overflowed)


def test_the_largest_outputs_leave_every_figure_finite():
    case = Case(np.zeros((600, 1)))
    error = judged(case, y=np.full((600, 1), np.finfo(float).max))
    assert error.verdict == "wrong"
    assert all(np.isfinite(v) for v in error.fields().values() if isinstance(v, float))


@pytest.mark.parametrize(("share", "verdict"), [(0.009, "lossy"), (0.011, "wrong")])
def test_wrong_is_one_percent_of_the_channels_size_even_where_it_sets_no_record(share, verdict):
    # The first channel has the worse ratio, ULP and relative error, in an element near 0, but is only lossy.
    x = np.float32(np.tile([[0, 1000], [-1, 999], [1, 1001]], (400, 1)))
    case = Case(x)
    y = right_outputs(case)["y"]
    y[0, 0] = 0.005
    y[1199, 1] *= 1 + share
    error = judged(case, y=y)
    assert (error.verdict, error.index) == (verdict, (0, 0))


def test_an_ill_conditioned_channel_is_counted_and_still_judged():
    case = Case(column([2**24, 2**24 + 2], FP32))
    assert judged(case, y=column([0, 2], FP32)).verdict == "sound"
    assert judged(case, y=column([0, 2], FP32)).ill_conditioned == 2
    assert judged(case, y=column([0, 1e12], FP32)).verdict == "wrong"


def test_after_one_value_per_channel_any_finite_running_variance_is_right():
    start = np.ones(2, np.float32)
    scorer = Scorer(Case(np.array([[5, 7]], np.float32), running_mean=start, running_var=start))
    assert scorer.score({"running_var": 0.9 * start}) == {}
    error = scorer.score({"running_var": np.array([1, np.nan], np.float32)})["running_var"]
    assert (error.verdict, error.fault) == ("wrong", "single_value")


def test_a_wrong_shape_dtype_or_missing_output_is_a_fault():
    case = expand(Recipe("fp16"))
    right = right_outputs(case)
    outputs = {"y": right["y"].astype(np.float32), "dx": right["dx"][1:], "dbias": None}
    outputs["dweight"] = right["dweight"].astype(np.int32)
    faults = {name: error.fault for name, error in Scorer(case).score(outputs).items()}
    assert faults == {"y": "dtype", "dx": "shape", "dweight": "dtype", "dbias": "missing"}


def test_running_statistics_must_not_change_in_eval():
    case = expand(Recipe(training=False, running="matching"))
    errors = Scorer(case).score(
        {"running_mean": case.running_mean, "running_var": np.nextafter(case.running_var, 9)}
    )
    assert {name: error.fault for name, error in errors.items()} == {"running_var": "changed_in_eval"}


def test_a_declared_convention_is_not_an_error():
    case, biased = expand(Recipe()), Conventions(biased_running_var=True)
    outputs = rounded_outputs(case, PlainMeasure(case, biased).exact)
    assert Scorer(case).score(outputs)["running_var"].verdict == "wrong"
    assert Scorer(case, biased).score(outputs)["running_var"].verdict == "sound"


class TestReluMask:
    # BN(x) is -1, -1, 1, 1, so z puts the first value on the kink, the second below it, and the others above.
    case = Case(
        column([0, 0, 2, 2], FP32),
        dy=column([1, 2, 3, 4], FP32),
        z=column([1, 0, 0, 0], FP32),
        relu=True,
        eps=0.0,
    )

    def verdicts(self, y, mask):
        masked = replace(self.case, relu=False, dy=self.case.dy * column(mask, FP32))
        outputs = {**right_outputs(masked), "y": column(y, FP32)}
        errors = Scorer(self.case).score(outputs)
        return {name: errors[name].verdict for name in ("y", "dx", "dz")}

    @pytest.mark.parametrize("on_the_kink", [0, 1])
    def test_on_the_kink_either_side_is_right_whatever_y_shows(self, on_the_kink):
        assert set(self.verdicts([0, 0, 1, 1], [on_the_kink, 0, 1, 1]).values()) == {"sound"}

    @pytest.mark.parametrize("mask", [[0, 1, 1, 1], [0, 0, 0, 1]])
    def test_away_from_the_kink_a_wrong_mask_is_wrong(self, mask):
        assert self.verdicts([0, 0, 1, 1], mask) == {"y": "sound", "dx": "wrong", "dz": "wrong"}

    def test_a_mask_that_follows_a_wrong_y_is_charged_to_y_alone(self):
        assert self.verdicts([0, 0.5, 1, 1], [0, 1, 1, 1]) == {"y": "wrong", "dx": "sound", "dz": "sound"}


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", ["x", "dy", "z", "weight", "bias", "running_mean", "running_var"])
@pytest.mark.parametrize(
    ("value", "fused"), [(np.nan, True), (-np.inf, True), (np.inf, False), (np.nan, False)]
)
def test_a_non_finite_input_is_refused_by_name(dtype, name, value, fused):
    case = replace(expand(Recipe(dtype, "cast", (70, 2, 5)), fused=True), relu=fused)
    getattr(case, name).flat[-1] = encode(value, case.format)
    with pytest.raises(InputError, match=rf"NaN or inf in the inputs \({name}\)"):
        Scorer(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(np.ones((4, 1)), eps=0.0), "variance 0 and eps is 0"),
        (
            Case(np.eye(2), None, None, np.zeros(2), np.array([1.0, -1.0]), training=False),
            "channel 1 has variance -1",
        ),
        (Case(np.eye(2) * 1e300), r"larger than 2\^160"),
        (Case(np.eye(2), dy=np.eye(2) * 1e60), r"larger than 2\^160"),
    ],
)
def test_a_case_without_an_exact_answer_is_refused(case, message):
    with pytest.raises(InputError, match=message):
        Scorer(case)


def test_a_failure_is_never_rounded_down_to_the_limit():
    case = Case(np.array([[1.0], [3.0]]), weight=np.zeros(1), bias=np.zeros(1))
    error = judged(case, y=np.full((2, 1), 2.0**-1022 * 32.0001))
    assert error.verdict != "sound"
    assert error.ratio > LIMIT


@pytest.mark.parametrize(("share_of_eps", "verdict"), [(0.009, "lossy"), (0.011, "wrong")])
def test_a_variance_of_zero_is_wrong_only_when_off_by_a_percent_of_eps(share_of_eps, verdict):
    zero = np.zeros(1, np.float32)
    case = Case(column([3, 3], FP32), running_mean=zero, running_var=zero, momentum=1.0)
    assert judged(case, running_var=np.float32([share_of_eps * case.eps])).verdict == verdict


@pytest.mark.parametrize(("steps", "verdict"), [(2, "sound"), (3, "lossy"), (4, "wrong"), (0, "wrong")])
def test_among_subnormals_less_than_one_ulp_is_never_wrong(steps, verdict):
    step = 2.0**-24  # the exact y is 2.4 of these
    case = Case(column([-1, 1], FP16), weight=np.zeros(1, np.float32), bias=np.float32([2.4 * step]))
    assert judged(case, y=column([steps * step] * 2, FP16)).verdict == verdict
