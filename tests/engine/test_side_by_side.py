"""Measuring goes on beside the diagnosis, and changes nothing by that."""

import threading
from contextlib import closing

import pytest
from support.commands import SMALL, kernels

import bnaudit
from bnaudit.engine.backlog import Backlog
from bnaudit.engine.jobs import grid_job, in_batches
from bnaudit.engine.request import SweepRequest
from bnaudit.engine.sweeping import sweep
from bnaudit.inputs.grid import grid
from bnaudit.results import PathInfo, Plan
from bnaudit.selftest.catalogue import SOUND
from bnaudit.system.progress import progress_bar


def test_with_one_slot_nothing_runs_until_it_is_asked_for():
    done, backlog = [], Backlog(1)
    backlog.add(lambda n=n: done.append(n) for n in range(5))
    assert done == []
    assert len(list(backlog.finish(3))) == 3
    assert (done, len(backlog)) == ([0, 1, 2], 2)


def test_the_caller_takes_over_what_has_not_started():
    started, may_end, threads = threading.Event(), threading.Event(), []

    def slow():
        started.set()
        assert may_end.wait(60)

    with closing(Backlog(2)) as backlog:
        backlog.add([slow, lambda: threads.append(threading.current_thread()), may_end.set])
        assert started.wait(60)
        assert len(list(backlog.finish(3))) == 3
    assert threads == [threading.current_thread()]


def test_an_error_in_the_background_reaches_the_caller():
    failed = threading.Event()
    with closing(Backlog(2)) as backlog:
        backlog.add([lambda: 1 / 0, failed.set])
        assert failed.wait(60)
        with pytest.raises(ZeroDivisionError):
            list(backlog.finish(2))


def test_batches_hold_each_call_once_and_as_it_was_to_be_made():
    def calls(jobs):
        return sorted((repr(call), job.series, job.twice) for job in jobs for call in job.calls)

    plan = Plan(("fp32",), preset="quick")
    jobs = [job for point in grid(plan) if (job := grid_job(point, [PathInfo("mine")], plan)).calls]
    batches = in_batches(jobs)
    assert calls(batches) == calls(jobs)
    assert len(batches) < len(jobs) / 4 and batches[0].series == "narrow"


@pytest.mark.parametrize(("name", "lines"), [("one_pass", 1), ("two_pass", 0)])
def test_a_kernels_first_defect_is_named_before_the_verdict(bnaudit_command, name, lines):
    done = bnaudit_command("sweep", *SMALL, *kernels("algorithms", name), "--out", "run")
    early = [line for line in done.err.splitlines() if line.startswith("Found so far")]
    assert len(early) == lines
    assert all(bnaudit.load("run").root_causes[0].title in line for line in early)


def test_a_failure_is_told_early_even_where_its_cause_is_not_known(capsys):
    def kernel(x, *arguments):
        return SOUND["two_pass"](x, *arguments).tanh()

    request = SweepRequest(
        kernel=kernel, dtype="fp32", preset="quick", shape=(3, 4, 5, 7), layout="contiguous"
    )
    with progress_bar() as progress:
        sweep(request, progress, in_workers=False)
    (line,) = capsys.readouterr().err.splitlines()
    assert "y is off, on fp32 x of shape (3, 4, 5, 7)" in line and line.endswith("not known yet.")


@pytest.mark.slow
def test_one_worker_and_three_give_the_same_run():
    one, three = (
        bnaudit.sweep(path="torch.cpu.c*", dtype="fp16", preset="quick", jobs=jobs) for jobs in (1, 3)
    )
    assert {"grid", "search", "timing"} <= {m.stage for m in one.measurements} and one.root_causes[2:]
    assert sorted(map(repr, one.measurements)) == sorted(map(repr, three.measurements))
    assert (one.root_causes, one.findings) == (three.root_causes, three.findings)
