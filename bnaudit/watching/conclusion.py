"""What a watch concludes, in the lines that the terminal and the page both show."""

from collections.abc import Iterable, Iterator

from bnaudit.cases.recipe import MODES
from bnaudit.conclusion.phrases import Line
from bnaudit.conclusion.screen import WIDTH, labelled, numbered_block, wrapped
from bnaudit.norms.ops import NORMS, subject_of
from bnaudit.norms.outputs import FULL_SIZE
from bnaudit.results.tally import grouped
from bnaudit.results.workloads import BROKEN_ABOVE
from bnaudit.watching.problems import Problem, harm, problems_of
from bnaudit.watching.records import WatchedLayer, WatchRecord
from bnaudit.wording import counted, duration, percentage, quoted_names, relative, times

WITHOUT_COMPILING = (
    "Calls under torch.compile cannot be seen. To judge them, run the script once without compiling:"
)
_IN_FULL, _SHOWN = 3, 3  # problems, and lines of any one list; the report has the rest
_NEAR_OVERFLOW = 8  # a headroom under this is worth a line


def eager_command(command: str) -> str:
    return f"TORCHDYNAMO_DISABLE=1 {command or 'python YOUR_SCRIPT.py'}"


def _by_reason(pairs: Iterable[tuple[str, str]]) -> list[str]:
    groups = grouped(pairs, lambda pair: pair[1])
    return [f"{quoted_names([name for name, _ in own])}: {reason}" for reason, own in groups.items()]


def lines_of(problem: Problem) -> list[Line]:
    explanation = problem.explanation
    lines = [
        Line("Layers", quoted_names(problem.layers, 5) if problem.layers[1:] else ""),
        Line("When", str(problem.onset or "")),
        Line("Seen", problem.evidence),
        Line("Cause", explanation.words),
    ]
    for place, fix in enumerate(explanation.fixes):
        lines += [
            Line("Or" if place else "Fix", fix.words),
            Line("", fix.code, True),
            Line("Tried", fix.tried),
        ]
    return [line for line in (*lines, Line("Hint", explanation.hint)) if line.text]


def heading(problem: Problem) -> str:
    return (
        problem.title
        if problem.kind in ("kernel", "slight")
        else problem.title[0].upper() + problem.title[1:]
    )


class Conclusion:
    def __init__(self, record: WatchRecord) -> None:
        self._record = record
        self.judged = sorted((layer for layer in record.layers if layer.calls), key=harm, reverse=True)
        self.problems = problems_of(record.layers, record.non_finite)
        harmful = (problem for problem in self.problems if problem.kind != "slight")
        self._by_fix = grouped(
            harmful, lambda each: next((fix.code for fix in each.explanation.fixes), "") or each
        )
        self.harmful = [first for first, *_ in self._by_fix.values()]
        self.slight = [problem for problem in self.problems if problem.kind == "slight"]
        self.doubts = list(self._doubts())
        self.outcome = (
            "fail" if self.problems else "inconclusive" if self.doubts or not self.judged else "pass"
        )

    def _doubts(self) -> Iterator[str]:
        """Why the run cannot pass, even if no fault was found."""
        record = self._record
        unseen = ((entry.name, entry.reason) for entry in record.unseen if entry.ran)
        yield from _by_reason(
            [*unseen, *((layer.name, doubt) for layer in record.layers for doubt in layer.doubts)]
        )
        yield from (
            f"bnaudit itself failed on some calls, and left them out: {each}" for each in record.troubles
        )
        if record.is_cut_off:
            how = (
                "is still going, or was killed"
                if record.ended == "running"
                else f"was ended by {record.ended}"
            )
            yield f"the run {how}, so this covers only its start, and no cause was looked for"

    @property
    def failures(self) -> tuple[str, ...]:
        nothing = [] if self.judged else [f"no {subject_of(self._record.ops)} call was judged"]
        return (*(f"{heading(each)}. {each.evidence}" for each in self.problems), *self.doubts, *nothing)

    def _slightly_off(self) -> str:
        names = [name for problem in self.slight for name in problem.layers]
        largest = max(layer.error or 0 for layer in self.judged if layer.name in names)
        return (
            f"{counted(len(names), 'layer')} {'have' if names[1:] else 'has'} small errors, "
            f"{percentage(largest)} at most, which are unlikely to harm the run"
        )

    @property
    def headline(self) -> str:
        """What follows the outcome."""
        subject = subject_of(self._record.ops)
        layers = counted(len(self.judged), f"{subject} layer")
        if self.harmful:
            others = f", and {counted(len(self.harmful) - 1, 'other problem')}" if self.harmful[1:] else ""
            return heading(self.harmful[0]) + others
        if self.slight:
            return (
                "Nothing harmful was found, but a pass needs every layer to be "
                f"accurate: {self._slightly_off()}"
            )
        if not self.judged:
            hint = "" if self.doubts or len(self._record.ops) == len(NORMS) else "; for other norms, use --op"
            return f"No {subject} call was judged, so this run shows nothing{hint}"
        if self.doubts:
            return f"No fault was found in {layers}, but not all that ran could be judged"
        return f"No NaN, inf or stalled statistic was seen, and {layers} proved accurate on each call judged"

    @property
    def shown(self) -> list[Problem]:
        """In full."""
        return self.harmful or self.slight[:1]

    def _remarks(self) -> Iterator[str]:
        """What a reader should know, though it is no fault."""
        record = self._record
        if record.skipped_steps and not record.non_finite:
            yield (
                f"Gradients overflowed in {counted(record.skipped_steps, 'step')} and never reached the "
                "weights, as when loss scaling skips a step."
            )
        for layer in (each for each in self.judged if each.grade == "accurate"):
            for name in [name for name in FULL_SIZE if (layer.errors.get(name) or 0) > BROKEN_ABOVE][:1]:
                yield (
                    f"{name} of {layer.name!r} is off by {relative(layer.errors[name])}, "
                    "through no fault of the "
                    f"kernel's: it underflows {layer.dtype}, or cancels."
                )
        nearest: WatchedLayer | None = min(self.judged, key=lambda layer: layer.headroom, default=None)
        if nearest and 1 < nearest.headroom < _NEAR_OVERFLOW and not record.non_finite:
            yield (
                f"{nearest.nearest_overflow} of {nearest.name!r} overflows if values grow "
                f"{times(nearest.headroom)}."
            )

    def notes(self, most: int | None = None) -> list[Line]:
        record, lines = self._record, list[Line]()
        if record.is_compiled and self.doubts:
            lines += [Line("Next", WITHOUT_COMPILING), Line("", eager_command(record.command), True)]
        for _, *others in self._by_fix.values():
            lines += (
                Line("Also", f"{heading(each)}. The same change removed that in a trial of its own.")
                for each in others
            )
        if self.harmful and self.slight:
            lines.append(Line("Minor", f"{self._slightly_off()}."))
        idle = _by_reason((entry.name, entry.reason) for entry in record.unseen if not entry.ran)
        gaps = _by_reason((layer.name, gap) for layer in record.layers for gap in layer.gaps)
        is_brief = most and self.problems  # what is only background would bury the problems
        every = {
            "Not judged": () if most and record.non_finite else self.doubts,
            "Note": [*self._remarks(), *(() if is_brief else gaps)],
            "Not seen": () if is_brief else idle,
        }
        for label, texts in every.items():
            lines += (Line(label, text) for text in texts[:most])
            lines += [Line(label, f"and {len(texts) - most:,} more")] if most and texts[most:] else []
        return lines

    @property
    def scope(self) -> str:
        record = self._record
        steps = [counted(count, f"{MODES[mode]} step") for mode, count in record.steps.items() if count]
        calls, seen = (
            sum(getattr(layer, name) for layer in record.layers) for name in ("calls", "calls_seen")
        )
        endings = {"finished": "", "running": " The run is still going."}
        ending = (
            "" if record.is_cut_off else endings.get(record.ended, f" The run ended with {record.ended}.")
        )
        judged = f"it judged {calls:,} of {counted(seen, 'call')} of {counted(len(record.layers), 'layer')}"
        counts = f"In {' and '.join(steps)} (forward passes, counted from 0), {judged}. " if steps else ""
        return (
            f"{counts}Judging took {duration(record.own_seconds)} of the run's "
            f"{duration(record.seconds)}.{ending}"
        )

    def screen(self, width: int = WIDTH) -> str:
        rank = "" if self._record.rank is None else f", rank {self._record.rank}"
        lines = wrapped(f"bnaudit watch{rank}: {self.headline}", width, f"{self.outcome.upper()}  ")
        for place, problem in enumerate(self.shown, 1):
            facts = lines_of(problem) if place <= _IN_FULL else []
            if self.shown[1:] or not self.harmful:
                lines += ["", *numbered_block(str(place), heading(problem), facts, width)]
            else:
                lines += labelled(facts, width, 2)
        return "\n".join([*lines, "", *labelled(self.notes(_SHOWN), width), *wrapped(self.scope, width)])
