"""A run's conclusion."""

from dataclasses import dataclass

from bnaudit.conclusion.comparison import PathComparison, compare_paths
from bnaudit.conclusion.defects import Defect, defects_of
from bnaudit.conclusion.gaps import Gap, gaps_of
from bnaudit.conclusion.outcome import Objection, Outcome
from bnaudit.conclusion.path_names import title_of
from bnaudit.conclusion.reproducibility import Reproducibility
from bnaudit.results import RunData
from bnaudit.results.strictness import Strictness
from bnaudit.results.tally import grouped


@dataclass(frozen=True)
class Conclusion:
    run: RunData
    outcome: str  # pass, fail or inconclusive
    is_survey: bool  # of built-in paths, of which nobody asked for a pass
    subjects: dict[str, dict[str, str]]  # the paths that the outcome is about, by title: each dtype's own
    cases: int  # of those paths
    failing: int
    objections: tuple[Objection, ...]
    defects: tuple[Defect, ...]  # of every path
    reproducibility: dict[str, Reproducibility]  # of the subjects
    gaps: tuple[Gap, ...]
    comparisons: tuple[PathComparison, ...]  # one for each dtype

    @classmethod
    def of(cls, run: RunData, strictness: Strictness | None = None) -> "Conclusion":
        """Held to `strictness`; or else to the run's own, or to the usual limit."""
        outcome = Outcome(run, strictness)
        defects = defects_of(run, outcome)
        subjects, reproducibility = {}, {}
        for path, results in grouped(
            (r for r in run.results if r.path in outcome.paths), lambda r: r.path
        ).items():
            tried = grouped((r for r in results if run.by_target[r.target]), lambda r: r.dtype)
            if tried or run.path_info(path).is_kernel:
                subjects[title_of(run, path)] = {dtype: outcome.of(*own) for dtype, own in tried.items()}
                own = [m for result in results for m in run.counted(result.target)]
                reproducibility[title_of(run, path)] = Reproducibility.of(own)
        return cls(
            run,
            outcome.word,
            is_survey=not (run.has_kernel or strictness or run.strictness),
            subjects=subjects,
            cases=len(outcome.judged),
            failing=len(outcome.rejected),
            objections=tuple(outcome.objections),
            defects=defects,
            reproducibility=reproducibility,
            gaps=gaps_of(run, outcome.paths),
            comparisons=compare_paths(run),
        )

    @property
    def counted_defects(self) -> list[Defect]:
        """Those that the outcome rests on."""
        return [defect for defect in self.defects if defect.counts]
