"""Comparisons as lines for a terminal."""

from collections import Counter
from collections.abc import Sequence

from bnaudit.conclusion.phrases import Line, heading
from bnaudit.conclusion.screen import defect_lines, labelled
from bnaudit.gate.compare.comparison import KERNEL_FILE, PATH, Comparison
from bnaudit.results.regression import BETTER, NOT_COMPARABLE, WORSE, Change
from bnaudit.wording import printable

_SHOWN_IN_FULL = 2  # cases, where no cause was found


def movement(change: Change) -> str:
    return f"{change.output or 'the call'}: {change.old} -> {change.new}"


def what_changed(comparison: Comparison) -> str:
    """In sentences; empty if nothing is known to have."""
    changed, sentences = dict(comparison.environment), []
    if PATH in changed:
        sentences.append("The kernel {} was replaced by {}.".format(*changed.pop(PATH)))
    if changed.pop(KERNEL_FILE, None) and not sentences:
        sentences.append("The kernel's file was edited.")
    if changed:
        pairs = "; ".join(f"{key} {old} -> {new}" for key, (old, new) in changed.items())
        sentences.append(f"The environment changed: {pairs}.")
    return " ".join(sentences)


def headline(comparison: Comparison) -> str:
    return printable(f"{comparison.title}: {comparison.tally}")


def next_steps(comparison: Comparison) -> list[Line]:
    """What to do about a gate that has failed."""
    worse, lines = comparison.cases(WORSE), []
    if worse and comparison.rerun:
        fixes = (
            "Make the fix above" if any(each.is_yours for each in comparison.defects) else "Undo the change"
        )
        lines.append(Line("Next", f"{fixes}, and run: {comparison.rerun}", is_code=True))
    elif worse and not comparison.defects and comparison.selector:
        lines.append(Line("Next", f"For the cause, run: bnaudit sweep {comparison.selector}", is_code=True))
    if comparison.baseline and (worse or comparison.cases(NOT_COMPARABLE)):
        accept = f"To accept this into {comparison.baseline}: {comparison.rerun} --bnaudit-update"
        lines.append(Line("Or" if lines else "Next", accept, is_code=True))
    return lines


def case_line(changes: Sequence[Change]) -> str:
    return printable(f"{'; '.join(map(movement, changes))}  [{changes[0].recipe.describe()}]")


def _in_full(comparison: Comparison, changes: Sequence[Change]) -> list[str]:
    first = changes[0]
    lines = [f"{first.kind}: {first.recipe.describe()}"]
    lines += [f"  {movement(change)}{f' ({change.detail})' if change.detail else ''}" for change in changes]
    if first.kind == WORSE and comparison.replay(first):
        lines.append(f"  replay: {comparison.replay(first)}")
    return lines


def spread(cases: Sequence[Sequence[Change]]) -> str:
    """What the cases have in common, which often points to the cause."""
    recipes = [changes[0].recipe for changes in cases]
    tallies = (
        Counter(change.output or "the call" for changes in cases for change in changes),
        Counter(recipe.layout for recipe in recipes),
        Counter("training" if recipe.training else "eval" for recipe in recipes),
        Counter(recipe.range for recipe in recipes),
    )
    return "; ".join(", ".join(f"{name} {count}" for name, count in t.most_common()) for t in tallies)


def worst_cases(comparison: Comparison, most: int) -> list[str]:
    lines = []
    for kind, shown in ((WORSE, most), (NOT_COMPARABLE, 1)):
        cases = comparison.cases(kind)
        for changes in cases[:shown]:
            lines += _in_full(comparison, changes)
        if len(cases) > shown:
            lines.append(f"... and {len(cases) - shown:,} more. All {len(cases):,} {kind}: {spread(cases)}")
    return lines


def _evidence(comparison: Comparison) -> list[str]:
    """Under a known cause, one case is enough."""
    worse = comparison.cases(WORSE)
    if comparison.defects and not comparison.cases(NOT_COMPARABLE):
        lines = _in_full(comparison, worse[0])
    else:
        lines = worst_cases(comparison, _SHOWN_IN_FULL)
    if comparison.compared:
        lines.append(
            what_changed(comparison) or "The library versions and the CPU are those of the baseline."
        )
    if worse and not comparison.defects:
        lines.append(comparison.rule)
    if worse and comparison.selector:
        lines.append(f"replay in pytest: {comparison.replay_in_pytest(worse[0][0])}")
    return [f"  {printable(line)}" for line in lines]


def failure_message(comparison: Comparison) -> str:
    """A failed test's message."""
    causes = defect_lines([defect.but(replay="") for defect in comparison.defects])
    steps = list(labelled(next_steps(comparison)))
    return "\n".join(
        [
            printable(f"FAIL  {comparison.title}: {comparison.result}"),
            *([*causes, "", "Against the baseline:"] if causes else []),
            *_evidence(comparison),
            *([""] if steps else []),
            *steps,
        ]
    )


def summary_details(comparison: Comparison) -> list[str]:
    """What goes under a gate's headline in pytest's summary."""
    lines = [*comparison.notes, *map(heading, comparison.defects)]
    if comparison.written:
        if comparison.wrong:
            lines.append(f"for example, {comparison.wrong_example}")
            sweep = f"bnaudit sweep {comparison.selector}" if comparison.selector else "bnaudit.sweep(kernel)"
            lines.append(
                f"this baseline accepts that, and fails only if it gets worse; for the cause: {sweep}"
            )
        lines += filter(None, [what_changed(comparison)])
        lines += [f"made worse: {case_line(changes)}" for changes in comparison.cases(WORSE)]
    elif comparison.status == BETTER:
        lines.append(f"better: {case_line(comparison.cases(BETTER)[0])}")
        lines.append(f"keep the gain with: {comparison.rerun} --bnaudit-update")
    return [printable(line) for line in lines]
