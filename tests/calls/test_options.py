"""Every pair or triple of a call's options is among the cases. This is worked out from the recipes alone."""

from itertools import combinations, product

import pytest

from bnaudit.cases.calls import CALL_KINDS
from bnaudit.gate.baseline.cases import gate_cases
from bnaudit.gate.options import plan_for
from bnaudit.inputs.grid import as_given, grid
from bnaudit.norms.ops import NORMS
from bnaudit.results import PathInfo
from bnaudit.results.coverage import untried_kinds

ANY = PathInfo("any")
LIMITED = PathInfo("limited", ranks=(4,), layouts=("channels_last",), modes=("train",), requires=("weight",))


def options_of(r):
    return {
        "training": r.training,
        "running": r.running != "absent",
        "rank": r.rank,
        "several axes": r.normalized_axes > 1,
        "layout": r.layout,
        "weight": "weight" in r.parameters,
        "bias": "bias" in r.parameters,
        **{f"d{name}": r.autograd == "enabled" and name not in r.frozen for name in ("x", "weight", "bias")},
        "autograd": r.autograd,
        "params": r.params,
        "eps": r.eps,
        "momentum": r.momentum,
        "threads": r.threads,
    }


def values_for(op, path, plan):
    both, op = (True, False), NORMS[op]
    return {
        "training": both if op.has_running and len(path.modes) > 1 else (True,),
        "running": both if op.has_running else (False,),
        "rank": [len(plan.shapes[0])] if plan.shapes else [r for r in path.ranks if r >= op.least_rank],
        "several axes": (False,) if op.has_channels or plan.shapes else both,
        "layout": path.layouts,
        "weight": (True,) if path.requires else both,
        "bias": both if op.centred else (False,),
        "dx": both,
        "dweight": both,
        "dbias": both if op.centred else (),
        "autograd": ("enabled", "no_grad", "inference_mode"),
        "params": ("fp32", "cast"),
        "eps": (1e-5, 1e-3, 1e-7),
        "momentum": (0.1, 0.0, 0.7, 1.0) if op.has_running else (),
        "threads": (0, 2, 3),
    }


def is_a_call(chosen):
    wants_gradient = any(chosen.get(name) for name in ("dx", "dweight", "dbias"))
    return not (
        (chosen.get("training") is False and chosen.get("running") is False)
        or (wants_gradient and chosen.get("autograd", "enabled") != "enabled")
        or (chosen.get("several axes") and chosen.get("rank") == 2)
    )


def missing(recipes, values, strength):
    rows = {tuple(options_of(recipe).values()) for recipe in recipes}
    names, absent = list(values), []
    for places in combinations(range(len(names)), strength):
        seen = {tuple(row[at] for at in places) for row in rows}
        wanted = set(product(*(values[names[at]] for at in places)))
        absent += (dict(zip((names[at] for at in places), each, strict=True)) for each in wanted - seen)
    return list(filter(is_a_call, absent))


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("shape", [None, (4, 6, 5, 5)])
@pytest.mark.parametrize("path", [ANY, LIMITED], ids=lambda path: path.name)
@pytest.mark.parametrize(("cases", "strength"), [("quick", 2), ("baseline", 2), ("default", 3)])
def test_the_options_meet(op, shape, path, cases, strength):
    plan = plan_for("default" if cases == "default" else "quick", op=op, dtype="fp16", shape=shape)
    path = path.but(op=op, usual_rank=4 if path is LIMITED else NORMS[op].usual_rank)
    if cases == "baseline":
        recipes = gate_cases(path, plan)
    else:
        recipes = [recipe for point in grid(plan) for recipe in as_given(point, path, plan)]
    assert missing(recipes, values_for(op, path, plan), strength) == []
    if not shape:
        assert untried_kinds(recipes, path, plan) == []


def test_the_check_can_fail():
    plan = plan_for(dtype="fp16")
    recipes = [recipe for point in grid(plan) if point.series != "options" for recipe in point.recipes]
    assert missing(recipes, values_for("batch_norm", ANY, plan), 2)


def test_a_kernel_for_one_shape_gets_no_other_and_the_verdict_says_so():
    plan = plan_for(dtype="fp16", shape=(4, 6, 5, 5))
    recipes = [recipe for point in grid(plan) for recipe in as_given(point, ANY, plan)]
    assert untried_kinds(recipes, ANY, plan) == [
        CALL_KINDS[kind] for kind in ("other_shape", "empty_batch", "smaller_batches")
    ]
