"""A wrong setting looks like a wrong kernel, so a failure is tried under the usual mix-ups."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
from bnaudit_reference import float64

from bnaudit.dumps.names import FULL_SIZE_KEYS
from bnaudit.dumps.settings import CallSettings
from bnaudit.dumps.to_case import AssembledCall, assemble
from bnaudit.errors import InputError
from bnaudit.floats.arrays import Array, decode, format_of, same_bits
from bnaudit.floats.formats import FORMATS
from bnaudit.measure.plain import is_rounded_before_weight
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.norms.ops import NORMS, OPS
from bnaudit.norms.outputs import BACKWARD, RUNNING_STATISTICS, channel_of
from bnaudit.results import OutputError

_USUAL_EPS = (1e-5, 1e-3, 1e-4, 1e-6)
_EPS_OF_RMS_NORM = 2.0**-23  # torch's default
_MOST_GROUPS = 64
_USUAL_MOMENTA = (0.1, 0.01, 0.001)
UNMASKING = "give only the elements that count, as an (n, C) array"
_LOOKS_ALIKE = 0.02  # a relative error, of a few roundings to bf16
_NARROWER = ("fp32", "fp16", "bf16")


def _alternatives(name: str, call: AssembledCall, settings: CallSettings) -> Iterator[dict[str, Any]]:
    case = call.case
    if is_rounded_before_weight(case, settings.conventions, call.outputs["y"]):
        yield {"rounds_before_weight": True}
    if name == "y":
        op = OPS[case.op]
        for convention in ("one_plus_weight",) if case.z is None else ("one_plus_weight", "rounds_sum"):
            if op.allows(convention):
                yield {convention: not settings.has(convention)}
        if not op.has_channels:
            yield from (
                {"op": other.name} for other in NORMS.values() if not other.has_channels and other != op
            )
        divisors = (g for g in range(1, _MOST_GROUPS + 1) if case.groups and not case.channels % g)
        yield from ({"num_groups": count} for count in divisors if count != case.groups)
        if settings.eps is None and not op.centred:
            yield {"eps": _EPS_OF_RMS_NORM}
        yield from ({"training": not case.training}, {"relu": not case.relu})
        yield from ({"dtype": dtype} for dtype in _NARROWER if FORMATS[dtype].itemsize < case.format.itemsize)
        yield from ({"eps": eps} for eps in _USUAL_EPS if settings.eps is None and eps != case.eps)
        return
    if name == "save_invstd":
        yield {"saves_variance": not settings.conventions.saves_variance}
    if name in RUNNING_STATISTICS:
        others: list[dict[str, Any]] = [
            {"momentum_weights_old": not settings.conventions.momentum_weights_old}
        ]
        if settings.momentum is None:
            others = [
                {"momentum": 1 - m if settings.conventions.momentum_weights_old else m}
                for m in _USUAL_MOMENTA[1:]
            ]
        bias = {"biased_running_var": not settings.conventions.biased_running_var}
        yield from (
            [*others, bias, *({**other, **bias} for other in others)] if name == "running_var" else others
        )
    if name not in FULL_SIZE_KEYS and format_of(call.outputs[name]) != case.format:
        yield {"params": "cast"}


def _is_sound(name: str, arrays: Mapping[str, Array], settings: CallSettings) -> bool:
    with suppress(InputError):
        call = assemble(arrays, settings)
        return scorer_for(call.case, settings.conventions).is_sound(name, call.outputs)
    return False


def _one_channel(arrays: Mapping[str, Array], axis: int, channel: int) -> dict[str, Array]:
    return {
        name: np.ascontiguousarray(np.moveaxis(array, axis, 1)[:, channel, None])
        if name in FULL_SIZE_KEYS
        else array.reshape(-1)[[channel]]
        for name, array in arrays.items()
    }


def _is_sound_forward(channel: Mapping[str, Array], x: Array, y: Array, settings: CallSettings) -> bool:
    """Whether y is sound for a rearrangement of one channel's x into one or more."""
    parameters = {
        name: np.repeat(channel[name], x.shape[1]) for name in ("weight", "bias") if name in channel
    }
    return _is_sound("y", {"x": x, "y": y, **parameters}, settings.but(channel_axis=1, training=True))


def _kept(mask: Array, shape: tuple[int, ...], axis: int, channel: int) -> Array | None:
    """A mask's values for one channel, if it has x's shape, broadcasts to it, or lacks the channel axis."""
    if mask.shape == shape[:axis] + shape[axis + 1 :]:
        mask = np.expand_dims(mask, axis)
    with suppress(ValueError, TypeError):
        return np.asarray(np.moveaxis(np.broadcast_to(mask, shape), axis, 1)[:, channel, None] != 0)
    return None


def _other_operators(
    one: Mapping[str, Array],
    settings: CallSettings,
    kept_by: Callable[[Array], Array | None],
    masks: Iterable[tuple[str, Array]],
) -> Iterator[str]:
    """Operators that are taken for batch norm, tried on one channel."""
    x, y = one["x"], one["y"]
    if x.ndim > 2 and len(x) > 1 and _is_sound_forward(one, x.swapaxes(0, 1), y.swapaxes(0, 1), settings):
        words = "the worst channel of y is sound as an instance norm, which normalises each sample alone"
        yield f"{words}; {settings.option('op', 'instance_norm')} judges that"
    for key, mask in masks:
        kept = kept_by(mask)
        parts = () if kept is None else (kept, ~kept)  # some masks mark the padding
        if any(_is_sound_forward(one, x[part][:, None], y[part][:, None], settings) for part in parts):
            yield f"the worst channel of y is sound as a batch norm masked by {key}; {UNMASKING}"
        else:
            yield f"{key} was not read; if the statistics leave out masked elements, {UNMASKING}"


def _over_last_axis(arrays: Mapping[str, Array], settings: CallSettings) -> Iterator[str]:
    """Tried loosely on one row, so that a batch norm's check never compiles the other ops' loops."""
    x, y = (decode(arrays[name][(0,) * (arrays[name].ndim - 1)]) for name in ("x", "y"))
    weight, bias = (
        decode(arrays[name]).ravel() if name in arrays and arrays[name].size == x.size else None
        for name in ("weight", "bias")
    )
    for op in (op for op in NORMS.values() if not op.has_channels and x.size > 2):
        exact = float64.normalise(x, weight, bias, view=(1, 1, x.size, 1), centred=op.centred)["y"]
        if np.linalg.norm(y - exact) < _LOOKS_ALIKE * np.linalg.norm(exact):
            yield f"the first row of y looks like {op.name}; {settings.option('op', op.name)} judges that"
            return


def _spelled(change: Mapping[str, Any], settings: CallSettings) -> str:
    return " and ".join(settings.option(*item) for item in change.items())


def hints(
    arrays: Mapping[str, Array],
    settings: CallSettings,
    call: AssembledCall,
    errors: Mapping[str, OutputError],
    masks: Iterable[tuple[str, Array]],
) -> Iterator[str]:
    failing = [name for name, error in errors.items() if error.exceeds() and error.index]
    if "y" in failing:  # whatever explains y may explain the rest
        failing, arrays = (
            ["y"],
            {name: a for name, a in arrays.items() if name not in ("dy", "dsum", *BACKWARD)},
        )
    if not call.case.grouping.spans_batch:
        for name in failing:
            changes = (
                c for c in _alternatives(name, call, settings) if _is_sound(name, arrays, settings.but(**c))
            )
            yield from (f"{name} is sound with {_spelled(change, settings)}" for change in islice(changes, 1))
        return
    one_channel = cache(partial(_one_channel, arrays, call.channel_axis))
    if "y" in failing:
        assumed_axis = settings.channel_axis is None and call.channel_axis < call.case.x.ndim - 1
        if (
            assumed_axis
            and errors["y"].verdict == "wrong"
            and _is_sound("y", arrays, settings.but(channel_axis=-1))
        ):
            yield f"y is sound with {settings.option('channel_axis', -1)}"
        if errors["y"].verdict == "wrong":
            yield from _over_last_axis(arrays, settings)
        channel = channel_of("y", errors["y"].index)
        kept_by = partial(_kept, shape=arrays["x"].shape, axis=call.channel_axis, channel=channel)
        yield from _other_operators(one_channel(channel), settings, kept_by, masks)
    for name in failing:
        if name in RUNNING_STATISTICS and same_bits(call.outputs[name], getattr(call.case, name)):
            yield f"new_{name} equals {name}; if the call updates it in place, copy it first"
            continue
        worst = one_channel(channel_of(name, errors[name].index))
        for change in _alternatives(name, call, settings):
            if _is_sound(name, worst, settings.but(channel_axis=1, **change)):
                yield f"the worst channel of {name} is sound with {_spelled(change, settings)}"
                break
