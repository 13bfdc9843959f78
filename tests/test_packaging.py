import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import SMALL

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")


def from_wheel(source):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", source / "dist", source], check=True)
    return next((source / "dist").iterdir())


def from_git(source):
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_an_installed_copy_sweeps_outside_the_checkout(tmp_path, requirement):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("bnaudit", "reference"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement(source)], check=True)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    homes = python("-c", "import bnaudit as a, bnaudit_reference as b; print(a.__file__, b.__file__)")
    assert [Path(file).parents[1] for file in homes.split()] == [site, site]
    templates = {file.relative_to(ROOT) for file in ROOT.glob("bnaudit/**/templates/*")}
    assert templates and all((site / file).is_file() for file in templates)
    run = json.loads(python(site / "bin/bnaudit", "sweep", *SMALL, "--out", "run", "--json"))
    assert run["results"][0]["cases"] > 0 and (tmp_path / "run/index.html").is_file()
