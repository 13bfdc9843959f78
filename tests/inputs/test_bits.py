"""Baselines rest on the expansion giving the same bits everywhere. If these fail, do not renew the digests:
add an EXPANSION_VERSION, and keep the old one."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from inputs import digests

import bnaudit
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.floats.arrays import bits
from bnaudit.floats.formats import FORMATS
from bnaudit.inputs import expand
from bnaudit.inputs.expansion import digest

PINNED = json.loads(Path(__file__).with_name("digests_v1.json").read_text())
DRIFTING = ["a770db7f47dec61c", "ce2ef132ee740c75", "e42bd4470a2fc2b1", "5f201d8a53b7f140"]


def digests_in_new_process(**environment):
    command = [sys.executable, digests.__file__]
    return json.loads(subprocess.check_output(command, env={**os.environ, **environment}))


def test_the_digests_are_as_released():
    assert digests.digests() == PINNED


def test_drifting_values_keep_their_bits():
    recipes = (Recipe(dtype, "cast", (2, 3, 23, 25), "drifting", offset=100) for dtype in FORMATS)
    assert [digest(expand(recipe)) for recipe in recipes] == DRIFTING


@pytest.mark.slow
def test_they_are_the_same_on_a_cpu_without_vectors_or_fma(tmp_path):
    dispatched = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    plain_cpu = {
        "NPY_DISABLE_CPU_FEATURES": dispatched,
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
    }
    assert digests_in_new_process(**plain_cpu, NUMBA_CACHE_DIR=str(tmp_path)) == PINNED


@pytest.mark.slow
def test_compiled_code_is_cached_outside_a_read_only_install_even_without_a_home(tmp_path):
    install, temporary, blocked = tmp_path / "site" / "bnaudit", tmp_path / "tmp", tmp_path / "a file"
    shutil.copytree(Path(bnaudit.__file__).parent, install, ignore=shutil.ignore_patterns("__pycache__"))
    temporary.mkdir()
    blocked.touch()  # nothing can be made beneath a file, even by root
    (install / "inputs" / "__pycache__").touch()
    before = sorted(install.rglob("*"))
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(blocked), "XDG_CACHE_HOME": "", "TMPDIR": str(temporary)}
    environment |= {"NUMBA_DEBUG_CACHE": "1"}
    script = (
        "from bnaudit.inputs import generator as g; import numpy; words = numpy.ones(9, 'i8');"
        "g.checksum(words.ctypes.data, 9); print(g.__file__)"
    )
    for hits in (0, 1):
        printed = subprocess.check_output(
            [sys.executable, "-B", "-c", script], env=environment, cwd=install.parent, text=True
        )
        assert printed.splitlines()[-1] == str(install / "inputs" / "generator.py")
        assert printed.count("data loaded from") == hits
    assert sorted(install.rglob("*")) == before
    assert list(temporary.rglob("*.nbc"))


def test_a_digest_ignores_strides():
    recipe = Recipe(shape=(5, 7, 9, 11))
    assert digest(expand(recipe)) == digest(expand(recipe.but(strides=Strides("reversed", "cropped"))))


@pytest.mark.parametrize("shape", [(3, 1), (1001, 3)])
def test_a_digest_notices_any_bit_and_any_swap(shape):
    case = expand(Recipe("fp16", shape=shape))
    seen = {digest(case), digest(replace(case, eps=1e-3)), digest(replace(case, x=case.x[::-1]))}
    seen.add(digest(replace(case, x=case.dy, dy=case.x)))
    for index in (0, case.x.size // 2, -1):
        for bit in range(16):
            x = case.x.copy()
            bits(x).flat[index] ^= 1 << bit
            seen.add(digest(replace(case, x=x)))
    assert len(seen) == 4 + 3 * 16
