"""`bnaudit watch SCRIPT`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]
TRAINING = "from model.watching.runs import *\ntrain(network(), 3)\n"
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}


def summary_in(folder):
    assert (folder / "index.html").exists()
    return json.loads((folder / "watch.json").read_text())


@pytest.mark.parametrize(
    ("ending", "status", "ended"),
    [
        ("", 0, "finished"),
        ("raise SystemExit(7)", 7, "SystemExit: 7"),
        ("raise KeyError('<b>')", 1, "KeyError: '<b>'"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_it_ends_as_the_script_does_and_writes_all_the_same(ending, status, ended, tmp_path, bnaudit_command):
    arguments = (
        "import os, sys\nassert (__name__, sys.argv[1:]) == ('__main__', ['--out', '-h'])\nos.chdir('..')\n"
    )
    (tmp_path / "train.py").write_text(f"{arguments}print('hello')\n{TRAINING}{ending}")
    done = bnaudit_command("watch", "--json", "--out", "seen", "train.py", "--out", "-h")
    assert (done.status, done.json["ended"]) == (status, ended) and "runpy" not in done.err
    assert summary_in(tmp_path / "seen") == done.json
    assert [layer["name"] for layer in done.json["layers"]] == ["bn0", "bn1"]
    assert "&#39;<b>" not in (tmp_path / "seen" / "index.html").read_text()


def test_a_run_that_shows_nothing_or_a_fault_does_not_pass(tmp_path, bnaudit_command):
    (tmp_path / "idle.py").write_text("import torch\ntorch.nn.BatchNorm1d(3)")
    done = bnaudit_command("watch", "idle.py")
    assert done.status == 3 and "shows nothing" in done.err and "TorchScript" in done.err
    (tmp_path / "bad.py").write_text(
        "from model.watching.runs import *\nByHand(2)(torch.randn(4, 2, 3, 3) + 99)"
    )
    assert [bnaudit_command("watch", *flags, "bad.py").status for flags in ((), ["--strict"])] == [0, 1]
    assert "without python" in bnaudit_command("watch", "python", "bad.py").err


@pytest.mark.slow
def test_the_script_imports_torch_itself_and_a_termination_is_written(tmp_path):
    start = "import os, sys\nassert 'numpy' not in sys.modules\nos.environ['OMP_NUM_THREADS'] = '1'\n"
    end = "assert torch.get_num_threads() == 1\nos.kill(os.getpid(), 15)\ntrain(network(), 10**6)"
    (tmp_path / "train.py").write_text(start + TRAINING + end)
    command = [sys.executable, "-m", "bnaudit", "watch", "--out", "seen", "-m", "train"]
    assert subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT).returncode == -signal.SIGTERM
    assert summary_in(tmp_path / "seen")["ended"] == "SIGTERM"


@pytest.mark.slow
def test_each_rank_writes_its_own(tmp_path):
    (tmp_path / "train.py").write_text(
        "from model.watching.runs import *\n"
        "torch.distributed.init_process_group('gloo', f'file://{__import__(\"os\").getcwd()}/group', "
        "rank=(rank := int(__import__('os').environ['RANK'])), world_size=2)\n"
        "train(nn.parallel.DistributedDataParallel(network()), 5, before=lambda step, x: x + 50 * rank)\n"
        "torch.distributed.destroy_process_group()"
    )
    command = [sys.executable, "-m", "bnaudit", "watch", "--out", "seen", "train.py"]
    shared = ENVIRONMENT | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=shared | {"RANK": str(rank)}) for rank in range(2)]
    assert [process.wait() for process in ranks] == [0, 0]
    first, second = (summary_in(tmp_path / "seen" / f"rank-{rank}") for rank in range(2))
    assert (first["rank"], second["rank"], first["layers"][0]["name"]) == (0, 1, "bn0")
    assert first["layers"][0]["offset"] < 5 < second["layers"][0]["offset"]
    assert second["layers"][0]["drift"]["shift"] < 1e-3  # though rank 0's statistics are copied over its own
