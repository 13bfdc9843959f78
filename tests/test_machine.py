import os

import pytest
import torch
from support.algorithms import two_pass

import bnaudit
from bnaudit.cases.recipe import Recipe
from bnaudit.system import machine

SUBNORMAL = Recipe(shape=(4, 2), scale=-135)


@pytest.fixture(params=[False, True])
def flushing(request):
    if not torch.set_flush_denormal(request.param):
        pytest.skip("this CPU cannot flush")
    yield request.param
    torch.set_flush_denormal(False)


def flips_the_setting(*arguments):
    y = two_pass(*arguments)
    torch.set_flush_denormal(True)
    return y


def test_the_users_flush_setting_stays_and_changes_no_result(flushing):
    def digests_and_verdicts():
        run = bnaudit.sweep(
            flips_the_setting, dtype="fp32", preset="quick", shape=(4, 2), layout="contiguous"
        )
        bnaudit.assert_accurate(flips_the_setting, "fp32", shape=(4, 2))
        x = bnaudit.strategies.tensors(SUBNORMAL)["x"]
        error = bnaudit.check(x=x, y=torch.zeros_like(x)).outputs["y"]
        return [(m.digest, m.verdict) for m in run.measurements], x.view(torch.int32).tolist(), error

    results = digests_and_verdicts()
    assert machine.flushes_subnormals() == flushing
    torch.set_flush_denormal(False)
    assert results == digests_and_verdicts()


def test_cores_follow_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert machine.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("folder", "limit", "use", "cache"), machine._CGROUPS)
def test_free_memory_is_what_a_container_has_left(tmp_path, monkeypatch, folder, limit, use, cache):
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    (place := tmp_path / folder).mkdir(exist_ok=True)
    for name, text in {limit: "4096", use: "3000", "memory.stat": f"anon 2900\n{cache} 100"}.items():
        (place / name).write_text(f"{text}\n")
    assert machine.available_bytes() == 1196
    (place / limit).write_text("max\n")
    assert machine.available_bytes() > 4096
