"""What the HTML says, read without a browser."""

import re
from base64 import b64decode
from collections import Counter
from xml.etree import ElementTree

import matplotlib
import pytest
from report.made_up import (
    AWKWARD,
    crashed,
    error,
    finding,
    full_run,
    graded_run,
    measured,
    on_workload,
    page_of,
    run_of,
    swept,
    with_defect,
)
from support.records import replace

from bnaudit.report.assembly import report_page
from bnaudit.results import PathInfo, Plan, SpotCheck

TRACEBACK = (
    'Traceback (most recent call last):\n  File "k.py", line 3, in bn\n    1 / 0\nZeroDivisionError: oh'
)


@pytest.fixture(scope="module")
def page():
    return page_of(full_run())


def test_the_page_has_the_verdict_and_a_picture_then_bugs_then_losses_then_evidence():
    bug, loss = measured("a", error(1e9, verdict="wrong")), measured("b", 1e3)
    layers = [on_workload("a", "cnn"), on_workload("b", "cnn", 3e-3)]
    page = page_of(with_defect(with_defect(graded_run([bug, loss, *layers]), loss), bug, kind="logic"))
    parts = [e.attributes["id"] for e in page.walk() if e.tag in ("header", "section")]
    assert parts == ["verdict", "bugs", "losses", "evidence", "about"]
    assert [page[part].all("article")[0].attributes["id"] for part in ("bugs", "losses")] == ["R2", "R1"]
    assert "a is the most accurate, but bugs were found" in page["verdict"].text
    assert page["comparison"].rows[2:] == [
        ["a", "1.0×", "", "about as accurate as fp16 allows; it also has defect 2, below", "100%"],
        ["b", "15×", "", "y is off by 3.0e-3", "100%"],
    ]
    short, long = (
        float(re.findall(r"[\d.]+", e.attributes["style"])[0])
        for e in page["comparison"].all("span")
        if "style" in e.attributes
    )
    assert short < long


def test_a_kernels_page_opens_with_its_outcome(page):
    assert page.all("h1")[0].text.startswith("FAIL")
    assert page_of(run_of([measured()])).all("h1")[0].text.startswith("PASS")


def test_no_figure_on_the_page_is_impossible():
    wild = error(1e40, verdict="wrong", size_ulps=1e38, relative=1e35, max_ulp=1e38, max_rel=1e33)
    case = measured(y=wild)
    run = graded_run([case, on_workload("kernel.a", "cnn", wild)], findings=(finding("F1", case),))
    top = page_of(run)["top"]
    text = " ".join(child for e in top.walk() for child in e.children if isinstance(child, str))
    assert "y is off by over 100%" in top.text
    assert not re.search(r"bits lost|\de\+?[1-9]\d", text, re.IGNORECASE)


def test_inputs_that_would_swell_the_page_are_named_and_left_in_the_folder():
    sizes = {"F1": 700_000, "F2": 600_000, "F3": 10}
    findings = tuple(
        finding(id, measured(y=99.0), title=id, script="pass", repro=f"repro/{id}.py") for id in sizes
    )
    files = {f"repro/{id}.npz": bytes(size) for id, size in sizes.items()}
    page = page_of(run_of([measured(y=99.0)], findings=findings, attachments=files))
    assert [id for id in sizes if page[id].all("a", download=f"{id}.npz")] == ["F2", "F3"]
    assert [id for id in sizes if f"repro/{id}.npz" in page[id].text] == ["F1"]


def test_a_finding_says_what_it_takes_to_reproduce_it():
    texts = {"script": 'numpy.load(stem + ".npz")', "repro": "repro/F1_long.py"}
    findings = (
        finding("F1", measured(y=99.0), **texts),
        finding("F2", measured(y=99.0), title="B", script="pass"),
    )
    page = page_of(run_of([measured(y=99.0)], findings=findings, attachments={"repro/F1_long.npz": b"data"}))
    assert page["F1"].all("a", download="F1_long.npz")[0].attributes["href"].endswith("base64,ZGF0YQ==")
    assert all(words in page["F2"].text for words in ("It grows with n.", "Sum pairwise."))
    assert page["F1"].all("pre", data_name="F1_long.py")
    assert "npz" not in page["F2"].text
    assert ["python repro/" in page[id].text for id in ("F1", "F2")] == [True, False]


def test_a_map_has_offsets_upward_and_n_rightward(page):
    (table,) = page.all("table", aria_label="The error in y of kernel.serial fp16")
    assert table.rows == [
        ["1k", "0.01%", "0.8%", "50%"],
        ["16", "ok", "0.2%", "12%"],
        ["0", "ok", "0.2%", "12%"],
        ["n", "16", "1k", "66k"],
    ]
    (other,) = page.all("table", aria_label="The error in dx of kernel.serial fp16")
    assert other.rows[1] == ["16", "ok", "ok", "ok"]


def charts(section):
    """Each one's SVG, which must be well formed."""
    sources = (image.attributes["src"].partition(",")[2] for image in section.all("img"))
    return [ElementTree.fromstring(b64decode(source)) for source in sources]


def words_in(chart):
    return " ".join(chart.itertext())


def test_each_path_gets_its_own_curves_on_the_same_frame(page):
    tree, serial, cast = charts(page["evidence"])

    def lines(svg):
        return [path.get("d") for path in svg.iterfind(".//{*}path[@clip-path]")]

    assert lines(serial) == lines(cast)
    assert len(lines(tree)) == len(lines(serial)) == 5  # the sound band, two slopes, y and dx
    assert [a == b for a, b in zip(lines(tree), lines(serial), strict=True)] == [
        True,
        True,
        True,
        False,
        True,
    ]
    assert all(word in words_in(tree) for word in ("what rounding explains", "∝ √n", "∝ n"))


def test_a_legend_lists_only_the_outputs_that_its_path_has():
    forward = [m.but(outputs={"y": m.outputs["y"]}) for m in swept("kernel.b", 0.0)]
    whole, partial = charts(page_of(run_of([*swept("kernel.a", 0.0), *forward]))["evidence"])
    assert ["dx" in words_in(chart) for chart in (whole, partial)] == [True, False]


def test_every_reference_leads_somewhere_in_the_file(page):
    ids = Counter(e.attributes["id"] for e in page.walk() if "id" in e.attributes)
    links = [e.attributes[key] for e in page.walk() for key in ("href", "src") if key in e.attributes]
    assert max(ids.values()) == 1
    assert all(link.removeprefix("#") in ids or link.startswith("data:") for link in links)


def test_the_spot_check(page):
    assert "not checked against mpmath" in page["about"].text
    checked = run_of([measured()], spot_check=SpotCheck(2, 1500, 3e-9))
    assert "confirmed with mpmath on 1,500 values" in page_of(checked)["about"].text


def test_users_text_stays_text():
    plain, awkward = (page_of(*[full_run(f"kernel.{text}", text)] * 2) for text in ("plain", AWKWARD))
    assert Counter(e.tag for e in awkward.walk()) == Counter(e.tag for e in plain.walk())
    assert all(AWKWARD in awkward[part].text for part in ("verdict", "failures", "evidence", "about"))
    assert f"kernel.{AWKWARD}" in words_in(charts(awkward["trend"])[0])


def test_bytes_that_are_not_text_are_spelled_out():
    html = report_page([full_run("kernel.\udcff\x00", "\x1b[1m\x07")], ())
    assert "kernel.\\udcff\\x00" in html.encode().decode()
    assert "\x1b" not in html


def test_the_same_run_gives_the_same_page_whatever_the_users_style():
    run = run_of(swept("kernel.a", 0.5))
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "red", "font.size": 30}):
        styled = report_page([run], ())
        assert matplotlib.rcParams["font.size"] == 30
    assert styled == report_page([run], ())


def test_an_older_runs_extreme_range_is_shown_and_leaves_the_outcome_alone():
    extreme = measured(y=1e6, dtype="fp32", scale=99)
    page = page_of(
        run_of([measured(dtype="fp32"), extreme], findings=(finding("F1", extreme, ("extreme",)),))
    )
    assert page.all("h1")[0].text.startswith("PASS")
    assert ["y", "ok", "0.02%"] in page["path-1"].rows
    assert "A long sum" in page["failures"].text


def test_a_crash_shows_its_traceback():
    fold = page_of(run_of([crashed(message=TRACEBACK, seed=seed) for seed in range(3)]))["path-1"]
    assert fold.all("pre")[0].children == [TRACEBACK]
    assert "Crashed on 3 cases" in fold.text


def test_an_endless_message_does_not_swell_the_page():
    assert len(report_page([run_of([crashed(message="x" * 5_000_000)])], ())) < 100_000


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_of([measured()], complete=False), "the run is incomplete"),
        (run_of([measured("a")], shard=(2, 3)), "one shard, 2 of 3"),
        (run_of([measured()], remarks=("gave up on kernel.a",)), "gave up on kernel.a"),
        (run_of([measured()], plan=Plan(("fp16",), ranges=("typical",))), "narrow and wide inputs"),
        (run_of([measured()], plan=Plan(("fp16",), shapes=((4, 2, 4, 4),))), "other than (4, 2, 4, 4)"),
        (run_of([]), "0 test cases"),
        (run_of([], [PathInfo("a", unavailable={"fp16": "no GPU"})]), "a (no GPU)"),
        (run_of([], [PathInfo("a", dtypes=("fp32",))]), "a (it does not take fp16"),
        (run_of([replace(crashed(message="rank 4 only"), verdict="unsupported")]), "rank 4 only"),
        (run_of([measured(dtype="fp32", scale=99)]), "nothing was tested"),
    ],
)
def test_a_partial_run_says_so_at_the_top(run, words):
    assert words in page_of(run)["verdict"].text


def test_runs_side_by_side():
    old, new = (
        run_of(swept("kernel.a", growth), environments={"k": {"torch": version, "cpu": "same"}})
        for growth, version in ((0.0, "2.5"), (1.0, "2.13"))
    )
    trend = page_of(old, replace(new, findings=(finding("F1", new.measurements[9]),)))["trend"]
    assert "of 13 cases that were measured before, 7 got worse and 0 got better" in trend.text
    assert ["torch", "2.5", "2.13"] in trend.rows
    assert "same" not in trend.rows[1]
    assert trend.rows[-1][-2:] == ["not found", "50%"]
    assert len(charts(trend)) == 1


def test_a_path_that_the_last_run_lacks_is_named():
    trend = page_of(run_of([measured(), measured("kernel.b", 1e6)]), run_of([measured()]))["trend"]
    assert "not in the last run: kernel.b fp16." in trend.text


def test_runs_on_other_inputs_have_no_trend():
    trend = page_of(run_of([measured(seed=1)]), run_of([measured(y=1e6, seed=2)]))["trend"]
    assert "no case in common" in trend.text
    assert "got worse" not in trend.text
