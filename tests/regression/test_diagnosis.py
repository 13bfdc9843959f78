"""Kernels that were written without sight of bnaudit keep their causes and conditions."""

import tomllib
from pathlib import Path

import pytest

import bnaudit
from bnaudit.engine import sweeping

HERE = Path(__file__).parent
ANSWERS = tomllib.loads((HERE / "answers.toml").read_text(encoding="utf-8"))
QUICK = {
    "dtype": "fp16",
    "params": "fp32",
    "preset": "quick",
    "workload": "none",
    "range": "narrow,typical,wide",
}
MOST_ELEMENTS = 1 << 16  # the larger cases take most of the time. benchmarks/unseen_kernels.py runs them too


@pytest.fixture
def small_cases(name, monkeypatch, in_this_process):
    most = ANSWERS[name].get("elements", MOST_ELEMENTS)

    def grid(plan, whole=sweeping.grid):
        return [point for point in whole(plan) if point.recipes[0].elements <= most]

    monkeypatch.setattr(sweeping, "grid", grid)
    for stage in ("search", "spot_check"):
        monkeypatch.setattr(sweeping.RunBuilder, stage, lambda _: None)


def conditions_of(root):
    (conditions,) = root.conditions.values()
    return {f"{one.fact} {one.relation} {one.value:g}" for one, *others in conditions.clauses if not others}


def test_the_set_is_large_enough():
    assert sum(bool(answer["faults"]) for answer in ANSWERS.values()) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ANSWERS)
def test_each_fault_gets_its_cause_and_conditions(name, small_cases):
    answer = ANSWERS[name]
    run = bnaudit.sweep(f"{HERE / answer['file']}:{name}", op=answer["op"], **QUICK)
    expected = [fault for fault in answer["faults"] if fault.get("today") != "missed"]
    assert (run.summary()["outcome"] == "fail") == bool(expected)
    for fault in expected:
        causes = [fault["today"]] if "today" in fault else fault["causes"]
        stated = [conditions_of(root) for root in run.root_causes if root.cause in causes]
        assert any(own >= set(fault.get("conditions", ())) for own in stated), run.root_causes
    # What is held in fp16 has its range too.
    possible = {"unknown", *(cause for fault in expected for cause in fault["causes"])}
    if any("half = 1" in fault.get("conditions", ()) for fault in expected):
        possible.add("range_overflow")
    assert {root.cause for root in run.root_causes} <= possible
