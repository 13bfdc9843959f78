"""Laying a case out in memory, and noticing what a kernel did to it."""

import numpy as np
import pytest
import torch

from bnaudit.cases.case import GUARD
from bnaudit.cases.recipe import ALL_STRIDES, Recipe, Strides
from bnaudit.floats.arrays import same_bits
from bnaudit.inputs import expand
from bnaudit.inputs.expansion import expand_values
from bnaudit.inputs.memory import GAP_VALUE, StridedCase


@pytest.mark.parametrize("name", ALL_STRIDES)
@pytest.mark.parametrize("shape", [(3, 2), (2, 3, 4), (1, 2, 3, 1), (2, 3, 2, 3, 2), (40, 3, 7, 6)])
def test_strides_change_no_value(name, shape):
    recipe = Recipe("bf16", shape=shape, strides=Strides(name, name, name, "stepped", "stepped"))
    values, case = expand_values(recipe).tensors(), expand(recipe).tensors()
    assert all(same_bits(case[key], tensor) for key, tensor in values.items())


def test_the_strides_are_those_that_torch_code_produces():
    def strides(name, shape=(2, 3, 4, 5)):
        return torch.from_numpy(expand(Recipe(shape=shape, strides=Strides(name))).x).stride()

    assert strides("channels_last") == torch.empty(2, 3, 4, 5, memory_format=torch.channels_last).stride()
    assert strides("transposed") == torch.empty(2, 3, 5, 4).transpose(2, 3).stride()
    assert strides("channels_first") == torch.empty(3, 2, 4, 5).transpose(0, 1).stride()
    assert strides("stepped") == torch.empty(2, 3, 4, 10)[..., ::2].stride()
    assert strides("cropped") == torch.empty(2, 4, 5, 6)[:, 1:, 1:, 1:].stride()
    assert strides("expanded") == torch.empty(1, 3, 4, 5).expand(2, 3, 4, 5).stride()
    assert strides("pooled") == torch.empty(2, 3, 1, 1).expand(2, 3, 4, 5).stride()
    assert strides("unsqueezed", (1, 3, 4, 5)) == torch.empty(4, 5, 3).permute(2, 0, 1).unsqueeze(0).stride()


def test_a_change_to_an_input_or_next_to_one_is_noticed_and_reaches_no_other_copy():
    recipe = Recipe(shape=(8, 3, 40, 40), strides=Strides(dy="stepped", running="stepped"))
    arranged = StridedCase(expand_values(recipe), recipe)
    case, memories = arranged.copy()
    assert memories["dy"][GUARD + 1] == memories["x"][GUARD - 1] == memories["x"][-GUARD] == GAP_VALUE
    assert all(tensor.ctypes.data % 64 == 0 for tensor in case.tensors().values())
    case.running_mean[:] = 5  # the kernel's to change
    assert arranged.damage(memories) == ([], [])
    case.x[-1, -1, -1, -1] = np.nextafter(case.x[-1, -1, -1, -1], 9)
    memories["dy"][GUARD + 1] = memories["running_var"][GUARD + 1] = 0
    memories["weight"][GUARD - 1] = memories["bias"][GUARD + 3] = 0
    assert arranged.damage(memories) == (
        ["x"],
        ["before weight", "after bias", "next to running_var", "next to dy"],
    )
    assert arranged.damage(arranged.copy()[1]) == ([], [])
