"""Whole screens, from runs whose every figure is chosen here, and the stored reports' own."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from report.made_up import NAN, error, graded_run, measured, on_workload, run_of, with_defect

from bnaudit.conclusion.phrases import impact
from bnaudit.conclusion.record import Conclusion
from bnaudit.conclusion.screen import screen
from bnaudit.conclusion.summary import summary_of
from bnaudit.diagnose.write_up.merging import diagnoses_of, filed
from bnaudit.results import Workaround
from bnaudit.results.findings import Reach, Row
from bnaudit.results.strictness import Strictness
from bnaudit.store import read_run

REPORT = Path("out/index.html")
STORED = Path(__file__).parents[2] / "reports"
WORKAROUND = Workaround("Call .contiguous() on x", "", tried=8, fixed=8, error_before=0.5, error=1e-4)


def whole(*measurements):
    """With every output, so that nothing is missing from the coverage."""
    others = dict.fromkeys(("running_mean", "running_var", "dweight", "dbias"), error(1.0))
    return [m.but(outputs=m.outputs | others) for m in measurements]


def two_defects(path):
    nan, slight = whole(measured(path, NAN, offset=512), measured(path, 1.0, error(1e3, share=2e-3), seed=1))
    run = graded_run(
        [nan, slight, *whole(on_workload(path, "cnn", error(1.0, relative=2e-4, rounding=2e-4)))]
    )
    run = with_defect(
        run,
        nan,
        kind="logic",
        when=[("training", "=", 1), ("offset", "≥", 16)],
        title="The variance cancels",
        remedy="Subtract the mean before squaring.",
        row=Row({"x": ("1024", "1025")}, ("nan", "nan"), ("-1", "1")),
        reach=Reach(),
        script="--workaround",
        root={"tested_workaround": WORKAROUND},
    )
    return with_defect(run, slight, when=[("n", "≥", 16)], reach=Reach(("cnn",), "dx", 2e-4))


def test_the_author_of_a_kernel_gets_the_verdict_the_causes_and_the_fixes():
    assert (
        screen(Conclusion.of(two_defects("kernel.bn")), REPORT, 100)
        == """\
FAIL  bn (batch norm, fp16): 1 bug and 1 precision loss; 3 of 3 test cases failed

1. Bug: the variance cancels
   When      only in training, when |mean|/std ≥ 16
   Example   x = [1024, 1025] gives y = [nan, nan], but should give [-1, 1] (one channel of fp16 x
             of shape (4, 2, 4, 4))
   At worst  y is NaN or inf
   Impact    none was seen on sample layers sized as in your model
   Fix       Subtract the mean before squaring.
   Repro     python out/repro/F1.py

2. Precision loss: a long sum
   When      only when the number of values per channel ≥ 16
   Example   dx[0, 1] is 1.5, but should be 1.25 (fp16 x of shape (4, 2, 4, 4))
   At worst  dx is off by 0.2% of its peak size (the example looks worse because its right answer is
             small)
   Impact    it shows on layers sized as in your model: dx has a relative error of up to 0.02%
   Fix       Sum pairwise.
   Repro     python out/repro/F2.py

Not tested: fp32 and bf16 (see --dtype); other layouts (it takes only contiguous tensors); a weight
  without a bias, a bias without a weight, sequences of calls, empty batches, NaN or inf in the
  input, NaN next to a tensor and batch invariance; 16-bit parameters; over 1,568 values per channel
  or 100,352 elements (--preset default stops there, and --preset deep goes further); second
  derivatives, autocast, concurrent calls, aliased inputs, empty axes other than the batch, and
  overruns of its own buffers.
Report: out/index.html"""
    )


def test_the_caller_of_a_path_gets_the_workaround_and_not_the_fix():
    assert (
        screen(Conclusion.of(two_defects("torch.cpu.contiguous")), REPORT, 100)
        == """\
Batch norm in fp16: 3 test cases

Error on real networks' layers. 1× is that of rounding alone: 2.0e-4 in fp16.
  parameters in        fp32
  PyTorch contiguous   1.0×

Avoid  PyTorch contiguous: bugs were found.

Hard inputs found 1 bug and 1 precision loss:
1. Bug in PyTorch contiguous: the variance cancels
   When        only in training, when |mean|/std ≥ 16
   Workaround  Call .contiguous() on x
2. Precision loss in PyTorch contiguous: a long sum
   When  only when the number of values per channel ≥ 16

Not tested: fp32 and bf16; a weight without a bias, a bias without a weight, sequences of calls,
  empty batches, NaN or inf in the input, NaN next to a tensor and batch invariance; 16-bit
  parameters; over 1,568 values per channel or 100,352 elements; see the report for more.
Report: out/index.html"""
    )


def test_the_json_has_what_the_screen_has():
    summary = summary_of(two_defects("kernel.bn"))
    assert [(d["id"], d["nan_in"], d["largest"], d["fix"]) for d in summary["defects"]] == [
        ("R1", "y", None, "Subtract the mean before squaring."),
        ("R2", "", [2e-3, "dx"], "Sum pairwise."),
    ]
    assert (summary["outcome"], summary["workloads"][0]["root_causes"]) == ("fail", ["R2"])
    assert "fp32 and bf16 (see --dtype)" in summary["not_tested"]


@pytest.mark.parametrize(
    ("run", "start"),
    [
        (run_of([measured()]), "PASS  a (batch norm, fp16): no defect was found in 1 test case"),
        (run_of([measured()], complete=False), "INCONCLUSIVE"),
        (run_of([measured(y=1e3)]), "FAIL  a (batch norm, fp16): 1 defect; 1 of 1 test case fail"),
    ],
)
def test_the_first_word_is_the_outcome(run, start):
    assert screen(Conclusion.of(run)).startswith(start)


def test_the_worst_is_the_worst_of_every_path_in_the_unit_shown():
    small, large = measured("a", error(1e9, share=0.003)), measured("b", error(1e3, share=0.039))
    (defect,) = Conclusion.of(with_defect(run_of([small, large]), small, large)).defects
    assert defect.largest == (0.039, "y")


def test_a_stored_workaround_that_fixed_only_some_inputs_is_not_offered():
    case = measured("torch.cpu.contiguous", 1e3)
    root = {"tested_workaround": WORKAROUND.but(fixed=6)}
    run = with_defect(run_of([case]), case, script="--workaround", root=root)
    assert (Conclusion.of(run).defects[0].workaround, run.root_causes[0].workaround) == ("", None)


def test_only_defects_that_break_the_users_own_limits_count():
    case = measured(y=1.0, dx=1e3)
    run = with_defect(run_of([case, measured(y=20.0, seed=1)]), case)
    titles = [d.title for d in Conclusion.of(run, Strictness.of(10, "y")).counted_defects]
    assert titles == ["It is over your limit of a ratio of 10"]


def test_a_failure_with_no_cause_of_its_own_names_the_defect_that_it_may_follow_from():
    case = measured(y=1e3)
    run = with_defect(with_defect(run_of([case]), case), case, cause="unknown")
    assert [defect.may_follow_from for defect in Conclusion.of(run).defects] == ["", "R1"]


@pytest.mark.parametrize(("when", "source"), [(("n", "<", 4), "R1"), (("training", "=", 0), "")])
def test_a_side_effect_may_lie_past_a_threshold_but_not_in_another_mode(when, source):
    case = measured(y=1e3)
    run = with_defect(run_of([case]), case, when=[when], reach=Reach())
    run = with_defect(run, case, cause="unknown", reach=Reach(("cnn",), "y", 2e-4))
    known, unknown = Conclusion.of(run).defects
    assert (unknown.may_follow_from, known.reach) == (source, None if source else Reach())


def test_the_impact_of_a_defect_in_several_paths_says_where_its_figure_is_from():
    a, b = (on_workload(path, "cnn", error(1e3)) for path in "ab")
    run = with_defect(graded_run([a, b]), a, b, reach=Reach(("cnn",), "y", 0.01))
    assert impact(Conclusion.of(run).defects[0]).endswith(
        "in a, fp16 with fp32 parameters, y has a relative error of up to 1.0%"
    )


def test_a_quantity_is_named_once():
    case = measured(y=1e3)
    run = with_defect(run_of([case]), case, when=[("C", "≥", 2), ("C", "is a multiple of", 2)])
    assert Conclusion.of(run).defects[0].when == "only when C ≥ 2 and is a multiple of 2"


@pytest.mark.slow
def test_the_survey_of_three_dtypes_fits_on_a_screen_and_says_nothing_of_speed():
    text = screen(Conclusion.of(read_run(STORED / "cpu")), REPORT)
    assert len(text.splitlines()) <= 30
    assert not re.search(r"faster|slower|the time|does not count|None found", text)


def test_an_unexplained_error_follows_those_with_a_cause_and_has_a_hint_for_a_fix():
    large, small = measured("kernel.bn", 1e9), measured("kernel.bn", 100.0, training=False)
    run = with_defect(run_of([large, small]), large, cause="unknown", title="dx is off")
    run = with_defect(run, small, when=[("training", "=", 0)])
    run = replace(run, **filed(list(diagnoses_of(run)))._asdict())
    labels = re.findall(r"^\d\. .*|^   (?:Fix|Hint)", screen(Conclusion.of(run)), re.MULTILINE)
    assert labels == ["1. Precision loss: a long sum", "   Fix", "2. Precision loss: dx is off", "   Hint"]


@pytest.mark.parametrize(("cause", "count"), [("range_overflow", 2), ("serial_summation", 1)])
def test_overflows_under_different_conditions_stay_apart(cause, count):
    first, second = measured("a", 1e9), measured("a", 1e9, training=False)
    run = with_defect(run_of([first, second]), first, cause=cause, when=[("training", "=", 1)])
    run = with_defect(run, second, cause=cause, when=[("training", "=", 0)])
    assert len(filed(list(diagnoses_of(run))).root_causes) == count


@pytest.mark.parametrize(
    ("tried", "offered"), [("x = x.contiguous()", WORKAROUND.words), ("x = x.float()", "")]
)
def test_a_workaround_is_offered_only_where_that_one_was_tried(tried, offered):
    failing, root = measured("a", 1e9), {"tested_workaround": WORKAROUND.but(code="x = x.contiguous()")}
    script = f'if "--workaround" in sys.argv:\n    {tried}'
    (defect,) = Conclusion.of(with_defect(run_of([failing]), failing, script=script, root=root)).defects
    assert defect.workaround == offered
