"""A wrong setting looks like a wrong kernel, so a failure is tried under the usual mix-ups."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bnaudit.arrays import Array, format_of, same_bits
from bnaudit.dumps.names import FULL_SIZE_KEYS
from bnaudit.dumps.settings import CallSettings
from bnaudit.dumps.tensors import AssembledCall, assemble
from bnaudit.errors import InputError
from bnaudit.formats import FORMATS
from bnaudit.measure.scorer import Scorer
from bnaudit.outputs import RUNNING_STATISTICS, channel_of
from bnaudit.results import OutputError

_USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6)
_USUAL_MOMENTA = (0.1, 0.01, 0.001)
_NARROWER = ("fp32", "fp16", "bf16")


def _alternatives(name: str, call: AssembledCall, settings: CallSettings) -> Iterator[dict[str, Any]]:
    case = call.case
    if name == "y":
        yield from ({"training": not case.training}, {"relu": not case.relu})
        yield from ({"dtype": dtype} for dtype in _NARROWER if FORMATS[dtype].itemsize < case.format.itemsize)
        yield from ({"eps": eps} for eps in _USUAL_EPS if settings.eps is None and eps != case.eps)
        return
    if name == "save_invstd":
        yield {"saves_variance": not settings.saves_variance}
    if name in RUNNING_STATISTICS:
        others: list[dict[str, Any]] = [{"momentum_weights_old": not settings.momentum_weights_old}]
        if settings.momentum is None:
            others = [{"momentum": 1 - m if settings.momentum_weights_old else m} for m in _USUAL_MOMENTA[1:]]
        bias = {"biased_running_var": not settings.biased_running_var}
        yield from (
            [*others, bias, *({**other, **bias} for other in others)] if name == "running_var" else others
        )
    if name not in FULL_SIZE_KEYS and format_of(call.outputs[name]) != case.format:
        yield {"params": "cast"}


def _is_sound(name: str, arrays: Mapping[str, Array], settings: CallSettings) -> bool:
    with suppress(InputError):
        call = assemble(arrays, settings)
        errors = Scorer(call.case, settings.conventions).score(call.outputs, any_format=True)
        return name in errors and not errors[name].exceeds()
    return False


def _one_channel(arrays: Mapping[str, Array], axis: int, channel: int) -> dict[str, Array]:
    return {
        name: np.moveaxis(array, axis, 1)[:, channel, None]
        if name in FULL_SIZE_KEYS
        else array.reshape(-1)[[channel]]
        for name, array in arrays.items()
    }


def hints(
    arrays: Mapping[str, Array],
    settings: CallSettings,
    call: AssembledCall,
    errors: Mapping[str, OutputError],
) -> Iterator[str]:
    failing = [name for name, error in errors.items() if error.exceeds() and error.index]
    if "y" in failing:  # whatever explains y may explain the rest
        failing = ["y"]
        assumed_axis = settings.channel_axis is None and call.channel_axis < call.case.x.ndim - 1
        if (
            assumed_axis
            and errors["y"].verdict == "wrong"
            and _is_sound("y", arrays, replace(settings, channel_axis=-1))
        ):
            yield f"y is sound with {settings.option('channel_axis', -1)}"
    for name in failing:
        if name in RUNNING_STATISTICS and same_bits(call.outputs[name], getattr(call.case, name)):
            yield f"new_{name} equals {name}; if the call updates it in place, copy it first"
            continue
        worst = _one_channel(arrays, call.channel_axis, channel_of(name, errors[name].index))
        for change in _alternatives(name, call, settings):
            if _is_sound(name, worst, replace(settings, channel_axis=1, **change)):
                options = " and ".join(settings.option(*item) for item in change.items())
                yield f"the worst channel of {name} is sound with {options}"
                break
