import json
import subprocess
import sys

import pytest
from support.commands import HERE, SMALL, grid_results, kernels, start

import bnaudit
from bnaudit import store


@pytest.mark.usefixtures("in_this_process")
def test_a_sweep_prints_a_summary_and_leaves_a_run_and_a_report(bnaudit_command, tmp_path):
    done = bnaudit_command("sweep", *SMALL)
    (folder,) = (tmp_path / "bnaudit-runs").iterdir()
    assert done.status == 0
    lines = done.out.splitlines()
    assert len(lines) <= 30 and lines[0].startswith("Batch norm in fp32") and not done.err
    for words in ("PyTorch contiguous", "PyTorch channels-last", "onnxruntime", "index.html"):
        assert words in done.out
    assert "torch.cpu.onednn" in (folder / "index.html").read_text()
    assert bnaudit.load(folder).summary()["complete"]
    assert [path.name for path in tmp_path.iterdir()] == ["bnaudit-runs"]


@pytest.mark.usefixtures("in_this_process")
def test_from_a_faulty_kernel_to_its_fix(bnaudit_command, tmp_path):
    chosen = kernels("algorithms", "one_pass", "two_pass")
    done = bnaudit_command("sweep", *SMALL, *chosen, "--out", "run", "--json", "--strict")
    assert done.status == 1
    assert "kernel.one_pass" in done.err and "kernel.two_pass" not in done.err
    faulty, sound = done.json["results"]
    assert (faulty["path"], faulty["verdict"], sound["verdict"]) == ("kernel.one_pass", "wrong", "sound")
    assert faulty["by_range"]["narrow"]["verdict"] == "sound"
    assert sound["worst_ratio"] <= 32 < faulty["worst_ratio"]
    assert {"dtype", "params", "cases", "by_layout", "implementations"} <= sound.keys()

    (finding,) = done.json["findings"]
    assert (finding["id"], finding["path"], finding["cause"]) == (
        "F1",
        "kernel.one_pass",
        "one_pass_variance",
    )
    assert "import bnaudit" not in (tmp_path / "run" / finding["repro"]).read_text()
    script = subprocess.run([sys.executable, f"run/{finding['repro']}"], capture_output=True, text=True)
    assert script.returncode == 1 and "got" in script.stdout and "expected" in script.stdout
    assert bnaudit_command("replay", "run", "F1").status == 1
    fixed = bnaudit_command("replay", "run", "f1", *kernels("algorithms", "two_pass"))
    assert fixed.status == 0 and "gone" in fixed.out
    missing = bnaudit_command("replay", "run", "F9")
    assert missing.status == 2 and "F9" in missing.err

    assert bnaudit_command("sweep", "--like", "run", "--out", "again", "--jobs", "1").status == 1
    assert grid_results("again") == grid_results("run")


@pytest.mark.usefixtures("in_this_process")
def test_a_path_that_measures_nothing_never_passes(bnaudit_command):
    done = bnaudit_command("sweep", *SMALL, *kernels("misbehaving", "declines"), "--json", "--strict")
    assert done.status == 3 and "not for this tensor" in done.err
    assert [(r["verdict"], r["worst_ratio"]) for r in done.json["results"]] == [("unsupported", None)]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("sweep --dtype fp17", "fp17"),
        ("sweep --dtype fp64 --params fp32", "cast"),
        ("sweep --path torch.cpu.contigous", "did you mean torch.cpu.contiguous"),
        ("sweep --range huge", "huge"),
        ("sweep --layout nchwc", "nchwc"),
        ("sweep --preset slow", "slow"),
        ("sweep --threads 0", "threads"),
        ("sweep --timeout nan", "timeout"),
        ("sweep --shard 3/2", "3/2"),
        ("sweep --shard 1/2 --strict", "merge"),
        ("sweep --limit 4", "--strict"),
        ("sweep --strict --limit -1", "limit"),
        ("sweep --shape 4,x", "shape"),
        ("sweep --shape 99999,9999,999,999", "memory"),
        ("sweep --kernel nowhere.py:f", "nowhere.py"),
        ("sweep --kernel broken.py", "FILE.py:NAME"),
        ("sweep --jobs 1 --kernel broken.py:f", "ZeroDivisionError"),
        ("sweep --out broken.py/run", "broken.py/run"),
        ("sweep --out broken.py", "not a folder"),
        ("sweep --resume", "--out"),
        ("sweep --like nowhere", "nowhere"),
        ("sweep --no-such-flag", "--no-such-flag"),
        ("replay", "RUN and FINDING"),
        ("replay --case {} --path torch.cpu.contiguous", "recipe"),
        ('replay --case {"shape":[2,2],"eps":"1e-5"} --path torch.cpu.contiguous', "`$.eps`; write it like"),
        ('replay --case {"shape":[2,2],"scale":9999} --path torch.cpu.contiguous', "`$.scale`"),
        ('replay --case {"shape":[4611686018427387904,4]} --path torch.cpu.contiguous', "memory"),
        ("merge nowhere --out merged", "nowhere"),
        ("selftest --only nothing", "nothing"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(bnaudit_command, tmp_path, arguments, named):
    (tmp_path / "broken.py").write_text("1 / 0\n")
    done = bnaudit_command(*arguments.split())
    assert (done.status, done.out) == (2, "")
    assert named in done.err and len(done.err.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["broken.py"]


@pytest.mark.usefixtures("in_this_process")
def test_a_file_with_a_relative_import_is_told_its_name_as_a_module(bnaudit_command, tmp_path):
    (package := tmp_path / "acme_ops" / "norm").mkdir(parents=True)
    for file, text in {
        "../__init__.py": "",
        "__init__.py": "",
        "impl.py": "from torch.nn.functional import batch_norm",
        "bn.py": "from .impl import batch_norm",
    }.items():
        (package / file).write_text(text)
    refused = bnaudit_command("sweep", *SMALL, "--kernel", "acme_ops/norm/bn.py:batch_norm")
    assert (
        refused.status == 2 and f"as acme_ops.norm.bn:batch_norm, from the folder {tmp_path}\n" in refused.err
    )
    assert bnaudit_command("sweep", *SMALL, "--kernel", "acme_ops.norm.bn:batch_norm").status == 0


@pytest.mark.parametrize("name", [store.HEADER, store.REPORT])
def test_nothing_is_overwritten_in_silence(bnaudit_command, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert bnaudit_command("sweep", "--out", ".").status == 2
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.usefixtures("in_this_process")
def test_paths_says_what_runs_and_why_the_rest_does_not(bnaudit_command):
    paths = {path["name"]: path for path in bnaudit_command("paths", "--json").json["paths"]}
    assert paths["torch.cpu.contiguous"]["available"]
    assert {
        "cudnn.spatial",
        "cudnn.persistent",
        "cudnn.fused_add_relu",
        "triton.fused_add_relu",
    } <= paths.keys()
    assert all(path["available"] != bool(path["reason"]) for path in paths.values())


@pytest.mark.slow
def test_a_package_adds_a_path_through_its_entry_point(tmp_path):
    (tmp_path / "acme.py").write_text("from torch.nn.functional import batch_norm\n")
    (metadata := tmp_path / "acme-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[bnaudit.paths]\nacme.bn = acme:batch_norm\nacme.lost = gone:f\n"
    )
    command = [sys.executable, "-m", "bnaudit", "sweep", *SMALL, "--path", "acme.*", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    results = {result["path"]: result for result in json.loads(done.stdout)["results"]}
    assert results["acme.bn"]["cases"] > 0
    assert results["acme.lost"]["verdict"] == "unavailable" and "gone" in results["acme.lost"]["reason"]


def test_help_and_import_load_nothing_heavy():
    code = (
        "import sys, bnaudit, bnaudit.cli; bnaudit.cli.run(['--version']); "
        "bnaudit.cli.run(['sweep', '--help']); "
        "sys.exit(str({'torch', 'numpy', 'matplotlib', 'numba'} & set(sys.modules) or 'light'))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.strip() == "light"
    assert done.stdout.startswith(f"bnaudit {bnaudit.__version__}\n") and "--dtype" in done.stdout


@pytest.mark.slow
def test_a_reader_that_stops_early_does_not_fail_the_gate(tmp_path):
    with start("sweep", *SMALL, *kernels("algorithms", "two_pass"), "--strict", cwd=tmp_path) as command:
        command.stdout.close()
        assert "Traceback" not in command.stderr.read()
    assert command.returncode == 0


@pytest.mark.usefixtures("in_this_process")
def test_strict_asks_for_no_dtype_that_was_neither_named_nor_declared(bnaudit_command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent))
    options = (*kernels("partial", "only_fp16"), "--shape", "3,4,5", "--range", "narrow", "--strict")
    done = bnaudit_command("sweep", *options, "--jobs", "1", "--out", "run")
    assert done.status == 0 and "it does not take bf16" in done.out


HALVED = "import torch.nn.functional as F\ndef halved(*arguments): return F.batch_norm(*arguments) / 2"
TINY = *SMALL, "--range", "narrow", "--layout", "contiguous", "--json"


@pytest.mark.parametrize(("options", "status"), [((), 1), (("--exit-zero",), 0)])
@pytest.mark.usefixtures("in_this_process")
def test_a_failing_kernel_sets_the_exit_status(bnaudit_command, tmp_path, options, status):
    (tmp_path / "mine.py").write_text(HALVED)
    done = bnaudit_command("sweep", "--kernel", "mine.py:halved", *TINY, *options)
    assert (done.status, done.json["outcome"], done.json["results"][0]["outcome"]) == (status, "fail", "fail")
