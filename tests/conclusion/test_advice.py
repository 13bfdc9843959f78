"""Which path is the most accurate, and which is recommended."""

import pytest
from report.made_up import NAN, crashed, error, forward_only, graded_run, measured, on_workload, with_defect
from support.records import replace

from bnaudit.conclusion.advice import advice
from bnaudit.conclusion.comparison import compare_paths
from bnaudit.conclusion.record import Conclusion
from bnaudit.paths import built_in
from bnaudit.results import PathInfo

LAST = {"layout": "channels_last"}


def both(path, *errors, **options):
    """The path on two workloads, with one error for both or one for each."""
    each = zip(("cnn", "mlp"), (errors or (2e-4,)) * 2, strict=False)
    return [on_workload(path, name, relative, **options) for name, relative in each]


def run_of(*groups, paths=()):
    return graded_run([m for group in groups for m in group], paths)


def compared(*groups, paths=()):
    (comparison,) = compare_paths(run_of(*groups, paths=paths))
    return comparison


def said(run):
    return {line.label: line.text for line in advice(compare_paths(run), "batch_norm")}


@pytest.mark.parametrize(
    ("good", "bad"), [("a", "b"), ("b", "a"), ("torch.cpu.strided", "torch.cpu.contiguous")]
)
def test_the_recommendation_follows_the_errors_and_not_the_names_or_the_times(good, bad):
    comparison = compared(both(bad, 3e-3, seconds=0.001), both(good))
    assert comparison.recommended is comparison.most_accurate
    assert comparison.recommended.target.path == good


def test_a_path_with_a_bug_is_never_recommended_though_it_is_named_as_the_most_accurate():
    wrong = measured("best", error(1e9, verdict="wrong"))
    run = with_defect(run_of(both("best"), both("next", 3e-3), [wrong]), wrong, kind="logic")
    assert said(run) == {
        "Use": "next, in which no bug was found. best is the most accurate, but bugs were found.",
        "Avoid": "best: bugs were found.",
    }


def test_a_path_with_a_bug_is_to_be_avoided_even_if_it_is_not_ranked():
    wrong = measured("partial", error(1e9, verdict="wrong"))
    run = with_defect(run_of(both("a"), both("b"), both("partial")[:1], [wrong]), wrong, kind="logic")
    assert said(run)["Avoid"] == "partial: bugs were found."


def test_a_kernel_that_fails_is_not_recommended_even_for_a_precision_loss():
    lossy = measured("kernel.mine", 1e3)
    run = with_defect(run_of(both("kernel.mine"), both("other", 3e-3), [lossy]), lossy, kind="precision")
    assert compare_paths(run)[0].recommended.title == "other"


def test_with_every_path_broken_none_is_recommended():
    assert said(run_of(both("a", 0.2), both("b", NAN)))["Use"].startswith("none of these")


def test_among_equals_the_one_that_fails_fewer_hard_inputs_is_recommended_and_that_is_said():
    run = run_of(both("a"), both("b", 2.2e-4), [measured("a", 1e3), measured("b")])
    assert said(run)["Use"].startswith("b, in which no bug was found. a is the most accurate, but only just")
    assert said(run)["Also good"].endswith("but it fails on more hard inputs.")


def test_paths_are_compared_on_the_outputs_that_all_give():
    def giving(name, relative, layers):
        return [m.but(outputs=m.outputs | {name: error(1e3, relative=relative)}) for m in layers]

    comparison = compared(giving("dweight", 0.03, both("a", 8.5e-4)), both("b", 8.7e-4))
    assert [(e.error.error, e.error.output) for e in comparison.entries] == [(8.5e-4, "y"), (8.7e-4, "y")]
    sound = [m.but(outputs={"y": error(1.0, relative=8.5e-6)}) for m in both("a")]
    assert {w.grade for w in run_of(giving("save_mean", 0.03, sound)).workloads} == {"accurate"}


def test_a_grade_names_the_output_that_gives_it():
    outputs = {"y": error(1.0, relative=9e-6), "running_mean": error(1e3, relative=1e-6)}
    (grading,) = run_of([on_workload("a", "cnn").but(outputs=outputs)]).workloads[0].by_layout.values()
    assert (grading.grade, grading.output) == ("degraded", "running_mean")


def test_hard_inputs_are_counted_on_the_cases_and_outputs_that_all_ran():
    eager = [measured("eager", 1.0, 1e6), measured("eager", 1e9, seed=1), measured("eager", seed=2)]
    compiled = [measured("compiled").but(outputs={"y": error(1.0)}), measured("compiled", 99.0, seed=2)]
    comparison = compared(both("eager"), both("compiled"), eager, compiled)
    assert [entry.failing_share for entry in comparison.entries] == [0, 0.5]


def test_a_path_that_did_other_work_is_not_ranked():
    cnn, mlp = both("partial", 1e-4)
    others = [cnn, replace(mlp, verdict="unsupported", outputs={}), *both("fused", 1e-4)]
    run = run_of(
        both("a", 3e-3), others, map(forward_only, both("runtime")), paths=[PathInfo("fused", fused=True)]
    )
    assert [entry.title for entry in compare_paths(run)[0].rivals] == ["a"]
    assert said(run) == {"Inference": "runtime: its y is the most accurate."}


@pytest.mark.parametrize(
    ("cast", "expected"),
    [
        ((1e-3, 1.4e-3), "With 16-bit ones, the error of a is 7 times as large."),
        ((2e-4, NAN), "With 16-bit ones, on real networks y has NaN or inf"),
        ((1e-4,), "may be cast to 16 bits"),
    ],
)
def test_whether_the_parameters_must_stay_fp32(cast, expected):
    run = run_of(both("a"), both("a", *cast, params="cast"))
    assert expected in said(run)["Parameters"]
    assert compare_paths(run)[0].recommended.target.params == "fp32"


def test_a_small_error_is_set_beside_that_of_fp16():
    fp32 = {"dtype": "fp32", "rounding": 2.5e-8}
    assert said(run_of(both("a", 2.8e-7, **fp32), both("a", 8.8e-5, **fp32, **LAST)))["Less accurate"] == (
        "a (channels-last): the error is 8.8e-5, against 2.8e-7 for a (contiguous). "
        "That is still less than the error of rounding to fp16."
    )


def test_what_is_broken_is_named_with_its_reason():
    dead = [replace(m, verdict="crashed", outputs={}, message="killed by SIGSEGV") for m in both("c")]
    assert said(run_of(both("a"), both("b", 2e-4, 0.12)))["Avoid"] == "b: on real networks y is off by 12%."
    assert "killed by SIGSEGV" in compared(both("a"), dead).entries[1].error.reason


def test_without_a_real_network_nothing_is_recommended():
    assert said(run_of([measured("a"), crashed("b")])) == {}


@pytest.mark.parametrize(("theirs", "workaround"), [(1.0, "Pass use_fast_variance=False"), (1e3, "")])
def test_another_setting_is_the_workaround_only_where_the_run_shows_that_it_helps(theirs, workaround):
    failing = measured("flax.fast_variance", 1e6)
    run = with_defect(run_of([failing, measured("flax.two_pass", theirs)]), failing)
    assert Conclusion.of(run).defects[0].workaround == workaround


def test_every_alternative_is_a_path():
    declared = {path.alternative.path for path in built_in().values() if path.alternative}
    assert declared and declared <= built_in().keys()
