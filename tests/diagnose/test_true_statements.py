"""Each of these kernels invites a false cause, condition or workaround."""

from dataclasses import replace

import pytest
import torch
from diagnose import misleading

import bnaudit
from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.choosing_conditions import columns, induced
from bnaudit.paths import registered
from bnaudit.results.call_facts import facts_of

QUICK = {"preset": "quick", "workload": "none", "layout": "contiguous"}
IMAGES, ROWS = QUICK | {"shape": (3, 4, 5, 7), "dtype": "fp16"}, QUICK | {"shape": (6, 35), "dtype": "bf16"}


def only_defect(kernel, **options):
    run = bnaudit.sweep(kernel, **options)
    assert repr(run).startswith("FAIL")
    (root,) = run.root_causes
    return root


def facts_in(root):
    return {one.fact for conditions in root.conditions.values() for c in conditions.clauses for one in c}


def test_a_kernel_that_varies_between_calls_has_that_one_defect_and_a_script_that_shows_it(
    tmp_path, run_script
):
    root = only_defect(misleading.sometimes_doubled, **IMAGES, out=tmp_path / "run")
    assert (root.cause, facts_in(root)) == ("nondeterminism", set())
    assert "2 times the right values" in root.evidence
    assert run_script(tmp_path / "run" / root.repro) == 1


@pytest.mark.parametrize(
    ("kernel", "options", "declared"),
    [
        (misleading.Llama, {"op": "rms_norm"}, "rounds_before_weight"),
        (misleading.rounds_its_sum, {"params": "cast"}, "rounds_sum"),
    ],
)
def test_a_convention_is_one_defect_with_the_result_of_declaring_it(kernel, options, declared):
    root = only_defect(kernel, **ROWS, **options)
    assert (root.if_declared.declaration, root.if_declared.failing) == (
        f"@bnaudit.kernel({declared}=True)",
        0,
    )
    assert not root.same_as_torch


def test_a_truncated_sum_is_named_as_that():
    root = only_defect(misleading.truncates_its_sum, **ROWS, params="cast")
    assert root.title == "It truncates the returned sum x + z toward zero"


def test_a_factor_that_shrinks_with_n_is_named_as_a_count():
    root = only_defect(misleading.unbiased_in_backward, **ROWS, op="rms_norm")
    assert root.title == "It divides the sum of dy * x_hat in dx by n - 1, not by n"


def test_an_unbiased_variance_is_one_defect_though_it_gives_nan_on_one_value():
    root = only_defect(misleading.unbiased, **ROWS | {"shape": [(6, 35), (6, 1)]})
    assert root.title == "It normalises with the unbiased variance"


def test_a_weight_that_is_cached_by_its_width_is_named_and_its_script_shows_it(tmp_path, run_script):
    root = only_defect(misleading.caches_its_weight, **ROWS, out=tmp_path / "run")
    assert root.cause == "state_corruption"
    assert run_script(tmp_path / "run" / root.repro) == 1


def test_a_one_pass_variance_is_no_convention_and_has_nothing_to_do_with_dy():
    run = bnaudit.sweep(misleading.one_pass, **IMAGES | {"layout": None})
    assert [(root.cause, root.if_declared) for root in run.root_causes] == [("one_pass_variance", None)]
    assert "biased_running_var" not in repr(run)
    assert "dy" not in run.root_causes[0].when


def test_no_condition_is_broken_by_repeating_the_failing_input():
    @bnaudit.kernel(op="rms_norm", forward_only=True)
    def kernel(x, normalized_shape, weight, eps):
        """Fresh inputs with more rows pass, but not the same rows many times over."""
        y = misleading.exact_rms_norm(x, weight, eps)
        return y * 1.5 if len(x.flatten(0, -2).unique(dim=0)) <= 8 else y

    root = only_defect(kernel, **ROWS, params="cast")
    assert not facts_in(root) & {"rows", "elements"}


def test_a_size_that_must_be_a_power_of_two_is_said_to():
    options = {"shape": [(2, 12, 5), (2, 20, 3)], "groups": 4, "dtype": "fp32"}
    root = only_defect(misleading.needs_a_power_of_two, **QUICK, **options)
    assert root.when == "only when C/groups is not a power of 2"


@pytest.mark.parametrize(
    ("cleared", "condition"),
    [(["fp16"], "fp16 = 0"), (["fp16", "bf16"], "half = 0"), (["fp16", "bf16", "fp64"], "fp32 = 1")],
)
def test_a_condition_rules_out_only_dtypes_that_were_tried(cleared, condition):
    shown, gone = (
        columns([facts_of(Recipe(name, "cast"), 1) for name in each]) for each in (["fp32"], cleared)
    )
    ((found,),) = induced(shown, gone, gone, 1, effort="final").clauses
    assert f"{found.fact} = {found.value}" == condition


def test_sums_of_a_few_rows_in_16_bits_are_named():
    run = bnaudit.sweep(path="torch.cpu.contiguous", op="layer_norm", **ROWS, params="fp32")
    x, bias = torch.randn(4096, 8, dtype=torch.bfloat16), torch.zeros(8, requires_grad=True)
    torch.nn.functional.layer_norm(x, (8,), torch.ones(8), bias).backward(torch.ones_like(x))
    causes = {root.cause for root in run.root_causes}
    assert ("low_precision_accumulation" in causes) == (bias.grad[0] != 4096)
    assert "unknown" not in causes


@pytest.mark.slow
def test_a_long_sum_of_blocks_is_named_as_one():
    options = QUICK | {"shape": (4, 2, 256, 256), "dtype": "fp32"}
    assert only_defect(misleading.AddsItsBlocksInOrder(), **options).cause == "serial_summation"


def test_the_fix_for_a_missing_gradient_is_to_compute_it(monkeypatch, in_this_process):
    path = registered()["torch.cpu.contiguous"]

    def run(case):
        outputs = path.run(case)
        if "dweight" in outputs.arrays:
            outputs.arrays["dweight"] = None
        return outputs

    monkeypatch.setitem(registered(), path.name, replace(path, run=run))
    (root,) = bnaudit.sweep(path=path.name, **IMAGES | {"dtype": "fp32"}).root_causes
    assert (root.title, root.remedy) == ("It gives no dweight", "Compute dweight for these calls too.")


def _zeroed(y, x):
    y[:, 1] = 0
    return y


@pytest.mark.parametrize(
    ("spoil", "which", "how"),
    [
        (_zeroed, "1 of 4 channels (at index 1)", "are 0"),
        (lambda y, x: y * 1.5, "every element", "are 1.5 times the right values"),
        (lambda y, x: y + 0.25, "every element", "are the right values plus 0.25"),
        (lambda y, x: y.roll(1, 1), "every element", "are the right values of the previous channel"),
        (lambda y, x: torch.cat([y[:2], x[2:]]), "the last 1 of 3 samples", "the values that x had"),
    ],
)
def test_a_failure_shows_which_elements_are_off_and_how(spoil, which, how):
    x = torch.randn(3, 4, 5, 7, generator=torch.Generator().manual_seed(0))
    y = torch.nn.functional.batch_norm(x, None, None, training=True)
    pattern = bnaudit.check(x=x, y=spoil(y, x)).pattern
    assert f"y is off in {which}." in pattern
    assert how in pattern


def test_the_pattern_is_that_of_the_example_beside_it():
    run = bnaudit.sweep(misleading.bends_the_third_channel, **IMAGES | {"shape": (3, 9, 5, 7)}, params="fp32")
    (finding,) = run.findings
    assert (finding.smallest.recipe.channels, finding.pattern) == (3, "y is off in the last 1 of 3 channels.")


@pytest.mark.parametrize(
    "kernel",
    [
        misleading.TakesSavedInverseStdForVariance(),
        misleading.adds_eps_after_rescaling,
    ],
)
def test_a_cause_that_fits_only_near_mean_0_and_std_1_is_not_named(kernel):
    roots = bnaudit.sweep(kernel, **IMAGES | {"shape": (4, 8, 5, 7)}, params="fp32").root_causes
    assert {root.cause for root in roots} == {"unknown"}
