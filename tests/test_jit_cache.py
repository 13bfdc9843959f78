import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bnaudit
from bnaudit.inputs import generator
from bnaudit.measure.compiled import formulas, passes, tally, tiles
from bnaudit.system.jit_cache import fingerprint


@pytest.mark.parametrize(
    ("function", "module", "constant"),
    [
        (passes.run, tally, "WRONG_SHARE"),
        (passes.judge_vectors, tally, "ULP_BIN_EDGES"),
        (passes.run, formulas, "LIMIT"),
        (passes.run, tiles, "GROUP"),
        (generator.fill, generator, "_FP32_LARGEST"),
    ],
)
def test_every_compiled_constant_names_the_cache(function, module, constant, monkeypatch):
    before = fingerprint(function)
    monkeypatch.setattr(module, constant, getattr(module, constant) * 2)
    assert fingerprint(function) != before


def test_another_process_finds_the_same_cache():
    script = "from bnaudit.measure.compiled.passes import *; from bnaudit.system import jit_cache as c; "
    script += "print(c.fingerprint(run))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == fingerprint(
        passes.run
    )


@pytest.mark.slow
def test_an_edit_to_a_constant_changes_the_verdict(tmp_path):
    install = Path(shutil.copytree(Path(bnaudit.__file__).parent, tmp_path / "bnaudit"))
    script = (
        "import bnaudit, numpy; x = numpy.float32([[-1], [1]]);"
        "print(bnaudit.check(x=x, y=x * numpy.float32(1.05), eps=0).verdict)"
    )

    def verdict():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path, env=environment)

    assert verdict() == b"wrong\n"
    file = install / "results" / "severity.py"
    file.write_text(file.read_text().replace("WRONG_SHARE = 0.01", "WRONG_SHARE = 0.100"))
    assert verdict() == b"lossy\n"
