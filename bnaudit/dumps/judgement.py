"""What `bnaudit.check` returns, and its screen."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from bnaudit.conclusion.defects import Defect, Failure
from bnaudit.conclusion.phrases import Line
from bnaudit.conclusion.screen import WIDTH, defect_lines, labelled, wrapped
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import OUTPUTS, RUNNING_STATISTICS
from bnaudit.results import OutputError
from bnaudit.results.coverage import Coverage
from bnaudit.results.strictness import SOUND_BY_RATIO, Strictness
from bnaudit.wording import abridged_list, joined, number, relative

_KEYS_SHOWN = 12


@dataclass(frozen=True)
class Judgement:
    """What `bnaudit.check` found. It is true if the check passed, so `assert bnaudit.check(...)` works.

    verdict: sound, lossy or wrong, at the standard limit of 32; or inconclusive, and `reason` says why.
    worst_ratio: None where no element was finite.
    passed: whether every output is free of faults and within the caller's own `limit` and `max_ulp`.
    outputs: each output's ratio, verdict, worst element and plain error figures.
    hints: settings under which a failing output would be sound.
    coverage: what was judged, and what a whole batch norm has besides.
    """

    verdict: str
    worst_ratio: float | None
    passed: bool
    limit: float | None
    outputs: dict[str, OutputError] = field(repr=False)
    call: dict[str, Any] = field(repr=False)  # the call as it was understood
    hints: tuple[str, ...] = ()
    ignored: tuple[str, ...] = field(default=(), repr=False)  # keys and files that played no part
    coverage: Coverage = field(default_factory=Coverage, repr=False)
    max_ulp: float | None = None
    reason: str = ""
    pattern: str = ""  # which elements of the first failing output are off, and how

    @property
    def outcome(self) -> str:
        return "pass" if self.passed else "inconclusive" if self.reason else "fail"

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        outputs = {name: error.fields() for name, error in self.outputs.items()}
        return asdict(self) | {
            "outcome": self.outcome,
            "outputs": outputs,
            "coverage": self.coverage.to_json(),
        }

    def _describe_call(self) -> str:
        call, op = self.call, OPS[self.call["op"]]
        words = [
            op.title,
            f"{call['dtype']} x of shape {call['shape']}",
            *([f"channel axis {call['channel_axis']}"] if op.has_channels else []),
            *([f"{call['groups']} groups"] if call["groups"] else []),
            *(["training" if call["training"] else "eval"] if op.has_running else []),
            f"eps {call['eps']:g}",
            *([f"momentum {call['momentum']:g}"] if self.outputs.keys() & RUNNING_STATISTICS else []),
            *(["ReLU"] if call["relu"] else []),
        ]
        return ", ".join(words)

    def _describe_outputs(self) -> Iterator[Line]:
        for name, error in self.outputs.items():
            figures = f", with a relative error of {relative(error.relative)} (ratio {number(error.ratio)})"
            figures += f", up to {number(error.max_ulp)} ULPs" if self.max_ulp is not None else ""
            yield Line(name, error.verdict + (figures if error.has_finite else ""))

    def _defects(self, strictness: Strictness) -> list[Defect]:
        """One call cannot prove a cause, so this is at most one, which starts in the first output to fail."""
        failing = {name: error for name, error in self.outputs.items() if strictness.rejects(error)}
        names = sorted(failing, key=lambda name: OUTPUTS[name].step)
        if not (first := next((name for name in names if failing[name].exceeds()), None)):
            return []
        how = "wrong" if failing[first].fault else "off by more than rounding can explain"
        defect = Defect(
            title=f"{joined(names)} {'are' if names[1:] else 'is'} {how}",
            example=Failure.of(first, failing[first]),
            pattern=self.pattern,
            nan_in=next((name for name in names if failing[name].non_finite), ""),
            largest=max(
                ((error.share, name) for name, error in failing.items() if error.share), default=None
            ),
            fix=""
            if self.hints
            else "Sweep the kernel to find the cause, with `bnaudit sweep` or `bnaudit export`.",
        )
        return [defect]

    def _notes(self, strictness: Strictness) -> Iterator[Line]:
        if self.reason:
            yield Line(
                "Why", f"This call cannot show whether the kernel is right: {self.reason}. Check another."
            )
        elif not strictness.has_usual_limit:
            is_by_ulps = self.limit is None and self.verdict == "sound" and not self.passed
            said = (
                f"It {'passes' if self.passed else 'fails'} at your limit of {strictness.describe_limits()}"
            )
            yield Line("Limit", f"{said}{f', though it is {SOUND_BY_RATIO}' if is_by_ulps else ''}.")
        yield from (Line("Hint", f"{hint}.") for hint in self.hints)
        if gaps := (*self.coverage.gaps, *self.coverage.narrowed):
            yield Line("Not tested", "; ".join(gaps))
        if renamed := [f"{name} = {key}" for name, key in self.call["keys"].items() if key != name]:
            yield Line("Read as", ", ".join(renamed))
        if self.ignored:
            yield Line("Ignored", abridged_list(self.ignored, _KEYS_SHOWN))

    def screen(self, width: int = WIDTH) -> str:
        strictness = Strictness(limit=self.limit, max_ulp=self.max_ulp)
        lines = wrapped(self._describe_call(), width, f"{self.outcome.upper()}  ")
        lines += labelled(list(self._describe_outputs()), width, 2)
        lines += defect_lines(self._defects(strictness), width=width)
        return "\n".join([*lines, "", *labelled(list(self._notes(strictness)), width)]).rstrip()

    def __str__(self) -> str:
        return self.screen()
