"""The scorer for the ops whose statistics are each sample's own. The loops are batch norm's."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bnaudit.cases.case import Case, Conventions
from bnaudit.floats.arrays import Array, decode, encode, same_bits
from bnaudit.measure.compiled import affine, formulas, passes, strips, tiles
from bnaudit.measure.compiled import double_double as dd
from bnaudit.measure.compiled.lanes import WIDTH
from bnaudit.measure.error_metrics import blank_tallies, merged, output_error
from bnaudit.measure.scorer import SAMPLE, Scorer, settings_of
from bnaudit.norms.ops import unravelled
from bnaudit.norms.outputs import BACKWARD, GRADIENT_SUMS, OUTPUT_NAMES, RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.results import OutputError

# Rows are taken so many at a time: they are then still in the cache, and their table stays small.
_BATCH_ELEMENTS, _BATCH_ROWS = 1 << 18, 2048
_SLOTS = {"y": "y", "x_plus_z": "dz", "dx": "dx"}  # where the loops have each full-size output
_STATISTICS = slice(formulas.MEAN, formulas.INVSTD)  # the mean and the variance, with their sensitivities


def scorer_for(
    case: Case, conventions: Conventions | None = None, threads: int = 1, width: int = 0
) -> Scorer:
    return (Scorer if case.grouping.spans_batch else RowScorer)(case, conventions, threads, width)


@dataclass(frozen=True)
class _Share:
    """What one thread found in its rows."""

    tallies: Array  # of the full-size outputs
    saved: list[dict[str, Array]]  # those of the saved statistics, for each batch of rows
    sums: Array
    statistics: list[Array]
    largest_xh: float
    copies: int  # of each of its rows, in a case whose samples repeat


def _total(high: Array, low: Array) -> tuple[Array, Array]:
    """Double-doubles, summed along their first axis."""
    while len(high) > 1:
        half, odd = divmod(len(high), 2)
        pair = dd.add((high[:half], low[:half]), (high[half : 2 * half], low[half : 2 * half]))
        high, low = (
            np.concatenate([part, rest[len(rest) - odd :]])
            for part, rest in zip(pair, (high, low), strict=True)
        )
    return high[0], low[0]


def _copied(sums: Array, copies: int) -> list[Array]:
    """Terms whose total is so many copies of the sums. Each is exact, since its factor is a power of two."""
    return [sums * 2.0**bit for bit in range(copies.bit_length()) if copies >> bit & 1]


class RowScorer(Scorer):
    """It keeps no table, which for a million rows would not fit. Each call of `score` takes the sums anew."""

    def __init__(
        self, case: Case, conventions: Conventions | None = None, threads: int = 1, width: int = 0
    ) -> None:
        self._samples = width or len(case.x)  # of the whole case, if this is one copy
        self._case, self._conventions, self._threads = case, conventions or Conventions(), threads
        self._shape, self._grouping = case.x.shape, case.grouping
        self._all_rows = self._grouping.rows // len(case.x) * self._samples
        self._sample_every = case.x.size // SAMPLE | 1
        self._settings = settings_of(case, self._conventions)
        self._x = case.x
        if case.z is not None:
            self._x = decode(case.x) + decode(case.z)
            self._x = encode(self._x, case.format) if self._conventions.rounds_sum else self._x
        self._x = self._rows(self._x)
        groups = self._grouping.view[1]
        weight = np.ones(case.channels) if case.weight is None else decode(case.weight)
        bias = np.zeros(case.channels) if case.bias is None else decode(case.bias)
        one = float(self._conventions.one_plus_weight and case.weight is not None)
        vectors = np.array([one + weight, bias, one + np.abs(weight)])
        self._check_sizes(np.abs(vectors).max(), case.running_mean, case.running_var, case.dsum)
        self._largest_weights = vectors[affine.SIZE].reshape(groups, -1).max(1)
        self._parameters = np.pad(vectors, ((0, 0), (0, WIDTH)))

    def _rows(self, tensor: Array) -> Array:
        """As the (N, C, ...) tensor of a batch norm over one sample."""
        return np.asarray(self._grouping.as_rows(tensor))[None]

    def channel_statistics(self) -> dict[str, Array]:
        rows = np.concatenate([part for share in self._shares({}, True) for part in share.statistics])
        return {"mean": rows[:, 0], "var": rows[:, formulas.VAR - formulas.MEAN]}

    def score(
        self, outputs: Mapping[str, Array | None], *, any_format: bool = False
    ) -> dict[str, OutputError]:
        errors, arrays = self._usable(outputs, any_format)
        dz = arrays.pop("dz", None)
        shares = self._shares(arrays, not arrays.keys().isdisjoint(RUNNING_STATISTICS))
        for row, name in enumerate(_SLOTS):
            if name in arrays:
                errors[name] = self._in_own_axes(merged([share.tallies[row] for share in shares]), name)
        for name in arrays.keys() & SAVED_STATISTICS:
            parts = [batch[name] for share in shares for batch in share.saved]
            errors[name] = output_error(merged(parts), (self._all_rows,), name)
        errors |= self._judge_parameters(shares, arrays)
        if dz is not None:  # it has the value of dx, and usually its very bits
            alone = {"dx": dz, **{name: arrays[name] for name in arrays.keys() & {"x_plus_z"}}}
            is_same = "dx" in arrays and same_bits(dz, arrays["dx"])
            errors["dz"] = (
                errors["dx"]
                if is_same
                else self.score(alone, any_format=True).get("dx", OutputError("sound"))
            )
        left_out = BACKWARD if self._overflows_as_declared(shares) else ()
        return {name: errors[name] for name in OUTPUT_NAMES if name in errors and name not in left_out}

    def _overflows_as_declared(self, shares: list[_Share]) -> bool:
        """Whether a product that is declared to be rounded to the data's format may be too large for it."""
        if not self._conventions.rounds_before_weight or self._case.dy is None:
            return False
        factor = max(self._largest_weights.max(), *(share.largest_xh for share in shares))
        return bool(np.abs(decode(self._case.dy)).max() * factor > self._case.format.largest)

    def _in_own_axes(self, tally: Array, name: str) -> OutputError:
        error = output_error(tally, self._x.shape, name)
        flat = error.index[1] * self._grouping.n + error.index[2]
        elements = error.elements // self._shape[0] * self._samples
        return error.but(index=unravelled(flat, self._shape), elements=elements)

    def _shares(self, arrays: Mapping[str, Array], keeps_statistics: bool) -> list[_Share]:
        case, rows = self._case, self._grouping.rows
        dy = case.dy if not arrays.keys().isdisjoint(BACKWARD) else None
        given = {"dy": dy, "z": case.dsum if "x_plus_z" in arrays else None}
        given |= {slot: arrays.get(name) for name, slot in _SLOTS.items()}
        tensors = {"x": self._x, **{name: self._rows(t) for name, t in given.items() if t is not None}}
        count = max(1, min(self._threads, rows, case.x.size // _BATCH_ELEMENTS))
        # The rows before the last copy's end have one more copy than the others.
        ends = sorted({self._all_rows % rows, *(rows * k // count for k in range(count + 1))})
        spans = [range(*pair) for pair in pairwise(ends)]
        if count == 1:
            return [self._share(span, tensors, arrays, keeps_statistics) for span in spans]
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda span: self._share(span, tensors, arrays, keeps_statistics), spans))

    def _copies(self, span: range) -> int:
        return len(range(span.start, self._all_rows, self._grouping.rows))

    def _batches(self, span: range) -> Iterator[tuple[range, Array]]:
        """Each few rows, with a blank table for them."""
        step = max(1, min(_BATCH_ROWS, _BATCH_ELEMENTS // self._grouping.n))
        for first in span[::step]:
            own = range(first, min(first + step, span.stop))
            table = np.zeros((len(own), formulas.COLUMNS))
            table[:, formulas.WEIGHT], table[:, formulas.COPIES] = 1.0, self._copies(span)
            table[:, formulas.Y_SIZE] = self._largest_weights.take(
                np.arange(own.start, own.stop) % len(self._largest_weights)
            )
            yield own, table

    def _share(
        self, span: range, tensors: Mapping[str, Array], arrays: Mapping[str, Array], keeps_statistics: bool
    ) -> _Share:
        _, groups, members, image = self._grouping.view
        listed = list(map(tiles.describe, map(tensors.get, strips.TENSORS)))
        group, code = tiles.group_size(listed, len(span), 1), tiles.shared_code(listed)
        descriptors, space = np.array(listed, np.int64), strips.workspace(group)
        tallies = blank_tallies(
            tuple(tensors.get(slot, self._case.x).dtype for slot in _SLOTS.values())
        ).copy()
        blocks = members if image > 1 else math.ceil(members / WIDTH)
        has_sums = not arrays.keys().isdisjoint(GRADIENT_SUMS)
        # A row's last lanes may run on into the blocks that follow, and add zeros there.
        sums = np.zeros(((groups * blocks + WIDTH) * has_sums, affine.SUMS, WIDTH))
        spread = np.zeros((len(self._parameters), affine.STRIP))
        addresses = self._parameters.ctypes.data, spread.ctypes.data, sums.ctypes.data * has_sums
        weights = affine.Affine(*addresses, self._parameters.strides[0], groups, blocks, image, 0, 0)
        saved, statistics, largest_xh = [], [], 0.0
        for own, table in self._batches(span):
            share = own.start, own.stop, group, False
            for step in (passes.DEVIATIONS, passes.JUDGE):
                how = code, step, self._sample_every
                passes.run_affine(descriptors, space, table, self._settings, tallies, share, how, weights)
                if step == passes.DEVIATIONS:
                    self._check_table(table, own.start)
            saved.append(
                self._tally_vectors(
                    table,
                    {n: arrays[n][own.start : own.stop] for n in SAVED_STATISTICS if n in arrays},
                    own.start,
                )
            )
            if keeps_statistics:
                statistics.append(table[:, _STATISTICS].copy())
            largest_xh = max(largest_xh, (table[:, formulas.MAX_C] * table[:, formulas.INVSTD]).max())
        return _Share(tallies, saved, sums[: groups * blocks], statistics, largest_xh, self._copies(span))

    def _judge_parameters(self, shares: list[_Share], arrays: Mapping[str, Array]) -> dict[str, OutputError]:
        """The outputs that are sums over every sample."""
        case, (_, groups, members, image) = self._case, self._grouping.view
        if not (judged := {n: arrays[n] for n in (*RUNNING_STATISTICS, *GRADIENT_SUMS) if n in arrays}):
            return {}
        table, excused = np.zeros((case.channels, formulas.COLUMNS)), {}
        table[:, formulas.COPIES] = 1.0
        if not judged.keys().isdisjoint(GRADIENT_SUMS):
            parts = [(term, share) for share in shares for term in _copied(share.sums, share.copies)]
            sums = np.array([term for term, _ in parts])  # by part, block, kind and lane
            sums[:, :, affine.MAX_DY] = [share.sums[:, affine.MAX_DY] for _, share in parts]
            if image > 1:
                sums = sums.transpose(2, 0, 3, 1).reshape(affine.SUMS, -1, case.channels)
            else:
                sums = sums.transpose(2, 0, 1, 3).reshape(affine.SUMS, len(parts), groups, -1)[..., :members]
                sums = sums.reshape(affine.SUMS, len(parts), case.channels)
            for column, at, size in (
                (formulas.DWEIGHT, affine.DWEIGHT, affine.S_DWEIGHT),
                (formulas.DBIAS, affine.DBIAS, affine.S_DBIAS),
            ):
                figures = *_total(sums[at], sums[at + 1]), sums[size].sum(0), sums[affine.MAX_DY].max(0)
                table[:, column : column + 4] = np.transpose(figures)
            shifts = sums[[affine.SHIFT_BY_XH, affine.SHIFT_BY_PRODUCT]].sum(1)
            excused["dweight"] = np.abs(shifts).max(0) + sums[affine.UNSURE].sum(0)
        if not judged.keys().isdisjoint(RUNNING_STATISTICS):
            terms = (t for share in shares for t in _copied(np.concatenate(share.statistics), share.copies))
            each = np.concatenate(list(terms)).reshape(-1, groups, 2, 4)
            totals = *_total(each[..., 0], each[..., 1]), each[..., 2].sum(0), each[..., 3].sum(0)
            table[:, _STATISTICS] = np.stack(totals, -1).reshape(groups, -1)
            for name, column in zip(RUNNING_STATISTICS, (formulas.OLD_MEAN, formulas.OLD_VAR), strict=True):
                table[:, column] = 0.0 if getattr(case, name) is None else decode(getattr(case, name))
            passes.settle_averages(table, self._settings, self._all_rows // groups)
        tallies = self._tally_vectors(table, judged, 0, excused)
        return {name: output_error(tally, (case.channels,), name) for name, tally in tallies.items()}
