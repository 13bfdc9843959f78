import numpy as np
import pytest
import torch

import bnaudit
from bnaudit.engine.request import parse_shapes
from bnaudit.floats.formats import parse_dtypes


@pytest.mark.parametrize(
    "given", ["fp16", "float16", "half", "FP16", "torch.float16", torch.float16, np.float16]
)
def test_every_spelling_of_a_dtype(given):
    assert parse_dtypes(given) == ("fp16",)


def test_several_dtypes():
    assert parse_dtypes(["fp16, bf16", "half", torch.double]) == ("fp16", "bf16", "fp64")


@pytest.mark.parametrize(
    "given", ["8,3,5", "8x3x5", "(8, 3, 5)", (8, 3, 5), [torch.Size((8, 3, 5)), "8 3 5"]]
)
def test_every_spelling_of_a_shape(given):
    assert parse_shapes(given) == ((8, 3, 5),)


def test_the_public_names_load():
    assert all(callable(getattr(bnaudit, name)) for name in bnaudit.__all__ if name != "strategies")
    assert all(callable(getattr(bnaudit.strategies, name)) for name in bnaudit.strategies.__all__)
