import numpy as np
import pytest
from bnaudit_reference import exact
from support.algorithms import two_pass

import bnaudit
from bnaudit.cases.recipe import Recipe
from bnaudit.measure.spot_check import spot_check


@pytest.fixture(params=[1 + 1e-5, np.nan])
def references_disagree(request, monkeypatch):
    right = exact.batch_norm

    def off(**arguments):
        answers = right(**arguments)
        return answers | {"y": answers["y"] * request.param}

    monkeypatch.setattr(exact, "batch_norm", off)


def test_large_cases_are_checked_at_a_small_size():
    checked = spot_check([Recipe(shape=(4096, 64))], 3)
    assert checked.cases == 1 and 0 < checked.elements < 1000 and checked.worst_share < 1e-6


def test_a_sweep_stops_if_the_references_disagree(references_disagree):
    with pytest.raises(RuntimeError, match="cannot be trusted"):
        bnaudit.sweep(two_pass, dtype="fp32", preset="quick", shape=(4, 2), range="narrow")


def test_so_does_the_check_of_an_export(references_disagree, bnaudit_command, tmp_path):
    assert bnaudit_command("export", "--out", "cases", "--shape", "4,2", "--range", "narrow").status == 0
    for folder in tmp_path.glob("cases/0*"):
        np.save(folder / "y.npy", np.load(folder / "x.npy"))
    done = bnaudit_command("check", "cases")
    assert done.status == 4 and "cannot be trusted" in done.err
    assert not (tmp_path / "bnaudit-runs").exists()
