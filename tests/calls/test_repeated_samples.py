"""One copy of samples that repeat is judged as all of them would be."""

import numpy as np
import pytest
from calls import kernels

from bnaudit.cases.case import Conventions, Outputs
from bnaudit.cases.recipe import Recipe
from bnaudit.inputs import expand
from bnaudit.inputs.expansion import expand_distinct
from bnaudit.measure import repeats
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.paths.user import path_of


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "group_norm", "instance_norm"])
@pytest.mark.parametrize("samples", [35, 47])
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_the_figures_are_those_of_the_whole(op, samples, is_spoilt, monkeypatch):
    recipe = Recipe("fp32", shape=(samples, 4, 9), offset=2, running="matching", distinct=7).but(
        op=op, groups=2
    )
    arrays = path_of(kernels.in_op(op, kernels.exact)).run(expand(recipe)).arrays
    arrays = {name: array * np.float32(1.001) for name, array in arrays.items()}
    if is_spoilt:
        arrays["y"][-1, -1, -1] = 1000
    else:
        monkeypatch.setattr(repeats.RepeatScorer, "_whole", None)
    errors = repeats.RepeatScorer(expand_distinct(recipe), Conventions()).score(Outputs(arrays))
    for name, whole in scorer_for(expand(recipe)).score(arrays).items():
        own = errors[name]
        assert (own.verdict, own.elements) == (whole.verdict, whole.elements)
        assert (own.ratio, own.max_abs, own.relative) == pytest.approx(
            (whole.ratio, whole.max_abs, whole.relative), rel=1e-3
        )
