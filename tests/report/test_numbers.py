"""The numbers that the report derives from measurements."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from report.made_up import NAN, crashed, error, measured, run_of, swept
from support.records import replace

from bnaudit import wording
from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.gate.compare.runs import compare_runs
from bnaudit.report.cells import Cell
from bnaudit.report.maps import growth, magnitude_map
from bnaudit.report.palette import COLOURS, LIGHT
from bnaudit.report.statistics import BIN_LABELS, ErrorStatistics
from bnaudit.report.trend import history, mean_bits
from bnaudit.results import Target
from bnaudit.results.regression import Rule

A = Target("kernel.a", "fp16", "fp32")


@pytest.mark.parametrize(
    ("measurement", "label", "level"),
    [
        (measured(y=error(32.0, size_ulps=500.0)), "ok", 0),
        (measured(y=error(32.001, share=8e-4)), "0.08%", 2),
        (measured(y=error(99.0, share=6e-6), dtype="fp32"), "<0.01%", 1),
        (measured(y=error(4096.0, verdict="wrong", share=0.35)), "35%", 4),
        (measured(y=error(4096.0, verdict="wrong", size_ulps=1024.0)), "50%", 4),  # as an older run has it
        (measured(y=error(1e40, verdict="wrong", share=1.01)), ">100%", 5),
        (measured(y=NAN), "NaN", 5),
        (replace(measured(), verdict="wrong", fault="changed_input"), "failed", 5),
        (crashed(), "crash", 5),
    ],
)
def test_a_cell_says_in_text_all_that_its_colour_does(measurement, label, level):
    loss = Cell.over([measurement])
    assert (loss.label(), loss.level) == (label, level)


def test_a_declined_case_is_not_a_sound_cell():
    assert Cell.over([replace(crashed(), verdict="unsupported")]) is None
    assert Cell.over([measured()], "dweight") is None


def test_each_case_weighs_the_same_whatever_its_size():
    huge = error(1.0, histogram=(1_000_000,), max_ulp=0.5, bias_ulp=0.0, rms_ulp=3.0)
    small = error(1.0, histogram=(0, 1, 0, 0, 1), max_ulp=6.0, bias_ulp=-3.0, rms_ulp=4.0)
    statistics = ErrorStatistics.of([huge, small, NAN])
    shares = dict(zip(BIN_LABELS, statistics.histogram, strict=True))
    assert {label: share for label, share in shares.items() if share} == {"≤½": 0.5, "≤1": 0.25, "≤16": 0.25}
    assert [statistics.percentile(p) for p in (50, 75, 90)] == [0.5, 1.0, 6.0]
    assert statistics.mean("bias_ulp") == -1.5
    assert statistics.rms("rms_ulp") == pytest.approx(12.5**0.5)
    assert statistics.total("non_finite") == 8


def test_pooling_neither_overflows_nor_invents_a_zero():
    assert ErrorStatistics.of([error(1.0, rms_abs=1e308)] * 3).rms("rms_abs") == pytest.approx(1e308)
    assert ErrorStatistics.of([NAN]).figures() == [None] * 11 + [8, 0, 0]


def test_growth_takes_the_grids_typical_cases_only():
    searched = measured(y=1e9, stage="search", series="map", shape=(16, 2))
    curves = growth([*swept("kernel.a", 0.5), searched])
    assert {n: loss.height for n, loss in curves["y"].items()} == {16: 2, 1024: 5, 65536: 8}


def test_magnitudes_have_a_column_for_each_scale():
    cases = [measured(dtype="fp32", series="magnitude", scale=scale) for scale in (64, 0, -64, 32)]
    strip = magnitude_map({"a": cases, "b": cases[:1], "no series": [measured()]}, "y")
    assert (strip.rows, strip.columns) == (["a", "b"], ["-64", "0", "32", "64"])
    assert [loss is None for loss in strip.cells[1]] == [True, True, True, False]


def test_magnitudes_take_unit_scale_from_the_map():
    centred, moved = measured(y=256.0, series="map"), measured(y=1e9, series="map", offset=4)
    longer = measured(y=1e9, series="map", shape=(999, 2))
    strip = magnitude_map({"a": [measured(series="magnitude", scale=8), centred, moved, longer]}, "y")
    assert (strip.columns, [loss.height for loss in strip.cells[0]]) == (["0", "8"], [8, 0])


def test_a_trend_counts_shared_cases_and_steps_over_a_run_without_the_path():
    old = run_of([measured(seed=0), measured(y=512.0, seed=1), measured(y=512.0, seed=2)])
    new = run_of([measured(y=512.0, seed=0), measured(y=512.0, seed=1), measured(seed=3)])
    runs = [old, run_of([measured("kernel.b")]), new]
    first, gap, last = history(runs)[A]
    assert (first.change, gap) == (None, None)
    assert (last.change.cases, last.change.worse, last.change.better) == (2, 1, 0)
    assert mean_bits(runs, A) == {0: 4.5, 2: 9}


_ERRORS = st.sampled_from([1.0, 20.0, 33.0, 4000.0, 5000.0, 1e9, NAN])
_OUTCOMES = st.one_of(
    st.builds(measured, y=_ERRORS, dx=_ERRORS),
    st.sampled_from(
        [
            crashed(),
            replace(crashed(), verdict="unsupported"),
            replace(measured(), verdict="wrong", fault="changed_input"),
            replace(measured(), outputs={"y": error(1.0)}),
        ]
    ),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(_OUTCOMES, _OUTCOMES)
@example(measured(y=1.0, dx=5000.0), measured(y=4000.0, dx=5000.0))
def test_a_trend_counts_what_compare_does(before, after):
    old, new = (run_of([m, measured(seed=1)]) for m in (before, after))
    (comparison,) = compare_runs(old, new, Rule(), COUNTED_RANGES).comparisons
    change = history([old, new])[A][-1].change
    assert (change.worse, change.better) == (comparison.counts["worse"], comparison.counts["better"])


def test_a_trend_counts_a_path_that_now_declines_everything():
    runs = run_of([measured()]), run_of([replace(crashed(), verdict="unsupported")])
    assert history(runs)[A][-1].change.worse == 1


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (
            [wording.number(v) for v in (0, -0.0, 0.5, 99.99, -1234.5, 1e-7, 3e300)],
            "0 0 0.5 100 -1,234 1e-7 3e300",
        ),
        (
            [wording.compact(v) for v in (2, 999, 1024, 6272, 401408, 999_999, 2**55)],
            "2 999 1k 6.3k 401k 1M 36P",
        ),
        (
            [wording.relative(v) for v in (0, 2.13e-4, 0.00999, 0.123, 1, 1e30)],
            "0 2.1e-4 1.0% 12% 100% over 100%",
        ),
        ([wording.times(v) for v in (0.254, 5.71, 312.0, 1e40)], "0.25 times 5.7 times 310 times >1e9 times"),
        ([wording.percent(v) for v in (0, 1e-9, 0.25, 1 - 1e-6, 1)], "0% <0.1% 25.0% >99.9% 100%"),
        ([wording.digits(1.0000012, 1.0), wording.digits(-158.11, -1.0)], "1.0000012 -158.1"),
        ([wording.digits(17441.2, None), wording.digits(1.7441e20, None)], "17441 1.744e+20"),
        (
            [wording.gist('Traceback:\n  File "k.py", line 1\n    f()\nValueError: no\nsee the docs')],
            "ValueError: no",
        ),
        ([wording.moment("2026-01-02T03:04:05+00:00")], "2026-01-02 03:04 UTC"),
        ([wording.printable("\x1b[31mred\x1b[0m\x00\udcff")], "red\\x00\\udcff"),
    ],
)
def test_wording(shown, expected):
    assert " ".join(shown) == expected


def _luminance(colour):
    channels = (int(colour[i : i + 2], 16) / 255 for i in (1, 3, 5))
    linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("scheme", [0, 1], ids=["light", "dark"])
def test_colours_are_legible_and_ordered_in_greyscale(scheme):
    light = {name: _luminance(pair[scheme]) + 0.05 for name, pair in COLOURS.items()}
    texts = ("ink", "muted", "link", "sound", "lossy", "wrong", "crashed")
    pairs = [(text, ground) for text in texts for ground in ("paper", "panel")]
    pairs += [
        ("sound", "heat0"),
        ("ink", "bar"),
        *(("ink" if i < 4 else "paper", f"heat{i}") for i in range(6)),
    ]
    assert [(a, b) for a, b in pairs if 1 / 4.5 < light[a] / light[b] < 4.5] == []  # WCAG AA
    heats = [light[f"heat{i}"] for i in range(6)]
    assert heats == sorted(heats, reverse=not scheme)
    assert len(set(LIGHT.values())) == len(LIGHT)
