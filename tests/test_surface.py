"""Whatever a release offered is still there. tests/surface.py says how the lists are made."""

import inspect
from pathlib import Path

import pytest
import surface

from bnaudit.gate.plugin.fixture import GateFixture

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize(
    "part", [pytest.param(p, marks=[pytest.mark.slow] * p.startswith("slow")) for p in surface.PARTS]
)
def test_the_released_surface_is_still_there(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = {line for file in RELEASED.glob(f"{part}_v*.txt") for line in file.read_text().splitlines()}
    assert released
    assert sorted(released - set(surface.PARTS[part]())) == []


def test_the_fixture_keeps_its_arguments():
    parameters = inspect.signature(GateFixture.__call__).parameters
    assert list(parameters)[:3] == ["self", "kernel", "dtype"]
    assert parameters.keys() >= {"name", "params", "range", "layout", "shape", "output", "threads"}
    assert parameters.keys() >= {"factor", "noise"}


@pytest.mark.cuda_build
def test_the_triton_op_keeps_its_place():
    pytest.importorskip("triton")
    from bnaudit.paths.builtin.triton_fused.function import batch_norm_add_relu

    names = "x running_mean running_var weight bias training momentum eps z"
    assert list(inspect.signature(batch_norm_add_relu).parameters) == names.split()
