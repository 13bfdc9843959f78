"""The passes over a case. Each call takes a range of channels, so that threads can share one case."""

import math

import numpy as np

from bnaudit import jit
from bnaudit.arrays import Array
from bnaudit.jit import Pointer
from bnaudit.measure.fused import formulas as f
from bnaudit.measure.fused import tally, tiles
from bnaudit.measure.fused.tiles import ADDRESS, DESCRIPTOR, PITCH, TILE

TENSORS = ("x", "dy", "z", "y", "dz", "dx")
X, DY, Z, Y, DZ, DX = range(len(TENSORS))
# The workspace has a row for each tensor, then these, then the tiles. KEPT holds the per-channel tallies.
EXACT, LOW, SENSITIVITY, BINS, KEPT = range(len(TENSORS), len(TENSORS) + 5)
ROWS = KEPT + math.ceil(3 * tiles.GROUP * tally.PER_CHANNEL / PITCH)

# The steps, and how many of the TENSORS each reads.
VALUES, DEVIATIONS, MASKED_GRADIENTS, JUDGE = range(4)
_READS = (X + 1, DY + 1, DZ + 1, DX + 1)


def workspace(group: int) -> Array:
    space = np.empty(PITCH * (ROWS + len(TENSORS) * group))
    space[: PITCH * ROWS] = 0.0  # an absent z reads as zeros, as does the low part of a plain float64
    return space


@jit.strict
def _tensor(tensors: int, index: int) -> Pointer:
    return jit.i64_at(tensors + 8 * DESCRIPTOR * index)


@jit.strict
def _row(work: int, index: int) -> Pointer:
    return jit.f64_at(work + 8 * PITCH * index)


@jit.strict
def _kept(work: int, row: int, output: int) -> Pointer:
    return jit.f64_at(work + 8 * (PITCH * KEPT + tally.PER_CHANNEL * (3 * row + output - Y)))


@jit.inlined
def _forward(tensors: int, work: int, channel: Pointer, settings: Pointer, count: int) -> None:
    """Leave y in the reference rows, and mask dy."""
    x, z = _row(work, X), _row(work, Z)
    reference = exact, low, sensitivity = _row(work, EXACT), _row(work, LOW), _row(work, SENSITIVITY)
    f.forward_row(channel, x, z, count, reference)
    if settings[f.PRECISE]:
        f.refine_forward_row(channel, x, z, count, reference)
    if settings[f.RELU]:
        if _tensor(tensors, DY)[ADDRESS]:
            witness = _row(work, DZ if _tensor(tensors, DZ)[ADDRESS] else Y)
            f.mask_gradient(settings, exact, sensitivity, _row(work, Y), witness, _row(work, DY), count)
        f.rectify(exact, low, count)


@jit.inlined
def _sum_row(work: int, channel: Pointer, settings: Pointer, count: int, step: int, gradients: bool) -> None:
    x, dy, precise = _row(work, X), _row(work, DY), settings[f.PRECISE] != 0
    if step == VALUES:
        f.add_values(channel, x, count, precise)
    elif step == DEVIATIONS:
        f.add_deviations(channel, x, count, precise)
    if gradients:
        f.add_gradients(channel, x, dy, count, precise)
    if precise:
        first = f.SUM_X + 2 * step  # each step's own starred sum comes next; the gradients' two are last
        for column in range(first, f.SUM_DY_C + 1 if gradients else first + 1, 2):
            f.add_precisely(channel, column, x, dy, count, _row(work, EXACT), _row(work, LOW))


@jit.inlined
def _judge_row(
    tensors: int,
    work: int,
    channel: Pointer,
    settings: Pointer,
    tallies: int,
    row: int,
    where: tuple[int, int, int],
    sampled: bool,
) -> None:
    """Tally y, which the reference rows hold already, then dz and dx."""
    x, dy, count = _row(work, X), _row(work, DY), where[2]
    reference = exact, low, sensitivity = _row(work, EXACT), _row(work, LOW), _row(work, SENSITIVITY)
    for output in range(Y, DX + 1):
        if _tensor(tensors, output)[ADDRESS] == 0:
            continue
        if output == DZ:
            for i in range(count):
                exact[i], low[i], sensitivity[i] = dy[i], 0.0, abs(dy[i])
        elif output == DX:
            f.backward_row(channel, settings, x, dy, count, reference)
            if settings[f.PRECISE]:
                f.refine_backward_row(channel, x, dy, count, reference)
        address, got = tallies + 8 * tally.FIELDS * (output - Y), _row(work, output)
        counts, kept = jit.f64_at(address), _kept(work, row, output)
        if not tally.screen(counts, kept, settings, got, reference, count):
            tally.examine(counts, kept, settings, got, reference, where)
        if sampled:
            tally.sample(address, got, reference, jit.i64_at(work + 8 * PITCH * BINS), count)


@jit.strict
def _close(work: int, channel: Pointer, settings: Pointer, tallies: int, row: int) -> None:
    weight = y_size = abs(channel[f.WEIGHT])
    if settings[f.RELU]:  # z and the ReLU can hide how large the batch norm itself is
        y_size = weight * jit.maximum(1.0, channel[f.MAX_C] * channel[f.INVSTD]) + abs(channel[f.BIAS])
    sizes = (y_size, 0.0, weight * channel[f.INVSTD] * channel[f.MAX_DY])
    for output in range(Y, DX + 1):
        counts = jit.f64_at(tallies + 8 * tally.FIELDS * (output - Y))
        tally.close_channel(counts, _kept(work, row, output), settings, sizes[output - Y])


@jit.entry
def run(
    descriptors: Array,
    space: Array,
    table_rows: Array,
    settings_row: Array,
    tally_rows: Array,
    first: int,
    end: int,
    group: int,
    last_step: int,
    every: int,
) -> None:
    """Fill in the table's sums, or with JUDGE tally y, dz and dx, sampling one row in `every`.

    DEVIATIONS takes VALUES first, a group at a time, so that the second reading is from the cache.
    """
    tensors, work, table = jit.address(descriptors), jit.address(space), jit.address(table_rows)
    settings, tallies = jit.f64_at(jit.address(settings_row)), jit.address(tally_rows)
    n = int(settings[f.N])
    tiles_in_channel = (n + TILE - 1) // TILE
    for first_channel in range(first, end, group):
        channels = min(group, end - first_channel)
        for step in range(VALUES if last_step == DEVIATIONS else last_step, last_step + 1):
            gradients = step != VALUES and _tensor(tensors, DY)[ADDRESS] != 0
            for tile in range(tiles_in_channel):
                start, count = tile * TILE, min(TILE, n - tile * TILE)
                for index in range(_READS[step]):
                    staging = work + 8 * PITCH * (ROWS + index * group)
                    tiles.stage(_tensor(tensors, index), staging, first_channel, channels, start, count)
                # Each row asks memory for its share of the next tile.
                next_channel = first_channel if start + TILE < n else first_channel + group
                ahead = start + TILE if start + TILE < n else 0
                share = (min(TILE, n - ahead) + channels - 1) // channels
                for row in range(channels):
                    c, until = first_channel + row, min(ahead + share, n)
                    for index in range(_READS[step]):
                        tiles.widen(_tensor(tensors, index), row, count, _row(work, index))
                        tiles.look_ahead(_tensor(tensors, index), next_channel, channels, ahead, until)
                    ahead, channel = until, jit.f64_at(table + 8 * f.COLUMNS * c)
                    if step >= MASKED_GRADIENTS and _tensor(tensors, Y)[ADDRESS]:
                        _forward(tensors, work, channel, settings, count)
                    if step == JUDGE:
                        sampled = (c * tiles_in_channel + tile) % every == 0
                        _judge_row(tensors, work, channel, settings, tallies, row, (c, start, count), sampled)
                    else:
                        _sum_row(work, channel, settings, count, step, gradients)
            for row in range(channels):
                channel = jit.f64_at(table + 8 * f.COLUMNS * (first_channel + row))
                if step == VALUES:
                    f.settle_mean(channel, settings)
                elif step == DEVIATIONS:
                    f.settle_variance(channel, settings)
                if step == JUDGE:
                    _close(work, channel, settings, tallies, row)
                elif gradients:
                    f.settle_gradients(channel, settings)


@jit.entry
def judge_vectors(
    got: Array, columns: Array, table: Array, settings_row: Array, tallies: Array, work: Array
) -> None:
    """Tally each row of `got`, a per-channel output as float64, against its column of the table."""
    settings, scratch = jit.f64_at(jit.address(settings_row)), jit.address(work)
    kept, bins = _row(scratch, KEPT), jit.i64_at(scratch + 8 * PITCH * BINS)
    outputs, channels = got.shape
    for output in range(outputs):
        address = jit.address(tallies) + 8 * tally.FIELDS * output
        counts = jit.f64_at(address)
        for c in range(channels):
            at = jit.address(table) + 8 * (f.COLUMNS * c + columns[output])
            reference = jit.f64_at(at), jit.f64_at(at + 8), jit.f64_at(at + 8 * f.SENSITIVITY)
            value = jit.f64_at(jit.address(got) + 8 * (output * channels + c))
            tally.examine(counts, kept, settings, value, reference, (c, 0, 1))
            tally.sample(address, value, reference, bins, 1)
            tally.close_channel(counts, kept, settings, jit.f64_at(at)[f.LEAST_SIZE])
