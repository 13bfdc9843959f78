"""What the HTML says, read without a browser."""

import re
from base64 import b64decode
from collections import Counter
from xml.etree import ElementTree

import matplotlib
import pytest
from report.made_up import (
    AWKWARD,
    NARROW,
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
)
from support.records import replace

from bnaudit.report.assembly import report_page
from bnaudit.results import PathInfo, Plan, SpotCheck

TRACEBACK = (
    'Traceback (most recent call last):\n  File "k.py", line 3, in bn\n    1 / 0\nZeroDivisionError: oh'
)

LEFT_OUT = "no dweight or dbias; no running statistics"  # made-up measurements have only y and dx


@pytest.fixture(scope="module")
def page():
    return page_of(full_run())


def test_the_first_screen_has_every_path(page):
    assert [row[:7] for row in page["stress-table"].rows[1:]] == [
        ["fp16 data, fp32 parameters shared outputs: y, dx"],
        ["kernel.tree", f"✓ sound {LEFT_OUT}", "0 of 15", "ok", "ok", "ok", "–"],
        ["kernel.serial", f"▲ lossy declined 1 of 16 cases; {LEFT_OUT}", "7 of 15", "ok", "256", "1k", "–"],
        ["kernel.flaky", "‼ crashed", "1 of 1", "–", "crash", "–", "–"],
        ["fp16 data, cast parameters"],
        ["kernel.serial", f"▲ lossy {LEFT_OUT}", "7 of 15", "ok", "256", "1k", "–"],
    ]
    assert "1 other path did not run" in page["answer"].text
    assert "gpu.absent (unavailable): plain" in page.text
    assert [card.all("h3")[0].text for card in page.all("article")] == ["F1 plain", "F2 A long sum"]


def test_the_answer_leads_then_the_grades_the_causes_and_the_stress_test():
    case = measured(y=1e6)
    layers = [on_workload("kernel.a", "cnn"), on_workload("kernel.a", "mlp", 3e-3)]
    page = page_of(graded_run([case, *layers], findings=(finding("F1", case),)))
    parts = [e.attributes["id"] for e in page.walk() if e.tag in ("header", "section")]
    assert parts[:5] == ["answer", "grades", "causes", "stress", "workloads"]
    assert page["grades"].rows == [
        ["", "cnn", "mlp"],
        ["fp16 data, fp32 parameters rounding alone costs", "2.0e-4", "2.0e-4"],
        ["kernel.a", "accurate 2.0e-4", "degraded 3.0e-3 in y"],
    ]
    assert "a mlp: 4096x64 (of 3 shapes)" in page["workloads"].text
    assert page["workload-2"].rows[1][-2:] == ["3.0e-3", "2.0e-4"]


def test_no_figure_on_the_page_is_impossible():
    wild = error(1e40, verdict="wrong", size_ulps=1e38, relative=1e35, max_ulp=1e38, max_rel=1e33)
    case = measured(y=wild)
    run = graded_run([case, on_workload("kernel.a", "cnn", wild)], findings=(finding("F1", case),))
    top = page_of(run)["top"]
    text = " ".join(child for e in top.walk() for child in e.children if isinstance(child, str))
    assert "broken over 100% in y" in top.text
    assert not re.search(r"bits lost|\de\+?[1-9]\d", text, re.IGNORECASE)


def test_the_top_names_every_cause_and_shows_the_worst_three_on_their_inputs():
    case = measured(y=error(1024.0, verdict="wrong", size_ulps=1e40), scale=-12)
    findings = tuple(finding(f"F{i}", case, title=title) for i, title in enumerate("abacdd", 1))
    top = page_of(run_of([case], findings=findings))["causes"]
    assert [card.all("h3")[0].text for card in top.all("article")] == ["F1 a", "F2 b", "F4 c"]
    where, what, on = (line.text for line in top.all("article")[0].all("p"))
    assert where == "kernel.a"
    assert what == "y[0, 1] is 1.5, and should be 1.25"
    assert on.endswith("At worst: off by more than the output's size.")
    assert "scale 2⁻¹²" in on
    assert [item.text for item in top.all("li")] == ["F5 d (kernel.a)"]


def test_a_finding_says_what_it_takes_to_reproduce_it():
    texts = {"script": 'numpy.load(stem + ".npz")', "repro": "repro/F1_long.py"}
    findings = (finding("F1", measured(y=99.0), **texts), finding("F2", measured(y=99.0), script="pass"))
    page = page_of(run_of([measured(y=99.0)], findings=findings, attachments={"repro/F1_long.npz": b"data"}))
    assert page["F1"].all("a", download="F1_long.npz")[0].attributes["href"].endswith("base64,ZGF0YQ==")
    assert all(words in page["F2"].text for words in ("CauseA long sum", "Sum pairwise."))
    assert page["F1"].all("pre", data_name="F1_long.py")
    assert "npz" not in page["F2"].text
    assert ["bnaudit replay" in page[id].text for id in ("F1", "F2")] == [True, False]


def test_a_map_has_offsets_upward_and_n_rightward(page):
    (table,) = page.all("table", aria_label="The error in y of kernel.serial fp16")
    assert table.rows == [
        ["|mean|/std", "1k", "<1", "16", "1k"],
        ["16", "ok", "4", "256"],
        ["0", "ok", "4", "256"],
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
    tree, serial, cast = charts(page["paths"])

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


def test_paths_of_one_dtype_share_a_chart(page):
    (chart,) = charts(page["growth"])
    assert all(word in words_in(chart) for word in ("kernel.tree", "kernel.serial", "∝ √n", "sound"))
    assert not page_of(run_of(swept("kernel.a", 1.0))).all(id="growth")


def test_every_reference_leads_somewhere_in_the_file(page):
    ids = Counter(e.attributes["id"] for e in page.walk() if "id" in e.attributes)
    links = [e.attributes[key] for e in page.walk() for key in ("href", "src") if key in e.attributes]
    assert max(ids.values()) == 1
    assert all(link.removeprefix("#") in ids or link.startswith("data:") for link in links)


def test_the_spot_check(page):
    assert "none in this run" in page["run"].text
    checked = run_of([measured()], spot_check=SpotCheck(2, 1500, 3e-9))
    assert "3.0e-09 of the allowance on 1,500 values" in page_of(checked)["run"].text


def test_users_text_stays_text():
    plain, awkward = (page_of(*[full_run(f"kernel.{text}", text)] * 2) for text in ("plain", AWKWARD))
    assert Counter(e.tag for e in awkward.walk()) == Counter(e.tag for e in plain.walk())
    assert awkward.text.count(AWKWARD) == plain.text.count("plain") - page_of(full_run("a", "b")).text.count(
        "plain"
    )
    assert f"kernel.{AWKWARD}" in words_in(charts(awkward["growth"])[0])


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


def test_the_narrow_range_misses_only_what_it_had_a_chance_to_see():
    narrow, lossy, elsewhere = measured(y=99.0, **NARROW), measured(y=99.0), measured("kernel.b", 99.0)
    findings = (
        finding("F1", narrow, ("narrow", "wide")),
        finding("F2", lossy),
        finding("F3", elsewhere),
        finding("F4", lossy, ("extreme",), title="Overflow"),
    )
    page = page_of(run_of([narrow, lossy, elsewhere], findings=findings))
    assert [row[-1] for row in page["findings-table"].rows[1:]] == [
        "sees it",
        "misses it",
        "not run",
        "misses it",
    ]
    assert "misses 1 of 3 findings" in page["stress"].text
    assert "Overflow" not in page["causes"].text
    assert "does not count" in page["F4"].text


def test_the_extreme_range_is_shown_and_does_not_count():
    faint, extreme = (
        measured(y=error(64.0, size_ulps=0.25), dtype="fp32"),
        measured("b", 1e6, dtype="fp32", scale=99),
    )
    page = page_of(run_of([faint, measured("b", dtype="fp32"), extreme]))
    assert [row[1:7] for row in page["stress-table"].rows[2:]] == [
        [f"▲ lossy {LEFT_OUT}", "1 of 1", "–", "<1", "–", "–"],
        [f"✓ sound {LEFT_OUT}", "0 of 1", "–", "ok", "–", "3.9k"],
    ]


def test_a_crash_shows_its_traceback_unfolded():
    fold = page_of(run_of([crashed(message=TRACEBACK, seed=seed) for seed in range(3)]))["path-1"]
    assert "open" in fold.attributes
    assert fold.all("pre")[0].children == [TRACEBACK]
    assert "Crashed on 3 cases" in fold.text


def test_an_endless_message_does_not_swell_the_page():
    assert len(report_page([run_of([crashed(message="x" * 5_000_000)])], ())) < 100_000


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_of([measured()], complete=False), "did not finish"),
        (run_of([measured()], shard=(2, 3)), "shard 2 of 3"),
        (run_of([measured()], remarks=("gave up on kernel.a",)), "gave up on kernel.a"),
        (run_of([measured()], plan=Plan(("fp16",), ranges=("typical",))), "only these ranges: typical"),
        (
            run_of([measured()], plan=Plan(("fp16",), shapes=((4, 2, 4, 4),))),
            "only these shapes: (4, 2, 4, 4)",
        ),
        (run_of([]), "Nothing was measured"),
        (run_of([], [PathInfo("a", unavailable={"fp16": "no GPU"})]), "a (unavailable): no GPU"),
        (run_of([], [PathInfo("a", dtypes=("fp32",))]), "a (unsupported): it does not take fp16"),
        (
            run_of([replace(crashed(message="rank 4 only"), verdict="unsupported")]),
            "(unsupported): rank 4 only",
        ),
        (run_of([measured(dtype="fp32", scale=99)]), "Nothing was measured in a range that counts"),
    ],
)
def test_a_partial_run_says_so_at_the_top(run, words):
    assert words in page_of(run).text.partition("bnaudit asks")[0]


def test_runs_side_by_side():
    old, new = (
        run_of(swept("kernel.a", growth), environments={"k": {"torch": version, "cpu": "same"}})
        for growth, version in ((0.0, "2.5"), (1.0, "2.13"))
    )
    trend = page_of(old, replace(new, findings=(finding("F1", new.measurements[9]),)))["trend"]
    assert "of 13 cases that were measured before, 7 got worse and 0 got better" in trend.text
    assert ["torch", "2.5", "2.13"] in trend.rows
    assert "same" not in trend.rows[1]
    assert trend.rows[-1][-2:] == ["not found", "1k"]
    assert len(charts(trend)) == 1


def test_a_path_that_the_last_run_lacks_is_named():
    trend = page_of(run_of([measured(), measured("kernel.b", 1e6)]), run_of([measured()]))["trend"]
    assert "not in the last run: kernel.b fp16." in trend.text


def test_runs_on_other_inputs_have_no_trend():
    trend = page_of(run_of([measured(seed=1)]), run_of([measured(y=1e6, seed=2)]))["trend"]
    assert "no case in common" in trend.text
    assert "got worse" not in trend.text
