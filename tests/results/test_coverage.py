"""A verdict says what it rests on, and what the user names must be measured."""

import warnings
from itertools import count

import pytest
import torch
from support import partial
from support.algorithms import two_pass

import bnaudit
from bnaudit.cases.recipe import Recipe
from bnaudit.executor.measuring import measure_case
from bnaudit.paths.user import path_of

SMALL = {"dtype": "fp32", "shape": (3, 4, 5, 7), "range": "typical"}


def measured(kernel):
    (measurement,) = measure_case(Recipe("fp16"), [path_of(kernel)])
    return measurement


@pytest.mark.parametrize("kernel", [partial.lacks_backward, partial.lacks_an_operator])
def test_a_library_cannot_decline_for_the_kernel(kernel):
    measurement = measured(kernel)
    assert measurement.verdict == "crashed"
    assert all(word in measurement.message for word in ("Traceback", "NotImplementedError", "Hint: "))
    with pytest.raises(AssertionError, match="cases fail"):
        bnaudit.assert_accurate(kernel, **SMALL)


def test_a_kernel_declines_through_its_own_helper():
    def check():
        raise NotImplementedError("not yet")

    measurement = measured(lambda *arguments: check())
    assert (measurement.verdict, measurement.message) == ("unsupported", "not yet")


def test_the_scope_stands_beside_the_verdict_wherever_it_is_shown(tmp_path):
    run = bnaudit.sweep(partial.eval_only, **SMALL, out=tmp_path / "run")
    (row,) = run.summary()["results"]
    cases = sum(m.verdict == "sound" for m in run.measurements)
    assert row["verdict"] == "sound"
    assert {key: row["coverage"][key] for key in ("measured", "declined", "modes", "outputs")} == {
        "measured": cases,
        "declined": len(run.measurements) - cases,
        "modes": ["eval"],
        "outputs": ["y", "dx", "dweight", "dbias"],
    }
    assert row["coverage"]["text"].startswith(f"{cases} eval cases; not tested: training (declined); ")
    for shown in (repr(run), run._repr_html_(), (tmp_path / "run/index.html").read_text()):
        assert "training (declined)" in shown


def test_a_whole_kernel_has_no_gap():
    (result,) = bnaudit.sweep(two_pass, **SMALL).results
    assert (result.coverage.gaps, result.coverage.modes) == ((), ("train", "eval"))


def test_a_decline_passes_with_a_warning_unless_all_is_required():
    eval_only = bnaudit.kernel(lambda *arguments: partial.eval_only(*arguments), may_decline=True)
    with pytest.warns(UserWarning, match=r"passes on \d+ eval cases; not tested: training"):
        bnaudit.assert_accurate(eval_only, **SMALL)
    with warnings.catch_warnings(record=True, action="error") as shown:
        bnaudit.assert_accurate(eval_only, **SMALL)
        bnaudit.assert_accurate(two_pass, **SMALL, require_all=True)
    assert len(shown) == 1
    with pytest.raises(AssertionError, match=r"every case is required.*not in this kernel"):
        bnaudit.assert_accurate(eval_only, **SMALL, require_all=True)


def test_what_is_declared_is_no_failure_unless_it_is_named():
    nchw = bnaudit.kernel(layouts="contiguous")(lambda *arguments: two_pass(*arguments))
    with pytest.warns(UserWarning, match="it takes only contiguous"):
        bnaudit.assert_accurate(nchw, **SMALL, require_all=True)
    with pytest.raises(AssertionError, match="the layout channels_last was named but not measured"):
        bnaudit.assert_accurate(nchw, **SMALL, layout="contiguous,channels_last")
    with pytest.warns(UserWarning, match="passes in fp16; not run in fp32 or bf16"):
        bnaudit.assert_accurate(partial.only_fp16, **SMALL | {"dtype": None})
    with pytest.raises(AssertionError, match="bf16: nothing measured"):
        bnaudit.assert_accurate(partial.only_fp16, **SMALL | {"dtype": "fp16,bf16"})


NAMED = {
    "the output dx": (partial.forward_only, {"output": ["y", "dx"]}),
    r"the shape \(3, 8, 2\)": (partial.narrow_only, {"shape": [(3, 4, 5), (3, 8, 2)]}),
    "the layout channels_last": (partial.contiguous_only, {"layout": ["contiguous", "channels_last"]}),
}


@pytest.mark.parametrize("what", NAMED)
def test_everything_named_must_be_measured(what):
    kernel, named = NAMED[what]
    with pytest.raises(AssertionError, match=f"{what} was named but not measured"):
        bnaudit.assert_accurate(kernel, **SMALL | named)


def test_a_failure_while_timing_counts():
    def kernel(x, *rest):
        assert x.shape[0] != 65536
        return two_pass(x, *rest)

    run = bnaudit.sweep(kernel, **SMALL, workload="mlp")
    assert {m.stage for m in run.measurements if m.verdict == "crashed"} >= {"timing"}
    assert (run.results[0].verdict, run.findings[0].cause) == ("crashed", "crash")


def test_a_small_loss_does_not_hide_nan_on_the_second_call():
    calls = count()

    def kernel(x, *rest):
        return two_pass(x, *rest) * (torch.nan if next(calls) % 2 else 1 + 1e-4)

    (result,) = bnaudit.sweep(kernel, **SMALL).results
    assert result.verdict == "wrong"


@pytest.mark.parametrize("length", [2, 4])
def test_a_tuple_of_another_length_is_not_taken_on_trust(length):
    measurement = measured(lambda x, *rest: (two_pass(x, *rest), *[torch.zeros(x.shape[1])] * (length - 1)))
    assert measurement.verdict == "crashed"
    assert f"of {length}" in measurement.reason


@pytest.mark.parametrize(("error", "verdict"), [(0, "unsupported"), (1, "wrong")])
def test_declining_the_backward_pass_does_not_excuse_y(error, verdict):
    class Shifted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y + error

        @staticmethod
        def backward(ctx, dy):
            raise NotImplementedError("inference only")

    assert measured(lambda *arguments: Shifted.apply(two_pass(*arguments))).verdict == verdict


def test_saved_statistics_that_come_only_at_times_are_a_gap():
    def kernel(x, *rest):
        y, axes = two_pass(x, *rest), (0, 2, 3)
        invstd = (x.double().var(axes, correction=0) + rest[-1]).rsqrt().float()
        return (y, x.double().mean(axes).float(), invstd) if x.is_contiguous() else y

    with pytest.warns(UserWarning, match="save_mean or save_invstd in .* cases"):
        bnaudit.assert_accurate(kernel, **SMALL)
