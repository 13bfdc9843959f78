"""The report in headless Chromium."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from report.made_up import AWKWARD, NAN, full_run, graded_run, measured, on_workload, with_defect

import bnaudit
from bnaudit.report import write_report
from bnaudit.store import read_run

pytestmark = pytest.mark.browser

STORED = Path(__file__).parents[2] / "reports" / "cpu"
DATA = bytes(range(256))
SCRIPT = f"\nprint({AWKWARD!r})\n"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Without one on PATH, Playwright looks for its own.
        launched = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    file = tmp_path_factory.mktemp("real") / "index.html"
    write_report([read_run(STORED)], file)
    return file


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    file = tmp_path_factory.mktemp("awkward") / "index.html"
    write_report([full_run(), full_run(f"kernel.{AWKWARD}{'n' * 200}", SCRIPT)], file, [AWKWARD, "x" * 200])
    return file


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    """A search for text would confuse these: one path's name within another's, and the two kinds of fp32.

    It has a bug, a precision loss, and failures of a.contiguous for which no cause was sought.
    """
    kinds = ({"dtype": "fp32"}, {"dtype": "fp16"}, {"dtype": "bf16"}, {"dtype": "fp16", "params": "cast"})
    paths = {"a.contiguous": (1.0, 2.8e-7), "a.contiguous2": (NAN, NAN), "a.other": (1e9, 0.5)}
    cases = [measured(path, y, **kind) for path, (y, _) in paths.items() for kind in kinds]
    layers = [
        on_workload(p, w, e, **kind) for p, (_, e) in paths.items() for kind in kinds for w in ("cnn", "mlp")
    ]
    run = graded_run(cases + layers, attachments={"repro/F1.npz": DATA})
    run = with_defect(with_defect(run, cases[-2], cases[5]), cases[4], kind="logic", title="A misread stride")
    file = tmp_path_factory.mktemp("graded") / "index.html"
    write_report([run], file)
    return file


@contextmanager
def opened(browser, file, query="", **options):
    """Fails on any console message, script error or request for another file."""
    page, trouble = browser.new_page(**options), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on(
        "request",
        lambda request: request.url.startswith((file.as_uri(), "blob:")) or trouble.append(request.url),
    )
    page.goto(file.as_uri() + query)
    yield page
    page.close()
    assert trouble == []


def shown_ids(page, selector):
    return page.locator(f"{selector}:visible").evaluate_all("all => all.map(e => e.id)")


def test_a_real_report_is_small_and_opens_on_its_answer(browser, real):
    assert real.stat().st_size < 5_000_000
    with opened(browser, real, viewport={"width": 1280, "height": 900}) as page:
        box = page.locator("#comparison tbody").first.bounding_box()
        assert box["y"] + box["height"] < 900
        lost = "[...document.links].map(a => a.hash).filter(h => h && !document.getElementById(h.slice(1)))"
        assert page.evaluate(lost) == []


def test_filters_match_exactly_and_live_in_the_url(browser, graded):
    def shown(page):
        rows = page.locator("[data-path]:visible")
        return set(rows.evaluate_all("all => all.map(e => [e.dataset.path, e.dataset.dtype].join())"))

    with opened(browser, graded) as page:
        page.get_by_label("path", exact=True).select_option("a.contiguous")
        page.get_by_label("dtype").select_option("fp32")
        assert shown(page) == {"a.contiguous,fp32"}
        assert page.url.endswith("?path=a.contiguous&dtype=fp32")
        page.reload()
        assert shown(page) == {"a.contiguous,fp32"}


def test_under_a_filter_a_defect_has_only_the_chosen_paths_example_and_advice(browser, graded):
    with opened(browser, graded) as page:
        assert "a.other" in page.locator("#R1").inner_text()
        page.get_by_label("path", exact=True).select_option("a.contiguous2")
        assert shown_ids(page, ".occurrence") == ["F3", "F2"]
        assert "a.other" not in page.locator("#R1").inner_text()
        assert "y[0, 1] is NaN or inf" in page.locator("#R1").inner_text()


def test_a_section_that_a_filter_empties_says_so(browser, graded):
    with opened(browser, graded, "?path=a.other") as page:
        assert [page.locator(f"#{part} .nothing").is_visible() for part in ("bugs", "losses")] == [
            True,
            False,
        ]
    with opened(browser, graded, "?path=absent") as page:
        assert page.locator(".nothing:visible").count() == page.locator(".nothing").count() == 4


def test_a_link_to_a_hidden_defect_shows_it_and_back_restores_the_filter(browser, graded):
    with opened(browser, graded, "?path=a.other") as page:
        menu = page.get_by_label("path", exact=True)
        page.locator("#verdict").get_by_role("link", name="misread stride").click()
        page.wait_for_url("**/index.html#R2")
        assert (shown_ids(page, "article"), menu.input_value()) == (["R2", "R1", "defect-2"], "")
        page.go_back()
        assert page.url.endswith("?path=a.other")
        assert (shown_ids(page, "article"), menu.input_value()) == (["R1"], "a.other")


def test_a_link_shows_a_findings_fix_through_any_filter_and_its_data_is_saved(browser, graded):
    with opened(browser, graded, "?dtype=fp32#F1", viewport={"width": 360, "height": 740}) as page:
        assert 80 < page.locator("#F1").get_by_text("Sum pairwise.").bounding_box()["y"] < 700
        page.locator("#F1").get_by_text("The script").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="F1.npz").click()
        assert Path(download.value.path()).read_bytes() == DATA


_SPLIT_NUMBERS = r"""() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), split = [];
    while (walker.nextNode()) {
        if (walker.currentNode.parentElement.closest("pre, code, script")) continue;
        for (const match of walker.currentNode.data.matchAll(/[\d.]+e-\d+/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, match.index);
            range.setEnd(walker.currentNode, match.index + match[0].length);
            if (range.getClientRects().length > 1) split.push(match[0]);
        }
    }
    return split;
}"""
_UNFOLD = "document.querySelectorAll('details').forEach(fold => fold.open = true)"


def test_no_line_ends_inside_a_number_and_a_bug_report_wraps(browser, real):
    with opened(browser, real) as page:
        page.evaluate(_UNFOLD)
        for width in (390, 500, 640):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(_SPLIT_NUMBERS) == []
        assert page.locator("pre.prose").first.evaluate("e => e.scrollWidth <= e.clientWidth")


def test_a_table_keeps_its_header_and_its_names_in_view(browser, real):
    with opened(browser, real, "#path-1", viewport={"width": 390, "height": 300}) as page:
        box = page.locator("#path-1 .scroll").first
        assert min(box.evaluate("e => { e.scrollTo(999, 999); return [e.scrollLeft, e.scrollTop] }")) > 20
        corner = box.bounding_box()
        assert abs(box.locator("thead").bounding_box()["y"] - corner["y"]) < 2
        assert abs(box.locator("tbody th").last.bounding_box()["x"] - corner["x"]) < 2


def test_a_table_sorts_with_nan_as_the_worst(browser, awkward):
    with opened(browser, awkward) as page:
        table = page.locator("#trend table.sortable").last
        table.get_by_role("button", name=re.compile("^Run 2")).click()
        assert table.locator("tbody tr").first.locator("td").last.inner_text() == "crash"


def test_a_link_unfolds_its_finding_and_the_script_is_saved_whole(browser, awkward):
    with opened(browser, awkward, "#F2") as page:
        page.locator("#F2").get_by_text("The script").click()
        with page.expect_download() as download:
            page.locator("#F2").get_by_role("button", name="Save").click()
        assert Path(download.value.path()).read_text("utf-8") == SCRIPT
        assert page.locator("#mine").count() == 0


def test_it_works_with_scripts_off(browser, awkward):
    with opened(browser, awkward, java_script_enabled=False) as page:
        page.locator("#path-1 > summary").click()
        page.locator("#path-1 .maps .chooser").get_by_text("dx").click()
        assert (
            page.locator("#path-1 table[aria-label]:visible")
            .get_attribute("aria-label")
            .startswith("The error in dx")
        )
        assert page.locator("#path-1 .chart").is_visible()
        assert page.locator("button, select").count() == 0


@pytest.mark.parametrize("which", ["real", "awkward", "graded"])
def test_nothing_sticks_out_of_a_phone(browser, which, request):
    with opened(browser, request.getfixturevalue(which), viewport={"width": 360, "height": 740}) as page:
        page.evaluate(_UNFOLD)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        for table in page.locator(".bars").all():
            assert table.evaluate("table => table.scrollWidth") <= 360


def test_the_page_and_its_plots_follow_the_colour_scheme(browser, awkward):
    def brightness(selector, property):
        colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{property}")
        return int(colour.removeprefix("rgb(").split(",")[0])

    with opened(browser, awkward) as page:
        chart = page.locator(".chart").first
        assert chart.evaluate("image => image.naturalWidth") > 0
        assert brightness("body", "backgroundColor") > 200
        assert chart.evaluate("e => getComputedStyle(e).filter") == "none"
        page.emulate_media(color_scheme="dark")
        assert brightness("body", "backgroundColor") < 50
        assert "invert(1)" in chart.evaluate("e => getComputedStyle(e).filter")


@pytest.mark.parametrize("name", ["watch", "resnet50"])
def test_a_watch_and_an_audit_show_their_verdict_and_code_within_a_phones_width(name, browser, tmp_path):
    bnaudit.load(STORED.with_name(name)).to_html(tmp_path / "index.html")
    tab = browser.new_page(viewport={"width": 390, "height": 844})
    tab.goto((tmp_path / "index.html").as_uri())
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert tab.locator(".outcome").first.bounding_box()["y"] < 300
    assert tab.locator("header pre.script").first.inner_text().startswith("import bnaudit\n")
    tab.close()
