"""The report in headless Chromium."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from report.made_up import AWKWARD, error, finding, full_run, graded_run, measured, on_workload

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
    """A search for text would confuse these: one path's name within another's, and the two kinds of fp32."""
    kinds = ({"dtype": "fp32"}, {"dtype": "fp16"}, {"dtype": "bf16"}, {"dtype": "fp16", "params": "cast"})
    nan = error(0.0, verdict="wrong", fault="non_finite", non_finite=8)
    paths = {"a.contiguous": (1.0, 2e-4), "a.contiguous2": (nan, nan), "a.other": (1e9, 0.5)}
    cases = [measured(path, y, **kind) for path, (y, _) in paths.items() for kind in kinds]
    layers = [
        on_workload(p, w, e, **kind) for p, (_, e) in paths.items() for kind in kinds for w in ("cnn", "mlp")
    ]
    findings = (finding("F1", cases[-2], script="pass", repro="repro/F1_x.py"),)
    file = tmp_path_factory.mktemp("graded") / "index.html"
    write_report([graded_run(cases + layers, findings=findings, attachments={"repro/F1_x.npz": DATA})], file)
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


def column(page, table, number):
    return page.locator(f"{table} tbody tr:not(.heading):visible > :nth-child({number})").all_inner_texts()


def test_a_real_report_is_small_and_opens_on_its_answer(browser, real):
    assert real.stat().st_size < 5_000_000
    with opened(browser, real, viewport={"width": 1280, "height": 900}) as page:
        box = page.locator(".answer").bounding_box()
        assert box["y"] + box["height"] < 900
        lost = "[...document.links].map(a => a.hash).filter(h => h && !document.getElementById(h.slice(1)))"
        assert page.evaluate(lost) == []


def test_a_table_sorts_within_its_groups(browser, real):
    with opened(browser, real, "?dtype=fp32") as page:
        header = page.locator("#stress-table").get_by_role("button", name="Failing cases")
        for descending in (True, False):
            header.click()
            failing = [int(text.split()[0].replace(",", "")) for text in column(page, "#stress-table", 3)]
            assert len(set(failing)) > 3
            assert failing == sorted(failing, reverse=descending)


def test_nan_sorts_as_the_worst(browser, graded):
    with opened(browser, graded, "?dtype=bf16&params=fp32#workload-1") as page:
        for table, header in (("#stress-table", "Typical"), ("#workload-1", "y")):
            page.locator(table).get_by_role("button", name=re.compile(rf"^{header}\b")).click()
            assert column(page, table, 1) == ["a.contiguous2", "a.other", "a.contiguous"]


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
    with opened(browser, graded, "?verdict=wrong&params=cast") as page:
        assert column(page, "#stress-table", 1) == ["a.contiguous2"]
    with opened(browser, graded, "?path=absent") as page:
        assert (shown(page), page.get_by_role("status").inner_text()) == (set(), "Nothing matches.")


def test_a_link_shows_a_findings_cause_and_remedy_through_any_filter_and_its_data_is_saved(browser, graded):
    with opened(browser, graded, "?dtype=fp32#F1", viewport={"width": 360, "height": 740}) as page:
        for words in ("A long sum", "Sum pairwise."):
            assert 80 < page.locator("#F1").get_by_text(words).bounding_box()["y"] < 700
        page.locator("#F1").get_by_text("The script").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="F1_x.npz").click()
        assert Path(download.value.path()).read_bytes() == DATA


def test_a_link_unfolds_its_finding_and_the_script_is_saved_whole(browser, awkward):
    with opened(browser, awkward) as page:
        page.locator("#F2 > summary").click()
        assert not page.locator("#F2 dl").is_visible()
        page.locator("#findings-table").get_by_role("link", name="F2").click()
        page.locator("#F2").get_by_text("The script").click()
        with page.expect_download() as download:
            page.locator("#F2").get_by_role("button", name="Save").click()
        assert Path(download.value.path()).read_text("utf-8") == SCRIPT
        assert page.locator("#mine").count() == 0


def test_it_works_with_scripts_off(browser, awkward):
    with opened(browser, awkward, java_script_enabled=False) as page:
        page.locator("#maps .chooser").get_by_text("dx").click()
        shown = [table.get_attribute("aria-label") for table in page.locator("#maps table:visible").all()]
        assert len(shown) == 4
        assert all(label.startswith("The error in dx") for label in shown)
        page.locator("#path-1 > summary").click()
        assert page.locator("#path-1 .chart").is_visible()
        assert page.locator("button, select").count() == 0


@pytest.mark.parametrize("which", ["real", "awkward", "graded"])
def test_nothing_sticks_out_of_a_phone(browser, which, request):
    with opened(browser, request.getfixturevalue(which), viewport={"width": 360, "height": 740}) as page:
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        for table in page.locator(".grades, .stress").all():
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
