"""A kernel that is off: its cause by a sweep's experiments, and a change that fixes its worst call."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import torch

from bnaudit.cases.recipe import GRADIENT_SCALES, Recipe, Strides
from bnaudit.diagnose.defect import Defects
from bnaudit.diagnose.experiments import explain
from bnaudit.diagnose.lab import Lab
from bnaudit.diagnose.proof import Proof
from bnaudit.diagnose.prove_cause import prove
from bnaudit.diagnose.symptom import Symptom
from bnaudit.executor import open_executor
from bnaudit.floats.formats import parse_format
from bnaudit.inputs.grid import fitted
from bnaudit.norms.ops import grouping
from bnaudit.norms.outputs import SAVED_STATISTICS, is_gradient
from bnaudit.results import Plan
from bnaudit.results.workloads import Grading
from bnaudit.watching.diagnosis.names import named, selection
from bnaudit.watching.layer import LayerWatch
from bnaudit.watching.records import Explanation, Fix
from bnaudit.watching.replay.base import TRIED, Replay
from bnaudit.wording import percentage, quoted_names

_MOST_DIAGNOSES = 6
_ALIKE = 30  # times: how far the error on generated values may be from the call's own


class _Change(NamedTuple):
    cause: tuple[str, str]  # that its success shows, where no experiment says more
    words: str
    code: str  # with {names} or {layers}, as `selection` gives them
    on_arguments: str = ""  # the same for a call of a function, which has no module


_OF_LAYOUT = (
    "layout_dependence",
    "Its kernel for this memory layout is less accurate than the contiguous one.",
)
_OF_PARAMETERS = "low_precision_arithmetic", "Its parameters and statistics are in 16 bits."
_NEW_FORWARD = "for layer in {layers}:\n    layer.forward = forward.__get__(layer)"
_ONCE = "Run this once the model is built and cast:"
_CONTIGUOUS_X = (
    "for layer in {layers}:\n    layer.register_forward_pre_hook(lambda _, args: args[0].contiguous())"
)
# The least intrusive first.
_CHANGES = (
    _Change(_OF_LAYOUT, f"Give it a contiguous input. {_ONCE}", _CONTIGUOUS_X, "x = x.contiguous()"),
    _Change(
        _OF_LAYOUT,
        f"Give it a contiguous input and gradient. {_ONCE}",
        "def contiguous_dy(layer, args, y):\n    if y.requires_grad:\n        "
        "y.register_hook(torch.Tensor.contiguous)\n"
        f"{_CONTIGUOUS_X}\n    layer.register_forward_hook(contiguous_dy)",
        "x = x.contiguous()  # and after the call, y.register_hook(torch.Tensor.contiguous)",
    ),
    _Change(
        ("low_precision_arithmetic", "It computes in 16 bits, or keeps its parameters there."),
        f"Compute it in fp32. {_ONCE}",
        "import bnaudit\nbnaudit.keep_fp32(model, {names})",
        "x = x.float()  # with fp32 parameters, and cast y back",
    ),
)
_IN_FP64 = _Change(
    ("low_precision_arithmetic", "Its way of computing loses more digits than fp32 has to spare."),
    f"Compute it in float64. {_ONCE}",
    "for layer in {layers}:\n    layer.double().register_forward_pre_hook(lambda _, args: args[0].double())\n"
    "    layer.register_forward_hook(lambda _, args, y: y.float())",
    "x = x.double()  # with float64 parameters, and cast y back",
)


def _look_alikes(replay: Replay, op: str, layouts: Sequence[str]) -> Iterator[Recipe]:
    """Generated calls with this one's shape, options, mean and spread."""
    x, settings = replay.x.double().cpu(), replay.settings()
    rows = grouping(op, tuple(x.shape), settings.get("groups", 0), True).as_rows(x)
    std, mean = torch.std_mean(rows, 1, correction=0)
    worst = int((mean.abs() / std).nan_to_num(0, 0).argmax())
    scales = (round(math.log2(float(each) or 1)) for each in (std[worst], std.max()))
    offset = round(float((mean.abs() / std).nan_to_num(0, 0)[worst]))
    if "gradient_scale" in settings:
        settings["gradient_scale"] = min(
            max(settings["gradient_scale"], GRADIENT_SCALES[0]), GRADIENT_SCALES[1]
        )
    layout = replay.layout if replay.layout in layouts else "contiguous"
    strides = Strides.uniform("transposed" if layout == "strided" else layout)
    plain = Recipe(
        parse_format(replay.x.dtype).name, shape=tuple(x.shape), op=op, strides=strides, **settings
    )
    for scale, values, gradient in product(
        dict.fromkeys(scales), ("normal", "heavy_tailed", "outlier_anywhere"), ("independent", "offset")
    ):
        yield fitted(plain.but(scale=scale, offset=offset, values=values, gradient=gradient))


def _is_like(symptom: Symptom, own: Grading) -> bool:
    """Whether it is in the same pass, and about as large."""
    if not symptom.output or symptom.fault or symptom.output in SAVED_STATISTICS:
        return False
    is_backward = symptom.output.startswith("d") or is_gradient(symptom.output)
    if is_backward != own.output.startswith("d"):
        return False
    return symptom.is_non_finite or symptom.error.relative > (1.0 if own.trouble else own.error or 0) / _ALIKE


def _proof(replay: Replay, own: Grading) -> Proof | None:
    """None unless generated values give an error like the call's own."""
    if not (paths := replay.paths()):
        return None
    op = paths[0].op if paths[0].reference else replay.op
    with open_executor([path.for_op(op) for path in paths]) as executor:
        dtypes = tuple(dict.fromkeys((parse_format(replay.x.dtype).name, "fp32")))
        lab = Lab(executor, executor.describe(dtypes, op), Plan(dtypes, preset="quick", op=op))
        for measurement in filter(None, map(lab.measure, _look_alikes(replay, op, lab.layouts))):
            for symptom in sorted(Symptom.all_in(measurement), key=lambda each: each.output != own.output):
                if _is_like(symptom, own):
                    defect = prove(lab, symptom, Defects())
                    return defect.proof if defect.reaches(symptom) else explain(lab, symptom).proof
    return None


def _fixed(replay: Replay, change: _Change) -> bool:
    try:
        return replay.attempt(_filled(change.code, named([TRIED]))).grade == "accurate"
    except Exception:  # the layer's own code may not take the change
        return False


def _filled(code: str, fields: dict[str, str]) -> str:
    return code.replace("{names}", fields["names"]).replace("{layers}", fields["layers"])


def _explain(
    layer: LayerWatch, replay: Replay, others: Sequence[LayerWatch], every: Sequence[LayerWatch]
) -> None:
    """Also those of the others whose own worst call the same change fixes, or was too large to keep."""
    own, moment = layer.worst_grading, layer.worst_moment
    if replay.attempt().grade == "accurate":
        hint = (
            "The error did not come back on a copy of its call, so it may depend on the "
            "tensors' full size or strides."
        )
        layer.explanations["kernel"] = Explanation(hint=hint)
        return
    part = "forward" if layer.is_off_in_forward else "backward"
    cause = (
        "faulty_code",
        f"Its own {part} pass is at fault, since PyTorch's operator is accurate on the same call.",
    )
    rewritten = _Change(
        cause, f"Use PyTorch's operator in it. {_ONCE}", f"{replay.plain_forward}\n{_NEW_FORWARD}"
    )
    stall = layer.explanations.get("stall", Explanation())
    needed = [_Change(_OF_PARAMETERS, fix.words, fix.code) for fix in stall.fixes if fix.code]  # in any case
    changes = (*needed, *_CHANGES, *([rewritten] if replay.plain_forward else []), _IN_FP64)
    alike, explanation = (
        [layer],
        Explanation(words="It is not known, and no change that was tried removes it."),
    )
    if change := next((change for change in changes if _fixed(replay, change)), None):
        alike += [each for each in others if not each.worst_call or _fixed(each.worst_call, change)]
        before = "NaN or inf" if own.trouble else percentage(own.error or 0)
        tried = (
            f"On the worst call, that of {layer.name!r} at {moment}, the error of {own.output} goes "
            f"from {before} to rounding error."
        )
        if untried := [each.name for each in alike if not each.worst_call]:
            tried += f" It was not tried on {quoted_names(untried)}, whose code is the same."
        fix = Fix(change.words, _filled(change.code, selection(alike, every)), tried)
        if not layer.is_module:
            fix = Fix(change.words.replace(_ONCE, "Where you call it, write:"), change.on_arguments, tried)
        explanation = Explanation(*change.cause, (fix,))
    with suppress(Exception):  # nor these inputs
        if (proof := _proof(replay, own)) and proof.cause != "unknown":
            hint = (
                f"In its own code, {proof.remedy[0].lower()}{proof.remedy[1:]}"
                if layer.is_hand_written
                else ""
            )
            explanation = Explanation(proof.cause, f"{proof.title}.", explanation.fixes, hint)
    for each in alike:
        each.explanations["kernel"] = explanation


def explain_kernels(layers: Sequence[LayerWatch]) -> None:
    off = [layer for layer in layers if layer.worst_grading.grade in ("degraded", "broken")]
    off.sort(key=lambda layer: layer.worst_grading.rank, reverse=True)
    for _ in range(_MOST_DIAGNOSES):
        left = [layer for layer in off if "kernel" not in layer.explanations]
        if not (first := next((layer for layer in left if layer.worst_call), None)):
            return
        assert first.worst_call
        _explain(
            first,
            first.worst_call,
            [each for each in left if each is not first and each.code == first.code],
            layers,
        )
