import signal

import pytest
from support.commands import HERE, SMALL, is_dead, kernels, start, wait_until

import bnaudit
from bnaudit.cases.recipe import Recipe
from bnaudit.executor import Call, Job, open_executor
from bnaudit.executor.routing import DEATHS_ALLOWED

TRAINING, EVAL = Recipe(), Recipe(training=False, running="matching")


def measured(names, calls, **options):
    with open_executor([f"{HERE / 'misbehaving.py'}:{name}" for name in names], **options) as executor:
        executor.describe(["fp32"])
        return executor.measure(
            Job(tuple(Call(f"kernel.{name}", recipe) for name, recipe in calls))
        ), executor


def test_a_death_becomes_a_result_and_the_work_goes_on():
    deaths = {"segfaults": "SIGSEGV", "is_killed": "out of memory"}
    calls = [(name, recipe) for name in deaths for recipe in (EVAL, TRAINING)]
    results, _ = measured(deaths, calls)
    assert [(m.recipe, m.verdict) for m in results] == [(EVAL, "crashed"), (TRAINING, "sound")] * 2
    assert all(words in m.message for words, m in zip(deaths.values(), results[::2], strict=True))


def test_a_hang_is_timed_out_and_its_children_go_too(tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pids"))
    (result,), _ = measured(["hangs"], [("hangs", EVAL)], timeout=2)
    assert result.verdict == "crashed" and "timed out after 2 s" in result.message
    assert wait_until(lambda: all(is_dead(int(pid)) for pid in (tmp_path / "pids").read_text().split()), 20)


@pytest.mark.slow
def test_a_path_that_keeps_crashing_is_given_up():
    calls = [(name, Recipe(seed=seed)) for seed in range(6) for name in ("always_aborts", "prints")]
    results, executor = measured(["always_aborts", "prints"], calls)
    assert [m.verdict for m in results if m.path == "kernel.always_aborts"] == ["crashed"] * DEATHS_ALLOWED
    assert [m.verdict for m in results if m.path == "kernel.prints"] == ["sound"] * 6
    assert "kernel.always_aborts" in executor.remarks[0]


def test_one_kernel_cannot_spoil_another_or_the_json(bnaudit_command, tmp_path):
    verdicts = {
        "zeroes_its_input": "wrong",
        "prints": "sound",
        "changes_torch_settings": "sound",
        "needs_defaults": "sound",
        "raises": "crashed",
        "exits": "crashed",
    }
    done = bnaudit_command("sweep", *SMALL, *kernels("misbehaving", *verdicts), "--json", "--out", "run")
    assert done.status == 1
    assert {r["path"].removeprefix("kernel."): r["verdict"] for r in done.json["results"]} == verdicts
    causes = {f["path"].removeprefix("kernel."): f["cause"] for f in done.json["findings"]}
    assert causes == {"zeroes_its_input": "state_corruption", "raises": "crash", "exits": "crash"}
    page = (tmp_path / "run/index.html").read_text()
    assert "Traceback" in page and "RuntimeError: &lt;b&gt;[red]$1$[/red]" in page


@pytest.mark.slow
def test_a_sweep_reports_a_kernel_that_aborts(bnaudit_command):
    done = bnaudit_command(
        "sweep", *SMALL, *kernels("misbehaving", "aborts"), "--layout", "contiguous", "--out", "run"
    )
    (finding,) = bnaudit.load("run").findings
    assert done.status == 1 and "SIGABRT" in finding.evidence
    assert (finding.cause, finding.smallest.recipe.training) == ("crash", False)


def test_no_worker_outlives_a_killed_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(pids := tmp_path / "pids"))
    with start("sweep", *SMALL, *kernels("misbehaving", "hangs"), cwd=tmp_path) as command:
        running = [int(pid) for pid in wait_until(lambda: pids.exists() and pids.read_text()).split()]
        assert not any(map(is_dead, running))
        command.send_signal(signal.SIGKILL)
    assert wait_until(lambda: all(map(is_dead, running)), 20)
