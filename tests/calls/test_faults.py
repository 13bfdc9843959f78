"""Faults that need some way of calling get their cause and conditions, and a script that shows them."""

import pytest
import torch
from calls import kernels

import bnaudit
from bnaudit.cases.recipe import Recipe
from bnaudit.diagnose.experiments.bounds import read_beyond
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import Symptom
from bnaudit.engine import sweeping
from bnaudit.executor import open_executor
from bnaudit.executor.measuring import measure_case
from bnaudit.gate.baseline.cases import gate_cases
from bnaudit.gate.options import plan_for
from bnaudit.inputs import call_options, further_calls, huge_cases
from bnaudit.norms.ops import NORMS
from bnaudit.paths.user import path_of
from bnaudit.results import Plan

pytestmark = pytest.mark.usefixtures("in_this_process")
EVERY = tuple(NORMS)
CENTRED = tuple(op for op in NORMS if NORMS[op].centred)
RUNNING = tuple(op for op in NORMS if NORMS[op].has_running)
ROWS = tuple(op for op in NORMS if not NORMS[op].has_channels)
TAKING_EMPTY = tuple(op for op in NORMS if NORMS[op].takes_empty_batch)
# The ops, the cause, and the facts that its conditions must name.
FAULTS = {
    "crashes_without_bias": (CENTRED, "crash", {"has_weight", "has_bias"}),
    "bias_needs_weight": (CENTRED, "parameter_handling", {"has_weight", "has_bias"}),
    "backward_over_last_axis": (ROWS, "normalized_axes", {"several_axes"}),
    "ignores_normalized_shape": (ROWS, "normalized_axes", {"several_axes"}),
    "saves_in_one_buffer": (EVERY, "state_corruption", {"overlapping_call"}),
    "caches_its_weight": (EVERY, "state_corruption", {"earlier_call"}),
    "stores_8_at_a_time": (RUNNING, "out_of_bounds", {"training"}),
    "writes_before_x": (EVERY, "out_of_bounds", {"elements"}),
    "adds_what_follows_the_weight": (EVERY, "out_of_bounds", {"has_weight"}),
    "spreads_nan": (EVERY, "non_finite_handling", {"non_finite_x"}),
    "hides_overflow": (EVERY, "non_finite_handling", {"non_finite_dy"}),
    "crashes_when_empty": (TAKING_EMPTY, "crash", {"empty_batch"}),
    "garbage_when_empty": (EVERY, "empty_batch", {"empty_batch"}),
    "lanes_by_batch": (EVERY, "batch_dependence", set()),
    "last_bit_varies": (EVERY, "nondeterminism", set()),
}
EACH = [(op, name) for name, (ops, _, _) in FAULTS.items() for op in ops]
QUICK = {"dtype": "fp16", "params": "fp32", "preset": "quick", "layout": "contiguous", "workload": "none"}


def only_series(monkeypatch, *series):
    def grid(plan, whole=sweeping.grid):
        return [point for point in whole(plan) if point.series in series]

    monkeypatch.setattr(sweeping, "grid", grid)
    monkeypatch.setattr(sweeping.RunBuilder, "search", lambda _: None)


@pytest.fixture
def ways_of_calling(monkeypatch):
    only_series(monkeypatch, "narrow", call_options.SERIES, further_calls.SERIES)


def source(name):
    return f"{kernels.__file__}:{name}"


def facts_in(root):
    return {one.fact for conditions in root.conditions.values() for c in conditions.clauses for one in c}


@pytest.mark.parametrize(
    ("op", "name"),
    [
        pytest.param(*pair, marks=[] if pair[0] == FAULTS[pair[1]][0][0] else pytest.mark.slow)
        for pair in EACH
    ],
)
def test_a_fault_gets_its_cause_and_a_script_that_shows_it(op, name, ways_of_calling, tmp_path, run_script):
    _, cause, facts = FAULTS[name]
    (root,) = bnaudit.sweep(source(f"{op}__{name}"), **QUICK, out=tmp_path).root_causes
    assert root.cause == cause and facts <= facts_in(root)
    script = tmp_path / root.repro
    if cause == "crash" or name == "ignores_normalized_shape":
        with pytest.raises((RuntimeError, AttributeError)):
            run_script(script)
    else:
        assert run_script(script) == 1
    script.write_text(script.read_text().replace(f"{op}__{name}", f"{op}__exact") + "sys.exit(0)\n")
    assert run_script(script) == 0


@pytest.mark.parametrize("op", EVERY)
def test_a_sound_kernel_passes_them_all_and_keeps_its_promises(op, ways_of_calling):
    run = bnaudit.sweep(kernels.in_op(op, kernels.exact, deterministic=True, batch_invariant=True), **QUICK)
    (result,) = run.summary()["results"]
    assert (result["outcome"], result["deterministic"], result["batch_invariant"]) == ("pass", True, True)
    assert not run.results[0].coverage.untried


@pytest.mark.parametrize(
    ("fault", "fact"),
    [(kernels.lanes_by_batch, "batch_invariant"), (kernels.last_bit_varies, "deterministic")],
)
def test_other_bits_are_a_fact_beside_a_pass_unless_they_are_declared(fault, fact, ways_of_calling):
    run = bnaudit.sweep(kernels.in_op("rms_norm", fault), **QUICK)
    assert run.summary()["outcome"] == "pass" and run.summary()["results"][0][fact] is False
    assert "other bits" in repr(run)


def test_a_promise_that_no_case_can_test_is_no_pass():
    kernel = kernels.in_op("rms_norm", kernels.exact, batch_invariant=True)
    assert bnaudit.sweep(kernel, **QUICK, shape=(1, 8)).summary()["outcome"] == "inconclusive"
    assert bnaudit.sweep(kernel, **QUICK, shape=(3, 8)).summary()["outcome"] == "pass"


def test_masking_by_a_product_shows_in_the_next_row_and_past_the_last(ways_of_calling):
    roots = bnaudit.sweep(source("layer_norm__masks_by_multiplying"), **QUICK).root_causes
    assert {root.cause for root in roots} == {"non_finite_handling", "out_of_bounds"}


@pytest.mark.parametrize(
    ("name", "cause", "fact"),
    [
        ("KeepsLongestBatch", "state_corruption", "after_longer"),
        ("KeepsItsEvalStatistics", "state_corruption", "after_other_mode"),
        ("CountsByBatchSize", "state_corruption", "after_longer"),
        ("hides_nan_in_z", "non_finite_handling", "non_finite_z"),
        ("hides_inf_in_dsum", "non_finite_handling", "non_finite_dsum"),
    ],
)
def test_a_module_or_a_fused_add_gets_its_cause(name, cause, fact, ways_of_calling, tmp_path, run_script):
    (root,) = bnaudit.sweep(source(name), **QUICK, out=tmp_path).root_causes
    assert root.cause == cause and fact in facts_in(root)
    assert run_script(tmp_path / root.repro) == 1


def test_a_fault_that_needs_a_new_layer_and_no_autograd_gets_its_cause(monkeypatch):
    only_series(monkeypatch, "narrow", "calls")
    (root,) = bnaudit.sweep(kernels.batch_norm__merges_equal_constants, **QUICK).root_causes
    assert root.cause == "partial_request" and "no_autograd" in facts_in(root)


def test_a_read_outside_is_not_ruled_out_where_the_output_is_nan_anyway(monkeypatch):
    def nan_in_the_first_place(op, call):
        y = kernels.exact(op, call).clone()
        y.data.view(-1)[:1] = torch.nan
        return y

    only_series(monkeypatch, "narrow")
    (root,) = bnaudit.sweep(kernels.in_op("rms_norm", nan_in_the_first_place), **QUICK).root_causes
    assert "Ruled out" in root.evidence and "a read outside a tensor" not in root.evidence


def test_a_cache_that_is_refreshed_passes(ways_of_calling):
    assert bnaudit.sweep(kernels.RefreshesItsEvalStatistics, **QUICK).summary()["outcome"] == "pass"


def test_a_crash_on_some_batch_sizes_is_not_put_down_to_a_sequence_or_to_another_size(ways_of_calling):
    def small_batches(op, call):
        assert len(call["x"]) != 2 and len(call["x"]) < 8
        return kernels.exact(op, call)

    run = bnaudit.sweep(kernels.in_op("batch_norm", small_batches), **QUICK)
    assert {root.cause for root in run.root_causes} == {"crash"}
    assert all(m.recipe.shape[0] == 2 or m.recipe.shape[0] >= 8 for m in run.measurements if m.exceeds())


@pytest.mark.parametrize("size", [7, 15])
def test_a_crash_on_a_size_that_only_a_smaller_batch_or_a_sequence_has_is_found(size, ways_of_calling):
    def one_size(op, call):
        assert call["x"].shape[:2] not in ((7, 6), (15, 33)) or len(call["x"]) != size
        return kernels.exact(op, call)

    run = bnaudit.sweep(kernels.in_op("batch_norm", one_size), **QUICK)
    assert [root.cause for root in run.root_causes] == ["crash"]
    assert {m.recipe.shape[0] for m in run.measurements if m.exceeds()} == {size}


def test_follow_ups_that_a_wrong_first_call_prevents_are_not_claimed(ways_of_calling):
    def changes_x(op, call):
        y = kernels.exact(op, call | {"x": call["x"].clone()})
        call["x"].data.neg_()
        return y

    summary = bnaudit.sweep(kernels.in_op("rms_norm", changes_x), **QUICK).summary()
    assert summary["results"][0]["deterministic"] is summary["results"][0]["batch_invariant"] is None
    assert "empty batches, NaN or inf in the input and batch invariance" in " ".join(summary["not_tested"])


def test_other_bits_in_batches_of_thousands_are_seen(ways_of_calling):
    def lanes_from_8192(op, call):
        y = kernels.exact(op, call | {"x": call["x"].double()})
        return (y * (1 + 2**-23 * (len(y) >= 8192))).to(call["x"].dtype)

    run = bnaudit.sweep(kernels.in_op("rms_norm", lanes_from_8192), **QUICK)
    assert run.summary()["results"][0]["batch_invariant"] is False


def test_a_crash_in_one_mode_is_not_put_down_to_a_sequence_in_the_other(ways_of_calling):
    def only_trains(op, call):
        assert call["training"]
        return kernels.exact(op, call)

    (root,) = bnaudit.sweep(kernels.in_op("batch_norm", only_trains), **QUICK).root_causes
    assert (root.cause, root.when) == ("crash", "only in eval mode")


def test_a_kernel_for_one_axis_passes_once_it_says_so(ways_of_calling):
    (root,) = bnaudit.sweep(kernels.rms_norm__ignores_normalized_shape, **QUICK).root_causes
    assert (root.if_declared.declaration, root.if_declared.failing) == (
        "@bnaudit.kernel(normalized_axes=1)",
        0,
    )
    run = bnaudit.sweep(
        kernels.in_op("rms_norm", kernels.ignores_normalized_shape, normalized_axes=1), **QUICK
    )
    assert run.summary()["outcome"] == "pass"
    assert "several normalised axes (it takes only one)" in run.summary()["not_tested"]


def test_a_layer_over_the_channels_needs_no_declaration(ways_of_calling):
    run = bnaudit.sweep(kernels.ChannelsFirst, op="layer_norm", **QUICK)
    assert run.summary()["outcome"] == "pass" and "normalises axis 1" in repr(run)
    assert run.results[0].cases > 50


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (kernels.off_without_running_statistics, {}),
        (kernels.off_without_running_statistics, {"shape": (4, 3, 5, 5)}),
        (kernels.off_without_parameters, {"shape": (4, 3, 5, 5)}),
        (kernels.momentum_of_0_is_default, {"shape": (4, 3, 5, 5)}),
        *((getattr(kernels, name), {}) for op, name in EACH if op == "batch_norm" and FAULTS[name][2]),
    ],
)
def test_a_baseline_has_a_case_for_it(fault, options):
    path = path_of(kernels.in_op("batch_norm", fault))
    cases = gate_cases(path.info(), plan_for(dtype="fp32", **options))
    assert any(measure_case(recipe, [path])[0].exceeds() for recipe in cases if recipe.elements < 2000)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
@pytest.mark.parametrize("fault", [kernels.stores_8_at_a_time, kernels.writes_before_x])
def test_the_guard_zones_travel_to_a_device(fault, device):
    path = path_of(kernels.in_op("batch_norm", fault, device=device))
    faults = [measure_case(Recipe(shape=shape), [path])[0].fault for shape in ((3, 5, 7), (2, 8, 7))]
    assert faults == ["overrun", ""]


def test_the_tensors_of_a_finding_are_those_of_its_call(ways_of_calling):
    run = bnaudit.sweep(kernels.layer_norm__spreads_nan, **QUICK)
    assert not torch.isfinite(run.tensors("R1")["x"]).all()
    run = bnaudit.sweep(kernels.rms_norm__backward_over_last_axis, **QUICK)
    call = run.tensors("R1")
    assert call["weight"].shape == call["normalized_shape"] == call["x"].shape[-2:]


@pytest.mark.parametrize("op", EVERY)
@pytest.mark.parametrize(("preset", "elements"), [("default", 0), ("deep", 1 << 31)])
def test_the_presets_pass_2_to_the_23_rows_and_2_to_the_31_elements(op, preset, elements):
    recipes = [r for point in sweeping.grid(plan_for(preset, op=op, dtype="fp16")) for r in point.recipes]
    for layout in ("contiguous", "channels_last"):
        own = [recipe for recipe in recipes if recipe.layout == layout]
        assert max(r.shape[0] if NORMS[op].spans_batch else r.rows for r in own) > 1 << 23
        assert max(r.elements for r in own) > elements


@pytest.mark.slow
@pytest.mark.parametrize("op", ["batch_norm", "rms_norm"])
def test_rows_that_are_never_written_past_2_to_the_23_are_put_down_to_the_size(
    op, monkeypatch, tmp_path, run_script
):
    only_series(monkeypatch, "narrow", huge_cases.SERIES)
    kernel = source(f"{op}__stops_at_2_to_the_23_rows")
    (root,) = bnaudit.sweep(kernel, **QUICK | {"preset": "default"}, out=tmp_path).root_causes
    assert root.cause == "size_limit" and run_script(tmp_path / root.repro) == 1


def test_the_deep_preset_says_when_it_has_no_memory_for_2_to_the_31_elements(monkeypatch):
    def grid(plan, whole=sweeping.grid):
        return [p for p in whole(plan) if p.series == "narrow" or p.recipes[0].elements > 1 << 31]

    only_series(monkeypatch)
    monkeypatch.setattr(sweeping, "grid", grid)
    monkeypatch.setattr("bnaudit.engine.capacity.available_bytes", lambda: 8 << 30)
    run = bnaudit.sweep(kernels.rms_norm__exact, **QUICK | {"preset": "deep"})
    assert "over 2³¹ elements was not run" in " ".join(repr(run).split())


def test_a_nan_that_comes_by_chance_is_not_put_down_to_a_read_outside():
    calls = []

    def with_stale_memory(x, running_mean, running_var, weight, bias, training, momentum, eps):
        calls.append(x)
        y = torch.nn.functional.batch_norm(
            x, running_mean, running_var, weight, bias, training, momentum, eps
        )
        return y * (1 if len(calls) % 3 == 1 else torch.nan)

    with open_executor([path_of(with_stale_memory)]) as executor:
        lab = Lab(executor, executor.describe(["fp32"]), Plan(("fp32",), preset="quick"))
        first = lab.measure(Recipe())
        assert first.verdict == "sound"
        assert read_beyond(lab, Symptom(first, "y")) == []
    assert len(calls) > 3
