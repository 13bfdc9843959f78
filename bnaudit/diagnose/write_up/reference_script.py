"""The script of a finding in a kernel that has a reference of its own."""

import json

from bnaudit.cases.case import CallSource
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.symptom import Symptom
from bnaudit.norms.outputs import GRADIENT_SUFFIX, UPDATED, is_gradient
from bnaudit.paths.user.interpreter import is_interpreted


def _replaying(lab: Lab, symptom: Symptom, calls: int) -> list[str]:
    """The script is itself the file that holds the kernel, the reference and the example."""
    case, threads = json.dumps(symptom.recipe.to_json()), str(symptom.measurement.threads)
    flags = [
        "replay",
        "--case",
        case,
        "--threads",
        threads,
        *(["--interpret"] if is_interpreted(lab.path.source) else []),
    ]
    return [
        'if __name__ == "__main__":',
        "    from bnaudit.cli import run  # this defect takes more than one plain call to show",
        '    own = [f"--{name}={__file__}:{name}" for name in ("kernel", "reference", "example")]',
        f"    sys.exit(any(run({flags!r} + own) for _ in range({min(calls, 20)})))",
    ]


def _call(symptom: Symptom, source: CallSource) -> list[str]:
    mode = symptom.recipe.autograd
    lines = [
        "output = kernel(*example)"
        if mode == "enabled"
        else f"with torch.{mode}(): output = kernel(*example)"
    ]
    if source.gradients and (is_gradient(symptom.output) or not symptom.output):
        pairs = ", ".join(f"({name}, {gradient})" for name, gradient in source.gradients.items())
        lines.append(
            f"torch.autograd.backward(*zip(*[(t, grad) for t, grad in [{pairs}] if t.requires_grad]))"
        )
        if len(source.gradients) == 1:
            lines[-1] = "{}.backward({})".format(*next(iter(source.gradients.items())))
    return lines


def _verdict(lab: Lab, symptom: Symptom, source: CallSource) -> list[str] | None:
    """None if one plain call cannot show the defect."""
    output, index = symptom.output, symptom.error.index if symptom.output else ()
    if symptom.fault == "crashed":
        return ['print("got a result, as expected")']
    name = output.removeprefix(UPDATED).removesuffix(GRADIENT_SUFFIX)
    trial = None if symptom.fault or name.startswith("captured[") else lab.trial(symptom.recipe, output)
    if not trial or output not in trial.expected or symptom.error.exact is None:
        return None
    value = (
        output
        if name == output
        else source.variables[name] + (GRADIENT_SUFFIX if is_gradient(output) else "")
    )
    place, allowance = list(index) if index else "", trial.expected[output].allowance[index]
    return [
        f"got, expected = {value}{place}.double().item(), {symptom.error.exact!r}",
        f'print({f"{output}{place}: got"!r}, got, "and expected", expected)',
        f"sys.exit(0 if abs(got - expected) <= {allowance:.3g} else 1)  # the most that rounding can explain",
    ]


def reference_script(
    lab: Lab, symptom: Symptom, calls: int, *, is_plain: bool
) -> tuple[list[str], bytes | None]:
    """Its lines, and the inputs that are too many to spell out."""
    recipe, seen = symptom.recipe, lab.observe([symptom.recipe], as_source=True)
    if not seen or not (source := seen[0].source):
        return ["raise SystemExit('The kernel crashed too often for its inputs to be written here.')"], None
    is_one_call = is_plain and calls == 1 and not (recipe.sequence or recipe.follow_up)
    verdict = _verdict(lab, symptom, source) if is_one_call else None
    kernel, reference = lab.path.script, lab.path.reference_script
    needs_reference = verdict is None or any("reference.get_" in line for line in source.lines)
    return [
        f"import sys, {'numpy, ' if source.data else ''}torch",
        kernel.rstrip(),
        *([reference.rstrip()] if needs_reference else []),
        "",
        f"torch.set_num_threads({symptom.measurement.threads})",
        *source.lines,
        *(_replaying(lab, symptom, calls) if verdict is None else [*_call(symptom, source), *verdict]),
    ], source.data
