"""The passes over a case. Each call takes a range of channels, so that threads can share one case.

Those for the mean, and for the variance and the gradients' sums, run once. The last runs for each path.
"""

from bnaudit.floats.arrays import Array
from bnaudit.measure.compiled import formulas as f
from bnaudit.measure.compiled import strips, tally, tiles
from bnaudit.measure.compiled.affine import Affine, placed
from bnaudit.measure.compiled.lanes import WIDTH, larger
from bnaudit.measure.compiled.strips import DX, DY, DZ, Strip, X, Y, descriptor, has
from bnaudit.measure.compiled.tiles import PITCH, TILE
from bnaudit.system import jit
from bnaudit.system.jit import Pointer

# The steps, and how many of the tensors each reads.
VALUES, DEVIATIONS, MASKED_GRADIENTS, JUDGE = range(4)
_READS = (X + 1, DY + 1, DZ + 1, DX + 1)
Share = tuple[
    int, int, int, bool
]  # the first channel, the end, those in a group, and if strips may go across
How = tuple[
    int, int, int
]  # the format that the tensors share, the last step, and one tile in how many to sample


@jit.inlined
def _prepare(work: int, row: int, channel: Pointer, settings: Pointer, step: int) -> None:
    strips.set_mean(work, row, channel)
    if step >= MASKED_GRADIENTS:
        strips.set_form(work, row, Y, f.y_form(channel))
        strips.set_form(work, row, DZ, f.dz_form())
        strips.set_form(work, row, DX, f.dx_form(channel, settings))
        for output in range(Y, DX + 1):
            strips.kept(work, row, output)[tally.COPIES] = channel[f.COPIES]


@jit.strict
def _take(
    code: int, strip: Strip, step: int, channel: int, settings: Pointer, tallies: int, place: strips.Place
) -> None:
    if not strip.across and strip.positions % WIDTH:
        code = jit.ANY_CODE
    if strip.is_gated:
        strips.set_gate(code, strip, settings)
    if step == VALUES:
        strips.add_values(code, strip, channel, settings[f.PRECISE] != 0)
    elif step != JUDGE:
        strips.add_deviations(code, strip, channel, settings[f.PRECISE] != 0)
        strips.add_roundings(strip, strip.affine, settings)
    else:
        for output in range(Y, DX + 1):
            if has(strip.tensors, output):
                strips.judge(code, strip, output, settings, tallies, place)
        strips.add_terms(code, strip, strip.affine, settings)


@jit.strict
def _close(work: int, channel: Pointer, settings: Pointer, tallies: int, row: int) -> None:
    weight, y_size = abs(channel[f.WEIGHT]), channel[f.Y_SIZE]
    if settings[f.RELU]:  # z and the ReLU can hide how large the batch norm itself is
        y_size = weight * larger(channel[f.MAX_C] * channel[f.INVSTD], 1.0) + abs(channel[f.BIAS])
    sizes = (y_size, 0.0, weight * channel[f.INVSTD] * channel[f.MAX_DY])
    for output in range(Y, DX + 1):
        counts = jit.f64_at(tallies + 8 * tally.FIELDS * (output - Y))
        tally.close_channel(counts, strips.kept(work, row, output), settings, sizes[output - Y])


@jit.inlined
def _run(
    descriptors: Array,
    space: Array,
    table: int,
    settings_row: Array,
    tally_rows: Array,
    share: Share,
    how: How,
    affine: Affine | None,
) -> None:
    """Fill in the table's sums, or with JUDGE tally y, dz and dx.

    DEVIATIONS takes VALUES first, a group at a time, so that the second reading is from the cache.
    """
    code, last_step, every = how
    tensors, work = jit.address(descriptors), jit.address(space)
    settings, tallies = jit.f64_at(jit.address(settings_row)), jit.address(tally_rows)
    (first, end, group, may_go_across), n = share, int(settings[f.N])
    tiles_in_channel = (n + TILE - 1) // TILE
    is_gated = last_step >= MASKED_GRADIENTS and settings[f.RELU] != 0 and has(tensors, DY)
    while first < end:
        channels = min(group, end - first)
        across = may_go_across and channels >= WIDTH
        width = WIDTH if across else 1
        channels -= channels % width  # the rest make a group of their own
        for step in range(VALUES if last_step == DEVIATIONS else last_step, last_step + 1):
            for row in range(channels):
                _prepare(work, row, jit.f64_at(table + 8 * f.COLUMNS * (first + row)), settings, step)
            start = 0
            while start < n:
                count = min(tiles.span(descriptor(tensors, X), start) if group == 1 else TILE, n - start)
                for index in range(_READS[step]):
                    if has(tensors, index):
                        staging = work + strips.STAGING + 8 * PITCH * index * max(group, tiles.ALONE)
                        tiles.stage(
                            descriptor(tensors, index), staging, (first, channels, start, count), across
                        )
                # Each strip asks memory for its share of the next tile's copies.
                next_channel = first if start + count < n else first + channels
                ahead = start + count if start + count < n else 0
                share_ahead = (min(TILE, n - ahead) + channels - 1) // channels
                for row in range(0, channels, width):
                    until = min(ahead + share_ahead, n)
                    for index in range(_READS[step]):
                        if descriptor(tensors, index)[tiles.IS_COPY]:
                            tiles.look_ahead(descriptor(tensors, index), next_channel, channels, ahead, until)
                    ahead, sampled = until, 0
                    serial = (first + row) * tiles_in_channel + start // TILE
                    for bit in range(0 if step != JUDGE else WIDTH if across else (count + TILE - 1) // TILE):
                        sampled |= int(serial == int((serial + 0.5) / every) * every) << bit
                        serial += tiles_in_channel if across else 1
                    channel_at = table + 8 * f.COLUMNS * (first + row)
                    weights = placed(affine, first + row, start, count * (step != VALUES), n, channel_at)
                    strip = Strip(tensors, work, row, count, across, is_gated, weights)
                    _take(code, strip, step, channel_at, settings, tallies, (first + row, start, sampled))
                start += count
            for row in range(channels):
                channel = jit.f64_at(table + 8 * f.COLUMNS * (first + row))
                if step == VALUES:
                    f.settle_mean(channel, settings)
                elif step == DEVIATIONS:
                    f.settle_variance(channel, settings)
                    if affine is None:  # a row has no running statistics of its own
                        f.settle_updates(channel, settings)
                if step == JUDGE:
                    _close(work, channel, settings, tallies, row)
                elif step != VALUES and has(tensors, DY):
                    f.settle_gradients(channel, settings)
        first += channels


@jit.entry
def run(
    descriptors: Array, space: Array, table: Array, settings: Array, tallies: Array, share: Share, how: How
) -> None:
    _run(descriptors, space, jit.address(table), settings, tallies, share, how, None)


@jit.entry
def run_affine(
    descriptors: Array,
    space: Array,
    table: Array,
    settings: Array,
    tallies: Array,
    share: Share,
    how: How,
    affine: Affine,
) -> None:
    """Here the table has only the rows of `share`."""
    start = jit.address(table) - 8 * f.COLUMNS * share[0]
    _run(descriptors, space, start, settings, tallies, share, how, affine)


@jit.entry
def settle_averages(table: Array, settings: Array, samples: int) -> None:
    for row in range(len(table)):
        channel = jit.f64_at(jit.address(table) + 8 * f.COLUMNS * row)
        f.settle_averages(channel, jit.f64_at(jit.address(settings)), samples)


@jit.entry
def judge_vectors(
    got: Array, columns: Array, table: Array, settings_row: Array, tallies: Array, work: Array, first: int
) -> None:
    """Tally each row of `got`, a per-channel output as float64, against its column of the table.

    Each row of `got` has a second, with what declared roundings may cost it. The table starts at `first`.
    """
    settings, scratch = jit.f64_at(jit.address(settings_row)), jit.address(work)
    kept, bins = strips.kept(scratch, 0, Y), jit.i64_at(scratch + strips.BINS)
    outputs, _, channels = got.shape
    for output in range(outputs):
        address = jit.address(tallies) + 8 * tally.FIELDS * output
        counts = jit.f64_at(address)
        for c in range(channels):
            at = jit.address(table) + 8 * (f.COLUMNS * c + columns[output])
            given = jit.address(got) + 8 * (2 * output * channels + c)
            value, excused = jit.f64_at(given), jit.f64_at(given + 8 * channels)
            reference = jit.f64_at(at), jit.f64_at(at + 8), jit.f64_at(at + 8 * f.SENSITIVITY), excused
            kept[tally.COPIES] = jit.f64_at(jit.address(table))[f.COLUMNS * c + f.COPIES]
            tally.examine(counts, kept, settings, value, reference, (first + c, 0, 1))
            tally.sample(address, kept, value, reference, bins, 1)
            tally.close_channel(counts, kept, settings, jit.f64_at(at)[f.LEAST_SIZE])
