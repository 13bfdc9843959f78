from itertools import count

import pytest
import torch
from support.algorithms import two_pass

from bnaudit.cases.recipe import Recipe
from bnaudit.executor.measuring import measure_case
from bnaudit.paths.user import path_of


def called_twice(first, second):
    calls = count()
    (m,) = measure_case(Recipe(), [path_of(lambda *a: two_pass(*a) * (second if next(calls) else first))])
    return m


@pytest.mark.parametrize(
    ("first", "second", "verdict", "fault"),
    [
        (1, 1, "sound", ""),
        (1, torch.nan, "wrong", "second_call"),
        (1.0001, torch.nan, "wrong", "second_call"),
        (1.0001, 2, "wrong", ""),
        (1.0001, 1, "lossy", ""),
        (torch.nan, 1.0001, "wrong", ""),
    ],
)
def test_the_worse_of_two_calls_stands(first, second, verdict, fault):
    m = called_twice(first, second)
    assert (m.verdict, m.fault, m.repeatable) == (verdict, fault, first == second)


def test_nan_on_the_second_call_outranks_a_gross_error_on_the_first():
    assert called_twice(2, torch.nan).outputs["y"].fault == "non_finite"
