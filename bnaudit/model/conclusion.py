"""What an audit concludes, in the lines that the terminal and the page both show."""

import math
from collections.abc import Callable, Iterator

from bnaudit.casting.keeping import REPLACE_THE_CAST
from bnaudit.conclusion.phrases import Line
from bnaudit.conclusion.screen import WIDTH, labelled, wrapped
from bnaudit.model.layers.kernel_totals import kernel_columns
from bnaudit.model.policies.bounds import CEILING
from bnaudit.model.records import Assessment, AuditRecord, PolicyResult
from bnaudit.model.request import AuditRequest
from bnaudit.norms.ops import OPS
from bnaudit.results.tally import grouped
from bnaudit.wording import (
    counted,
    joined,
    number,
    percent,
    percentage,
    printable,
    quoted_names,
    short_percentage,
)

_WITH_REASONS = 2
_SHOWN = 3  # entries of any one list; the report has the rest


def _figure(value: float | None, shown: Callable[[float], str]) -> str:
    return "" if value is None else shown(value) if math.isfinite(value) else "not finite"


def figures_of(policy: PolicyResult, result: Assessment) -> dict[str, str]:
    """By heading. A language model's output error is left out, since it says nothing of its predictions."""
    is_language, kept = policy.kl_divergence is not None, policy.agreement
    every = {
        "output error": "" if is_language else _figure(policy.error, short_percentage),
        f"same {policy.top}": _figure(kept, percent if is_language else lambda _: policy.same_class),
        "KL divergence": _figure(policy.kl_divergence, number),
        "perplexity": _figure(policy.perplexity, "{:,.2f}".format),
        f"accuracy on {result.labelled:,}": _figure(policy.accuracy, percent),
        "gradient error": _figure(policy.gradient_error, short_percentage),
        "drift in std": _figure(policy.drift[-1] if policy.drift else None, number),
    }
    return {heading: text for heading, text in every.items() if text}


def label_of(policy: PolicyResult) -> str:
    if policy.policy == "modules":
        return f"{quoted_names(policy.kept, 2)} and norms in fp32"
    return policy.title + (f" ({policy.detail})" if policy.detail else "")


def _at_risk(result: Assessment) -> Iterator[Line]:
    fragile = sorted((layer for layer in result.layers if layer.fragile), key=lambda each: -each.stall_shift)
    fragile.sort(key=lambda layer: layer.stalls and len(layer.reasons) == 1)
    for place, layer in enumerate(fragile[:_WITH_REASONS]):
        yield Line("" if place else "At risk", f"{layer.name!r}: {'; '.join(layer.reasons)}")
    if others := [layer.name for layer in fragile[_WITH_REASONS:]]:
        yield Line("", f"Also {quoted_names(others, 4)}")


def _fix(result: Assessment, request: AuditRequest) -> Iterator[Line]:
    advice = result.advice
    if not advice or advice.verdict == "all_safe":
        return
    if advice.code:
        names = advice.modules or advice.layers
        what = "the norms" if advice.checked.policy == "bn_fp32" and names[_SHOWN:] else quoted_names(names)
        yield Line("Fix", f"Keep {what} in fp32. {REPLACE_THE_CAST}")
        yield Line("", f"import bnaudit\n{advice.code}", is_code=True)
        since = advice.checked.detail if advice.modules else ""
        tried = f"That code was run on this data{since and f' {since}'}, and met the bounds"
        if advice.samples_needed:
            tried += f", but it takes about {counted(advice.samples_needed, advice.checked.unit)} to be sure"
        yield Line("Tried", f"{tried}.")
        if advice.modules:
            share = percent(advice.checked.kept_share)
            yield Line(
                "Cost",
                f"{share} of the weights stay in fp32, with the norms' and any that are tied to these.",
            )
    if advice.code and (error := advice.checked.gradient_error or 0) > CEILING:
        yield Line(
            "Note",
            f"Even so the gradients are off by {percentage(error)}. Only a training "
            "run shows if that matters.",
        )
    if advice.verdict == "keep" and result.mode == "eval" and advice.layers[_SHOWN:] and not request.advise:
        yield Line("Hint", "Fewer layers may do; --advise searches for them.")
    is_ruined = any(layer.is_ruined_on_arrival and OPS[layer.op].spans_batch for layer in result.layers)
    if is_ruined and result.mode == "eval" and "folded" not in request.policies:
        yield Line("Hint", "Folding never rounds a batch norm's input; --policy folded tries it.")


def _kernels(result: Assessment) -> Iterator[Line]:
    """Those of the user's choice that lose enough to see."""
    for column in kernel_columns(result.layers):
        (path, layout, params), worst = column.key, column.worst
        if worst.is_visible and not result.uses(path):
            how = worst.message or f"{worst.output} is off by {number(worst.size_ulps)} ULPs"
            yield Line("Kernel", f"{path} ({layout}, {params} parameters), on {column.worst_layer!r}: {how}")


def lines_of(result: Assessment, audit: AuditRecord) -> list[Line]:
    fix, inference = (
        list(_fix(result, audit.request)),
        next(r for r in audit.results if r.dtype == result.dtype),
    )
    if (
        fix
        and result is not inference
        and result.advice
        and inference.advice
        and result.advice.code == inference.advice.code
    ):
        fix = (
            [Line("Fix", "The fix for inference serves here too, and was run in training as well.")]
            if result.advice.code
            else fix
        )
    failed = (Line("Not run", f"{p.title}: {p.failure}") for p in result.policies if p.failure)
    return [*fix, *_at_risk(result), *list(_kernels(result))[:_SHOWN], *failed]


def subject(audit: AuditRecord) -> str:
    first = audit.results[0]
    ops = grouped(first.layers, lambda layer: layer.op)
    norms = joined([counted(len(own), OPS[op].title) for op, own in ops.items()])
    seen = counted(first.policies[0].classified or audit.data.samples, first.policies[0].unit)
    return f"{audit.model}, with {norms}, on {seen}: {audit.data.description}"


def caveats(audit: AuditRecord) -> list[Line]:
    lines = [Line("Warning", warning) for warning in audit.warnings]
    for reason, own in list(grouped(audit.unaudited, lambda entry: entry.reason).items())[:_SHOWN]:
        lines.append(Line("Not audited", f"{quoted_names([entry.name for entry in own])}: {reason}"))
    if unreadable := audit.data.unreadable:
        lines.append(Line("Unreadable", quoted_names(list(unreadable))))
    if audit.request.train is False:
        lines.append(Line("Not audited", "training"))
    elif len(audit.asked_for) < len(audit.results):
        samples = counted(audit.results[-1].samples, "sample")
        lines.append(
            Line("Note", f"Training was audited on {samples} of the first batch; --train uses all the data.")
        )
    return lines


def _table(result: Assessment) -> list[str]:
    ran = {label_of(policy): figures_of(policy, result) for policy in result.policies if not policy.failure}
    headings = list(next(iter(ran.values())))
    rows = [["against float64", *headings], *([label, *own.values()] for label, own in ran.items())]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        printable(f"  {label.ljust(first)}  {'  '.join(map(str.rjust, cells, widths))}")
        for label, *cells in rows
    ]


def screen(audit: AuditRecord, width: int = WIDTH) -> str:
    lines = wrapped(subject(audit), width)
    for result in audit.results:
        word, text = (
            (result.advice.outcome.upper(), result.advice.text) if result.advice else ("", "Nothing is cast.")
        )
        lines += ["", *wrapped(f"{word}  {result.title}. {text}".strip(), width)]
        lines += labelled(lines_of(result, audit), width, 2)
        lines += _table(result) if result in audit.asked_for else []
    return "\n".join([*lines, "", *labelled(caveats(audit), width)]).rstrip()
