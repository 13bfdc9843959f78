"""Exact values and sensitivities, for one channel and for lanes of its elements.

A channel is a row of float64 with the columns below. A column marked * is a double-double, and takes two.
With the setting PRECISE, which fp64 data needs, single elements are double-doubles too.
"""

import math

from bnaudit.measure.compiled import double_double as dd
from bnaudit.measure.compiled import lanes
from bnaudit.measure.compiled.double_double import Pair
from bnaudit.measure.compiled.lanes import Lanes, Mask
from bnaudit.results import LIMIT
from bnaudit.system import jit
from bnaudit.system.jit import Pointer

WEIGHT, BIAS, OLD_MEAN, OLD_VAR = range(4)
# Sums and maxima over the channel, with c = x - mean. The first four are starred.
SUM_X, SUM_CC, SUM_DY, SUM_DY_C = range(4, 12, 2)
SUM_ABS_X, SUM_ABS_CX, SUM_ABS_DY, SUM_ABS_DY_X, SUM_ABS_DY_C, MAX_C, MAX_DY = range(12, 19)
MEAN_DY, MEAN_DY_XH = 19, 21  # *
R_UPPER, RHO, MEAN_ABS_DY, MEAN_DY_S_XH = range(23, 27)
# Each per-channel output takes four columns: its exact value*, its sensitivity and the least size it has.
MEAN, VAR, INVSTD, NEW_MEAN, NEW_VAR, DWEIGHT, DBIAS = range(27, 55, 4)
SENSITIVITY, LEAST_SIZE = 2, 3
COPIES, Y_SIZE = 55, 56  # how many channels it stands for, and the least size that y has
# How far a declared rounding of g = weight * dy moves the sums of g and g * c, and bounds for unsure terms.
G_SHIFT, G_C_SHIFT, G_UNSURE, G_C_UNSURE, COLUMNS = range(57, 62)

# The settings of a case, as float64.
N, EPS, MOMENTUM, U, TINY, TRAINING, RELU, PRECISE, BIASED, WEIGHTS_OLD, KINK = range(11)
DATA_ROUNDOFF, DATA_SMALLEST_NORMAL, CENTRED, DECLARED_ROUNDOFF, HAS_BIAS, SETTINGS = range(11, 17)

# y, dz and dx have one form, where c = x - mean, and v is z for y and dy for the others:
#     exact = outer * (v - shift + slope * c)
#     sensitivity = base + by_x * |x| + by_c * |c| + by_v * |v| + by_exact * |exact|
Factors = tuple[Pair, Pair, Pair]  # outer, shift, slope
Weights = tuple[Lanes, Lanes, Lanes, Lanes, Lanes]  # base, by_x, by_c, by_v, by_exact
Form = tuple[Factors, Weights]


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
def settle_mean(channel: Pointer, settings: Pointer) -> None:
    if settings[TRAINING] and settings[CENTRED]:
        _put_output(
            channel, MEAN, dd.divide(pair(channel, SUM_X), settings[N]), channel[SUM_ABS_X] / settings[N], 0.0
        )
    else:
        _put_output(channel, MEAN, (channel[OLD_MEAN], 0.0), abs(channel[OLD_MEAN]), 0.0)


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


@jit.strict
def settle_averages(channel: Pointer, settings: Pointer, samples: int) -> None:
    """For an instance norm, from the sums of each sample's mean and variance."""
    for column in (MEAN, VAR):
        sizes = channel[column + SENSITIVITY] / samples, channel[column + LEAST_SIZE] / samples
        _put_output(channel, column, dd.divide(pair(channel, column), float(samples)), sizes[0], sizes[1])
    settle_updates(channel, settings)


@jit.strict
def settle_updates(channel: Pointer, settings: Pointer) -> None:
    n = settings[N]
    bessel = (1.0, 0.0) if settings[BIASED] or n == 1 else dd.divide((n, 0.0), n - 1)
    _settle_running(channel, settings, NEW_MEAN, channel[OLD_MEAN], MEAN, (1.0, 0.0))
    _settle_running(channel, settings, NEW_VAR, channel[OLD_VAR], VAR, bessel)


@jit.strict
def settle_gradients(channel: Pointer, settings: Pointer) -> None:
    n, abs_dy = settings[N], channel[SUM_ABS_DY]
    dweight = dd.multiply(pair(channel, SUM_DY_C), pair(channel, INVSTD))
    s_dweight = channel[R_UPPER] * (channel[SUM_ABS_DY_X] + channel[MEAN + SENSITIVITY] * abs_dy)
    s_dweight += channel[INVSTD] * channel[RHO] * channel[SUM_ABS_DY_C]
    _put_output(channel, DWEIGHT, dweight, s_dweight, channel[MAX_DY])
    _put_output(channel, DBIAS, pair(channel, SUM_DY), abs_dy, channel[MAX_DY])
    if settings[TRAINING]:  # in eval these stay 0, and dx is just dy scaled
        _put(channel, MEAN_DY_XH, dd.divide(dweight, n))
        channel[MEAN_DY_S_XH] = s_dweight / n
    if settings[TRAINING] and settings[CENTRED]:
        _put(channel, MEAN_DY, dd.divide(pair(channel, SUM_DY), n))
        channel[MEAN_ABS_DY] = abs_dy / n


@jit.strict
def y_form(channel: Pointer) -> Form:
    """BN(x) + z, before any ReLU."""
    weight, bias = channel[WEIGHT], channel[BIAS]
    gain, by_x = dd.multiply(pair(channel, INVSTD), (weight, 0.0)), abs(weight) * channel[R_UPPER]
    base = by_x * channel[MEAN + SENSITIVITY] + abs(bias)
    return ((1.0, 0.0), (-bias, 0.0), gain), (base, by_x, channel[RHO] * abs(gain[0]), 1.0, 0.0)


@jit.strict
def dz_form() -> Form:
    return ((1.0, 0.0), (0.0, 0.0), (0.0, 0.0)), (0.0, 0.0, 0.0, 1.0, 0.0)


@jit.strict
def dx_form(channel: Pointer, settings: Pointer) -> Form:
    """Its sensitivity is regrouped by |x|, |c|, |dy| and |dx|, with s_xh spelled out."""
    invstd, r_upper, rho = pair(channel, INVSTD), channel[R_UPPER], channel[RHO]
    gain, slope = dd.multiply(invstd, (channel[WEIGHT], 0.0)), dd.multiply(pair(channel, MEAN_DY_XH), invstd)
    by_dy = abs(channel[WEIGHT]) * r_upper * settings[TRAINING]
    by_s_xh = by_dy * (abs(channel[MEAN_DY_XH]) + LIMIT * settings[U] * channel[MEAN_DY_S_XH])
    by_x = by_s_xh * r_upper
    by_c = (by_s_xh * rho + by_dy * channel[MEAN_DY_S_XH]) * invstd[0]
    if not settings[PRECISE]:  # fp64's would be subnormal, which is slow, and far below the other terms
        by_c += settings[TINY] * settings[TRAINING]
    base = by_dy * channel[MEAN_ABS_DY] + by_x * channel[MEAN + SENSITIVITY]
    return (gain, pair(channel, MEAN_DY), (-slope[0], -slope[1])), (base, by_x, by_c, by_dy, rho)


@jit.contracted
def evaluate(form: Form, mean: Lanes, x: Lanes, v: Lanes) -> tuple[Lanes, Lanes]:
    """The exact values, to float64, and their sensitivities."""
    (outer, shift, slope), (base, by_x, by_c, by_v, by_exact) = form
    c = x - mean
    exact = outer[0] * (v - shift[0] + slope[0] * c)
    return exact, base + by_x * abs(x) + by_c * abs(c) + by_v * abs(v) + by_exact * abs(exact)


@jit.strict
def evaluate_precisely(form: Form, mean: Pair, x: Lanes, v: Pair) -> Pair:
    outer, shift, slope = form[0]
    zero = lanes.full(0.0)
    along = dd.multiply(dd.subtract((x, zero), mean), slope)
    return dd.multiply(dd.add(dd.subtract(v, shift), along), outer)


@jit.contracted
def is_open(settings: Pointer, before_relu: Lanes, sensitivity: Lanes, y: Lanes, dz: Lanes) -> Mask:
    """Where the ReLU lets dy through. `dz` is the kernel's own, or its y again where it gave none.

    The kernel's mask stands within the allowance of the kink, and wherever it agrees with the kernel's own y,
    since that error is already charged to y.
    """
    slack, kink = LIMIT * settings[U], LIMIT * settings[TINY] + settings[KINK]
    kernel_open = dz != 0.0
    trusted = (abs(before_relu) <= slack * sensitivity + kink) | (kernel_open == (y > 0.0))
    return lanes.choose(trusted, kernel_open, before_relu > 0.0)
