"""The scripts that wait for a GPU, rehearsed as far as they go without one."""

import json
import os
import random
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from report.made_up import graded_run, on_workload

from bnaudit import store

ROOT = Path(__file__).parents[3]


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
        "void cudnn::batchnorm_fwtr_nhwc_semiPersist<float, 512>(PersistentParams, float*); "
        "void cudnn::batchnorm_bwtr_nhwc_semiPersist<float, 512>(PersistentParams, float*)"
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
    seen, expected = checklist("fused_limits")["NCHW"]
    assert ("bn_fw_tr_1C11_kernel_NCHW" in seen, seen.endswith("ReLU applied: False"), expected) == (
        True,
        True,
        False,
    )
    assert checklist("strided_running")["fp32 NCHW"] == ("backend 0, running mean untouched: False", False)
    assert checklist("dispatch")["fp16 NCHW fp32 parameters, training"] == ("backend 0", False)
    assert checklist("same_as_torch")["spatial fp32 NCHW (2, 64, 3, 3)"] == (
        "backend 0, same bits: False",
        False,
    )
    products = checklist("native_products")
    assert products["bf16 NCHW"] == ("17^2 was summed as 289", False)
    assert products["fp16 NHWC"] == ("300^2 was summed as 90000", True)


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
    steps = [step for stages in script.parts().values() for stage in stages for step in stage]
    assert max(step.ends_by for step in steps) <= 9 * 60 - 45  # which leaves time to stop and to pack


def test_the_archive_drops_its_largest_files_to_fit(benchmark_script, tmp_path):
    folder, archive = tmp_path / "all", tmp_path / "run.tar.xz"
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
        assert tar.getnames() == ["summary.txt", "sweep/fits"]


@pytest.fixture
def collect(benchmark_script, tmp_path, monkeypatch):
    """Runs the collector on archives of made-up parts, in a checkout of its own."""
    monkeypatch.syspath_prepend(ROOT / "reports")
    monkeypatch.setattr("refresh.ROOT", tmp_path)

    def archive(part, measurements, **summary):
        folder = tmp_path / f"made-{len(list(tmp_path.iterdir()))}"
        store.write_run(folder / "fp16", graded_run(measurements, complete=False))
        with (folder / "fp16" / store.MEASUREMENTS).open("a") as killed:
            killed.write('{"path": "kern')
        summary = {"version": 1, "part": part, "rehearsal": False, "steps": ["sweep-fp16: passed"], **summary}
        (folder / "part.json").write_text(json.dumps(summary))
        benchmark_script("gpu_all").write_archive(folder, folder.with_suffix(".tar.xz"))
        return folder.with_suffix(".tar.xz")

    def run(*archives):
        monkeypatch.setattr(sys, "argv", ["collect_gpu.py", *map(str, archives)])
        return runpy.run_path(str(ROOT / "reports" / "collect_gpu.py"))["main"]()

    return archive, run


def test_archives_become_a_report_and_a_bad_one_changes_nothing(collect, tmp_path, capsys):
    (archive, run), layer, index = (
        collect,
        [on_workload("kernel.a", "cnn")],
        tmp_path / "reports/gpu/README.md",
    )
    run(archive("fused", layer))
    run(archive("cudnn", layer))
    text = index.read_text()
    assert text.index("## cudnn") < text.index("a (batch norm, fp16)") < text.index("## fused")
    assert "stopped before its end" in text
    assert len(store.read_run(index.parent / "cudnn" / "fp16").measurements) == 1
    assert (index.parent / "cudnn" / "fp16" / "index.html").exists()
    cut_short = archive("torch", layer)
    cut_short.write_bytes(cut_short.read_bytes()[:300])
    for bad, why in {
        archive("torch", layer, rehearsal=True): "it is a rehearsal",
        archive("torch", []): "none of its sweeps measured anything",
        archive("torch", layer, version=2): "not from this version",
        archive("../torch", layer): "not from this version",
        archive("torch", layer): "two archives hold the part torch",
        cut_short: "cannot use",
        tmp_path / "absent": "No such file",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            run(archive("torch", layer), bad)
        assert why in capsys.readouterr().err
    assert sorted(place.name for place in index.parent.iterdir()) == ["README.md", "cudnn", "fused"]
    (index.parent / "torch").mkdir()
    with pytest.raises(SystemExit, match="2"):
        run(archive("torch", layer))
    assert "torch is in the way" in capsys.readouterr().err


@pytest.mark.cuda_build
@pytest.mark.parametrize("part", ["cudnn", "torch", "fused"])
def test_each_part_starts_every_step_and_claims_nothing(no_gpu, benchmark_script, tmp_path, part):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, ROOT / "benchmarks" / "gpu_all.py", part, "--out", "out"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (archive,) = (tmp_path / "out").iterdir()
    with tarfile.open(archive) as tar:
        logs = {Path(m.name).stem: tar.extractfile(m).read().decode() for m in tar if m.name.endswith(".log")}
    assert done.returncode == 3, (done.stdout, done.stderr, logs)
    assert logs.keys() == {step.name for stage in benchmark_script("gpu_all").parts()[part] for step in stage}
    assert all("no NVIDIA GPU" in " ".join(log.split()) for log in logs.values()), logs
    assert ("tests: measured nothing" in done.stdout) == (part == "torch")


@pytest.mark.slow
def test_the_first_step_is_rehearsed_within_its_budgets(tmp_path):
    script, out = ROOT / "benchmarks" / "gpu_rehearsal.py", tmp_path / "out"
    command = [sys.executable, script, "cudnn", "--step", "sweep-fp16", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Over budget: nothing" in done.stdout) == (0, True), done
    run = store.read_run(out / "report" / "cudnn" / "fp16")
    assert {(r.path, r.verdict) for r in run.results} == {
        (f"kernel.host_{name}", "sound") for name in ("spatial", "persistent", "fused")
    }


def test_a_missing_package_is_named_before_any_step(benchmark_script, monkeypatch, capsys):
    script = benchmark_script("gpu_all")
    assert script.missing_packages("torch") == []
    monkeypatch.setitem(sys.modules, "msgspec", None)
    monkeypatch.setattr(sys, "argv", ["gpu_all.py"])
    with pytest.raises(SystemExit, match="2"):
        script.main()
    assert "pip install msgspec" in capsys.readouterr().err
