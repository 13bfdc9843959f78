"""Whole sweeps find the known faults through the general input axes, and name their causes."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from paths.frameworks.direct import DIRECT, direct_path
from paths.frameworks.test_known_faults import FAULTS, private

import bnaudit
from bnaudit.paths import resolve

pytestmark = pytest.mark.frameworks

CONFIRM = Path(__file__).parents[3] / "benchmarks" / "frameworks_confirm.py"
CAUSES = {
    "one-pass variance": "one_pass_variance",
    "no one-pass variance": "one_pass_variance",
    "one value": "single_value",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    paths = [FAULTS[fault][0] for fault in CAUSES]
    return bnaudit.sweep(
        path=paths, dtype="fp32", preset="quick", workload="none", out=tmp_path_factory.mktemp("run")
    )


@pytest.mark.parametrize(("fault", "cause"), CAUSES.items())
def test_a_cause_is_named_exactly_if_a_direct_call_shows_it(run, fault, cause):
    name, case, output, right, margin = FAULTS[fault]
    try:
        got = direct_path(name).run(private(case)).arrays[output].ravel()
    except ValueError:
        assert case.n == 1  # where a refusal is right
        got = right
    is_off = not np.allclose(got, right, rtol=0, atol=margin)
    assert (cause in {finding.cause for finding in run.select(name).findings}) == is_off


def test_direct_calls_and_scripts_confirm_every_finding(run, capsys):
    assert runpy.run_path(str(CONFIRM))["main"](run.folder) == 0
    assert f"{len(run.findings)} of {len(run.findings)} findings confirmed" in capsys.readouterr().out


def test_a_fault_that_only_the_adapter_has_is_not_confirmed(run, monkeypatch, capsys):
    def sound(case):
        wide = replace(case, **{name: t.astype(np.float64) for name, t in case.tensors().items()})
        return {name: t.astype(np.float32) for name, t in resolve("flax.two_pass").run(wide).arrays.items()}

    name = "flax.fast_variance"
    monkeypatch.setitem(DIRECT, name, sound)
    assert runpy.run_path(str(CONFIRM))["main"](run.folder, name) == 1
    assert [row[-6:] for row in capsys.readouterr().out.splitlines() if "one_pass_variance" in row] == [
        "| NO |"
    ]
