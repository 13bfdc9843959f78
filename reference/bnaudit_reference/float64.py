"""The normalisations in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    *,
    dy: Array | None = None,
    z: Array | None = None,
    relu: bool = False,
    mask: Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    biased_running_var: bool = False,
) -> dict[str, Array]:
    shape = np.moveaxis(x, 1, 0).shape

    def rows(tensor: Array) -> Array:  # one contiguous row a channel, which NumPy sums pairwise
        return np.ascontiguousarray(np.moveaxis(tensor, 1, 0), dtype=np.float64).reshape(shape[0], -1)

    def unrows(matrix: Array) -> Array:
        return np.moveaxis(matrix.reshape(shape), 0, 1)

    def column(vector: Array) -> Array:
        return np.asarray(vector, dtype=np.float64).reshape(-1, 1)

    def average(matrix: Array) -> Array:
        return np.asarray(matrix.mean(axis=1, keepdims=True))

    x = rows(x)
    n = x.shape[1]
    out = {}
    if training:
        mean = average(x)
        var = average((x - mean) ** 2)
    elif running_mean is None or running_var is None:
        raise ValueError("eval mode needs running statistics")
    else:
        mean, var = column(running_mean), column(running_var)
    invstd = 1 / np.sqrt(var + eps)
    normalised = (x - mean) * invstd
    gain = 1.0 if weight is None else column(weight)
    y = normalised * gain + (0.0 if bias is None else column(bias)) + (0.0 if z is None else rows(z))
    out["y"] = unrows(np.maximum(y, 0) if relu else y)

    if training:
        out["save_mean"], out["save_invstd"] = mean.ravel(), invstd.ravel()
        if running_mean is not None:
            out["running_mean"] = ((1 - momentum) * column(running_mean) + momentum * mean).ravel()
        if running_var is not None and (biased_running_var or n > 1):
            batch_var = var if biased_running_var else var * n / (n - 1)
            out["running_var"] = ((1 - momentum) * column(running_var) + momentum * batch_var).ravel()

    if dy is not None:
        dy = rows(dy)
        if relu:
            dy = dy * (y > 0 if mask is None else rows(mask))
        through_statistics = average(dy) + normalised * average(dy * normalised) if training else 0.0
        out["dx"] = unrows(gain * invstd * (dy - through_statistics))
        if weight is not None:
            out["dweight"] = (dy * normalised).sum(axis=1)
        if bias is not None:
            out["dbias"] = dy.sum(axis=1)
        if z is not None:
            out["dz"] = unrows(dy)
    return out


def normalise(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    *,
    view: tuple[int, int, int, int],
    centred: bool = True,
    dy: Array | None = None,
    z: Array | None = None,
    dsum: Array | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    biased_running_var: bool = False,
) -> dict[str, Array]:
    shape, n = x.shape, view[2] * view[3]

    def viewed(tensor: Array) -> Array:
        return np.ascontiguousarray(tensor, dtype=np.float64).reshape(view)

    def spread(vector: Array | None, default: float) -> Array | float:
        return default if vector is None else np.asarray(vector, np.float64).reshape(1, *view[1:3], 1)

    def average(tensor: Array) -> Array:
        return np.asarray(tensor.reshape(*view[:2], 1, n).mean(axis=3, keepdims=True))

    x = viewed(x) + (0.0 if z is None else viewed(z))
    mean = average(x) * centred
    var = average((x - mean) ** 2)
    invstd = 1 / np.sqrt(var + eps)
    normalised = (x - mean) * invstd
    out = {
        "y": (normalised * spread(weight, 1.0) + spread(bias, 0.0)).reshape(shape),
        "save_invstd": invstd.ravel(),
    }
    if centred:
        out["save_mean"] = mean.ravel()
    if z is not None:
        out["x_plus_z"] = x.reshape(shape)
    if running_mean is not None:
        out["running_mean"] = np.ravel((1 - momentum) * spread(running_mean, 0) + momentum * mean.mean(0))
    if running_var is not None and (biased_running_var or n > 1):
        tracked = var.mean(0) if biased_running_var else var.mean(0) * n / (n - 1)
        out["running_var"] = np.ravel((1 - momentum) * spread(running_var, 0) + momentum * tracked)

    if dy is not None:
        g = viewed(dy) * spread(weight, 1.0)
        dx = (g - average(g) * centred - normalised * average(g * normalised)) * invstd
        out["dx"] = (dx + (0.0 if dsum is None else viewed(dsum))).reshape(shape)
        if weight is not None:
            out["dweight"] = (viewed(dy) * normalised).sum(axis=(0, 3)).ravel()
        if bias is not None:
            out["dbias"] = viewed(dy).sum(axis=(0, 3)).ravel()
        if z is not None:
            out["dz"] = out["dx"]
    return out
