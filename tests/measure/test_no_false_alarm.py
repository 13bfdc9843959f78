import pytest
from support import algorithms

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.executor import Call, Job
from bnaudit.executor.in_process import InProcess
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs.grid import grid
from bnaudit.paths.user import path_of
from bnaudit.results import Plan

PATHS = [path_of(getattr(algorithms, name), default_name=name) for name in algorithms.SOUND]
SAMPLED = [(dtype, params, 23) for dtype in FORMATS for params in Plan().params_for(dtype)]
# The first kind of parameters is the wider, and so shows the most.
WHOLE = [pytest.param(dtype, Plan().params_for(dtype)[0], 1, marks=pytest.mark.slow) for dtype in FORMATS]


@pytest.mark.parametrize(("dtype", "params", "every"), SAMPLED + WHOLE)
def test_sound_algorithms_are_sound(dtype, params, every):
    points = grid(Plan((dtype,), (params,), COUNTED_RANGES, preset="quick"))
    cases = [recipe for point in points for recipe in point.recipes if recipe.n > 1]
    small, large = ([r for r in cases if (r.elements > 1 << 15) == is_large] for is_large in (False, True))
    recipes = [*small[::every], *large[:: every**2]]
    job = Job(tuple(Call(path.name, recipe) for recipe in recipes for path in PATHS))
    measurements = InProcess(PATHS).measure(job)
    assert len(measurements) > 150
    assert [(m.path, m.worst_output, m.ratio, m.recipe) for m in measurements if m.verdict != "sound"] == []
