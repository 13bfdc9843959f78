from random import Random

import pytest
import torch
from hypothesis import find, given, settings

from bnaudit import strategies
from bnaudit.cases.recipe import RANGES

QUICK = settings(max_examples=40, derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("name", RANGES[:3])
def test_recipes_keep_to_their_options(name):
    @QUICK
    @given(strategies.recipes(dtype="half,bf16", range=name, layout="channels_last", max_elements=500))
    def check(recipe):
        assert RANGES.index(recipe.range) <= RANGES.index(name)
        assert recipe.dtype in ("fp16", "bf16") and recipe.layout == "channels_last"
        assert recipe.n > 1 and recipe.elements <= 500

    check()


@QUICK
@given(strategies.cases(range=RANGES, max_elements=500))
def test_cases_are_finite_and_torch_takes_them(case):
    assert all(tensor.isfinite().all() for tensor in case.values() if isinstance(tensor, torch.Tensor))
    x, dy = case.pop("x"), case.pop("dy")
    assert torch.nn.functional.batch_norm(x, **case).shape == dy.shape


def test_a_recipe_shrinks_to_what_the_failure_needs():
    recipes = strategies.recipes(dtype="fp32", range="wide")
    found = find(recipes, lambda r: r.offset > 100, settings=QUICK, random=Random(0))
    assert (found.offset, found.elements, found.values, found.layout) == (128, 2, "normal", "contiguous")


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"range": "huge"}, {"max_elements": 1}])
def test_bad_options_fail_at_once(options):
    with pytest.raises(ValueError, match=r"int8|huge|max_elements"):
        strategies.recipes(**options)
