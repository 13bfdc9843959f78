import json

import pytest

from bnaudit import cli
from bnaudit.diagnose.causes import CAUSES
from bnaudit.selftest import catalogue
from bnaudit.selftest.scoreboard import KernelScore, Scoreboard


def test_the_catalogue_is_large_enough_and_its_causes_exist():
    assert len(catalogue.FAULTY) >= 20 and len(catalogue.SOUND) >= 6
    assert {kernel.cause for kernel in catalogue.FAULTY.values()} <= CAUSES.keys()


def test_every_kernel_applies_in_the_dtype_that_ci_sweeps():
    assert all("fp16" in kernel.dtypes for kernel in (catalogue.SOUND | catalogue.FAULTY).values())


@pytest.mark.parametrize(
    ("cause", "verdict", "named", "words"),
    [
        ("", "lossy", ("unknown",), "the sound kernel k came out lossy"),
        ("", "unsupported", (), "the sound kernel k came out unsupported"),
        ("eps_handling", "sound", (), "the faulty kernel k came out sound"),
        ("eps_handling", "crashed", ("crash",), "the faulty kernel k came out crashed"),
        ("eps_handling", "wrong", ("unknown",), "0 of 1 faults got the right cause"),
        ("eps_handling", "wrong", ("eps_handling", "range_overflow"), "1 of 1 faults got a wrong cause"),
    ],
)
def test_the_selftest_can_fail(cause, verdict, named, words):
    board = Scoreboard((KernelScore("k", "fp32", cause, verdict, named, ()),), ("bnaudit",))
    assert any(words in line for line in board.failures()) and not board.to_json()["passed"]


@pytest.mark.slow
def test_the_usual_checks_stand_beside_bnaudit(capsys):
    assert cli.run(["selftest", "--dtype", "fp32", "--only", "two_pass,clamped_one_pass", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "Found so far" not in err
    checks = json.loads(out)["checks"]
    assert checks["bnaudit"] == {"caught": 1, "false_alarms": 0}
    assert checks["assert_close_narrow"] == {"caught": 0, "false_alarms": 0}
    assert checks["assert_close_wide"] == {"caught": 1, "false_alarms": 1}
