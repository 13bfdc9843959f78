"""The grid, a new baseline and the search reach what production kernels choose their code by."""

import pytest
import torch
from hypothesis import Phase, find, settings
from support import partial

import bnaudit
from bnaudit import strategies
from bnaudit.cases.recipe import Recipe, StorageOffsets
from bnaudit.engine import search
from bnaudit.executor.measuring import measure_case
from bnaudit.gate.baseline.cases import gate_cases
from bnaudit.gate.options import plan_for
from bnaudit.inputs.grid import grid
from bnaudit.paths.user import path_of
from bnaudit.results import PathInfo

PLAN = plan_for(dtype="fp16", params="fp32", layout="contiguous,channels_last")
CASES = {
    "grid": [recipe for point in grid(PLAN) for recipe in point.recipes],
    "baseline": gate_cases(PathInfo("any"), PLAN),
}
REACHED_BY = {
    "forgets_the_offset": lambda r: r.storage.x and r.layout == "contiguous",
    "caps_the_batch": lambda r: r.shape[0] > 65535,
    "off_in_long_eval": lambda r: not r.training and r.n > 131_072,
    "off_in_large_batches": lambda r: len(r.shape) == 4 and r.shape[0] > 256,
    "off_on_a_fast_path": lambda r: r.channels % 64 == 0 and r.n >= 4096 and r.layout == "channels_last",
    "off_on_threads": lambda r: r.threads,
    "off_without_dx": lambda r: r.frozen == ("x",) and r.autograd == "enabled",
    "off_without_autograd": lambda r: r.autograd != "enabled",
}


@pytest.mark.parametrize("cases", CASES)
@pytest.mark.parametrize("kernel", REACHED_BY)
def test_a_fault_on_a_production_path_is_reached(cases, kernel):
    smallest = min(filter(REACHED_BY[kernel], CASES[cases]), key=lambda r: r.elements)
    path = path_of(getattr(partial, kernel))
    assert [measure_case(r, [path])[0].verdict for r in (smallest, Recipe("fp16"))] == ["wrong", "sound"]


@pytest.mark.parametrize("layout", PLAN.layouts)
@pytest.mark.parametrize("training", [True, False])
def test_every_branch_gets_every_size(layout, training):
    cases = [r for r in CASES["grid"] if (r.layout, r.training) == (layout, training)]
    assert {len(r.shape) for r in cases if r.elements >= 1 << 20} == {2, 3, 4, 5}
    assert {axis for r in cases if len(r.shape) == 4 for axis in range(4) if r.shape[axis] > 65535} == {
        0,
        1,
        2,
        3,
    }
    assert {r.channels % 256 for r in cases} >= {0, 1, 8, 255} or not training


@pytest.mark.parametrize("axis", ["storage", "frozen", "autograd", "threads"])
def test_the_search_can_draw_it(axis):
    drawn = find(
        search._as_in_production(strategies.recipes()),
        lambda recipe: axis in recipe.call_axes,
        settings=settings(derandomize=True, database=None, max_examples=500, phases=[Phase.generate]),
    )
    assert axis in drawn.call_axes


def test_every_tensor_arrives_at_its_offset():
    seen = {}

    def kernel(x, mean, var, weight, bias, *rest):
        y = torch.nn.functional.batch_norm(x, mean, var, weight, bias, *rest)
        seen.update(x=x, running=mean, parameters=weight)
        y.register_hook(lambda dy: seen.update(dy=dy))
        return y

    storage = StorageOffsets(x=1, dy=3, parameters=8, running=128)
    assert measure_case(Recipe(storage=storage), [path_of(kernel)])[0].verdict == "sound"
    assert StorageOffsets(**{name: t.storage_offset() for name, t in seen.items()}) == storage
    assert all(t.is_contiguous() for t in seen.values())


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("forgets_the_offset", "storage_offset"),
        ("off_on_threads", "thread_dependence"),
        ("off_without_dx", "partial_request"),
    ],
)
@pytest.mark.usefixtures("in_this_process")
def test_the_finding_names_the_call_and_its_script_shows_it(kernel, cause, tmp_path, run_script):
    options = {"dtype": "fp32", "shape": (3, 4, 5, 7), "range": "typical", "layout": "contiguous"}
    run = bnaudit.sweep(f"{partial.__file__}:{kernel}", **options, out=tmp_path)
    (finding,) = run.findings
    assert finding.cause == cause
    assert run_script(tmp_path / finding.repro) == 1
