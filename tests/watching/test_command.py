"""`bnaudit watch SCRIPT`, each time in a process of its own, which it takes over as `python` would."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parents[1]
TRAINING = "from watching.runs import *\ntrain(network(), 3)\n"
FAULTY = "from watching.runs import *\ntrain(network(lambda n: ByHand(n, lambda y: 1.02 * y)), 1)\n"
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]),
    "GLOO_SOCKET_IFNAME": "lo",
}
WATCH = ("-m", "bnaudit", "watch", "--out", "seen")


@pytest.fixture
def python(tmp_path):
    def run(script, *arguments):
        (tmp_path / "train.py").write_text(script)
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=300,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # pytest may run under nohup
        )

    return run


def summary_in(folder):
    return json.loads((folder / "watch.json").read_text())


TO_THE_LAST = """
import atexit, os, signal, sys, threading, time
assert "numpy" not in sys.modules
os.chdir("..")
from watching.runs import *

class Net(nn.Sequential):
    pass

def later():
    threading.main_thread().join()
    train(model, 2)

def last():
    train(model, 1)
    torch.save(model, os.path.join(os.path.dirname(file), "last.pt"))
    with open(file + ".facts", "w") as facts:
        print(__name__, file, names, sys.argv, sys.path[0], signal.getsignal(signal.SIGTERM), file=facts)

file, names = __file__, sorted(name for name in globals() if name.startswith("__"))
model = Net(*network())
threading.Thread(target=later).start()
atexit.register(last)
print("hello")
raise KeyError("<b>")
"""


def test_a_script_runs_as_under_python_to_its_last_thread_and_exit_handler(python, tmp_path):
    def left():
        return (tmp_path / "last.pt").read_bytes(), (tmp_path / "train.py.facts").read_text()

    plain, unwatched = python(TO_THE_LAST, "train.py", "--out", "-h"), left()
    done = python(TO_THE_LAST, *WATCH, "--json", "train.py", "--out", "-h")
    assert left() == unwatched and done.returncode == plain.returncode == 1
    assert plain.stderr in done.stderr
    summary = json.loads(done.stdout)
    assert summary == summary_in(tmp_path / "seen")
    assert (summary["ended"], summary["steps"]["train"], summary["troubles"]) == ("KeyError: '<b>'", 3, [])
    assert "&#39;<b>" not in (tmp_path / "seen" / "index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "status", "ended"),
    [
        (TRAINING, ["--strict"], 0, "finished"),
        (TRAINING + "raise SystemExit(7)", [], 7, "SystemExit: 7"),
        (TRAINING + "raise KeyboardInterrupt", [], 130, "KeyboardInterrupt"),
        (FAULTY, [], 0, "finished"),
        (FAULTY, ["--strict"], 1, "finished"),
        ("import torch\ntorch.nn.BatchNorm1d(3)", [], 3, "finished"),
        ("print('no torch')", [], 3, "finished"),
    ],
)
def test_it_ends_with_the_scripts_status_or_else_its_own(script, flags, status, ended, python, tmp_path):
    assert python(script, *WATCH, *flags, "-m", "train").returncode == status
    assert summary_in(tmp_path / "seen")["ended"] == ended and (tmp_path / "seen" / "index.html").exists()


@pytest.mark.parametrize(
    ("ending", "status", "ended"),
    [
        ("_exit(0)", 1, "finished"),
        pytest.param("kill(getpid(), 9)", -signal.SIGKILL, "running", marks=pytest.mark.slow),
        pytest.param("kill(getpid(), 1)", -signal.SIGHUP, "SIGHUP", marks=pytest.mark.slow),
        pytest.param("kill(getpid(), 15)", -signal.SIGTERM, "SIGTERM", marks=pytest.mark.slow),
    ],
)
def test_whatever_ends_it_what_was_seen_is_kept_and_no_pass_is_left(ending, status, ended, python, tmp_path):
    (tmp_path / "seen").mkdir()
    (tmp_path / "seen" / "watch.json").write_bytes(Path(__file__).with_name("watch_v1.json").read_bytes())
    script = f"from os import _exit, getpid, kill\n{FAULTY}{ending}\ntrain(network(), 10**6)"
    assert python(script, *WATCH, "--strict", "--overwrite", "train.py").returncode == status
    summary = summary_in(tmp_path / "seen")
    assert (summary["ended"], summary["passed"], summary["layers"][0]["grade"]) == (ended, False, "degraded")


@pytest.mark.slow
def test_a_script_that_becomes_another_program_leaves_what_was_seen_and_no_pass(python, tmp_path):
    python(f"import os\n{TRAINING}os.execvp('true', ['true'])", *WATCH, "train.py")
    summary = summary_in(tmp_path / "seen")
    assert summary["layers"] and not summary["passed"]


def test_an_earlier_pass_is_gone_before_the_script_starts(python, tmp_path):
    for folder in (tmp_path / "seen", tmp_path / "seen" / "rank-1"):
        folder.mkdir()
        (folder / "watch.json").write_bytes(Path(__file__).with_name("watch_v1.json").read_bytes())
    python("import os\nos.kill(os.getpid(), 9)", *WATCH, "--overwrite", "train.py")
    assert not list((tmp_path / "seen").rglob("watch.json"))


@pytest.mark.slow
def test_a_compiled_script_is_given_a_command_that_judges_it(python, tmp_path):
    script = "from watching.runs import *\ntrain(torch.compile(network(), backend='aot_eager'), 2)"
    done = python(script, *WATCH, "--overwrite", "train.py")
    command = next(line for line in done.stderr.splitlines() if "TORCHDYNAMO" in line)
    assert done.returncode == 3 and not summary_in(tmp_path / "seen")["passed"]
    command = command.replace("bnaudit", f"{sys.executable} -m bnaudit", 1)
    subprocess.run(command, shell=True, cwd=tmp_path, env=ENVIRONMENT, check=True)
    assert summary_in(tmp_path / "seen")["passed"]


@pytest.mark.slow
def test_a_reference_may_be_in_the_script_itself_and_a_missing_one_is_refused_at_once(python):
    script = (
        "from watching.runs import *\n"
        "def right(layer, x):\n    return ByHand.forward(layer, x).sin()\n"
        "class Odd(ByHand):\n    def forward(self, x):\n        return super().forward(x).sin()\n"
        "train(network(Odd), 2)\nprint('ran')"
    )
    done = python(script, *WATCH, "--strict", "--reference", "Odd=train.py:right", "train.py")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    done = python(script, *WATCH, "--overwrite", "--reference", "Odd=absent.py:right", "train.py")
    assert (done.returncode, done.stdout) == (2, "") and "no such file" in done.stderr


def test_python_itself_is_no_script(bnaudit_command):
    assert "without python" in bnaudit_command("watch", "python", "train.py").err


SHARDED = """
import sys
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

if "deferred" in sys.argv:
    from bnaudit.watching import non_finite
    non_finite.is_read_at_once = lambda tensor: False
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2)))
for part in (*model, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.half))
optimiser, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 2.0**19)
for step in range(12):
    if step == 11:
        model[0][1].weight.data.fill_(6e4)
    optimiser.zero_grad()
    scaler.scale(model(torch.randn(4, 8)).float().square().mean() * 10).backward()
    scaler.step(optimiser)
    scaler.update()
torch.save([each.to_local().detach() for each in model.parameters()], "weights.pt")
"""


@pytest.mark.slow
def test_a_sharded_model_that_overflows_trains_to_the_same_bits_on_either_route(python, tmp_path):
    assert python(SHARDED, "train.py").returncode == 0
    unwatched, events = torch.load(tmp_path / "weights.pt"), []
    for route in ("at once", "deferred"):
        done = python(SHARDED, *WATCH, "--overwrite", "--op", "layer_norm", "train.py", route)
        assert done.returncode == 0 and all(map(torch.equal, torch.load(tmp_path / "weights.pt"), unwatched))
        summary = summary_in(tmp_path / "seen")
        assert summary["troubles"] == [] and summary["skipped_steps"] > 0
        events.append((summary["non_finite"], summary["skipped_steps"], summary["failures"]))
    assert events[0] == events[1] and events[0][0][0]["step"] == 11


COLLECTIVE = """
import torch
from watching.test_decisions import GatedNorm, gated

def formula(layer, x, gate):
    if layer.is_shared:
        torch.distributed.all_reduce(total)
        total.add_(1)
    return gated(layer, x, gate)

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
total, model = torch.zeros(1), torch.nn.ModuleList(GatedNorm(formula) for _ in range(2))
for layer, is_shared in zip(model, (True, False)):
    layer.is_shared = is_shared
    layer(torch.randn(4, 32), torch.randn(4, 32)).sum().backward()
print(total.item())
"""


@pytest.mark.slow
def test_a_copy_of_a_layer_never_joins_a_collective(python, tmp_path):
    assert python(COLLECTIVE, *WATCH, "train.py").stdout == "1.0\n"
    summary = summary_in(tmp_path / "seen")
    assert [layer["calls"] for layer in summary["layers"]] == [0, 1] and summary["outcome"] == "inconclusive"


@pytest.mark.slow
def test_each_rank_writes_its_own(tmp_path):
    (tmp_path / "train.py").write_text(
        "from watching.runs import *\n"
        "torch.distributed.init_process_group('gloo', f'file://{__import__(\"os\").getcwd()}/group', "
        "rank=(rank := int(__import__('os').environ['RANK'])), world_size=2)\n"
        "train(nn.parallel.DistributedDataParallel(network()), 5, before=lambda step, x: x + 50 * rank)\n"
        "torch.distributed.destroy_process_group()"
    )
    command, shared = [sys.executable, *WATCH, "train.py"], ENVIRONMENT | {"WORLD_SIZE": "2"}
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=shared | {"RANK": str(rank)}) for rank in range(2)]
    assert [process.wait() for process in ranks] == [0, 0]
    first, second = (summary_in(tmp_path / "seen" / f"rank-{rank}") for rank in range(2))
    assert (first["rank"], second["rank"], first["layers"][0]["name"]) == (0, 1, "bn0")
    assert first["layers"][0]["offset"] < 5 < second["layers"][0]["offset"]
    assert second["layers"][0]["drift"]["shift"] < 1e-3  # though rank 0's statistics are copied over its own
