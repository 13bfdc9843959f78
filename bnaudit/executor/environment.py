"""What a measurement was made on."""

import hashlib
import json
import platform
from functools import cache
from pathlib import Path

from bnaudit.results.plan import Environment
from bnaudit.system.machine import usable_cores
from bnaudit.system.version import __version__


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


@cache
def this_machine() -> Environment:
    import numpy
    import torch

    return {
        "cpu": _processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": str(usable_cores()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "bnaudit": __version__,
    }


def environment_key(environment: Environment) -> str:
    return hashlib.sha256(json.dumps(environment, sort_keys=True).encode()).hexdigest()[:8]
