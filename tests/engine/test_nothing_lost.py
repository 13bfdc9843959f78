"""However a sweep is interrupted or split, its grid comes out the same."""

import gzip
import re
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from gate.project import command_after
from support.commands import SMALL, grid_results, kernels, start, wait_until

import bnaudit
from bnaudit import cli, store
from bnaudit.conclusion.outcome import Outcome
from bnaudit.results.strictness import Strictness

KERNELS = *kernels("misbehaving", "waits_midway"), *kernels("algorithms", "one_pass")
SWEEP = "sweep", *SMALL, *KERNELS, "--exit-zero"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert cli.run([*SWEEP, "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """While this file is there the sweep waits midway, and writes its worker's pid in it."""
    (file := tmp_path / "hold").touch()
    monkeypatch.setenv("HOLD_FILE", str(file))
    return file


def assert_resumes(bnaudit_command, unbroken):
    partial = store.read_run("run")
    assert 0 < len(partial.measurements) < len(grid_results(unbroken))
    assert not bnaudit.load("run").summary()["complete"]
    assert Outcome(partial, Strictness(limit=1e300)).word == "inconclusive"
    assert bnaudit_command("sweep", "--resume", "--out", "run", "--dtype", "fp16", "--jobs", "1").status == 2
    assert bnaudit_command("sweep", "--resume", "--out", "run", "--jobs", "1").status == 1
    assert grid_results("run") == grid_results(unbroken)
    assert bnaudit.load("run").summary()["findings"] == bnaudit.load(unbroken).summary()["findings"]


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_resumes(bnaudit_command, unbroken, hold, sent):
    with start(
        *SWEEP, "--out", "run", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as command:
        wait_until(hold.read_text)
        second = bnaudit_command(*SWEEP, "--out", "run", "--overwrite")
        command.send_signal(sent)
        _, err = command.communicate()
    assert second.status == 2 and "another bnaudit" in second.err
    if sent == signal.SIGINT:
        assert command.returncode == 130 and "--resume" in err and "Traceback" not in err
    hold.unlink()
    assert_resumes(bnaudit_command, unbroken)


@pytest.mark.slow
def test_the_suggested_command_is_as_strict(bnaudit_command, hold):
    with start(
        *SWEEP[:-1],
        "--strict",
        "--out",
        "run",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        wait_until(hold.read_text)
        command.send_signal(signal.SIGINT)
        _, err = command.communicate()
    hold.unlink()
    done = bnaudit_command(*command_after("To finish: bnaudit ", err))
    assert done.status == 1 and re.search(r"FAIL +algorithms.py:one_pass", done.out)


@pytest.mark.slow
def test_a_sweep_that_ran_out_of_room_resumes(bnaudit_command, unbroken):
    room = len(gzip.decompress((unbroken / "measurements.jsonl.gz").read_bytes())) // 2
    with start(
        *SWEEP, "--out", "run", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    ) as command:
        _, err = command.communicate()
    assert command.returncode == 2 and "cannot write" in err
    assert_resumes(bnaudit_command, unbroken)


@pytest.mark.slow
def test_jobs_change_nothing(bnaudit_command, unbroken):
    assert bnaudit_command(*SWEEP, "--jobs", "2", "--out", "run").status == 0
    assert grid_results("run") == grid_results(unbroken)
    assert bnaudit.load("run").summary()["findings"] == bnaudit.load(unbroken).summary()["findings"]


@pytest.mark.slow
def test_shards_merge_into_the_whole(bnaudit_command, unbroken):
    for index in (1, 2):
        assert bnaudit_command(*SWEEP, "--shard", f"{index}/2", "--out", index).status == 0
    assert bnaudit_command(*SWEEP, "--shard", "2/2", "--seed", "1", "--out", "other").status == 0
    for given, named in (
        ([1], "2/2 is missing"),
        ([1, 1, 2], "more than once"),
        ([1, "other"], "seed"),
        ([1, unbroken], "not a shard"),
    ):
        refused = bnaudit_command("merge", *given, "--out", "whole")
        assert refused.status == 2 and named in refused.err
    merged = bnaudit_command("merge", 2, 1, "--out", "whole", "--json", "--strict")
    assert merged.status == 1 and merged.json["complete"]
    assert grid_results("whole") == grid_results(unbroken)
    assert merged.json["results"] == bnaudit.load(unbroken).summary()["results"]
    assert [finding["cause"] for finding in merged.json["findings"]] == ["one_pass_variance"]
    assert bnaudit_command("replay", "whole", "F1").status == 1


@contextmanager
def dask(*arguments):
    with subprocess.Popen(
        [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker(tmp_path, unbroken, hold):
    distributed = pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:
        stack.enter_context(dask("scheduler", "--port", port, "--dashboard-address", "127.0.0.1:0"))
        workers = [
            stack.enter_context(dask("worker", address, "--nthreads", "1", "--no-nanny")) for _ in range(2)
        ]
        with distributed.Client(address, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        command = stack.enter_context(start(*SWEEP, "--scheduler", address, "--out", tmp_path / "run"))
        busy = psutil.Process(int(wait_until(hold.read_text))).parent()
        assert busy.pid in [worker.pid for worker in workers]
        busy.kill()
        hold.unlink()
        _, err = command.communicate()
    assert command.returncode == 0, err
    assert grid_results(tmp_path / "run") == grid_results(unbroken)
