import pytest
import torch
from support import algorithms
from support.algorithms import two_pass

import bnaudit
from bnaudit.inputs.grid import grid
from bnaudit.results import Plan

SMALL = {"dtype": "fp32", "preset": "quick", "shape": (3, 4, 5, 7)}


def verdicts(kernel, **options):
    return [result.verdict for result in bnaudit.sweep(kernel, **SMALL | options).results]


def test_closures_and_lambdas_run_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    factor = 1.001
    run = bnaudit.sweep(lambda *arguments: two_pass(*arguments) * factor, **SMALL)
    assert [(result.path, result.verdict) for result in run.results] == [("kernel.lambda", "lossy")]
    assert not list(tmp_path.iterdir())


def old_momentum(*arguments):
    return two_pass(*arguments[:6], 1 - arguments[6], arguments[7])


def without_gradient(*arguments):
    return two_pass(*arguments).detach()


def fused(x, *arguments, z):
    return torch.relu(two_pass(x.float(), *arguments) + z.float()).to(x.dtype)


def only_contiguous(x, *arguments):
    return two_pass(x.as_strided(x.shape, x.contiguous().stride(), x.storage_offset()), *arguments)


@pytest.mark.parametrize(
    ("kernel", "declared", "otherwise"),
    [
        (old_momentum, {"momentum": "old"}, "wrong"),
        (without_gradient, {"forward_only": True}, "crashed"),
        (fused, {"fused_add_relu": True}, "crashed"),
        (only_contiguous, {"layouts": "contiguous"}, "wrong"),
    ],
)
def test_a_declared_difference_is_no_error(kernel, declared, otherwise):
    both = [bnaudit.kernel(name="declared", **declared)(kernel), kernel]
    assert verdicts(both, range=["narrow", "typical"]) == ["sound", otherwise]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda y: y.double(), "output_format"),
        (lambda y: y.flatten(), "output_format"),
        (lambda y: None, "crash"),
    ],
)
def test_an_output_of_the_wrong_kind_is_a_finding(spoil, cause):
    run = bnaudit.sweep(lambda *arguments: spoil(two_pass(*arguments)), **SMALL, range="narrow")
    assert [finding.cause for finding in run.findings] == [cause]


def test_two_kernels_of_one_name_are_refused():
    with pytest.raises(ValueError, match="two kernels are named"):
        bnaudit.sweep([algorithms.two_pass, algorithms.one_pass], **SMALL)


@pytest.mark.slow
def test_the_search_climbs_past_the_grid_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    points = grid(Plan(("fp32",), ranges=("typical",), layouts=("contiguous",), preset="quick"))
    known = {recipe.shape for point in points for recipe in point.recipes}

    def off_on_other_shapes(x, *rest):
        return two_pass(x, *rest) * (1 if tuple(x.shape) in known else 2)

    options = {
        "dtype": "fp32",
        "preset": "quick",
        "range": "typical",
        "layout": "contiguous",
        "workload": "none",
    }
    run = bnaudit.sweep(off_on_other_shapes, **options)
    assert {m.stage for m in run.measurements if m.verdict == "wrong"} == {"search"}
    assert not list(tmp_path.iterdir())
