"""Telling of a kernel's first clear failure while its sweep goes on. The run's own diagnosis comes later."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from bnaudit.cases.recipe import COUNTED_RANGES
from bnaudit.conclusion.path_names import title_of
from bnaudit.diagnose.symptom import CLEAR, Symptom
from bnaudit.executor import Executor
from bnaudit.results import Measurement, RunData
from bnaudit.system.progress import Progress

_TRIES = 3  # failures of one kernel, whose cause is sought
_LARGEST = 1 << 16  # elements. On more, the experiments would hold the sweep up


class Preview:
    def __init__(self, executor: Executor, progress: Progress) -> None:
        self._executor, self._progress, self._seen = executor, progress, 0
        self._tries: Counter[str] = Counter()

    def look_at(self, run: RunData, measurements: Sequence[Measurement]) -> None:
        """`measurements` is a list that grows."""
        new = measurements[self._seen :] if self._progress.shows_early_findings else []
        self._seen += len(new)
        for m in (m for m in new if m.exceeds(CLEAR) and m.recipe.range in COUNTED_RANGES):
            path = run.path_info(m.path)
            if not path.is_kernel or path.signature_mismatch or self._tries[m.path] >= _TRIES:
                continue
            symptom = next(each for each in Symptom.all_in(m) if each.capped_ratio > CLEAR)
            is_cheap = m.recipe.elements <= _LARGEST and not m.fatal
            found = self._cause(run, symptom) if is_cheap else ""
            self._tries[m.path] += _TRIES if found or not is_cheap else 1
            if self._tries[m.path] >= _TRIES:
                what = f"{symptom.output} is off" if symptom.output else "A call fails"
                found = found or f"{what}, on {m.recipe.describe()}. The cause is not known yet."
                self._progress.say(f"Found so far in {title_of(run, m.path)}: {found}")

    @np.errstate(all="ignore")  # a faulty kernel's outputs may be anything
    def _cause(self, run: RunData, symptom: Symptom) -> str:
        from bnaudit.diagnose.defect import Defects
        from bnaudit.diagnose.lab import Lab
        from bnaudit.diagnose.nondeterminism import nondeterminism
        from bnaudit.diagnose.prove_cause import prove

        lab = Lab(self._executor, [run.path_info(symptom.measurement.path)], run.plan)
        if nondeterminism([lab], [symptom.measurement]):
            return ""
        proof = prove(lab, symptom, Defects()).proof
        return "" if proof.cause == "unknown" else f"{proof.title}. Fix: {proof.remedy}"
