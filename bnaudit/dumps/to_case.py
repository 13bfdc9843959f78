"""Arrays as people have them, made into a case and its outputs. Nothing is copied that need not be."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnaudit.cases.case import VECTORS, Case
from bnaudit.dumps.names import FULL_SIZE_KEYS, KEY_OF_OUTPUT, OUTPUT_OF_KEY, SAVED_KEYS
from bnaudit.dumps.settings import CallSettings
from bnaudit.errors import InputError
from bnaudit.floats.arrays import Array, decode, dtype_named, encode, format_of, is_float, round_to
from bnaudit.floats.formats import BF16, FORMATS, Format
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, RUNNING_STATISTICS

_NEEDS = dict.fromkeys(BACKWARD, "dy") | {KEY_OF_OUTPUT[name]: name for name in RUNNING_STATISTICS}
_NEEDS |= {"x_plus_z": "z", "dsum": "x_plus_z"}
_PIECE = 1 << 16


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_numpy(value: Any) -> Array:
    if not is_torch(value):
        return np.asarray(value)
    from bnaudit.paths.torch_tensors import to_numpy

    return to_numpy(value)


def to_array(name: str, value: Any, settings: CallSettings) -> Array:
    """A torch, NumPy or JAX array as one of our four formats."""
    if isinstance(value, tuple | list) and any(getattr(item, "ndim", 0) for item in value):
        if len(value) > 1:
            raise InputError(f"{name} is a {type(value).__name__} of {len(value)} values; name each tensor")
        (value,) = value  # as a hook is given it
    try:
        array = as_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {str(error).splitlines()[0]}") from None
    kind = array.dtype.kind
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not array.flags.aligned or any(stride % (array.itemsize or 1) for stride in array.strides):
        array = array.copy()
    if array.itemsize == 2 and kind == "V" and not array.dtype.names:  # as np.save leaves bfloat16
        return array.view(dtype_named(BF16.long_name))
    if array.itemsize == 2 and kind in "iu":
        if settings.dtype not in ("bf16", "fp16"):
            choices = f"{settings.option('dtype', 'bf16')} or {settings.option('dtype', 'fp16')}"
            raise InputError(f"{name} holds 16-bit integers; if those are the bits of floats, pass {choices}")
        return array.view(dtype_named(FORMATS[settings.dtype].long_name))
    if kind in "iu" and name in VECTORS:  # such as weight=[1, 1]
        return array.astype(np.float64)
    if not is_float(array):
        raise InputError(f"{name} has dtype {array.dtype}, and must be fp32, fp16, bf16 or fp64")
    return array


def narrowed(array: Array, fmt: Format) -> Array | None:
    """The same values stored as `fmt`, or None if it cannot hold them all."""
    if format_of(array) == fmt:
        return array
    head = decode(array.flat[:64])  # which usually settles it
    if not np.array_equal(round_to(head, fmt), head, equal_nan=True):
        return None
    result = np.empty_like(array, dtype_named(fmt.long_name))
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([array, result], flags, [["readonly"], ["writeonly"]], buffersize=_PIECE) as pieces:
        for source, target in pieces:
            values = decode(source)
            target[...] = encode(values, fmt)
            if not np.array_equal(decode(target), values, equal_nan=True):
                return None
    return result


def as_computed(array: Array, fmt: Format) -> Array:
    """The array as `fmt` if it was only widened from that. One that was kept wider stays as it is."""
    narrow = narrowed(array, fmt) if array.itemsize > fmt.itemsize else None
    return array if narrow is None else narrow


def _in_true_format(x: Array, settings: CallSettings) -> Array:
    narrow = x if settings.dtype is None else as_computed(x, FORMATS[settings.dtype])
    if settings.dtype not in (None, format_of(narrow).name):
        raise InputError(
            f"x is {format_of(x).name}, and was not widened from {settings.dtype}, "
            f"so {settings.option('dtype', settings.dtype)} is wrong"
        )
    return narrow


def _axis_shown_by(vector: Array, rank: int) -> int | None:
    """The axis that a vector broadcasts along, if its shape tells, as (1, C, 1, 1) and (C, 1, 1) do."""
    long_axes = [axis for axis, size in enumerate(vector.shape, rank - vector.ndim) if size > 1]
    is_telling = (
        len(long_axes) == 1 and 1 < vector.ndim <= rank and (vector.ndim == rank or long_axes[0] < rank - 1)
    )
    return long_axes[0] if is_telling else None


def _channel_axis(shape: tuple[int, ...], vectors: Mapping[str, Array], settings: CallSettings) -> int:
    rank, option = len(shape), settings.option
    if settings.channel_axis is not None:
        if not -rank <= settings.channel_axis < rank:
            raise InputError(f"x has shape {shape}, so it has no axis {settings.channel_axis}")
        return settings.channel_axis % rank
    if not vectors:
        return 1
    name, vector = next(iter(vectors.items()))
    fitting = [axis for axis in dict.fromkeys((1, rank - 1)) if shape[axis] == vector.size]
    if len(fitting) == 2 and vector.size > 1:
        shown = {_axis_shown_by(other, rank) for other in vectors.values()}.intersection(fitting)
        shown = shown or ({1} if settings.from_torch else set())
        if len(shown) != 1:
            raise InputError(
                f"the channel axis is ambiguous: x has shape {shape}, and C = {vector.size} fits "
                f"axes 1 and {rank - 1}; pass {option('channel_axis', 1)} or {option('channel_axis', -1)}"
            )
        fitting = [axis for axis in fitting if axis in shown]
    if not fitting:
        advice = (
            f"; if it is another, pass {option('channel_axis', shape.index(vector.size))}"
            if vector.size in shape
            else ""
        )
        raise InputError(
            f"shape mismatch: {name} is {vector.shape}, "
            f"which fits neither axis 1 nor the last of x, {shape}{advice}"
        )
    return fitting[0]


@dataclass(frozen=True, eq=False)
class AssembledCall:
    case: Case
    outputs: dict[str, Array]  # keyed by bnaudit.norms.outputs.OUTPUTS
    channel_axis: int  # where the channels were, before they were moved to axis 1


def _check_presence(names: set[str], settings: CallSettings) -> None:
    op = OPS[settings.own_op]
    settings.check_conventions()
    known = {*op.inputs, *(KEY_OF_OUTPUT[name] for name in op.outputs(fused=True)), "save_var"}
    for name in sorted(names - known):
        raise InputError(f"{op.name} has no {name}")
    if settings.relu and not op.fuses_relu:
        raise InputError(f"{op.name} has no ReLU; z alone is added before it")
    for name in sorted(names & _NEEDS.keys()):
        if _NEEDS[name] not in names:
            raise InputError(f"{name} cannot be judged without {_NEEDS[name]}, which is missing")
    for name in () if settings.is_training else RUNNING_STATISTICS:
        if name not in names:
            raise InputError(f"eval mode needs {name}, which is missing")
    if {"save_invstd", "save_var"} <= names:
        advice = "; leave one out with --key save_var=" if settings.from_terminal else ""
        raise InputError(f"give save_invstd or save_var, not both{advice}")


def _along_last_axis(arrays: Mapping[str, Array], settings: CallSettings) -> dict[str, Array]:
    """With all the normalised axes as one, and at most four before it."""
    shape, weight = arrays["x"].shape, arrays.get("weight")
    sizes = settings.normalized_shape or (shape[-1:] if weight is None else weight.shape)
    width = math.prod(sizes)
    count = next((k for k in range(1, len(shape) + 1) if math.prod(shape[-k:]) == width), 0)
    if not count or not width:
        raise InputError(f"shape mismatch: x is {shape}, which does not end in {tuple(sizes)}")
    lead = shape[:-count] if 0 < len(shape) - count <= 4 else (math.prod(shape[:-count]),)
    return {
        name: (a.reshape(*lead, width) if a.shape == shape else a)
        if name in FULL_SIZE_KEYS
        else a.reshape(-1)
        for name, a in arrays.items()
    }


def _groups(channels: int, settings: CallSettings) -> int:
    if not OPS[settings.own_op].has_groups:
        return 0
    if not settings.num_groups or channels % settings.num_groups:
        option = settings.option("num_groups", "N").replace("'", "")
        raise InputError(f"a group norm needs {option}, a divisor of its {channels} channels")
    return settings.num_groups


def assemble(arrays: Mapping[str, Array], settings: CallSettings) -> AssembledCall:
    """Make a case and its outputs of `arrays`, which has x and y at least, under our names."""
    _check_presence(set(arrays), settings)
    is_last = not OPS[settings.own_op].has_channels
    if is_last and settings.channel_axis not in (None, -1, arrays["x"].ndim - 1):
        raise InputError(
            f"{settings.own_op} is judged along the last axis; move axis {settings.channel_axis} there"
        )
    arrays = _along_last_axis(arrays, settings) if is_last else arrays
    shape = arrays["x"].shape
    if not 2 <= len(shape) <= 5 or 0 in shape:
        raise InputError(f"x has shape {shape}, and needs 2 to 5 axes, none of them empty")
    vectors = {name: array for name, array in arrays.items() if name not in FULL_SIZE_KEYS}
    if not OPS[settings.own_op].spans_batch:  # whose saved statistics are each sample's
        vectors = {name: array for name, array in vectors.items() if name not in SAVED_KEYS}
    axis = len(shape) - 1 if is_last else _channel_axis(shape, vectors, settings)
    x, ready = _in_true_format(arrays["x"], settings), {}
    for name, array in {**arrays, "x": x}.items():
        if name in FULL_SIZE_KEYS and array.shape != shape:
            raise InputError(f"shape mismatch: {name} is {array.shape}, and x is {shape}")
        if name in vectors and not array.size == max(array.shape, default=1) == shape[axis]:
            raise InputError(
                f"shape mismatch: {name} is {array.shape}, "
                f"and x, {shape}, has {shape[axis]} channels on axis {axis}"
            )
        if name in OUTPUT_OF_KEY and (name in FULL_SIZE_KEYS or settings.params == "cast"):
            array = as_computed(array, format_of(x))
        ready[name] = (
            np.moveaxis(array, axis, axis if is_last else 1) if name in FULL_SIZE_KEYS else array.reshape(-1)
        )
    case = Case(
        ready["x"],
        weight=ready.get("weight"),
        bias=ready.get("bias"),
        running_mean=ready.get("running_mean"),
        running_var=ready.get("running_var"),
        dy=ready.get("dy"),
        z=ready.get("z"),
        relu=bool(settings.relu),
        training=settings.is_training,
        eps=1e-5 if settings.eps is None else settings.eps,
        momentum=settings.weight_of_new_statistic,
        op=settings.own_op,
        groups=_groups(shape[axis], settings),
        dsum=ready.get("dsum"),
    )
    for name in (name for name in SAVED_KEYS if name in ready and ready[name].size != case.rows):
        raise InputError(
            f"shape mismatch: {name} is {arrays[name].shape}, and should have {case.rows} values"
        )
    return AssembledCall(
        case, {OUTPUT_OF_KEY[name]: ready[name] for name in OUTPUT_OF_KEY if name in ready}, axis
    )
