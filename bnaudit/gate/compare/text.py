"""Comparisons as lines for a terminal."""

from collections import Counter
from collections.abc import Sequence

from bnaudit.gate.compare.comparison import Comparison
from bnaudit.results.regression import BETTER, NOT_COMPARABLE, WORSE, Change
from bnaudit.wording import number, printable

SHOWN_IN_FULL = 3


def movement(change: Change) -> str:
    return f"{change.output or 'the call'}: {change.old} -> {change.new}"


def environment_change(comparison: Comparison) -> str:
    return "; ".join(f"{key} {old} -> {new}" for key, (old, new) in comparison.environment.items())


def worst_ratios(comparison: Comparison) -> str:
    ratios = [number(ratio) for ratio in (comparison.old_ratio, comparison.new_ratio) if ratio is not None]
    return " -> ".join(dict.fromkeys(ratios))


def headline(comparison: Comparison) -> str:
    ratios = worst_ratios(comparison)
    return printable(f"{comparison.title}: {comparison.tally}{f'; worst ratio {ratios}' if ratios else ''}")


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


def failure_message(comparison: Comparison) -> str:
    """A failed test's message."""
    lines = worst_cases(comparison, SHOWN_IN_FULL)
    if comparison.environment:
        lines.append(f"The environment changed: {environment_change(comparison)}")
    elif comparison.compared:
        lines.append("The environment did not change.")
    if worse := comparison.cases(WORSE):
        lines.append(comparison.rule)
        if comparison.selector:
            lines.append(f"Replay the first in pytest: {comparison.replay_in_pytest(worse[0][0])}")
    if worse or comparison.cases(NOT_COMPARABLE):
        lines.append(f"To accept this into {comparison.baseline}: {comparison.rerun} --bnaudit-update")
    return "\n".join([headline(comparison), *(f"  {printable(line)}" for line in lines)])


def summary_details(comparison: Comparison) -> list[str]:
    """What goes under a gate's headline in pytest's summary."""
    lines = list(comparison.notes)
    if comparison.written:
        if comparison.wrong:
            lines.append(f"for example, {comparison.wrong_example}")
            sweep = f"bnaudit sweep {comparison.selector}" if comparison.selector else "bnaudit.sweep(kernel)"
            lines.append(
                f"this baseline accepts that, and fails only if it gets worse; for the cause: {sweep}"
            )
        if comparison.environment:
            lines.append(f"the environment changed: {environment_change(comparison)}")
        lines += [f"made worse: {case_line(changes)}" for changes in comparison.cases(WORSE)]
    elif comparison.status == BETTER:
        lines.append(f"better: {case_line(comparison.cases(BETTER)[0])}")
        lines.append(f"keep the gain with: {comparison.rerun} --bnaudit-update")
    return [printable(line) for line in lines]
