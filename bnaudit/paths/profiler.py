"""Which kernels ran on the GPU, by PyTorch's profiler.

It loses the first kernels of a session, and more of them as the process ages
(https://github.com/pytorch/pytorch/issues/192021). So sessions are rationed, and markers show what was lost.
"""

import os
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache

from bnaudit.paths.cuda_device import is_device_fault
from bnaudit.wording import one_line

BUDGET_VARIABLE = "BNAUDIT_PROFILER_SESSIONS"
BUDGET = 512  # sessions in a process: every workload layer in one dtype needs about 270
_SMALL_CASES_SHARE = 4  # they get one session in so many, which leaves the rest to the workloads
# Seconds. The profiler drops a kernel that the GPU's clock puts outside the span that the host's gives.
_MARGIN = 0.001
MARKER = "spin_kernel"  # what torch.cuda._sleep launches
_MOST_FAILURES = 4  # in a row. Each doubles the markers, and so the time to parse them
_EXTRA_MARKERS, _MOST_MARKERS = 16, 2048

Launch = Callable[[], object]
Names = tuple[str, ...]


class NoProfileError(Exception):
    """The message says why there are no names."""


class Profiler:
    def __init__(self) -> None:
        self.sessions = self._for_small_cases = self._failed_in_a_row = 0
        self._markers = _EXTRA_MARKERS
        self._seen: dict[Hashable, list[Names]] = {}

    def kernels(self, choice: Hashable, launches: Sequence[Launch], *, is_workload: bool) -> list[Names]:
        """The whole names of each launch's kernels. `choice` holds all that those can depend on."""
        if choice not in self._seen:
            budget = _budget()
            is_spent = not is_workload and self._for_small_cases * _SMALL_CASES_SHARE >= budget
            if is_spent or self.sessions >= budget:
                state = "has used its sessions" if budget else "is off"
                raise NoProfileError(f"the profiler {state} ({BUDGET_VARIABLE})")
            if self._failed_in_a_row >= _MOST_FAILURES:
                raise NoProfileError("the profiler has failed again and again")
            self._for_small_cases += not is_workload
            self._failed_in_a_row += 1
            self._seen[choice] = self.profile(launches)
            self._failed_in_a_row = 0
        return self._seen[choice]

    def profile(self, launches: Sequence[Launch]) -> list[Names]:
        """One session, with a marker on each side of each launch. If one of those is lost, it has a gap."""
        self.sessions += 1
        between: list[list[str]] = [[]]
        try:
            recorded = _recorded(launches, self._markers)
        except RuntimeError as error:  # as when another profiler holds the GPU
            if is_device_fault(error):
                raise
            raise NoProfileError(f"the profiler failed with {one_line(error)}") from error
        for name in recorded:
            if MARKER in name:
                between.append([])
            else:
                between[-1].append(name)
        lost = self._markers + len(launches) - (len(between) - 1)
        self._markers = min(2 * lost + _EXTRA_MARKERS, _MOST_MARKERS)
        groups = between[-len(launches) - 1 : -1]
        # Every launch runs some kernel, so an empty group means that a later marker was lost.
        if len(between) < len(launches) + 2 or between[-1] or not all(groups):
            raise NoProfileError("the profiler lost some of its records")
        return [tuple(dict.fromkeys(group)) for group in groups]


@cache
def this_process() -> Profiler:
    return Profiler()


def why_bad_budget() -> str | None:
    text = os.environ.get(BUDGET_VARIABLE, "").strip()
    if text and not text.isdecimal():
        return f"{BUDGET_VARIABLE} must be a whole number, or 0 to turn the profiler off, not {text!r}"
    return None


def _budget() -> int:
    return int(os.environ.get(BUDGET_VARIABLE, "").strip() or BUDGET)


def _recorded(launches: Sequence[Launch], markers: int) -> list[str]:
    import torch

    torch.cuda.synchronize()
    # torch.profiler wraps this one, and takes seconds to import Inductor first.
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True) as profiler:
        time.sleep(_MARGIN)
        for _ in range(markers):
            torch.cuda._sleep(1)
        for launch in launches:
            launch()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
        time.sleep(_MARGIN)
    return [
        event.name
        for event in sorted(profiler.function_events, key=lambda event: event.time_range.start)
        if event.device_type.name == "CUDA"
        and not (event.is_user_annotation or event.name.startswith(("Memcpy", "Memset")))
    ]


def short_names(names: Iterable[str]) -> Names:
    """C++ kernel names without their namespaces, template arguments and parameters."""
    plain = (name.replace("(anonymous namespace)::", "").split("<")[0].split("(")[0] for name in names)
    return tuple(dict.fromkeys(name.rpartition("::")[2].rpartition(" ")[2] for name in plain))
