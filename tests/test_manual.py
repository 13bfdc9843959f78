"""The manual's links lead somewhere, and its tutorial does what it says."""

import re
from pathlib import Path

import pytest

import bnaudit

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "reports" / "README.md"]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.slow
def test_the_tutorials_kernel_fails_as_shown_and_passes_with_its_fix():
    page = ROOT / "docs" / "tutorial.md"
    faulty, shown = blocks(page, "python")[0], blocks(page, "text")[0].splitlines()
    old, new = (line[1:] for line in blocks(page, "diff")[0].splitlines())

    def screen(source):
        exec(source, names := {})
        run = bnaudit.sweep(names["layer_norm"], dtype="fp16", preset="quick", workload="none")
        return repr(run).splitlines()

    assert {line for line in shown if line.startswith(("1. ", "   Fix"))} <= set(screen(faulty))
    assert screen(faulty.replace(old, new))[0].startswith("PASS")
