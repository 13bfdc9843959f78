import re
import tomllib
from pathlib import Path

import pytest

from bnaudit.errors import InputError
from bnaudit.system.extras import require

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("caught", [InputError, ImportError])
def test_a_missing_library_gives_the_command_that_installs_it(caught):
    with pytest.raises(caught, match=r"^plotting needs absent; in a clone .* pip install '\.\[images\]'$"):
        require("absent.part", "images", "plotting")


def test_a_broken_library_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "half_installed.py").write_text("import its_dependency\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"does not load .*its_dependency"):
        require("half_installed", "images", "plotting")


def test_every_extra_that_is_asked_for_exists():
    source = "".join(file.read_text() for file in ROOT.glob("bnaudit/**/*.py"))
    asked = set(re.findall(r'require\("[\w.]+", "(\w+)"', source))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert "pandas" in asked and asked <= extras.keys()
