"""The sentences that lead every report, and the equal terms on which paths are compared."""

import pytest
from matplotlib.figure import Figure
from report.made_up import (
    crashed,
    error,
    forward_only,
    graded_run,
    measured,
    on_workload,
    run_of,
    swept,
    timed,
)
from support.records import replace

from bnaudit.report.answer import Answer
from bnaudit.report.interactive import Run
from bnaudit.report.maps import worst_growth
from bnaudit.report.speed import timing_tables
from bnaudit.report.stress import stress_groups
from bnaudit.results import PathInfo

NAN = error(0.0, verdict="wrong", fault="non_finite", non_finite=8)
LAST = {"layout": "channels_last"}


def both(path, *errors, **options):
    """The path on two workloads, with one error for both or one for each."""
    each = zip(("cnn", "mlp"), (errors or (2e-4,)) * 2, strict=False)
    return [on_workload(path, name, relative, **options) for name, relative in each]


def said(*groups, paths=()):
    run = graded_run([m for group in groups for m in group], paths)
    return [f"{lead} {rest}" for lead, rest in Answer.of(run).sentences]


@pytest.mark.parametrize(
    ("good", "bad"), [("a", "b"), ("b", "a"), ("torch.cpu.strided", "torch.cpu.contiguous")]
)
def test_the_recommendation_follows_the_data_and_not_the_names(good, bad):
    assert said(both(bad, 3e-3, seconds=0.1), both(good))[0] == (
        f"For fp16 training, use {good} with fp32 parameters. "
        "It is accurate on cnn and mlp (relative error 2.0e-4); rounding to fp16 alone costs 2.0e-4."
    )


@pytest.mark.parametrize(("seconds", "chosen"), [(0.9, "exact"), (0.5, "quick")])
def test_among_accurate_paths_speed_decides_only_when_it_is_clear(seconds, chosen):
    first = said(both("quick", 3e-4, seconds=seconds), both("exact"))[0]
    assert f"use {chosen} " in first
    assert first.endswith(f"Accurate on the same workloads: {({'exact', 'quick'} - {chosen}).pop()}.")


def test_a_path_that_is_wrong_on_shared_stress_cases_is_not_preferred():
    stress = [measured("quick", error(1e9, verdict="wrong")), measured("slow")]
    assert "use slow " in said(both("quick", seconds=0.1), both("slow"), stress)[0]


def test_a_path_that_is_broken_in_another_layout_is_not_preferred():
    assert "use good " in said(both("bad", 1e-4), both("bad", 0.2, **LAST), both("good"))[0]


@pytest.mark.parametrize(
    ("wrong", "expected"), [(5, "a with fp32 parameters is accurate."), (6, "do not rely on a")]
)
def test_a_path_that_is_often_wrong_on_ordinary_inputs_is_not_recommended(wrong, expected):
    stress = [measured("a", error(1e9, verdict="wrong") if i < wrong else 1.0, seed=i) for i in range(98)]
    first = said(both("a"), stress)[0]
    assert expected in first
    assert ("But it is wrong on 6 of 100 stress cases" in first) == (wrong == 6)


def test_casting_never_wins_a_tie():
    assert "use a with fp32 parameters" in said(both("a"), both("a", 1e-4, seconds=0.1, params="cast"))[0]


def test_a_fused_path_is_recommended_only_for_what_it_computes():
    assert "relu(BN(x) + z)" in said(both("a"), paths=[PathInfo("a", fused=True)])[0]


def test_two_crashes_are_not_compared():
    dead = [replace(m, verdict="crashed", outputs={}) for m in (*both("a"), *both("a", **LAST))]
    assert "Channels-last" not in " ".join(said(dead))


def test_shared_cases_keep_every_common_layout_and_survive_a_path_that_declines_most():
    layouts = ("contiguous", "channels_last")
    cases = [
        measured(p, 99.0 if (p, layout) == ("a", layouts[1]) else 1.0, layout=layout)
        for p in "ab"
        for layout in layouts
    ]
    declined = [replace(crashed("c", seed=seed), verdict="unsupported") for seed in (1, 2)]
    (group,) = stress_groups(run_of([*cases, measured("c"), *declined]))
    assert {t.path: (tally.failing, tally.cases) for t, tally in group.shared.items()} == {
        "a": (1, 2),
        "b": (0, 2),
    }


def test_a_path_without_a_backward_pass_is_never_recommended_for_training():
    inference = [forward_only(m) for m in both("runtime", seconds=0.01)]
    assert said(inference, both("b", 3e-3))[0].startswith("For fp16 training, the best here is b")
    assert said(inference)[0].startswith("For fp16 forward passes, runtime with fp32 parameters is accurate.")


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ((2e-4, 3e-3), "loses accuracy. It is accurate on cnn (relative error 2.0e-4), and degraded on mlp"),
        ((2e-4, 0.2), "do not use a with fp32 parameters. It is accurate on cnn"),
        ((NAN,), "do not use a with fp32 parameters. It is broken on cnn and mlp (NaN)"),
    ],
)
def test_a_path_alone_gets_its_own_answer(errors, expected):
    assert expected in said(both("a", *errors))[0]


def test_a_declined_workload_is_not_called_accurate():
    cnn, mlp = both("a")
    declined = replace(mlp, verdict="unsupported", outputs={}, message="rank 4 only")
    assert (
        "ran only in part. It is accurate on cnn (relative error 2.0e-4), and not run on mlp"
        in said([cnn, declined])[0]
    )


@pytest.mark.parametrize(
    ("cast", "expected"),
    [
        (
            (1e-3, 1.4e-3),
            "in fp32. On a, casting them as model.half() does gives up to 7 times the error (1.4e-3 against",
        ),
        (
            (2e-4, NAN),
            "in fp32. On a, casting them as model.half() does gives NaN against 2.0e-4 on mlp in fp16.",
        ),
        ((2.1e-4,), "a does not need fp32 parameters. Casting them gives about the same error in fp16"),
    ],
)
def test_whether_the_parameters_must_stay_fp32(cast, expected):
    assert expected in said(both("a"), both("a", *cast, params="cast"))[1]


def test_nothing_is_said_of_a_choice_that_was_not_measured():
    text = " ".join(said(both("kernel.contiguous"), both("kernel.channels_last", **LAST)))
    assert not any(
        words in text
        for words in ("parameters in fp32", "need fp32", "Channels-last", "Persistent", "Fusing")
    )


def test_each_choice_has_its_cost_in_error_and_time():
    gpu = [
        PathInfo(name, device="cuda", fused="add" in name)
        for name in ("torch.cuda.add_relu", "cudnn.fused_add_relu")
    ]
    _, layout, mode, fusion, _ = said(
        both("cudnn.spatial"),
        both("cudnn.spatial", seconds=0.9, **LAST),
        both("cudnn.persistent", 2e-4, 4e-2, seconds=0.45, **LAST),
        both("torch.cuda.add_relu", 4e-4, **LAST),
        both("cudnn.fused_add_relu", seconds=0.25, **LAST),
        paths=gpu,
    )
    assert layout.startswith("Channels-last gives about the same error and about the same time in fp16")
    assert "up to 200 times the error (4.0% against 2.0e-4 on mlp) and 0.5 times the time" in mode
    assert "a smaller error (2.0e-4 against 4.0e-4 on cnn) and 0.25 times the time" in fusion


def test_what_is_broken_is_named_with_its_reason():
    dead = [replace(m, verdict="crashed", outputs={}, message="killed by SIGSEGV") for m in both("c")]
    assert said(both("a"), both("b", 2e-4, 0.12), dead)[1:3] == [
        "Avoid b with fp32 parameters in fp16. It is broken on mlp: y is off by 12%.",
        "Avoid c with fp32 parameters in fp16. It is broken on cnn and mlp: on 32x64x7x7, killed by SIGSEGV.",
    ]


def test_an_accurate_path_that_fails_ordinary_stress_cases_says_so_on_the_first_screen():
    last = said(both("a"), [crashed("a")])[-1]
    assert (
        "find faults in a. In all, 3 of 3 cases fail; 1 of them with ordinary values and by over 1%" in last
    )


def test_without_a_workload_nothing_is_recommended():
    assert [lead for lead, _ in Answer.of(run_of([measured()])).sentences] == [
        "No workload was measured,",
        "Sound in the stress test:",
    ]


def test_the_stress_test_compares_paths_on_shared_cases_and_outputs():
    eager = [measured("eager", 1.0, 1e6), measured("eager", 1e9, seed=1), measured("eager", seed=2)]
    compiled = [measured("compiled", seed=0, **LAST), measured("compiled", 99.0, seed=2)]
    compiled[0] = replace(compiled[0], outputs={"y": error(1.0)})
    (group,) = stress_groups(run_of([*eager, *compiled]))
    assert {t.path: (tally.failing, tally.cases) for t, tally in group.shared.items()} == {
        "eager": (0, 2),
        "compiled": (1, 2),
    }


def test_rival_curves_have_only_the_cases_that_all_ran():
    short = [m for m in swept("b", 0.0) if m.recipe.n < 65536]
    curves = worst_growth(run_of([*swept("a", 1.0), *short, *swept("a", 1.0, dtype="fp32")]).by_target)
    assert {(t.path, t.dtype): list(curve) for t, curve in curves.items()} == {
        ("a", "fp16"): [16, 1024],
        ("b", "fp16"): [16, 1024],
        ("a", "fp32"): [16, 1024, 65536],
    }


def seconds_in(table):
    return {p.name: {n: timing.seconds for n, timing in p.timings.items()} for p in table.paths}


def test_a_path_that_skipped_a_layer_does_not_look_fast():
    dense = [PathInfo(name, layouts=("contiguous",)) for name in "ab"]
    calls = [timed("a", 1.0), timed("a", 2.0, shape=(9, 2)), timed("a", 0.5, threads=4), timed("b", 0.8)]
    (table,) = timing_tables(run_of(calls, dense))
    assert (seconds_in(table), len(table.layers)) == ({"a": {1: 1.0, 4: 0.5}, "b": {1: 0.8}}, 1)


def test_a_forward_pass_is_timed_only_beside_forward_passes():
    whole = on_workload("a", "cnn", seconds=3.0)
    run = graded_run(
        [whole, replace(forward_only(whole), seconds=1.0), forward_only(on_workload("b", "cnn", seconds=2.0))]
    )
    assert {table.passes: seconds_in(table) for table in timing_tables(run)} == {
        "forward and backward": {"a": {1: 3.0}},
        "forward": {"a": {1: 1.0}, "b": {1: 2.0}},
    }
    assert (
        Run(run).plot.speed(ax=Figure().add_subplot()).get_xlabel().startswith("ms, forward, on the 1 layer")
    )


def test_series_that_share_a_plot_differ_in_more_than_colour():
    ax = Run(run_of([m for name in "abcdefghijkl" for m in swept(name, 0.0)])).plot.growth(
        ax=Figure().add_subplot()
    )
    looks = [
        (line.get_color(), line.get_marker(), line.get_markersize(), line.get_linestyle())
        for line in ax.lines[2:]
    ]
    assert len(looks) == 12
    assert all(
        sum(x != y for x, y in zip(a, b, strict=True)) >= 2 for a in looks for b in looks if a is not b
    )
