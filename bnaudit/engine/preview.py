"""Naming a kernel's first defect while its sweep goes on. The run's own diagnosis comes later."""

from collections.abc import Sequence

import numpy as np

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.diagnose.symptom import CLEAR, Symptom
from bnaudit.executor import Executor
from bnaudit.results import Measurement, PathInfo, RunData
from bnaudit.system.progress import Progress

_TRIES = 3  # for each kernel


class Preview:
    def __init__(self, executor: Executor, run: RunData, progress: Progress) -> None:
        self._executor, self._run, self._progress, self._seen = executor, run, progress, 0
        kernels = (p for p in run.paths if p.is_kernel and not p.signature_mismatch and progress.is_shown)
        self._tries_left = {path.name: _TRIES for path in kernels}

    def look_at(self, measurements: Sequence[Measurement]) -> None:
        """`measurements` is a list that grows."""
        new = measurements[self._seen :]
        self._seen += len(new)
        for m in new:
            is_clear = m.exceeds(CLEAR) and not m.fatal and m.recipe.range in COUNTED_RANGES
            if is_clear and self._tries_left.get(m.path):
                self._tries_left[m.path] -= 1
                if found := self._cause(self._run.path_info(m.path), m):
                    self._tries_left[m.path] = 0
                    self._progress.say(found)

    @np.errstate(all="ignore")  # a faulty kernel's outputs may be anything
    def _cause(self, path: PathInfo, failure: Measurement) -> str:
        from bnaudit.conclusion.path_names import title_of
        from bnaudit.diagnose.defect import Defects
        from bnaudit.diagnose.lab import Lab
        from bnaudit.diagnose.nondeterminism import nondeterminism
        from bnaudit.diagnose.prove_cause import prove

        lab = Lab(self._executor, [path], self._run.plan)
        if nondeterminism([lab], [failure]):
            return ""
        symptom = next(each for each in Symptom.all_in(failure) if each.capped_ratio > CLEAR)
        proof = prove(lab, symptom, Defects()).proof
        if proof.cause == "unknown":
            return ""
        return f"Found so far in {title_of(self._run, path.name)}: {proof.title}. {proof.remedy}"
