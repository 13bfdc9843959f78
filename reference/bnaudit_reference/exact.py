"""The normalisations in mpmath, one mean and variance at a time. The results are arrays of mpf objects."""

from typing import Any

import mpmath
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A context of our own, so that nobody else's precision changes. 400 bits hold any sum of fp32 values exactly.
mp = mpmath.MPContext()
mp.prec = 400


def _numbers(values: Array) -> list[Any]:
    return [mp.mpf(value) for value in np.ravel(values).tolist()]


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
    if not training and (running_mean is None or running_var is None):
        raise ValueError("eval mode needs running statistics")
    out: dict[str, Array] = {}
    channels = x.shape[1]
    n = x.size // channels
    step = mp.mpf(momentum)

    def scalar(vector: Array | None, channel: int, default: int = 0) -> Any:
        return mp.mpf(default) if vector is None else _numbers(vector[channel])[0]

    def put(name: str, channel: int, value: Any) -> None:
        if isinstance(value, list):
            tensor = out.setdefault(name, np.empty(x.shape, dtype=object))
            tensor[:, channel] = np.array(value, dtype=object).reshape(x[:, channel].shape)
        else:
            out.setdefault(name, np.empty(channels, dtype=object))[channel] = value

    for c in range(channels):
        values = _numbers(x[:, c])
        gain, shift = scalar(weight, c, default=1), scalar(bias, c)
        old_mean, old_var = scalar(running_mean, c), scalar(running_var, c)
        mean = mp.fsum(values) / n if training else old_mean
        var = mp.fsum((v - mean) ** 2 for v in values) / n if training else old_var
        invstd = 1 / mp.sqrt(var + eps)
        normalised = [(v - mean) * invstd for v in values]
        added = [0] * n if z is None else _numbers(z[:, c])
        y = [h * gain + shift + a for h, a in zip(normalised, added, strict=True)]
        put("y", c, [max(v, mp.zero) for v in y] if relu else y)

        if training:
            put("save_mean", c, mean)
            put("save_invstd", c, invstd)
            if running_mean is not None:
                put("running_mean", c, (1 - step) * old_mean + step * mean)
            if running_var is not None and (biased_running_var or n > 1):
                batch_var = var if biased_running_var else var * n / (n - 1)
                put("running_var", c, (1 - step) * old_var + step * batch_var)

        if dy is not None:
            g = _numbers(dy[:, c])
            if relu:
                passes = [v > 0 for v in y] if mask is None else np.ravel(mask[:, c]).tolist()
                g = [d if passed else mp.zero for d, passed in zip(g, passes, strict=True)]
            total, along = mp.fsum(g), mp.fdot(g, normalised)
            through_statistics = [(total + h * along) / n if training else 0 for h in normalised]
            put("dx", c, [gain * invstd * (d - t) for d, t in zip(g, through_statistics, strict=True)])
            if weight is not None:
                put("dweight", c, along)
            if bias is not None:
                put("dbias", c, total)
            if z is not None:
                put("dz", c, g)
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
    samples, groups, members, image = view
    n, step = members * image, mp.mpf(momentum)

    def cells(tensor: Array | None, default: int, *shape: int) -> Array:
        numbers = [mp.mpf(default)] * int(np.prod(shape)) if tensor is None else _numbers(tensor)
        return np.array(numbers, dtype=object).reshape(shape)

    values, gradients, passed_on = (cells(t, 0, samples, groups, n) for t in (x, dy, dsum))
    values = values + cells(z, 0, samples, groups, n)
    gains, shifts = (
        cells(v, default, groups, members).repeat(image, 1) for v, default in ((weight, 1), (bias, 0))
    )
    normalised, dx = np.empty_like(values), np.empty_like(values)
    means, variances, invstds = (np.empty((samples, groups), dtype=object) for _ in range(3))
    for at in np.ndindex(samples, groups):
        means[at] = mp.fsum(values[at]) / n * centred
        variances[at] = mp.fsum((v - means[at]) ** 2 for v in values[at]) / n
        invstds[at] = 1 / mp.sqrt(variances[at] + eps)
        normalised[at] = [(v - means[at]) * invstds[at] for v in values[at]]
        g = gradients[at] * gains[at[1]]
        total, along = mp.fsum(g) * centred, mp.fdot(g, normalised[at])
        dx[at] = [invstds[at] * (d - (total + h * along) / n) for d, h in zip(g, normalised[at], strict=True)]

    out = {"y": (normalised * gains + shifts).reshape(x.shape), "save_invstd": invstds.ravel()}
    if centred:
        out["save_mean"] = means.ravel()
    if z is not None:
        out["x_plus_z"] = values.reshape(x.shape)
    if running_mean is not None:
        out["running_mean"] = cells(running_mean, 0, groups) * (1 - step) + means.sum(0) / samples * step
    if running_var is not None and (biased_running_var or n > 1):
        tracked = variances.sum(0) / samples * n / (n if biased_running_var else n - 1)
        out["running_var"] = cells(running_var, 0, groups) * (1 - step) + tracked * step
    if dy is not None:
        out["dx"] = (dx + passed_on).reshape(x.shape)
        if weight is not None:
            out["dweight"] = (gradients * normalised).reshape(view).sum(axis=(0, 3)).ravel()
        if bias is not None:
            out["dbias"] = gradients.reshape(view).sum(axis=(0, 3)).ravel()
        if z is not None:
            out["dz"] = out["dx"]
    return out
