"""The object that `bnaudit.load` returns."""

import csv
import io
import sys

import pytest
from matplotlib.figure import Figure
from report.made_up import AWKWARD, crashed, error, finding, full_run, measured, parsed, run_of
from support.records import replace

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.errors import InputError, NothingMeasuredError
from bnaudit.report.interactive import Run

RUN = Run(full_run())
SERIAL = RUN.select("kernel.serial", params="fp32")


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_select_narrows_everything():
    part = RUN.select("*.s*", "half", "cast")
    assert [tuple(result.target) for result in part.results] == [("kernel.serial", "fp16", "cast")]
    assert (
        {m.target for m in part.measurements}
        == {limits.target for limits in part.limits}
        == {part.results[0].target}
    )
    assert (part.findings, [f.id for f in SERIAL.findings]) == ((), ["F2"])
    assert len(Run(run_of([measured("a[0]")])).select("a[0]").measurements) == 1


def test_worst():
    assert RUN.worst().verdict == "crashed"
    assert SERIAL.worst().ratio == 4 * 65536
    assert SERIAL.worst("y", "typical").ratio == 65536
    with pytest.raises(NothingMeasuredError, match="no dz"):
        SERIAL.worst("dz")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: RUN.select("kernel.serail"), "did you mean kernel.serial"),
        (lambda: RUN.select(dtype="bf16"), "has no .* in bf16"),
        (lambda: RUN.tensors("F9"), "unknown finding"),
        (lambda: RUN.plot.map(), r"run.select\('kernel.tree', 'fp16', 'fp32'\)"),
        (lambda: SERIAL.plot.map("dY"), "unknown output"),
        (lambda: RUN.to_csv("no/such/folder.csv"), "cannot write"),
    ],
)
def test_mistakes_name_their_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_the_frame_is_tidy_and_has_no_zero_for_what_was_not_measured():
    nan = error(0.0, verdict="wrong", fault="non_finite", non_finite=8)
    frame = Run(run_of([measured(y=64.0, dx=nan, shape=(5, 2, 3)), crashed()])).to_dataframe()
    assert frame[["measurement", "output", "verdict", "n"]].values.tolist() == [
        [0, "y", "lossy", 15],
        [0, "dx", "wrong", 15],
        [1, "", "crashed", 64],
    ]
    assert frame.bits_lost[0] == 6
    assert frame.bits_lost.isna().tolist() == [False, True, True]
    assert list(Run(run_of([])).to_dataframe().columns) == list(frame.columns)


def test_csv_needs_no_pandas_and_holds_no_formula(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    run = Run(run_of([measured(y=error(2.0, bias_ulp=-0.25)), crashed(message=f"{AWKWARD},\n@line")]))
    run.to_csv(tmp_path / "run.csv")
    with (tmp_path / "run.csv").open(newline="", encoding="utf-8") as stream:
        y, _, crash = csv.DictReader(stream)
    assert (y["bias_ulp"], crash["message"]) == ("-0.25", f"'{AWKWARD},\n@line")
    with pytest.raises(ImportError, match=r"\.\[pandas\]"):
        run.to_dataframe()


def test_the_jupyter_display_keeps_to_itself():
    shown = parsed(Run(full_run(f"kernel.{AWKWARD}", AWKWARD))._repr_html_())
    assert shown.text.startswith("FAIL") and AWKWARD in shown.text and "Sum pairwise." in shown.text
    assert not shown.all("style") + shown.all("script") + shown.all(id="mine")
    assert repr(RUN).startswith("FAIL") and RUN.outcome == "fail"
    assert RUN._data.remarks[0] in repr(RUN)


def test_the_map_on_an_axes(ax):
    assert SERIAL.plot.map("y", ax=ax) is ax
    assert " ".join(text.get_text() for text in ax.texts) == "0.01% 0.8% 50% ok 0.2% 12% ok 0.2% 12%"


def test_growth_runs_beside_the_slope_of_n(ax):
    linear, root, y, _ = SERIAL.plot.growth(ax=ax).lines
    assert [list(line.get_ydata()) for line in (linear, root, y)] == [[0, 12], [0, 6], [4, 10, 16]]


def test_growth_of_several_paths_takes_the_worst_output_of_each(ax):
    _, _, tree, serial = RUN.select(params="fp32").plot.growth(ax=ax).lines
    assert [list(line.get_ydata()) for line in (tree, serial)] == [[0, 0, 0], [4, 10, 16]]


def test_speed_joins_one_thread_to_all(ax):
    assert SERIAL.plot.speed(ax=ax).lines[0].get_xydata().tolist() == [[10, 0], [5, 0]]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("kind", ["ranges", "map", "magnitude", "growth", "ulps", "speed", "trend"])
def test_every_plot_draws_a_name_as_it_is_or_says_what_it_lacks(kind, ax):
    name = f"_{AWKWARD}"  # mathtext would raise, and a legend would drop it
    run, empty = Run(full_run(name)).select(name, params="fp32"), Run(run_of([]))
    earlier = [run] if kind == "trend" else []
    getattr(run.plot, kind)(*earlier, ax=ax)
    ax.figure.savefig(io.StringIO(), format="svg")
    assert any(name in text.get_text() for text in ax.findobj(lambda artist: hasattr(artist, "get_text")))
    with pytest.raises(NothingMeasuredError, match="nothing to plot"):
        getattr(empty.plot, kind)(ax=ax)


@pytest.mark.parametrize("fused", [False, True])
def test_tensors_are_those_that_the_kernel_was_given(fused):
    import torch

    import bnaudit
    from bnaudit.executor.measuring import measure_case
    from bnaudit.paths.user import path_of

    given = {}

    @bnaudit.kernel(fused_add_relu=fused)
    def spy(x, running_mean, running_var, weight, *rest, **z):
        given.update(x=x.detach(), weight=weight.detach(), **z)
        return x * 1

    path = path_of(spy)
    (case,) = measure_case(
        Recipe("bf16", "cast", offset=9, strides=Strides("cropped", z="channels_last")), [path]
    )
    run = Run(run_of([case], [path.info(("bf16",))], findings=(finding("F1", case),)))
    rebuilt = run.tensors("f1")
    assert ("z" in rebuilt, rebuilt["relu"], rebuilt["x"].dtype) == (fused, fused, torch.bfloat16)
    for name, tensor in given.items():
        assert torch.equal(rebuilt[name], tensor)
        assert rebuilt[name].stride() == tensor.stride()
    with pytest.raises(InputError, match="digests differ"):
        run.tensors(replace(case, recipe=case.recipe.but(seed=1)))
