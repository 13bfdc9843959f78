import json
from itertools import product
from pathlib import Path

import pytest
from inputs import released_grid

from bnaudit.cases import recipe as axes
from bnaudit.cases.recipe import Recipe
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs import shapes
from bnaudit.inputs.grid import grid
from bnaudit.results import Plan


def recipes(**choices):
    return [recipe for point in grid(Plan(**choices)) for recipe in point.recipes]


@pytest.mark.parametrize("choices", released_grid.PLANS, ids=str)
def test_the_released_cases_keep_their_recipes_and_seeds(choices):
    released = json.loads(Path(released_grid.__file__).with_name("grid_v1.json").read_text())
    assert released_grid.digest_of(choices) == released[str(choices)]


@pytest.mark.parametrize("dtype", FORMATS)
def test_the_quick_preset_reaches_every_axis(dtype):
    quick = recipes(dtypes=(dtype,), params=("cast",), preset="quick")
    for axis, values in (
        ("values", axes.VALUES),
        ("weights", axes.WEIGHTS),
        ("running", axes.RUNNING),
        ("gradient", axes.GRADIENTS),
        ("training", (True, False)),
    ):
        assert {getattr(r, axis) for r in quick} == set(values)
    assert {r.range for r in quick} == set(axes.COUNTED_RANGES)
    assert bool(recipes(dtypes=(dtype,), preset="quick", ranges=("extreme",))) == (dtype != "fp16")
    assert {(r.strides.x, r.strides.dy) for r in quick} >= set(product(axes.TENSOR_STRIDES, repeat=2))
    assert {r.strides.x for r in quick if r.channels % 32 == 0 and r.n >= 1024} == set(axes.ALL_STRIDES)
    assert {len(r.shape) for r in quick} == {2, 3, 4, 5}
    assert {r.momentum for r in quick} >= {0.0, 1.0}
    assert min(r.n for r in quick) == 1 and max(r.n for r in quick) > 100_000
    assert max(r.channels for r in quick) > 1024
    assert max(r.offset for r in quick) > 2 ** FORMATS[dtype].precision


def test_the_default_preset_keeps_resnets_n_and_the_deep_one_its_shapes():
    default = {r.n for r in recipes(dtypes=("fp32",))}
    assert default >= {Recipe(shape=shape).n for shape in shapes.resnet50()} and max(default) > 3_000_000
    assert {r.shape for r in recipes(dtypes=("fp32",), preset="deep")} >= set(shapes.resnet50())


def test_narrowing_a_sweep_keeps_the_cases_that_remain():
    whole = recipes(preset="quick")
    part = recipes(preset="quick", dtypes=("bf16",), ranges=("typical",), layouts=("channels_last",))
    assert part == [r for r in whole if (r.dtype, r.range, r.layout) == ("bf16", "typical", "channels_last")]
    assert len(set(whole)) == len(whole)


def test_recipes_survive_json():
    assert all(Recipe.from_json(r.to_json()) == r for r in recipes(dtypes=("fp16",), preset="quick"))
