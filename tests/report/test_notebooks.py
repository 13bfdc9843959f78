"""Every notebook runs, on the public API alone."""

import json
import re
from pathlib import Path

import pytest

import bnaudit

FOLDER = Path(__file__).parents[2] / "notebooks"
each_notebook = pytest.mark.parametrize("file", sorted(FOLDER.glob("*.ipynb")), ids=lambda file: file.stem)


@each_notebook
def test_it_uses_only_the_public_api(file):
    cells = json.loads(file.read_bytes())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    used = set(re.findall(r"\bbnaudit\.(\w+)", code))
    assert used
    assert used <= {*bnaudit.__all__, "__version__"}
    assert not re.search(r"from bnaudit|\._[a-z]", code)


@pytest.mark.notebooks
@each_notebook
def test_it_runs(file):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(file, as_version=4)
    nbformat.validate(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": FOLDER}}).execute()
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert last.execution_count
