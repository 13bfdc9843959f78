import itertools

import msgspec
import pytest
import torch

from bnaudit.cases.recipe import ALL_STRIDES, Recipe, StorageOffsets, Strides
from bnaudit.diagnose.choosing_conditions import columns, induced
from bnaudit.diagnose.write_up.script_tensors import laid_out
from bnaudit.inputs import expand
from bnaudit.norms.ops import OPS
from bnaudit.paths.torch_tensors import tensors_of
from bnaudit.results.call_facts import FLAGS, QUANTITIES, facts_of
from bnaudit.results.conditions import Condition, Conditions

SHAPES = ((4, 3), (1, 3, 4), (3, 4, 5, 7), (2, 1, 3, 1), (3, 2, 1, 1), (1, 2, 2, 1, 2), (2, 3, 2, 3, 2))


def every(*conditions):
    return Conditions(tuple((Condition(*condition),) for condition in conditions))


def test_every_fact_has_words():
    assert facts_of(Recipe(), 1).keys() == FLAGS.keys() | QUANTITIES.keys()


@pytest.mark.parametrize(("layout", "offset"), list(itertools.product(ALL_STRIDES, (0, 3))))
def test_the_facts_and_the_scripts_are_true_of_the_tensors(layout, offset):
    for shape in SHAPES:
        recipe = Recipe(shape=shape, strides=Strides(layout), storage=StorageOffsets(x=offset))
        x, facts = tensors_of(expand(recipe))["x"], facts_of(recipe, 1)
        assert (facts["x_contiguous"], facts["x_offset"]) == (x.is_contiguous(), x.storage_offset() > 0)
        assert facts["x_dense"] == (x.is_contiguous() or x.movedim(1, -1).is_contiguous())
        dense = x.clone(memory_format=torch.contiguous_format)
        built = eval(laid_out("x", shape, layout, offset) or "x", {"x": dense, "torch": torch})
        assert (built.stride(), built.storage_offset()) == (x.stride(), x.storage_offset())
        assert torch.equal(built, x)


def test_induction_finds_the_rule_that_sorted_the_cases():
    sizes = itertools.product((1, 2, 64, 65), (3, 4, 8, 12, 16, 24), (5, 63, 64, 200), (True, False))
    rows = [facts_of(Recipe(shape=tuple(shape), training=mode), 1) for *shape, mode in sizes]
    rule = every(("n", "≥", 4096), ("C", "is a multiple of", 8))
    shown, cleared = (columns([row for row in rows if rule.hold(row) == side]) for side in (True, False))
    assert induced(shown, cleared, columns(rows), 1, effort="final") == rule
    assert (
        rule.describe(OPS["batch_norm"])
        == "only when the number of values per channel ≥ 4,096 and C is a multiple of 8"
    )


def test_two_accounts_keep_what_both_found_necessary():
    first = every(("training", "=", 1), ("n", "≥", 256), ("rank", "=", 5))
    second = every(("training", "=", 1), ("n", ">", 1024), ("C", "≥", 4))
    assert (
        first.describe(OPS["rms_norm"])
        == "only in training, when the number of values per row ≥ 256 and x.ndim = 5"
    )
    assert first | second == every(("training", "=", 1), ("n", "≥", 256))


def test_a_stored_condition_must_be_a_known_one():
    with pytest.raises(ValueError, match="is not a condition"):
        Condition("colour", "=", 1)


def test_the_flag_that_older_runs_have_for_a_power_of_two_reads_as_a_condition_on_n():
    stored = msgspec.convert({"fact": "power_of_two", "relation": "=", "value": 0}, Condition)
    assert [bool(stored.holds({"n": n})) for n in (1, 3, 64, 96)] == [False, True, False, True]
