"""A cause is named for an op only where a seeded fault of that op is given it."""

import pytest
from calls import test_faults
from other_norms import kernels
from other_norms.kernels import FAULTY, OTHER_OPS

import bnaudit
from bnaudit.diagnose.causes import CAUSES
from bnaudit.norms.ops import OPS, shape_for

SMALL = {"dtype": "fp16", "params": "fp32", "preset": "quick", "layout": "contiguous", "workload": "none"}
# Rows, and the values in each.
OWN_OPTIONS = {
    "serial_summation": {"size": (2, 32768), "dtype": "fp32"},
    "faulty_merge": {"size": (4, 1024)},
    "stride_handling": {"layout": "contiguous,channels_last"},
    "thread_dependence": {"size": (8, 4100)},
}


@pytest.mark.parametrize("op", OTHER_OPS)
def test_every_cause_that_is_named_has_a_seeded_fault(op):
    assert {cause for cause in CAUSES if CAUSES[cause].is_named_for(OPS[op])} - {"unknown"} <= {
        *(kind.cause for kind in FAULTY),
        *(cause for ops, cause, _ in test_faults.FAULTS.values() if op in ops),
        "size_limit",  # which has a slow test of its own there
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "kind"), [(op, k) for op in OTHER_OPS for k in FAULTY if CAUSES[k.cause].is_named_for(OPS[op])]
)
def test_a_seeded_fault_gets_its_cause_and_no_other(op, kind):
    options = SMALL | OWN_OPTIONS.get(kind.cause, {})
    shape, groups = shape_for(op, *options.pop("size", (8, 108)))
    run = bnaudit.sweep(kernels.kernel(op, kind), **options, shape=shape, groups=groups or None)
    assert {root.cause for root in run.root_causes} - {"unknown"} == {kind.cause}
