"""An input that has lost its digits: what that costs against the fp32 model, and where they went."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bnaudit.tracing.drift import FRAGILE_ROUNDOFFS
from bnaudit.tracing.modules import ROOT
from bnaudit.watching.diagnosis.modules import Change, fp32_modules
from bnaudit.watching.diagnosis.names import in_model
from bnaudit.watching.layer import LayerWatch
from bnaudit.watching.records import Explanation
from bnaudit.watching.snapshot import Observer, Snapshot
from bnaudit.wording import percentage

_CAUSE = "input_rounding"
_WORDS = (
    "The kernel is not at fault. Its input varies little around a large mean, and 16 bits cannot hold both, "
    "so no change to the norm alone can help."
)
_CENTRE = "Subtract the mean from the data, or remove the offset, before the cast to 16 bits."


def _keeping(outputs: dict[str, Tensor], names: Sequence[str]) -> Observer:
    def observe(name: str, is_leaving: bool, tensors: list[Tensor]) -> None:
        if is_leaving and name in names and tensors:
            outputs.setdefault(name, tensors[0].clone())

    return observe


def explain_lost_digits(layers: Sequence[LayerWatch], snapshot: Snapshot | None) -> None:
    lossy = {in_model(layer.name): layer for layer in layers if layer.lost_digits}
    for layer in lossy.values():
        layer.explanations["input"] = Explanation(
            _CAUSE, _WORDS, hint=f"Compute the layer before it in fp32. Or: {_CENTRE[0].lower()}{_CENTRE[1:]}"
        )
    if not lossy or not snapshot or snapshot.why_missing:
        return
    exact: dict[str, Tensor] = {}
    snapshot.run_in_fp32(observer=_keeping(exact, list(lossy)))

    def errors(change: Change) -> dict[str, float]:
        got: dict[str, Tensor] = {}
        snapshot.run(change, observer=_keeping(got, list(exact)))
        return {name: float((got[name].float() - y).norm() / y.norm()) for name, y in exact.items()}

    limit = FRAGILE_ROUNDOFFS * torch.finfo(snapshot.low or torch.bfloat16).eps / 2
    before = {name: error for name, error in errors(lambda model: None).items() if error > limit / 2}
    for name, layer in lossy.items():
        if (
            name in exact
            and name not in before
            and layer.lost_digits
            and layer.lost_digits.onset.step == snapshot.moment.step
        ):
            words = f"{_WORDS} The model's own input was already rounded."
            layer.explanations["input"] = Explanation(_CAUSE, words, hint=_CENTRE)
    if not before:
        return
    worst = max(before, key=before.__getitem__)

    def is_fixed(change: Change) -> bool:
        return all(error < before[name] / 4 for name, error in errors(change).items() if name in before)

    def tried(change: Change) -> str:
        return (
            f"On the batch of {snapshot.moment}, the output of {worst or ROOT!r} is "
            f"{percentage(before[worst])} from "
            f"the fp32 model's as it is, and {percentage(errors(change)[worst])} with this change."
        )

    if fix := fp32_modules(snapshot, is_fixed, tried):
        for name in before:
            lossy[name].explanations["input"] = Explanation(_CAUSE, _WORDS, (fix,))
