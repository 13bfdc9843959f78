"""The scripts that wait for a GPU, rehearsed as far as they go without one."""

import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def checklist(benchmark_script, host):
    script = benchmark_script("gpu_checklist")
    bench = script.Bench(host.cudnn, "cpu", ("fp16",), sizes=((2, 3),))
    return lambda question: {
        case: (seen, expected) for case, seen, expected in script.QUESTIONS[question](bench)
    }


def test_the_survey_covers_every_combination(checklist):
    lines = checklist("survey")
    assert len(lines) == 2 * 2 * 2 * 4
    assert lines["persistent add+relu fp16 NHWC (2, 4, 3, 3)"][0] == (
        "workspaces and reserve [512, 768, 9]; "
        "batchnorm_fwtr_nhwc_semiPersist, batchnorm_bwtr_nhwc_semiPersist"
    )


def test_the_checklist_confirms_what_holds(checklist, host):
    assert {expected for _, expected in checklist("conventions").values()} == {True}
    assert checklist("fused_limits")["half the workspace"][1] is True
    host.double.nchw_persistent_limit = 100
    seen = [seen for seen, _ in checklist("persistent_nchw").values()]
    assert seen[0] == "same bits: True; finite (spatial, persistent): [True, True]; flags: clear, clear"
    assert seen[1] == "same bits: False; finite (spatial, persistent): [True, False]; flags: raised, clear"


def test_the_checklist_is_surprised_by_what_does_not(checklist):
    # The stand-in accepts a fused NCHW call, and torch on a CPU neither picks cuDNN nor rounds products.
    assert checklist("fused_limits")["NCHW"] == (
        "accepted, and ran bn_fw_tr_1C11_kernel_NCHW; ReLU applied: False",
        False,
    )
    assert checklist("dispatch")["fp16 NCHW fp32 parameters, training"] == ("backend 0", False)
    assert checklist("same_as_torch")["spatial fp32 NCHW (2, 64, 3, 3)"] == (
        "backend 0, same bits: False",
        False,
    )
    products = checklist("native_products")
    assert products["bf16 NCHW"] == ("17^2 was summed as 289", False)
    assert products["fp16 NHWC"] == ("300^2 was summed as 90000", True)


def test_the_benchmark_reports_a_missed_target(benchmark_script):
    speed = benchmark_script("gpu_speed")
    refused = {"triton": 5.0, "unfused": 9.0, "eager": 70.0}
    timings = [{**refused, "cudnn": 5.0}, {**refused, "cudnn": 1.25}, refused]
    assert speed.conclusion(timings).endswith("on 1 of 2 cases. Geometric mean 2.00, worst 4.00.")
    assert "no ratio" in speed.conclusion([refused])
    assert speed.row("fp16", (2, 4), refused) == "| fp16 | (2, 4) | refused | 5 | 9 | 70 |  |"


def test_it_carries_on_past_a_step_that_fails_dies_or_hangs(benchmark_script, tmp_path, capsys):
    script = benchmark_script("gpu_all")

    def step(name, code, ends_by=60):
        return script.Step(name, ("-c", code), ends_by)

    planned = [
        [step("hangs", "import time; time.sleep(600)", 0.3)],
        [
            step("fails", "print('the', 'cause'); raise SystemExit(7)"),
            step("dies", "import os; os.kill(os.getpid(), 9)"),
        ],
        [step("passes", "print('the', 'end')")],
    ]
    outcomes = script.run_stages(planned, tmp_path)
    assert [outcome.status for outcome in outcomes] == [None, 7, -9, 0]
    assert (tmp_path / "passes.log").read_text().endswith("\nthe end\n")
    assert "\n    the cause\n" in capsys.readouterr().out
    assert (script.exit_status(outcomes, 4), script.exit_status(outcomes[3:], 1)) == (1, 0)
    assert script.exit_status(outcomes[3:], 2) == 1  # interrupted
    assert max(step.ends_by for stage in script.stages() for step in stage) <= 7.5 * 60


def test_the_archive_drops_its_largest_files_to_fit(benchmark_script, tmp_path):
    folder, archive = tmp_path / "all", tmp_path / "run.tar.gz"
    (folder / "sweep").mkdir(parents=True)
    for name, size in {
        "summary.txt": 10,
        "sweep/fits": 60_000,
        "sweep/too_much": 70_000,
        "huge": 300_000,
    }.items():
        (folder / name).write_bytes(random.Random(size).randbytes(size))
    left_out = benchmark_script("gpu_all").write_archive(folder, archive, limit=100_000)
    assert sorted(left_out) == ["huge", "sweep/too_much"]
    assert archive.stat().st_size <= 100_000
    with tarfile.open(archive) as tar:
        assert tar.getnames() == ["run/summary.txt", "run/sweep/fits"]


@pytest.mark.cuda_build
def test_the_one_command_starts_every_step_and_claims_nothing(no_gpu, tmp_path):
    script = Path(__file__).parents[3] / "benchmarks" / "gpu_all.py"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [sys.executable, script, "--out", "out"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    (archive,) = (tmp_path / "out").iterdir()
    with tarfile.open(archive) as tar:
        logs = {Path(m.name).stem: tar.extractfile(m).read().decode() for m in tar if m.name.endswith(".log")}
    assert done.returncode == 3, (done.stdout, done.stderr, logs)
    sweeps = {f"sweep-{name}" for name in ("quick", "shapes", "others", "default")}
    assert logs.keys() == {"speed", "paths", "tests", "checklist", *sweeps}
    assert all("no NVIDIA GPU" in " ".join(log.split()) for log in logs.values()), logs
    assert "passed" not in logs["tests"].splitlines()[-1]
    assert "tests: measured nothing" in done.stdout
