"""An input that has lost its digits: what that costs against the fp32 model, and where they went."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bnaudit.tracing.drift import FRAGILE_ROUNDOFFS
from bnaudit.tracing.modules import ROOT
from bnaudit.watching.diagnosis.modules import Change, fp32_modules
from bnaudit.watching.diagnosis.names import in_model
from bnaudit.watching.layer import LayerWatch
from bnaudit.watching.records import Explanation, Fix
from bnaudit.watching.snapshot import Observer, Snapshot
from bnaudit.wording import percentage

_CAUSE = "input_rounding"
_WORDS = (
    "These digits are lost before the kernel runs. Its input varies little around a large mean, "
    "and 16 bits cannot hold both, so no change to the norm alone can help."
)
_NO_BETTER_IN_FP32 = "An fp32 copy of the model does little better on the same batch."
_CENTRE = "If the offset is in the data, subtract it before the cast to 16 bits."


def _keeping(outputs: dict[str, Tensor], names: Sequence[str]) -> Observer:
    def observe(name: str, is_leaving: bool, tensors: list[Tensor]) -> None:
        if is_leaving and name in names and tensors:
            outputs.setdefault(name, tensors[0].clone())

    return observe


def explain_lost_digits(layers: Sequence[LayerWatch], snapshot: Snapshot | None) -> list[Explanation]:
    untried = Explanation(_CAUSE, _WORDS, hint=f"Compute the layer before it in fp32. {_CENTRE}")
    if not snapshot or snapshot.why_missing:
        return [untried] * len(layers)
    exact: dict[str, Tensor] = {}
    snapshot.run_in_fp32(observer=_keeping(exact, [in_model(layer.name) for layer in layers]))

    def errors(change: Change) -> dict[str, float]:
        got: dict[str, Tensor] = {}
        snapshot.run(change, observer=_keeping(got, list(exact)))
        return {name: float((got[name].float() - y).norm() / y.norm()) for name, y in exact.items()}

    limit = FRAGILE_ROUNDOFFS * torch.finfo(snapshot.low or torch.bfloat16).eps / 2
    before = {name: error for name, error in errors(lambda model: None).items() if error > limit / 2}

    def is_fixed(change: Change) -> bool:
        return all(error < before[name] / 4 for name, error in errors(change).items() if name in before)

    def tried(change: Change) -> str:
        worst = max(before, key=before.__getitem__)
        return (
            f"On the batch of {snapshot.moment}, the output of {worst or ROOT!r} is "
            f"{percentage(before[worst])} "
            f"from the fp32 model's as it is, and {percentage(errors(change)[worst])} with this change."
        )

    found = fp32_modules(snapshot, is_fixed) if before else None
    fixes = (Fix(found.words, found.code, tried(found.change)),) if found else ()

    def explanation(layer: LayerWatch) -> Explanation:
        name = in_model(layer.name)
        if name in before:
            return Explanation(_CAUSE, _WORDS, fixes) if fixes else untried
        if name in exact and layer.lost_digits and layer.lost_digits.onset.step == snapshot.moment.step:
            return Explanation(_CAUSE, f"{_WORDS} {_NO_BETTER_IN_FP32}", hint=_CENTRE)
        return untried

    return list(map(explanation, layers))
