"""Judging a path's outputs on one case, with the fused loops."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache
from typing import Any

import numpy as np

from bnaudit.arrays import Array, decode, format_of, is_float, same_bits
from bnaudit.case import Case, Conventions
from bnaudit.errors import InputError
from bnaudit.formats import FP64
from bnaudit.measure.fused import formulas, passes, strips, tally, tiles
from bnaudit.outputs import BACKWARD, OUTPUT_NAMES, OUTPUTS, RUNNING_STATISTICS, STATISTICS
from bnaudit.results import LIMIT, OutputError

SAMPLE = 1 << 16  # about this many elements of a large output give its RMS, bias and histogram
LARGEST_INPUT = 2.0**160  # the sensitivities multiply several inputs, and must stay within float64
_TASK_ELEMENTS = 1 << 19
_SPARSE = 15
_TENSOR_OUTPUTS = strips.TENSORS[strips.Y :]  # in the order of their tallies
_COLUMNS = {
    "save_mean": formulas.MEAN,
    "save_invstd": formulas.INVSTD,
    "running_mean": formulas.NEW_MEAN,
    "running_var": formulas.NEW_VAR,
    "dweight": formulas.DWEIGHT,
    "dbias": formulas.DBIAS,
}
_INPUT_COLUMNS = {
    "weight": formulas.WEIGHT,
    "bias": formulas.BIAS,
    "running_mean": formulas.OLD_MEAN,
    "running_var": formulas.OLD_VAR,
}
_SUMS = (formulas.SUM_ABS_X, formulas.SUM_ABS_DY)
_INPUT_SIZES = np.array([*_SUMS, formulas.MAX_C, formulas.MAX_DY, *_INPUT_COLUMNS.values()])


class Scorer:
    """A case's exact statistics, computed once, against which any number of outputs can be judged.

    `threads` changes only the time taken, and which of several equally bad elements is named.
    `width` is the number of channels that the case's own stand for, if they are repeated to fill a wider one.
    """

    def __init__(
        self, case: Case, conventions: Conventions | None = None, threads: int = 1, width: int = 0
    ) -> None:
        self._shape = (case.x.shape[0], width or case.channels, *case.x.shape[2:])
        self._case, self._conventions, self._threads = case, conventions or Conventions(), threads
        self._sample_every = case.x.size // SAMPLE | 1
        self._settings = _settings(case, self._conventions)
        self._table = np.zeros((case.channels, formulas.COLUMNS))
        self._table[:, formulas.WEIGHT] = 1.0
        self._table[:, formulas.COPIES] = np.bincount(np.arange(width) % case.channels) if width else 1.0
        for name, column in _INPUT_COLUMNS.items():
            if (vector := getattr(case, name)) is not None:
                self._table[:, column] = decode(vector)
        # Behind a ReLU the gradient's sums depend on each kernel's own mask, so they wait for its outputs.
        self._run(passes.DEVIATIONS, self._table, {"x": case.x, "dy": None if case.relu else case.dy})
        self._check_inputs()

    def channel_statistics(self) -> dict[str, Array]:
        """The mean and variance that normalise each channel, and its largest |x - mean|."""
        columns = {"mean": formulas.MEAN, "var": formulas.VAR, "max_deviation": formulas.MAX_C}
        return {name: self._table[:, column].copy() for name, column in columns.items()}

    def score(
        self, outputs: Mapping[str, Array | None], *, any_format: bool = False
    ) -> dict[str, OutputError]:
        """Judge each output given. `any_format` lets an output come in another format than its input's."""
        case = self._case
        errors, arrays = {}, {}
        for name, array in outputs.items():
            if (
                name == "running_var"
                and case.training
                and case.n == 1
                and not self._conventions.biased_running_var
            ):
                continue  # n / (n - 1) has no value
            if fault := self._fault(name, array, any_format):
                errors[name] = OutputError("wrong", fault=fault)
            elif array is not None and (case.training or name not in STATISTICS):
                arrays[name] = array if array.flags.aligned else array.copy()
        if case.relu and "y" not in arrays:  # without y there is no mask to follow
            arrays = {name: array for name, array in arrays.items() if name not in BACKWARD}
        gradients = case.dy if any(name in BACKWARD for name in arrays) else None
        tensors = {
            "x": case.x,
            "dy": gradients,
            "z": case.z,
            **{name: arrays.get(name) for name in _TENSOR_OUTPUTS},
        }
        table = self._table
        if case.relu and gradients is not None:
            table = table.copy()
            self._run(passes.MASKED_GRADIENTS, table, tensors)
        errors |= self._judge_tensors(table, tensors) | self._judge_vectors(table, arrays)
        return {name: errors[name] for name in OUTPUT_NAMES if name in errors}

    def is_sound(self, name: str, outputs: Mapping[str, Array]) -> bool:
        """Whether one output is, in any format. This leaves out the others, and the sampled figures."""
        needed = outputs if self._case.relu else {n: array for n, array in outputs.items() if n == name}
        unsampled = copy(self)
        unsampled._sample_every = self._case.x.size | 1
        errors = unsampled.score(needed, any_format=True)
        return name in errors and not errors[name].exceeds()

    def _fault(self, name: str, array: Array | None, any_format: bool) -> str:
        if array is None:
            return "missing"
        model = getattr(self._case, OUTPUTS[name].input, None)
        if array.shape != ((self._case.channels,) if OUTPUTS[name].per_channel else self._case.x.shape):
            return "shape"
        if not is_float(array) or not (any_format or model is None or array.dtype == model.dtype):
            return "dtype"
        if name in RUNNING_STATISTICS and not self._case.training and model is not None:
            unchanged = same_bits(array, model) or np.array_equal(decode(array), decode(model))
            return "" if unchanged else "changed_in_eval"
        return ""

    def _check_inputs(self) -> None:
        case, table = self._case, self._table
        unread = [tensor for tensor in (case.z, case.dy if case.relu else None) if tensor is not None]
        # A NaN or inf in a tensor that was read has reached its sum of magnitudes.
        sizes = np.abs(table[:, _INPUT_SIZES])
        sizes[:, : len(_SUMS)] /= case.n
        sizes[:, -1] /= LARGEST_INPUT  # a variance is a square
        if not all(size <= LARGEST_INPUT for size in (sizes.max(), *map(_largest, unread))):
            names = [name for name, tensor in case.tensors().items() if not math.isfinite(_largest(tensor))]
            if names:
                raise InputError(
                    f"NaN or inf in the inputs ({', '.join(names)}), so there is no exact answer"
                )
            raise InputError("inputs larger than 2^160 are past what the reference can hold")
        channel = int(table[:, formulas.VAR].argmin())
        variance = table[channel, formulas.VAR]
        if variance < 0 or variance + case.eps < LARGEST_INPUT**-2:
            cause = f"channel {channel} has variance {variance:g} and eps is {case.eps:g}"
            raise InputError(f"{cause}, so there is no exact answer")

    def _run(self, step: int, table: Array, tensors: Mapping[str, Array | None]) -> list[Array]:
        """Take a step over every channel. Returns the tallies of each task, for JUDGE."""
        case = self._case
        listed = list(map(tiles.describe, map(tensors.get, strips.TENSORS)))
        group = tiles.group_size(listed, case.channels, self._threads)
        code = tiles.shared_code(listed)
        # Each task sets its records anew, which is slow. One thread takes tasks only to notice Ctrl-C.
        task_elements = _TASK_ELEMENTS * (1 if self._threads > 1 else 64)
        task_channels = group * max(1, task_elements // (group * case.n))
        sample_every = self._sample_every
        # A strip is screened once for each channel that is sampled, so those must be rare.
        across = tiles.goes_across(listed, case.n) and (step != passes.JUDGE or sample_every >= _SPARSE)
        outputs = [tensors.get(name) for name in _TENSOR_OUTPUTS] if step == passes.JUDGE else []
        formats = tuple(case.x.dtype if output is None else output.dtype for output in outputs)

        def task(first: int) -> Array:
            tallies = _blank_tallies(formats).copy()
            descriptors, space = np.array(listed, np.int64), strips.workspace(group)
            end = min(first + task_channels, case.channels)
            channels = first, end, group, across
            passes.run(descriptors, space, table, self._settings, tallies, channels, code, step, sample_every)
            return tallies

        firsts = range(0, case.channels, task_channels)
        if self._threads == 1 or len(firsts) == 1:
            return [task(first) for first in firsts]
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(task, firsts))

    def _judge_tensors(self, table: Array, tensors: Mapping[str, Array | None]) -> dict[str, OutputError]:
        given = {name: row for row, name in enumerate(_TENSOR_OUTPUTS) if tensors[name] is not None}
        parts = self._run(passes.JUDGE, table, tensors) if given else []
        return {
            name: _output_error(_merged([part[row] for part in parts]), self._shape, name)
            for name, row in given.items()
        }

    def _judge_vectors(self, table: Array, arrays: Mapping[str, Array]) -> dict[str, OutputError]:
        columns = {name: column for name, column in _COLUMNS.items() if name in arrays}
        if not columns:
            return {}
        if self._conventions.saves_variance and "save_invstd" in columns:
            columns["save_invstd"] = formulas.VAR
        got = _as_rows([arrays[name] for name in columns])
        tallies = _blank_tallies(tuple(arrays[name].dtype for name in columns)).copy()
        at = np.array(list(columns.values()), np.int64)
        passes.judge_vectors(got, at, table, self._settings, tallies, strips.workspace(0))
        return {
            name: _output_error(row, self._shape[1:2], name)
            for name, row in zip(columns, tallies, strict=True)
        }


def _settings(case: Case, conventions: Conventions) -> Array:
    """What the compiled loops need to know of the case, as one row."""
    data, accumulator = case.format, case.format.accumulator
    settings = np.zeros(formulas.SETTINGS)
    settings[formulas.N] = case.n
    settings[formulas.EPS] = case.eps
    settings[formulas.MOMENTUM] = case.momentum
    settings[formulas.TRAINING] = case.training
    settings[formulas.RELU] = case.relu
    settings[formulas.PRECISE] = data == FP64
    settings[formulas.BIASED] = conventions.biased_running_var
    settings[formulas.WEIGHTS_OLD] = conventions.momentum_weights_old
    settings[formulas.U] = accumulator.unit_roundoff
    settings[formulas.TINY] = accumulator.smallest_normal
    settings[formulas.DATA_ROUNDOFF] = data.unit_roundoff
    settings[formulas.DATA_SMALLEST_NORMAL] = data.smallest_normal
    settings[formulas.KINK] = data.smallest_normal * data.unit_roundoff  # half the smallest subnormal
    return settings


def warm_up() -> None:
    """Compile the scorer now, or load it from the cache."""
    case = Case(np.eye(2))
    Scorer(case).score({"save_mean": case.x[0]})


def _as_rows(vectors: list[Array]) -> Array:
    if all(vector.dtype == vectors[0].dtype for vector in vectors):
        return decode(np.array(vectors))
    return np.array([decode(vector) for vector in vectors])


def _largest(tensor: Array) -> float:
    """The largest magnitude, or NaN, without a temporary of the tensor's size."""
    if tensor.itemsize == 2:  # read as integers, the largest bit patterns of each sign are the largest values
        ends = np.array([tensor.view(np.int16).max(), tensor.view(np.uint16).max()]).astype(np.uint16)
        return float(np.abs(decode(ends.view(tensor.dtype))).max())
    return float(np.abs([tensor.min(), tensor.max()]).max())


@cache
def _blank_tallies(dtypes: tuple[np.dtype[Any], ...]) -> Array:
    tallies = np.zeros((len(dtypes), tally.FIELDS))
    for row, dtype in zip(tallies, dtypes, strict=True):
        fmt = format_of(np.empty(0, dtype))
        row[tally.UNIT_ROUNDOFF] = fmt.unit_roundoff
        row[tally.SMALLEST_NORMAL] = fmt.smallest_normal
        row[tally.OVERFLOW] = fmt.largest + fmt.unit_roundoff * 2.0**fmt.max_exponent
    return tallies


def _merged(parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    stacked = np.array(parts)
    merged: Array = stacked[np.argmax(stacked[:, tally.BADNESS])].copy()
    maxima, sums = slice(tally.RATIO, tally.BADNESS), slice(tally.NON_FINITE, tally.HISTOGRAM)
    merged[maxima], merged[sums] = stacked[:, maxima].max(axis=0), stacked[:, sums].sum(axis=0)
    merged.view(np.int64)[tally.HISTOGRAM :] = stacked.view(np.int64)[:, tally.HISTOGRAM :].sum(axis=0)
    return merged


def _figures(*values: float) -> list[float]:
    """Round to four digits, which are all that anyone reads, and keep stored runs small."""
    if not sum(map(abs, values)) < tally.CEILING:
        values = tuple(value if value < tally.CEILING else tally.CEILING for value in values)
    return list(map(float, ("%.4g " * len(values) % values).split()))


def _norm_ratio(squared_error: float, squared_exact: float) -> float:
    """Beside an answer that is all zeros, any error counts as the whole of it."""
    return math.sqrt(squared_error / squared_exact) if squared_exact else float(squared_error > 0)


def _output_error(row: Array, shape: tuple[int, ...], name: str) -> OutputError:
    counts = row[: tally.HISTOGRAM].tolist()
    histogram = row[tally.HISTOGRAM : -1].view(np.int64)
    histogram = histogram[: (len(histogram.tobytes().rstrip(b"\0")) + 7) // 8].tolist()  # less the last zeros
    sampled = sum(histogram) or 1
    index, position = [], int(counts[tally.POSITION])
    for size in shape[:1:-1]:
        position, at = divmod(position, size)
        index.append(at)
    channel, ratio, got = int(counts[tally.CHANNEL]), counts[tally.RATIO], counts[tally.GOT]
    non_finite = int(counts[tally.NON_FINITE])
    rounded_ratio, max_abs, max_rel, max_ulp, size_ulps, rms_abs, rms_rel, rms_ulp, bias_ulp = _figures(
        counts[tally.RATIO],
        counts[tally.MAX_ABS],
        counts[tally.MAX_REL],
        counts[tally.MAX_ULP],
        counts[tally.SIZE_ULPS],
        math.sqrt(counts[tally.SQUARES_ABS] / sampled),
        math.sqrt(counts[tally.SQUARES_REL] / sampled),
        math.sqrt(counts[tally.SQUARES_ULP] / sampled),
        counts[tally.SIGNED_ULP] / sampled,
    )
    relative, rounding = _figures(
        _norm_ratio(counts[tally.SQUARED_ERROR], counts[tally.SQUARED_EXACT]),
        _norm_ratio(counts[tally.SAMPLED_ROUNDING], counts[tally.SAMPLED_EXACT]) if name == "y" else 0.0,
    )
    return OutputError(
        verdict="wrong" if non_finite or counts[tally.IS_WRONG] else "lossy" if ratio > LIMIT else "sound",
        ratio=ratio if rounded_ratio <= LIMIT < ratio else rounded_ratio,  # a failure stays over the limit
        fault="non_finite" if non_finite else "",
        size_ulps=size_ulps,
        elements=math.prod(shape),
        non_finite=non_finite,
        overflowed=int(counts[tally.OVERFLOWED]),
        ill_conditioned=int(counts[tally.ILL_CONDITIONED]),
        relative=relative,
        rounding=rounding,
        max_abs=max_abs,
        max_rel=max_rel,
        max_ulp=max_ulp,
        rms_abs=rms_abs,
        rms_rel=rms_rel,
        rms_ulp=rms_ulp,
        bias_ulp=bias_ulp,
        histogram=tuple(histogram),
        index=(position, channel, *reversed(index)) if len(shape) > 1 else (channel,),
        got=got if math.isfinite(got) else None,
        exact=counts[tally.EXACT],
    )
