"""Plots and tables set paths side by side only on the work that they share."""

from matplotlib.figure import Figure
from report.made_up import forward_only, graded_run, on_workload, run_of, swept, timed
from support.records import replace

from bnaudit.report.interactive import Run
from bnaudit.report.maps import worst_growth
from bnaudit.report.speed import timing_tables
from bnaudit.results import PathInfo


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
