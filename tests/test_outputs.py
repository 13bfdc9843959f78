import numpy as np
import pytest
from bnaudit_reference import float64

from bnaudit.cases.case import Conventions
from bnaudit.cases.recipe import Recipe
from bnaudit.inputs import expand
from bnaudit.measure.plain import reference_arguments
from bnaudit.norms import outputs
from bnaudit.norms.outputs import BACKWARD, STATISTICS

ARGUMENTS = reference_arguments(expand(Recipe(shape=(5, 3, 2)), fused=True), Conventions())


OUTPUTS = {
    name: output for name, output in outputs.OUTPUTS.items() if name != "x_plus_z"
}  # batch norm has none


def computed(**changes):
    return float64.batch_norm(**ARGUMENTS | changes)


def test_the_table_describes_what_the_reference_computes():
    shapes = {name: (3,) if output.per_channel else (5, 3, 2) for name, output in OUTPUTS.items()}
    assert {name: np.shape(value) for name, value in computed().items()} == shapes
    assert OUTPUTS.keys() - computed(dy=None).keys() == set(BACKWARD)
    assert OUTPUTS.keys() - computed(training=False).keys() == set(STATISTICS)
    assert sorted(output.step for output in OUTPUTS.values()) == list(range(len(OUTPUTS)))


@pytest.mark.parametrize("absent", ["weight", "bias", "running_mean", "running_var", "z"])
def test_an_output_goes_with_its_input(absent):
    gone = {name for name, output in OUTPUTS.items() if output.input == absent}
    assert OUTPUTS.keys() - computed(**{absent: None}).keys() == gone
