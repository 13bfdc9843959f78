"""Exact values and sensitivities, for one channel and for one row of its elements.

A channel is a row of float64 with the columns below. A column marked * is a double-double, and takes two.
With the setting PRECISE, which fp64 data needs, single elements are double-doubles too.
"""

import math

from bnaudit import jit
from bnaudit.jit import Pointer
from bnaudit.measure.fused import double_double as dd
from bnaudit.measure.fused.double_double import Pair
from bnaudit.results import LIMIT

WEIGHT, BIAS, OLD_MEAN, OLD_VAR = range(4)
# Sums and maxima over the channel, with c = x - mean. The first four are starred.
SUM_X, SUM_CC, SUM_DY, SUM_DY_C = range(4, 12, 2)
SUM_ABS_X, SUM_ABS_CX, SUM_ABS_DY, SUM_ABS_DY_X, SUM_ABS_DY_C, MAX_C, MAX_DY = range(12, 19)
MEAN_DY, MEAN_DY_XH = 19, 21  # *
R_UPPER, RHO, MEAN_ABS_DY, MEAN_DY_S_XH = range(23, 27)
# Each per-channel output takes four columns: its exact value*, its sensitivity and the least size it has.
MEAN, VAR, INVSTD, NEW_MEAN, NEW_VAR, DWEIGHT, DBIAS = range(27, 55, 4)
SENSITIVITY, LEAST_SIZE = 2, 3
COLUMNS = 55

# The settings of a case, as float64.
N, EPS, MOMENTUM, U, TINY, TRAINING, RELU, PRECISE, BIASED, WEIGHTS_OLD, KINK = range(11)
DATA_ROUNDOFF, DATA_SMALLEST_NORMAL, SETTINGS = range(11, 14)

Reference = tuple[Pointer, Pointer, Pointer]  # rows of exact values, their low parts, and sensitivities


@jit.strict
def pair(channel: Pointer, column: int) -> Pair:
    return channel[column], channel[column + 1]


@jit.strict
def _put(channel: Pointer, column: int, value: Pair) -> None:
    channel[column], channel[column + 1] = value


@jit.strict
def _put_output(channel: Pointer, column: int, exact: Pair, sensitivity: float, least_size: float) -> None:
    _put(channel, column, exact)
    channel[column + SENSITIVITY], channel[column + LEAST_SIZE] = sensitivity, least_size


@jit.strict
def _accumulate(channel: Pointer, column: int, value: Pair) -> None:
    _put(channel, column, dd.add(pair(channel, column), value))


@jit.strict
def add_precisely(
    channel: Pointer, column: int, x: Pointer, dy: Pointer, count: int, high: Pointer, low: Pointer
) -> None:
    """Add a row to one of the four starred sums. `high` and `low` are scratch rows."""
    mean = pair(channel, MEAN)
    if column in (SUM_X, SUM_DY):
        values = x if column == SUM_X else dy
        for i in range(count):
            high[i], low[i] = values[i], 0.0
    else:
        squared = column == SUM_CC
        for i in range(count):
            c, gradient = dd.subtract((x[i], 0.0), mean), (dy[i], 0.0)
            high[i], low[i] = dd.multiply(c, c if squared else gradient)
    _accumulate(channel, column, dd.total(high, low, count))


@jit.reordered
def add_values(channel: Pointer, x: Pointer, count: int, precise: bool) -> None:
    total = total_abs = 0.0
    for i in range(count):
        total += x[i]
        total_abs += abs(x[i])
    channel[SUM_ABS_X] += total_abs
    if not precise:
        _accumulate(channel, SUM_X, (total, 0.0))


@jit.strict
def settle_mean(channel: Pointer, settings: Pointer) -> None:
    if settings[TRAINING]:
        _put_output(
            channel, MEAN, dd.divide(pair(channel, SUM_X), settings[N]), channel[SUM_ABS_X] / settings[N], 0.0
        )
    else:
        _put_output(channel, MEAN, (channel[OLD_MEAN], 0.0), abs(channel[OLD_MEAN]), 0.0)


@jit.reordered
def add_deviations(channel: Pointer, x: Pointer, count: int, precise: bool) -> None:
    mean, largest = channel[MEAN], channel[MAX_C]
    squares = abs_cx = 0.0
    for i in range(count):
        c = x[i] - mean
        squares += c * c
        abs_cx += abs(c * x[i])
        largest = jit.maximum(largest, abs(c))
    channel[SUM_ABS_CX] += abs_cx
    channel[MAX_C] = largest
    if not precise:
        _accumulate(channel, SUM_CC, (squares, 0.0))


@jit.strict
def _settle_running(
    channel: Pointer, settings: Pointer, column: int, old: float, batch: int, gain: Pair
) -> None:
    step = settings[MOMENTUM]
    kept = dd.multiply(dd.two_sum(1.0, -step), (old, 0.0))
    exact = dd.add(kept, dd.multiply(dd.multiply(pair(channel, batch), gain), (step, 0.0)))
    sensitivity = abs(old) + step * gain[0] * channel[batch + SENSITIVITY]
    # Such a kernel is given 1 - momentum, and rounding that costs u times the statistic.
    if settings[WEIGHTS_OLD]:
        sensitivity += gain[0] * abs(channel[batch])
    _put_output(channel, column, exact, sensitivity, step * channel[batch + LEAST_SIZE])


@jit.strict
def settle_variance(channel: Pointer, settings: Pointer) -> None:
    n, eps, slack = settings[N], settings[EPS], LIMIT * settings[U]
    var, s_var = (channel[OLD_VAR], 0.0), channel[OLD_VAR]
    if settings[TRAINING]:
        var, s_mean = dd.divide(pair(channel, SUM_CC), n), channel[MEAN + SENSITIVITY]
        s_var = 2 * channel[SUM_ABS_CX] / n + var[0] + slack * (s_mean * s_mean)
    # The floor matters only for eps = 0, where a variance lost in rounding has no bound on its inverse root.
    r_upper = 1 / math.sqrt(max(max(0.0, var[0] - slack * s_var) + eps, 1e-40 * var[0]))
    channel[R_UPPER], channel[RHO] = r_upper, 1 + s_var * r_upper * r_upper / 2
    channel[MEAN + LEAST_SIZE] = math.sqrt(var[0])
    _put_output(channel, VAR, var, s_var, eps)  # a variance is only ever used with eps added
    _put_output(channel, INVSTD, dd.inverse_sqrt(dd.add(var, (eps, 0.0))), r_upper * channel[RHO], 0.0)
    bessel = (1.0, 0.0) if settings[BIASED] or n == 1 else dd.divide((n, 0.0), n - 1)
    _settle_running(channel, settings, NEW_MEAN, channel[OLD_MEAN], MEAN, (1.0, 0.0))
    _settle_running(channel, settings, NEW_VAR, channel[OLD_VAR], VAR, bessel)


@jit.reordered
def add_gradients(channel: Pointer, x: Pointer, dy: Pointer, count: int, precise: bool) -> None:
    mean, largest = channel[MEAN], channel[MAX_DY]
    total = along = abs_dy = abs_dy_x = abs_dy_c = 0.0
    for i in range(count):
        product = dy[i] * (x[i] - mean)
        total += dy[i]
        along += product
        abs_dy += abs(dy[i])
        abs_dy_x += abs(dy[i] * x[i])
        abs_dy_c += abs(product)
        largest = jit.maximum(largest, abs(dy[i]))
    channel[SUM_ABS_DY] += abs_dy
    channel[SUM_ABS_DY_X] += abs_dy_x
    channel[SUM_ABS_DY_C] += abs_dy_c
    channel[MAX_DY] = largest
    if not precise:
        _accumulate(channel, SUM_DY, (total, 0.0))
        _accumulate(channel, SUM_DY_C, (along, 0.0))


@jit.strict
def settle_gradients(channel: Pointer, settings: Pointer) -> None:
    n, abs_dy = settings[N], channel[SUM_ABS_DY]
    dweight = dd.multiply(pair(channel, SUM_DY_C), pair(channel, INVSTD))
    s_dweight = channel[R_UPPER] * (channel[SUM_ABS_DY_X] + channel[MEAN + SENSITIVITY] * abs_dy)
    s_dweight += channel[INVSTD] * channel[RHO] * channel[SUM_ABS_DY_C]
    _put_output(channel, DWEIGHT, dweight, s_dweight, channel[MAX_DY])
    _put_output(channel, DBIAS, pair(channel, SUM_DY), abs_dy, channel[MAX_DY])
    if settings[TRAINING]:  # in eval these stay 0, and dx is just dy scaled
        _put(channel, MEAN_DY, dd.divide(pair(channel, SUM_DY), n))
        _put(channel, MEAN_DY_XH, dd.divide(dweight, n))
        channel[MEAN_ABS_DY], channel[MEAN_DY_S_XH] = abs_dy / n, s_dweight / n


@jit.reordered
def forward_row(channel: Pointer, x: Pointer, z: Pointer, count: int, out: Reference) -> None:
    """BN(x) + z, before any ReLU."""
    exact, _, sensitivity = out
    weight, bias, mean = channel[WEIGHT], channel[BIAS], channel[MEAN]
    gain, by_x, rho = weight * channel[INVSTD], abs(weight) * channel[R_UPPER], channel[RHO]
    base = by_x * channel[MEAN + SENSITIVITY] + abs(bias)
    for i in range(count):
        value, added = x[i], z[i]
        scaled = (value - mean) * gain
        exact[i] = scaled + bias + added
        sensitivity[i] = by_x * abs(value) + rho * abs(scaled) + base + abs(added)


@jit.strict
def refine_forward_row(channel: Pointer, x: Pointer, z: Pointer, count: int, out: Reference) -> None:
    exact, low, _ = out
    mean, bias = pair(channel, MEAN), channel[BIAS]
    gain = dd.multiply(pair(channel, INVSTD), (channel[WEIGHT], 0.0))
    for i in range(count):
        scaled = dd.multiply(dd.subtract((x[i], 0.0), mean), gain)
        exact[i], low[i] = dd.add(scaled, dd.two_sum(bias, z[i]))


@jit.reordered
def backward_row(
    channel: Pointer, settings: Pointer, x: Pointer, dy: Pointer, count: int, out: Reference
) -> None:
    """dx. Its sensitivity is regrouped by |x|, |c|, |dy| and |dx|, with s_xh spelled out."""
    exact, _, sensitivity = out
    mean, invstd, r_upper, rho = channel[MEAN], channel[INVSTD], channel[R_UPPER], channel[RHO]
    mean_dy, slope, gain = channel[MEAN_DY], channel[MEAN_DY_XH] * invstd, channel[WEIGHT] * invstd
    by_dy = abs(channel[WEIGHT]) * r_upper * settings[TRAINING]
    by_s_xh = by_dy * (abs(channel[MEAN_DY_XH]) + LIMIT * settings[U] * channel[MEAN_DY_S_XH])
    by_x = by_s_xh * r_upper
    by_c = (by_s_xh * rho + by_dy * channel[MEAN_DY_S_XH]) * invstd
    if not settings[PRECISE]:  # fp64's would be subnormal, which is slow, and far below the other terms
        by_c += settings[TINY] * settings[TRAINING]
    base = by_dy * channel[MEAN_ABS_DY] + by_x * channel[MEAN + SENSITIVITY]
    for i in range(count):
        value, gradient = x[i], dy[i]
        c = value - mean
        dx = gain * (gradient - mean_dy - c * slope)
        exact[i] = dx
        sensitivity[i] = base + by_x * abs(value) + by_c * abs(c) + by_dy * abs(gradient) + rho * abs(dx)


@jit.strict
def refine_backward_row(channel: Pointer, x: Pointer, dy: Pointer, count: int, out: Reference) -> None:
    exact, low, _ = out
    mean, mean_dy, invstd = pair(channel, MEAN), pair(channel, MEAN_DY), pair(channel, INVSTD)
    slope, gain = dd.multiply(pair(channel, MEAN_DY_XH), invstd), dd.multiply(invstd, (channel[WEIGHT], 0.0))
    for i in range(count):
        along = dd.multiply(dd.subtract((x[i], 0.0), mean), slope)
        exact[i], low[i] = dd.multiply(dd.subtract(dd.subtract((dy[i], 0.0), mean_dy), along), gain)


@jit.strict
def mask_gradient(
    settings: Pointer,
    before_relu: Pointer,
    sensitivity: Pointer,
    y: Pointer,
    dz: Pointer,
    dy: Pointer,
    count: int,
) -> None:
    """Zero dy where the ReLU is shut. `dz` is the kernel's own, or its y again where it gave none.

    The kernel's mask stands within the allowance of the kink, and wherever it agrees with the kernel's own y,
    since that error is already charged to y.
    """
    slack, kink = LIMIT * settings[U], LIMIT * settings[TINY] + settings[KINK]
    for i in range(count):
        kernel_open = dz[i] != 0
        trusted = (abs(before_relu[i]) <= slack * sensitivity[i] + kink) | (kernel_open == (y[i] > 0))
        is_open = kernel_open if trusted else before_relu[i] > 0
        dy[i] = dy[i] if is_open else 0.0


@jit.strict
def rectify(exact: Pointer, low: Pointer, count: int) -> None:
    for i in range(count):
        is_open = exact[i] > 0
        exact[i], low[i] = exact[i] if is_open else 0.0, low[i] if is_open else 0.0
