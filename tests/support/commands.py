import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from bnaudit import store

HERE = Path(__file__).parent
SMALL = ("--dtype", "fp32", "--preset", "quick", "--shape", "3,4,5,7", "--jobs", "1")


def kernels(module, *names):
    return [part for name in names for part in ("--kernel", f"{HERE / module}.py:{name}")]


def start(*arguments, **options):
    command = [sys.executable, "-m", "bnaudit", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return answer


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def grid_results(folder):
    return sorted(json.dumps(m.to_json()) for m in store.read_run(folder).measurements if m.stage == "grid")
