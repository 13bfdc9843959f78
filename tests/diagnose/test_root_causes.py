import json
import re

import pytest
import torch
from diagnose import faults
from markdown_it import MarkdownIt

import bnaudit
from bnaudit import cli
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.diagnose.experiments.strides import TENSOR_STRIDES, _reads_gaps
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import REFUTED
from bnaudit.diagnose.symptom import Symptom
from bnaudit.executor import open_executor
from bnaudit.paths.user import path_of
from bnaudit.results import Measurement, Plan
from bnaudit.selftest import catalogue

SMALL = {"dtype": "fp16", "params": "fp32", "preset": "quick", "shape": (3, 4, 5, 7), "layout": "contiguous"}
LONG, RANK_5 = {"shape": (8, 4, 32, 33)}, {"shape": (2, 4, 3, 5, 7)}


def case(path, **recipe):
    return Measurement(path, Recipe("fp16", **recipe), "sound")


@pytest.mark.parametrize(
    ("kernel", "options", "cause", "kind", "stage", "when"),
    [
        (faults.BesselInFp16, {}, "wrong_count", "precision", "running_update", "in training"),
        (faults.ReciprocalCountInFp16, {}, "wrong_count", "precision", "statistics", "in training"),
        (
            faults.MergeLacksMeans,
            LONG,
            "faulty_merge",
            "logic",
            "statistics",
            "only in training, when the number of values per channel > 2,048",
        ),
        (
            faults.MergeMisweighsMeans,
            LONG,
            "faulty_merge",
            "logic",
            "statistics",
            "the number of values per channel > 2,048",
        ),
        (
            faults.MergeWeighsShortBlockFully,
            LONG,
            "faulty_merge",
            "logic",
            "statistics",
            "not a multiple of 2,048",
        ),
        (faults.FoldedGradient, {}, "low_precision_statistics", "precision", "dx", "in training"),
        (faults.NormalisedFromY, {}, "degraded_saved_value", "precision", "backward_sums", ""),
        (faults.QuantisedNormalised, {}, "degraded_saved_value", "precision", "backward_sums", ""),
        (faults.BackwardCountLacksAxis, RANK_5, "wrong_count", "logic", "dx", "x.ndim = 5"),
        (faults.SerialInStorageFormat, {}, "low_precision_accumulation", "precision", "backward_sums", ""),
        (
            faults.ParametersOfFirstBlock,
            {"shape": (4, 96, 5)},
            "channel_mixup",
            "logic",
            "normalisation",
            "C > 64",
        ),
        (
            faults.FastPathDropsEps,
            {"shape": (8, 16, 32, 33)},
            "eps_handling",
            "logic",
            "normalisation",
            "the number of values per channel ≥ 4,096, C is a multiple of 8",
        ),
    ],
)
def test_a_defect_is_one_root_cause(kernel, options, cause, kind, stage, when):
    run = bnaudit.sweep(kernel(), **SMALL | options)
    assert [(root.cause, root.kind, root.stage) for root in run.root_causes] == [(cause, kind, stage)]
    (root,) = run.root_causes
    assert when in root.when and root.findings == tuple(finding.id for finding in run.findings)
    assert all(root.applies_to(m) for m in run.measurements if m.exceeds() and m.recipe.range != "extreme")


def test_values_that_a_wrong_stride_steps_over_are_not_called_dropped():
    run = bnaudit.sweep(faults.statistics_ignore_row_stride, **SMALL | {"layout": "strided"})
    assert [(root.cause, root.stage) for root in run.root_causes] == [("stride_handling", "statistics")]


@pytest.mark.slow
def test_a_count_or_a_cut_that_fits_one_shape_by_coincidence_is_not_named():
    run = bnaudit.sweep(faults.statistics_of_one_launch, **SMALL | {"shape": (2, 2, 65541)})
    assert [root.title for root in run.root_causes if root.cause != "unknown"] == [
        "It takes its statistics without all past the first 131,072 values of each channel"
    ]


def test_another_channels_bias_in_one_layout_is_a_mix_up_and_not_a_stride():
    options = {"shape": (2, 11, 3, 5), "layout": "channels_last"}
    run = bnaudit.sweep(faults.channels_last_tail_takes_first_biases, **SMALL | options)
    assert {root.cause for root in run.root_causes} == {"channel_mixup"}


def test_a_few_partial_sums_in_16_bits_are_no_long_chain():
    run = bnaudit.sweep(faults.FewPartialSumsInFp16(), **SMALL | {"shape": (3, 4, 12, 16)})
    assert {root.stage for root in run.root_causes} == {"backward_sums"}
    assert "serial_summation" not in {root.cause for root in run.root_causes}


def lab_of(kernel):
    executor = open_executor([path_of(kernel)])
    return Lab(executor, executor.describe(["fp16"]), Plan(("fp16",), preset="quick"))


@pytest.mark.parametrize(
    ("kernel", "is_proved"),
    [(faults.statistics_ignore_row_stride, True), (faults.ignores_row_stride_and_declines_contiguous, False)],
)
def test_a_read_outside_a_tensor_needs_a_dense_control_that_ran(kernel, is_proved):
    lab = lab_of(kernel)
    sliced = lab.measure(Recipe("fp16", shape=(3, 4, 5, 7), strides=Strides(x="cropped")))
    assert sliced.outputs["y"].exceeds()
    assert _reads_gaps(lab, Symptom(sliced, "y"), "x") == is_proved


def test_a_failure_that_needs_equal_values_is_not_blamed_on_a_stride_of_0():
    lab = lab_of(faults.statistics_of_first_samples)
    shared = lab.measure(Recipe("fp16", shape=(1025, 2), strides=Strides(x="expanded", dy="expanded")))
    assert shared.outputs["dx"].exceeds()
    assert TENSOR_STRIDES.outcome(lab, Symptom(shared, "dx")) is REFUTED


def test_an_error_that_fades_as_x_shrinks_is_no_overflow():
    run = bnaudit.sweep(faults.BiasSharesRunningMean(), **SMALL | {"dtype": "fp32"})
    assert {root.cause for root in run.root_causes} == {"unknown"}


@pytest.mark.slow
def test_a_count_that_overflows_fp16_is_a_count_and_not_a_sum_or_a_convention():
    run = bnaudit.sweep(faults.BesselInFp16(), **SMALL | {"shape": (65536, 2), "range": "typical"})
    assert any(m.outputs["running_var"].non_finite for m in run.measurements)
    (root,) = run.root_causes
    assert root.cause == "wrong_count" and "16 bits" in root.title and "biased_running_var" not in root.remedy


@pytest.mark.slow
def test_nan_is_filed_as_overflow_and_never_as_a_rounding():
    run = bnaudit.sweep(faults.AllInStorageFormat(), **SMALL | {"params": "cast"})
    assert "The variance overflows" in [
        root.title for root in run.root_causes if root.cause == "range_overflow"
    ]
    for finding in run.findings:
        assert not finding.smallest.outputs[finding.output].non_finite or finding.cause == "range_overflow"
        assert finding.ratio != 0


def test_inputs_that_round_to_zero_are_no_underflow_of_the_kernels():
    roots = bnaudit.sweep(faults.SkipsZeros(), **SMALL).root_causes
    assert {(root.cause, root.stage) for root in roots} == {("unknown", "statistics")}


def test_a_lost_sign_is_only_when_a_weight_is_negative():
    roots = bnaudit.sweep(faults.AbsoluteWeight(), **SMALL).root_causes
    assert {root.cause for root in roots} == {"parameter_handling"}
    assert roots[0].when == "only when a weight is negative"


def test_a_size_that_has_code_of_its_own_is_named_exactly():
    run = bnaudit.sweep(faults.loses_sign_at_batch_3, **SMALL)
    assert run.root_causes[0].when == "only when a weight is negative and N = 3"


def test_a_bug_that_the_workloads_miss_fails_the_kernel():
    said = repr(bnaudit.sweep(faults.doubles_in_inference, **SMALL))
    assert said.startswith("FAIL") and "only in eval mode, when no gradients are requested" in said


@pytest.mark.parametrize(("most", "is_named"), [(1, True), (10**9, False)])
def test_a_nan_running_variance_is_put_down_to_one_value_only_if_more_values_remove_it(most, is_named):
    def kernel(x, running_mean, running_var, weight, bias, training, momentum, eps):
        n = x.numel() // x.shape[1]
        doubled = torch.cat([x, x]) if training and n == 1 else x
        y = faults.SOUND(doubled, running_mean, running_var, weight, bias, training, momentum, eps)
        if training and running_var is not None and n <= most:
            running_var.fill_(torch.nan)
        return y[: len(x)]

    run = bnaudit.sweep(kernel, **SMALL | {"shape": [(1, 4), (3, 4, 5, 7)]})
    assert run.summary()["outcome"] == "fail"
    assert ("single_value" in {root.cause for root in run.root_causes}) == is_named


def test_no_workaround_hides_an_output_of_the_wrong_dtype():
    (root,) = bnaudit.sweep(faults.widens_in_eval, **SMALL).root_causes
    assert (root.title, root.stage) == ("y has the wrong dtype", "call")
    assert root.workaround.startswith("Run the layer in fp32")


def test_two_faults_are_two_root_causes_each_with_its_workaround():
    run = bnaudit.sweep(faults.TwoFaults(), **SMALL)
    assert [(r.id, r.cause) for r in run.root_causes] == [
        ("R1", "momentum_convention"),
        ("R2", "one_pass_variance"),
    ]
    assert ["1 - momentum" in run.root_causes[0].workaround, "fp64" in run.root_causes[1].workaround] == [
        True
    ] * 2
    failing = [m for m in run.measurements if m.exceeds() and m.recipe.range != "extreme"]
    assert all(any(root.applies_to(m) for root in run.root_causes) for m in failing)


def test_an_unknown_cause_has_its_stage_conditions_pattern_and_what_was_ruled_out():
    (root,) = bnaudit.sweep(faults.bends_y, **SMALL).root_causes
    assert (root.cause, root.kind, root.stage, root.when) == (
        "unknown",
        "logic",
        "normalisation",
        "only when x.ndim = 4",
    )
    assert "y is off in " in root.evidence and re.search(r"Ruled out: .*cancellation", root.evidence)
    assert root.workaround.startswith("Reshape")
    path = root.paths[0]
    cases = case(path), case(path, shape=(4, 2, 16)), case("kernel.other")
    assert list(map(root.applies_to, cases)) == [True, False, False]


def test_without_a_workaround_nothing_is_said_of_one(tmp_path):
    run = bnaudit.sweep(f"{catalogue.__name__}:eps_outside_root", **SMALL, out=tmp_path)
    (entry,) = run.summary()["root_causes"]
    assert entry["workaround"] is None and "orkaround" not in (tmp_path / entry["bug_report"]).read_text()
    assert bnaudit.load(tmp_path).root_causes == run.root_causes


def test_a_bug_report_has_every_part_and_keeps_a_name_as_text(tmp_path):
    name = "<b>*a*</b> ``` [x](y)"
    kernel = bnaudit.kernel(catalogue.FAULTY["momentum_weights_old"], name=name)
    run = bnaudit.sweep(kernel, **SMALL, out=tmp_path)
    tokens = MarkdownIt().parse((tmp_path / run.root_causes[0].bug_report).read_text())
    title, *headings = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open")
    assert {part.type for part in title.children} == {"text"}
    assert name in "".join(part.content for part in title.children)
    wanted = ["What happens", "To reproduce", "Evidence for the cause", "Versions"]
    assert [heading.content for heading in headings] == wanted
    assert [token.content for token in tokens if token.type == "fence"] == [run.findings[0].script]


@pytest.mark.usefixtures("in_this_process")
def test_replay_says_what_is_still_wrong(tmp_path, capsys):
    (file := tmp_path / "half_fixed.py").write_text(
        "from bnaudit.selftest.catalogue import backward_lacks_variance_term as kernel\n"
    )
    bnaudit.sweep(f"{catalogue.__name__}:normalises_unbiased", **SMALL, out=tmp_path / "run")
    assert cli.run(["replay", str(tmp_path / "run"), "R1", "--kernel", f"{file}:kernel"]) == 1
    said = capsys.readouterr().out
    assert "y is right now. Still wrong: dx." in said and "gone" not in said


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_shards_that_find_one_defect_give_one_root_cause(tmp_path, capsys):
    options = ["--kernel", f"{catalogue.__name__}:dropped_tail", "--dtype", "fp32", "--shape", "3,4,5,7"]
    for shard in "12":
        assert cli.run(["sweep", *options, "--shard", f"{shard}/2", "--out", str(tmp_path / shard)]) == 0
    capsys.readouterr()
    assert (
        cli.run(["merge", str(tmp_path / "1"), str(tmp_path / "2"), "--out", str(tmp_path / "all"), "--json"])
        == 1
    )
    (root,) = json.loads(capsys.readouterr().out)["root_causes"]
    assert root["cause"] == "dropped_elements" and "not a multiple of 8" in root["when"]
    assert (tmp_path / "all" / root["bug_report"]).exists()
