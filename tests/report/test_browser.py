"""The report in headless Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from report.made_up import AWKWARD, full_run

from bnaudit.report import write_report
from bnaudit.store import read_run

pytestmark = pytest.mark.browser

STORED = Path(__file__).parents[2] / "reports" / "cpu"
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


@contextmanager
def opened(browser, file, **options):
    """Fails on any console message, script error or request for another file."""
    page, trouble = browser.new_page(**options), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on(
        "request",
        lambda request: request.url.startswith((file.as_uri(), "blob:")) or trouble.append(request.url),
    )
    page.goto(file.as_uri())
    yield page
    page.close()
    assert trouble == []


def column(page, table, number):
    return page.locator(f"{table} tbody tr:visible > :nth-child({number})").all_inner_texts()


def test_a_real_report_is_small_and_opens_on_its_verdicts(browser, real):
    assert real.stat().st_size < 5_000_000
    with opened(browser, real, viewport={"width": 1280, "height": 900}) as page:
        for selector in (".verdicts", ".card >> nth=0"):
            box = page.locator(selector).bounding_box()
            assert box["y"] + box["height"] < 900
        lost = "[...document.links].map(a => a.hash).filter(hash => !document.getElementById(hash.slice(1)))"
        assert page.evaluate(lost) == []


def test_tables_sort_and_filter(browser, real):
    with opened(browser, real) as page:
        header = page.locator("#ranges-table").get_by_role("button", name="Failing cases")
        for descending in (True, False):
            header.click()
            failing = [int(text.split()[0].replace(",", "")) for text in column(page, "#ranges-table", 8)]
            assert len(set(failing)) > 3
            assert failing == sorted(failing, reverse=descending)
        page.locator("#ranges").get_by_label("Filter rows").fill("FP16 channels_last")
        assert column(page, "#ranges-table", 1) == ["torch.cpu.channels_last"] * 2
        assert page.locator("#ranges").get_by_role("status").inner_text() == f"2 of {len(failing)}"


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
        assert all(label.startswith("Bits lost in dx") for label in shown)
        page.locator("#path-1 > summary").click()
        assert page.locator("#path-1 svg").is_visible()
        assert page.locator("button, input.filter").count() == 0


@pytest.mark.parametrize("which", ["real", "awkward"])
def test_nothing_sticks_out_of_a_phone(browser, which, request):
    with opened(browser, request.getfixturevalue(which), viewport={"width": 360, "height": 740}) as page:
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator(".verdicts").evaluate("table => table.scrollWidth") <= 360
        assert page.locator(".limits").evaluate("table => table.scrollWidth") <= 360


def test_the_page_and_its_plots_follow_the_colour_scheme(browser, awkward):
    def brightness(selector, property):
        colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{property}")
        return int(colour.removeprefix("rgb(").split(",")[0])

    with opened(browser, awkward) as page:
        assert brightness("body", "backgroundColor") > 200 > 120 > brightness("svg text", "fill")
        page.emulate_media(color_scheme="dark")
        assert brightness("body", "backgroundColor") < 50 < 120 < brightness("svg text", "fill")
