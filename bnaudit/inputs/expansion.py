"""From a recipe to its tensors."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from bnaudit.cases.calls import EMPTY_BATCH, NON_FINITE
from bnaudit.cases.case import Case, repeated
from bnaudit.cases.recipe import DISTINCT_CHANNELS, OUTLIER_FEATURES, TRAINED, Recipe
from bnaudit.floats.arrays import Array, decode, dtype_named, encode
from bnaudit.floats.formats import FP64, Format
from bnaudit.inputs import generator
from bnaudit.norms.ops import BATCH_NORM, OPS
from bnaudit.system import jit

_STANDARD_DEVIATION = {
    "uniform": 0.2887,
    "relu": 0.5838,
    "sparse": 0.25,
    "two_valued": 0.9,
    "drifting": 1.414,
    TRAINED: 1.044,
}
# What is mixed into normal values: the generator's kind, and how much of it.
_ADMIXTURES = {"drifting": ("sorted", 1.0), TRAINED: ("heavy_tailed", 0.3)}
_GRADIENT_MEANS = {"offset": 4.1, "constant": 0.9, TRAINED: 1 / 16}
_GRADIENT_ECHOES = {"correlated": 2.0, TRAINED: 1 / 8}  # of x
_WEIGHT_GAIN = {"negative": -1.0, "tiny": 2.0**-16, "large": 2.0**12}
# In every row, in units of the other values' spread. docs/how-it-works.md sets the second beside GPT-2's.
_FEATURE_SIZES = {OUTLIER_FEATURES: (generator.OUTLIER, -100.1), TRAINED: (24.0, -12.0, 6.0)}
_HASHED_WHOLE = 4096  # bytes; SHA-256 of a large tensor would take longer than scoring it


def _key(recipe: Recipe, stream: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{recipe.seed} {stream}".encode()).digest()[:7], "little")


def _fill(
    shape: tuple[int, ...],
    fmt: Format,
    centres: Array | float,
    widths: Array | float,
    draw: tuple[str, int, int],
    echo: tuple[str, int, float] = ("normal", 0, 0.0),
) -> Array:
    tensor, channels = np.empty(shape, dtype_named(fmt.long_name)), np.empty((2, shape[1]))
    channels[0], channels[1] = centres, widths
    generator.fill(
        tensor.ctypes.data,
        np.empty(generator.SCRATCH),
        (shape[0], shape[1], math.prod(shape[2:])),
        (jit.FORMAT_CODES[fmt.name], fmt.itemsize, fmt.precision, fmt.smallest_normal, fmt.largest),
        channels[0],
        channels[1],
        (generator.KINDS.index(draw[0]), *draw[1:]),
        (generator.KINDS.index(echo[0]), *echo[1:]),
    )
    return tensor


def _vectors(recipe: Recipe, stream: str, count: int, kind: str, length: int = 0) -> Array:
    """`count` rows of float64 values, one value for each channel."""
    return _fill((count, length or recipe.channels), FP64, 0.0, 1.0, (kind, _key(recipe, stream), 0))


def _tensor(recipe: Recipe, *how: Any) -> Array:
    """One of the recipe's shape, whose rows are drawn as a batch norm's channels are."""
    if recipe.grouping.spans_batch:
        return _fill(recipe.shape, recipe.format, *how)
    tensor = _fill((1, recipe.rows, recipe.n), recipe.format, *how).reshape(recipe.grouping.view[0], -1)
    if recipe.period:  # the samples repeat too
        tensor = tensor[np.arange(len(tensor)) % recipe.period]
    return tensor.reshape(recipe.shape)


def _add_features(x: Array, recipe: Recipe, widths: Array) -> None:
    is_hidden_state = recipe.values == TRAINED and not OPS[recipe.op].has_channels
    rows = x.reshape(recipe.rows, -1)
    for size in _FEATURE_SIZES[recipe.values] if recipe.values == OUTLIER_FEATURES or is_hidden_state else ():
        at, largest = _key(recipe, f"feature {size}") % recipe.n, recipe.format.largest
        rows[:, at] = encode(np.clip(decode(rows[:, at]) + size * widths, -largest, largest), recipe.format)


def _finite(vectors: tuple[Array, Array], fmt: Format) -> list[Array]:
    """Round two vectors to `fmt`, short of inf. Both go at once, as NumPy's cost is all in the calls."""
    both = encode(np.minimum(np.maximum(vectors, -fmt.largest), fmt.largest), fmt)
    return [both[0].copy(), both[1].copy()]


def _shared(tensor: Array, strides: str) -> Array:
    """Give elements that will share memory the same value."""
    if strides == "expanded":
        tensor[...] = tensor[:1]
    elif strides == "pooled":
        tensor[...] = tensor[(slice(None), slice(None), *[slice(1)] * (tensor.ndim - 2))]
    return tensor


def _channel_shapes(recipe: Recipe) -> tuple[Array, Array]:
    """Each channel's centre and width."""
    jitter, drop = _vectors(recipe, "channels", 2, "uniform", recipe.rows)
    drops = ((drop + 0.5) * (recipe.spread + 1)).astype(np.int64)
    drops[0], drops[1:2] = 0, recipe.spread
    widths = np.ldexp(1.0, recipe.scale - drops)
    signed = widths.copy()
    if OPS[recipe.op].has_reference:  # which may take its mean along any axis, so all rows share one
        jitter[:] = jitter[0]
    else:
        signed[1::2] = -widths[1::2]
    if recipe.values == "integers":
        return signed * float(recipe.offset), widths
    offset = max(recipe.offset, 1) if recipe.values == "constant" else recipe.offset
    if recipe.values == TRAINED:  # most are near 0, and the first is the furthest
        rank = 1 - np.arange(recipe.rows) % DISTINCT_CHANNELS / (DISTINCT_CHANNELS - 1)
        signed *= rank * rank * rank
    # The jitter fills the mean's significand. A power of two would add up exactly, and hide most faults.
    return signed * (offset * _STANDARD_DEVIATION.get(recipe.values, 1.0)) * (0.875 + jitter / 4), widths


def _parameters(recipe: Recipe) -> tuple[Array, Array] | tuple[None, None]:
    if recipe.weights == "absent":
        return None, None
    weight, bias = _vectors(recipe, "parameters", 2, "uniform" if recipe.weights == "uniform" else "normal")
    if recipe.weights == "initial":
        weight[:], bias[:] = 1.0, 0.0
    elif recipe.weights != "uniform":
        gain = _WEIGHT_GAIN.get(recipe.weights, 1.0)
        weight, bias = (1 + 0.2 * weight) * gain, 0.5 * bias * gain
    if recipe.weights == "zero":
        weight[::2] = 0.0
    weight, bias = _finite((weight, bias), recipe.parameter_format)
    strides = recipe.strides.parameters
    return _shared(weight, strides), _shared(bias, strides)


def _running_statistics(
    recipe: Recipe, centres: Array, widths: Array
) -> tuple[Array, Array] | tuple[None, None]:
    if recipe.running == "absent":
        return None, None
    mean, var = np.zeros(recipe.channels), np.full(recipe.channels, float(recipe.running == "initial"))
    if recipe.running == "matching":
        mean_error, var_error = _vectors(recipe, "running", 2, "uniform")
        centres, widths = centres[: recipe.channels], widths[: recipe.channels]  # those of the first sample
        std = widths * _STANDARD_DEVIATION.get(recipe.values, 1.0)
        mean, var = centres + std * mean_error / 4, std * std * (1 + var_error / 2)
    mean, var = _finite((mean, var), recipe.parameter_format)
    return mean, var


def _drawn_as(recipe: Recipe) -> str:
    """The generator's kind for x."""
    return "normal" if recipe.values in (*_ADMIXTURES, OUTLIER_FEATURES) else recipe.values


def _gradient(recipe: Recipe) -> Array:
    width = 2.0**recipe.gradient_scale
    kind = {"uniform": "uniform", "integers": "free_integers", "constant": "constant"}.get(
        recipe.gradient, "normal"
    )
    centre = _GRADIENT_MEANS.get(recipe.gradient, 0.0) * width
    echo = (_drawn_as(recipe), _key(recipe, "x"), _GRADIENT_ECHOES.get(recipe.gradient, 0.0))
    dy = _tensor(recipe, centre, width, (kind, _key(recipe, "dy"), recipe.period), echo)
    return _shared(dy, recipe.strides.dy)


def expand_values(recipe: Recipe) -> Case:
    """The recipe's tensors, all contiguous."""
    return expand_distinct(recipe).whole()


def expand_distinct(recipe: Recipe) -> Case:
    """The same, but only one copy of channels or samples that repeat."""
    if (copy := recipe.one_copy()) != recipe:
        return replace(expand_distinct(copy), width=recipe.shape[recipe.grouping.independent_axis])
    centres, widths = _channel_shapes(recipe)
    kind, share = _ADMIXTURES.get(recipe.values, ("normal", 0.0))
    draw = (_drawn_as(recipe), _key(recipe, "x"), recipe.period)
    x = _tensor(recipe, centres, widths, draw, (kind, _key(recipe, "slope"), share))
    if not recipe.grouping.spans_batch:
        _add_features(x, recipe, widths)
    weight, bias = _parameters(recipe)
    running_mean, running_var = _running_statistics(recipe, centres, widths)
    return Case(
        _shared(x, recipe.strides.x),
        weight if "weight" in recipe.parameters else None,
        bias if "bias" in recipe.parameters else None,
        running_mean,
        running_var,
        dy=_gradient(recipe),
        relu=False,
        training=recipe.training,
        eps=recipe.eps,
        momentum=recipe.momentum,
        op=recipe.op,
        groups=recipe.groups,
    )


def _with_sum(case: Case, recipe: Recipe) -> Case:
    """z is of the size of x, and the gradient of their sum of the size of dx, so that neither hides."""
    widths, fmt = _channel_shapes(recipe)[1], recipe.format
    z = _tensor(recipe, 0.0, widths / 2, ("normal", _key(recipe, "z"), recipe.period))
    z = _shared(z, recipe.strides.z)
    if (np.abs(decode(case.x)) + np.abs(decode(z))).max() > fmt.largest:  # the sum must fit the format
        z[...] = 0
    sizes = np.minimum(2.0**recipe.gradient_scale / np.sqrt(widths * widths + recipe.eps), fmt.largest / 8)
    dsum = _tensor(recipe, 0.0, sizes / 4, ("normal", _key(recipe, "dsum"), recipe.period))
    return replace(case, z=z, dsum=_shared(dsum, recipe.strides.dy))


def with_residual(case: Case, recipe: Recipe) -> Case:
    """The same case for a fused path. A post-ReLU z puts some pre-activations exactly on the kink."""
    if (copy := recipe.one_copy()).shape != case.x.shape:
        once, axis = with_residual(expand_distinct(copy), copy), recipe.grouping.independent_axis
        added = {name: t for name, t in once.tensors().items() if name in ("z", "dsum")}
        whole = {name: repeated(tensor, case.x.shape[axis], axis) for name, tensor in added.items()}
        return replace(case.with_tensors(whole), relu=once.relu)
    if not OPS[recipe.op].fuses_relu:
        return _with_sum(case, copy)
    kind = {"uniform": "uniform", "relu": "relu", "constant": "relu", "sparse": "relu", TRAINED: "relu"}.get(
        recipe.values, "normal"
    )
    z = _fill(copy.shape, recipe.format, 0.0, 1.0, (kind, _key(recipe, "z"), recipe.period))
    return replace(case, z=_shared(z, recipe.strides.z), relu=True)


def followed_up(case: Case, recipe: Recipe) -> Case:
    """The contiguous values for the recipe's follow-up call: with NaN or inf in them, or with no sample."""
    if recipe.follow_up == EMPTY_BATCH:
        return case.samples(0, 0)
    if recipe.follow_up not in NON_FINITE:
        return case
    name, value = NON_FINITE[recipe.follow_up]
    if name not in case.tensors():
        return case
    tensor = getattr(case, name).copy()
    for index in recipe.non_finite_at:
        tensor[index] = value
    return case.with_tensors({name: tensor})


def digest(case: Case) -> str:
    """Names the input bits, whatever their strides."""
    hashed = hashlib.sha256(repr((case.whole_shape, case.training, case.eps, case.momentum)).encode())
    if case.op != BATCH_NORM:
        hashed.update(f"{case.op} {case.groups}".encode())
    for name, tensor in case.tensors().items():
        checksum, rest = 0, tensor
        if tensor.nbytes > _HASHED_WHOLE:
            raw, words = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8), tensor.nbytes // 8
            checksum, rest = generator.checksum(raw.ctypes.data, words), raw[8 * words :]
        hashed.update(f"{name} {tensor.itemsize} {checksum}".encode() + rest.tobytes())
    return hashed.hexdigest()[:16]
