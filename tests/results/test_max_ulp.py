"""A limit in ULPs, beside the ratio's."""

import numpy as np
import pytest
import torch
from support import as_written

import bnaudit

# With eps = 0 the answer is exactly [-1, 1], and this y is three ULPs off.
CALL = {"x": np.float16([[-4], [4]]), "y": np.float16([[-1], [1 + 3 / 1024]]), "eps": 0.0}
SMALL = {"dtype": "fp16", "shape": (3, 4, 5, 7), "params": "fp32", "output": "y"}


@pytest.mark.parametrize(
    ("limits", "passes"),
    [({}, False), ({"max_ulp": 3}, True), ({"max_ulp": 2.9}, False), ({"max_ulp": 3, "limit": 32}, False)],
)
def test_alone_it_replaces_the_ratio_and_with_a_limit_both_hold(limits, passes):
    judgement = bnaudit.check(**CALL, **limits)
    assert (judgement.passed, judgement.outputs["y"].max_ulp, judgement.verdict) == (passes, 3, "lossy")


def test_nan_passes_no_limit():
    assert not bnaudit.check(**CALL | {"y": np.float16([[-1], [np.nan]])}, max_ulp=1e9)


def test_the_check_command_takes_it(bnaudit_command):
    np.savez("call.npz", **CALL)
    done = bnaudit_command("check", "call.npz", "--max-ulp", 6)
    assert done.status == 0 and "passes at your limit of 6 ULPs" in done.out and "up to 3 ULPs" in done.out
    assert bnaudit_command("check", "call.npz", "--max-ulp", 2, "--json").json["passed"] is False


@pytest.mark.parametrize("bad", ["-1", "inf", "nan"])
def test_a_bad_one_is_refused(bnaudit_command, bad):
    assert bnaudit_command("sweep", "--strict", "--max-ulp", bad).status == 2


def test_it_needs_strict(bnaudit_command):
    assert "only with --strict" in bnaudit_command("sweep", "--max-ulp", 1).err


def test_assert_accurate_takes_it():
    def one_up(*arguments):
        y = as_written.exact(*arguments)
        return y + (torch.nextafter(y.detach(), y.new_tensor(torch.inf)) - y.detach())

    bnaudit.assert_accurate(as_written.exact, max_ulp=0.51, range="typical", **SMALL)
    bnaudit.assert_accurate(one_up, max_ulp=2.6, range="typical", **SMALL)
    with pytest.raises(AssertionError, match=r"up to [12][.\d]* ULPs in y \(limit 1\)"):
        bnaudit.assert_accurate(one_up, max_ulp=1, range="typical", **SMALL)


@pytest.mark.usefixtures("in_this_process")
def test_a_strict_sweep_takes_it_and_keeps_it(bnaudit_command):
    options = "--dtype fp32 --shape 3,4,5,7 --range typical --preset quick --workload none --jobs 1 --out run"
    done = bnaudit_command(
        "sweep", "--path", "torch.cpu.contiguous", *options.split(), "--strict", "--max-ulp", 1
    )
    assert done.status == 1 and "ULPs in" in done.out and "sound by the ratio" in " ".join(done.out.split())
    assert bnaudit_command("sweep", "--resume", "--out", "run").out == done.out
