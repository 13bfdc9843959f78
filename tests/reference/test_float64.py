"""The float64 reference is held to mpmath."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from bnaudit_reference import exact, float64
from measure.drawn import NARROW_DTYPES, wide_recipes

from bnaudit.cases.case import Conventions
from bnaudit.cases.recipe import Recipe
from bnaudit.floats.formats import FP64
from bnaudit.inputs import expand
from bnaudit.measure.plain import PlainMeasure, reference_arguments


def worst_share_of_allowance(case, conventions):
    plain = PlainMeasure(case, conventions)
    # One mask for both, since a pre-activation that rounds to 0 may fall either way.
    mask = {"mask": plain.exact["y"] > 0} if case.relu else {}
    truth = exact.batch_norm(**reference_arguments(case, conventions), **mask)
    assert truth.keys() == plain.exact.keys()
    # With fp64's own half ULP, the allowance is the smallest that any output format gives.
    return max(
        (np.abs(truth[name] - plain.exact[name]).astype(float) / plain.allowance(name, FP64)).max()
        for name in truth
    )


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_its_own_error_is_under_a_thousandth_of_the_allowance(dtype):
    for recipe in wide_recipes(dtype, 96):
        case = expand(recipe, fused=recipe.seed % 3 == 0)
        conventions = Conventions(biased_running_var=recipe.seed % 5 == 0)
        assert worst_share_of_allowance(case, conventions) < 1e-3, recipe


def test_a_long_reduction_far_from_zero_is_as_good():
    case = expand(Recipe(shape=(6000, 1), offset=1 << 20, gradient="offset"))
    assert worst_share_of_allowance(case, Conventions()) < 1e-3


@pytest.mark.parametrize("training", [True, False])
def test_it_has_pytorchs_conventions(training):
    case = expand(Recipe("fp64", "cast", (3, 2, 4), running="matching", training=training, momentum=0.3))
    ours = float64.batch_norm(**reference_arguments(case, Conventions()))
    x, weight, bias = (torch.tensor(a, requires_grad=True) for a in (case.x, case.weight, case.bias))
    mean, var = torch.tensor(case.running_mean), torch.tensor(case.running_var)
    y, save_mean, save_invstd = torch.native_batch_norm(x, weight, bias, mean, var, training, 0.3, case.eps)
    y.backward(torch.tensor(case.dy))
    theirs = {"y": y, "dx": x.grad, "dweight": weight.grad, "dbias": bias.grad}
    if training:
        theirs |= {
            "save_mean": save_mean,
            "save_invstd": save_invstd,
            "running_mean": mean,
            "running_var": var,
        }
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor.detach(), rtol=1e-10, err_msg=name)


@pytest.mark.parametrize("reference", [float64, exact])
def test_eval_needs_running_statistics(reference):
    with pytest.raises(ValueError, match="running statistics"):
        reference.batch_norm(np.ones((2, 1)), training=False)


def test_it_loads_neither_bnaudit_nor_torch_and_leaves_mpmaths_precision_alone():
    script = (
        "import sys, mpmath, numpy, bnaudit_reference as r; r.exact.batch_norm(numpy.eye(2));"
        "print(mpmath.mp.prec, sorted({'bnaudit', 'torch', 'numba'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "53 []"
