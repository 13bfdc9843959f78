"""Make reports/cpu again, and all that shows it: its pictures in docs/images and the notebooks' outputs.

    python reports/refresh.py [run] [page] [pictures] [notebooks]

With no step named, it takes all four. The last two need Playwright and the `notebooks` extra.
"""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from bnaudit import store
from bnaudit.report import write_report

ROOT = Path(__file__).resolve().parent.parent
RUN = Path("reports/cpu")
WIDTH = 1200


def bnaudit(*arguments):
    subprocess.run([sys.executable, "-m", "bnaudit", *arguments], cwd=ROOT, check=True)


def run():
    bnaudit("sweep", "--out", str(RUN), "--overwrite")
    pack(ROOT / RUN)


def pack(folder):
    """Leave out each sound output's worst element. Those are in no report, and are a quarter of the file."""

    def thinned(error):
        return error.but(index=(), got=None, exact=None) if error.verdict == "sound" else error

    run = store.read_run(folder)
    kept = (m.but(outputs={name: thinned(e) for name, e in m.outputs.items()}) for m in run.measurements)
    store.write_run(folder, replace(run, measurements=tuple(kept)), overwrite=True)
    write_report([run], folder / store.REPORT)


def page():
    bnaudit("report", str(RUN))


def pictures():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": WIDTH, "height": 1000}, device_scale_factor=1.5)
        tab.goto((ROOT / RUN / "index.html").as_uri())
        box = tab.locator("#comparison tbody").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 8}
        tab.screenshot(path=ROOT / "docs" / "images" / "report.png", clip=clip)
        browser.close()


def notebooks():
    import nbformat
    from nbclient import NotebookClient

    for file in sorted((ROOT / "notebooks").glob("*.ipynb")):
        notebook = nbformat.read(file, as_version=4)
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": file.parent}}).execute()
        nbformat.write(notebook, file)


if __name__ == "__main__":
    steps = {step.__name__: step for step in (run, page, pictures, notebooks)}
    if set(sys.argv[1:]) - steps.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or steps:
        steps[name]()
