"""Judging a path's outputs on one case, with the compiled loops."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np

from bnaudit.cases.case import Case, Conventions
from bnaudit.errors import InputError
from bnaudit.floats.arrays import Array, decode, is_float, same_bits
from bnaudit.floats.formats import FP64
from bnaudit.measure.compiled import formulas, passes, strips, tiles
from bnaudit.measure.error_metrics import blank_tallies, merged, output_error
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, OUTPUT_NAMES, OUTPUTS, RUNNING_STATISTICS, STATISTICS
from bnaudit.results import OutputError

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
        self._settings = settings_of(case, self._conventions)
        self._table = np.zeros((case.channels, formulas.COLUMNS))
        self._table[:, formulas.WEIGHT] = 1.0
        self._table[:, formulas.COPIES] = np.bincount(np.arange(width) % case.channels) if width else 1.0
        for name, column in _INPUT_COLUMNS.items():
            if (vector := getattr(case, name)) is not None:
                self._table[:, column] = decode(vector)
        self._table[:, formulas.Y_SIZE] = np.abs(self._table[:, formulas.WEIGHT])
        # Behind a ReLU the gradient's sums depend on each kernel's own mask, so they wait for its outputs.
        self._run(passes.DEVIATIONS, self._table, {"x": case.x, "dy": None if case.relu else case.dy})
        self._check_sizes(0.0, case.z, case.dy if case.relu else None)
        self._check_table(self._table)

    def channel_statistics(self) -> dict[str, Array]:
        """The mean and variance that normalise each channel, and its largest |x - mean|."""
        columns = {"mean": formulas.MEAN, "var": formulas.VAR, "max_deviation": formulas.MAX_C}
        return {name: self._table[:, column].copy() for name, column in columns.items()}

    def largest_offset(self) -> float:
        """|mean| / sqrt(var + eps), of the worst channel."""
        exact = self.channel_statistics()
        return float(np.max(abs(exact["mean"]) / np.sqrt(exact["var"] + self._case.eps)))

    def score(
        self, outputs: Mapping[str, Array | None], *, any_format: bool = False
    ) -> dict[str, OutputError]:
        """Judge each output given. `any_format` lets an output come in another format than its input's."""
        case, (errors, arrays) = self._case, self._usable(outputs, any_format)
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

    def _usable(
        self, outputs: Mapping[str, Array | None], any_format: bool
    ) -> tuple[dict[str, OutputError], dict[str, Array]]:
        """The outputs that have a fault, and those that are left to judge."""
        case = self._case
        errors, arrays = {}, {}
        for name, array in outputs.items():
            if (
                name == "running_var"
                and case.training
                and case.n == 1
                and not self._conventions.biased_running_var
            ):
                # n / (n - 1) has no value, so any number will do. A NaN would stay in the layer for good.
                if array is not None and is_float(array) and not np.isfinite(decode(array)).all():
                    errors[name] = OutputError("wrong", fault="single_value")
                continue
            if fault := self._fault(name, array, any_format):
                errors[name] = OutputError("wrong", fault=fault)
            elif array is not None and (case.training or name not in STATISTICS):
                arrays[name] = array if array.flags.aligned else array.copy()
        return errors, arrays

    def is_sound(self, name: str, outputs: Mapping[str, Array]) -> bool:
        """Whether one output is, in any format. This leaves out the others, and the sampled figures."""
        needed = {n: array for n, array in outputs.items() if n in (name, "x_plus_z") or self._case.relu}
        unsampled = copy(self)
        unsampled._sample_every = self._case.x.size | 1
        errors = unsampled.score(needed, any_format=True)
        return name in errors and not errors[name].exceeds()

    def _fault(self, name: str, array: Array | None, any_format: bool) -> str:
        if array is None:
            return "missing"
        model = getattr(self._case, OUTPUTS[name].input, None)
        if array.shape != self._case.shape_of(name):
            return "shape"
        # Some keep the residual stream in fp32.
        any_format |= name == "x_plus_z" and array.dtype == self._case.format.accumulator.long_name
        # What is rounded before the weight is not cast again, so it is promoted to the weight's dtype.
        if name == "y" and self._conventions.rounds_before_weight and self._case.weight is not None:
            any_format |= array.dtype == self._case.weight.dtype
        if not is_float(array) or not (any_format or model is None or array.dtype == model.dtype):
            return "dtype"
        if name in RUNNING_STATISTICS and not self._case.training and model is not None:
            unchanged = same_bits(array, model) or np.array_equal(decode(array), decode(model))
            return "" if unchanged else "changed_in_eval"
        return ""

    def _check_sizes(self, largest: float, *unread: Array | None) -> None:
        if not all(
            size <= LARGEST_INPUT for size in (largest, *(_largest(t) for t in unread if t is not None))
        ):
            names = [name for name, t in self._case.tensors().items() if not math.isfinite(_largest(t))]
            if names:
                raise InputError(
                    f"NaN or inf in the inputs ({', '.join(names)}), so there is no exact answer"
                )
            raise InputError("inputs larger than 2^160 are past what the reference can hold")

    def _check_table(self, table: Array, first: int = 0) -> None:
        case = self._case
        # A NaN or inf in a tensor that was read has reached its sum of magnitudes.
        sizes = np.abs(table[:, _INPUT_SIZES])
        sizes[:, : len(_SUMS)] /= case.n
        sizes[:, -1] /= LARGEST_INPUT  # a variance is a square
        self._check_sizes(sizes.max())
        channel = int(table[:, formulas.VAR].argmin())
        variance = table[channel, formulas.VAR]
        if variance < 0 or variance + case.eps < LARGEST_INPUT**-2:
            cause = f"{OPS[case.op].unit} {first + channel} has variance {variance:g} and eps is {case.eps:g}"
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
            tallies = blank_tallies(formats).copy()
            descriptors, space = np.array(listed, np.int64), strips.workspace(group)
            end = min(first + task_channels, case.channels)
            channels = first, end, group, across
            passes.run(
                descriptors, space, table, self._settings, tallies, channels, (code, step, sample_every)
            )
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
            name: output_error(merged([part[row] for part in parts]), self._shape, name)
            for name, row in given.items()
        }

    def _judge_vectors(self, table: Array, arrays: Mapping[str, Array]) -> dict[str, OutputError]:
        tallies = self._tally_vectors(table, arrays)
        return {name: output_error(row, self._shape[1:2], name) for name, row in tallies.items()}

    def _tally_vectors(
        self,
        table: Array,
        arrays: Mapping[str, Array],
        first: int = 0,
        excused: Mapping[str, Array] | None = None,
    ) -> dict[str, Array]:
        columns = {name: column for name, column in _COLUMNS.items() if name in arrays}
        if not columns:
            return {}
        if self._conventions.saves_variance and "save_invstd" in columns:
            columns["save_invstd"] = formulas.VAR
        got = np.zeros((len(columns), 2, len(table)))
        got[:, 0] = _as_rows([arrays[name] for name in columns])
        for row, name in enumerate(columns if excused else ()):
            got[row, 1] = (excused or {}).get(name, 0.0)
        tallies = blank_tallies(tuple(arrays[name].dtype for name in columns)).copy()
        at = np.array(list(columns.values()), np.int64)
        passes.judge_vectors(got, at, table, self._settings, tallies, strips.workspace(0), first)
        return dict(zip(columns, tallies, strict=True))


def settings_of(case: Case, conventions: Conventions) -> Array:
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
    settings[formulas.CENTRED] = OPS[case.op].centred
    settings[formulas.DECLARED_ROUNDOFF] = data.unit_roundoff * conventions.rounds_before_weight
    settings[formulas.HAS_BIAS] = case.bias is not None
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
