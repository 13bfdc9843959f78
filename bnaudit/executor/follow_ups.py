"""Further calls that are made from a case, and judged by how their results differ from the first call's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bnaudit.cases.calls import EMPTY_BATCH, NON_FINITE, SAME_CALL, SMALLER_BATCHES, SMALLER_SIZES
from bnaudit.cases.case import Case, Outputs
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.floats.arrays import Array, decode, is_float, same_bits
from bnaudit.inputs.expansion import followed_up
from bnaudit.measure.repeats import RepeatScorer
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, FULL_SIZE, OUTPUTS, RUNNING_STATISTICS, SAVED_STATISTICS
from bnaudit.paths.user.reference import ReferenceScorer
from bnaudit.results import LIMIT, Measurement, OutputError
from bnaudit.results.measurement import FAULTS
from bnaudit.wording import joined

REPEATS = 4
_MOST_PARTS = 8  # of each size. In 16 bits, another order of summation changes few of a row's values


@dataclass(frozen=True)
class FirstCall:
    measurement: Measurement
    arrays: dict[str, Array]
    values: Callable[[], Case]  # its inputs, contiguous
    scorer: RepeatScorer | ReferenceScorer
    call: Callable[[Case | None], Outputs]  # calls the kernel in the same way, on these values or the same

    @property
    def main_output(self) -> str:
        """y; or the first that a user's reference gives."""
        return next(iter(self.measurement.outputs))


def second_call(first: FirstCall) -> Measurement:
    """The first call's measurement, with whatever an identical call did worse."""
    second, m = first.call(None), first.measurement
    differing = [
        name
        for name, array in first.arrays.items()
        if (again := second.arrays.get(name)) is None or not same_bits(array, again)
    ]
    if not differing:
        return m
    errors = first.scorer.score(second)
    m = m.but(repeatable=False, message=f"a second, identical call gave other bits in {joined(differing)}")
    # An output may not be offered the second time. One that is owed comes as None, which is a fault.
    pairs = {name: (before, errors.get(name, before)) for name, before in m.outputs.items()}
    for name, (before, after) in pairs.items():
        # Atomics make a sum's error vary from call to call, and that is not corrupted state.
        if before.verdict == "sound" and after.exceeds(LIMIT**2):
            return m.with_fault("second_call", f"{name} was sound on the first call and not on the second")
        if before.verdict == "lossy" and after.fault:
            words = f"{name} has a fault on the second call only: {FAULTS[after.fault]}"
            return m.with_fault("second_call", words)
    return m.with_errors({name: max(pair, key=lambda error: error.severity) for name, pair in pairs.items()})


def _same_calls(first: FirstCall) -> Measurement:
    return next(
        (m for m in (second_call(first) for _ in range(REPEATS)) if not m.repeatable), first.measurement
    )


def _parts(samples: int) -> Iterator[tuple[int, int]]:
    for size in (size for size in SMALLER_SIZES if size < samples):
        yield from ((start, start + size) for start in range(0, samples - size + 1, size)[-_MOST_PARTS:])


def _smaller_batches(first: FirstCall) -> Measurement:
    values, m, name = first.values(), first.measurement, first.main_output
    for start, stop in _parts(len(values.x)):
        y = first.call(values.samples(start, stop)).arrays[name]
        if y is None or not same_bits(y, first.arrays[name][start:stop]):
            words = f"a call on only x[{start}:{stop}] gives other bits in {name} than the call on all of x"
            return m.but(batch_invariant=False, message=words)
    return m


def _empty_batch(first: FirstCall) -> Measurement:
    """As in PyTorch, y and dx are empty, the parameters' gradients are 0, and nothing else changes."""
    values, errors = followed_up(first.values(), first.measurement.recipe), {}
    if isinstance(first.scorer, ReferenceScorer):
        if (scorer := first.scorer.on(values)).refusal:
            return first.measurement.but(skipped_follow_up=True)
        wrong = {name: error for name, error in scorer.score(first.call(values)).items() if error.exceeds()}
        return first.measurement.with_errors(
            {n: e.but(verdict="wrong", fault=EMPTY_BATCH) for n, e in wrong.items()}
        )
    for name, array in first.call(values).arrays.items():
        if name in SAVED_STATISTICS or (name in RUNNING_STATISTICS and not OPS[values.op].takes_empty_batch):
            continue
        expected = getattr(values, OUTPUTS[name].input)
        expected = decode(expected) * (name in RUNNING_STATISTICS)
        if array is None or array.shape != expected.shape:
            errors[name] = OutputError("wrong", fault=EMPTY_BATCH)
        elif (off := np.flatnonzero(decode(array) != expected)).size:
            got, exact = float(decode(array)[off[0]]), 0.0 + float(expected[off[0]])
            shown = got if np.isfinite(got) else None
            errors[name] = OutputError(
                "wrong", fault=EMPTY_BATCH, index=(int(off[0]),), got=shown, exact=exact
            )
    return first.measurement.with_errors(errors)


def _dependent(output: str, recipe: Recipe) -> Array:
    """Which of an output's elements belong to the row with the NaN or inf."""
    grouping, row = recipe.grouping, recipe.grouping.row_of(recipe.non_finite_at[0])
    is_own: Array = np.arange(grouping.rows) == row
    if output in FULL_SIZE:
        return np.asarray(grouping.from_rows(np.repeat(is_own[:, None], grouping.n, 1)))
    _, groups, members, _ = grouping.view
    return is_own if output in SAVED_STATISTICS else np.repeat(np.arange(groups) == row % groups, members)


def _must_show(first: FirstCall, recipe: Recipe) -> tuple[str, ...]:
    """The outputs that loss scaling looks at. A weight of 0 or a ReLU may rightly stop the value."""
    tensor, _ = NON_FINITE[recipe.follow_up]
    values = first.values()
    if values.weight is not None and not decode(values.weight).all():
        return ()
    if tensor == "dsum":
        return ("dx", "dz") if "x_plus_z" in first.arrays else ()
    if values.relu and tensor == "dy":
        return BACKWARD if any(first.arrays["y"][index] > 0 for index in recipe.non_finite_at) else ()
    if values.relu and not recipe.training and recipe.follow_up == "inf_in_x":
        return ()
    return BACKWARD if tensor == "dy" else ("y", "x_plus_z")


def _non_finite(first: FirstCall) -> Measurement:
    """The other rows must stay right, and the NaN or inf must show in its own."""
    m, recipe = first.measurement, first.measurement.recipe
    errors, others, must_show = {}, {}, _must_show(first, recipe)
    for name, array in first.call(followed_up(first.values(), recipe)).arrays.items():
        if array is None or name not in first.arrays or array.shape != first.arrays[name].shape:
            others[name] = array
            continue
        is_own = _dependent(name, recipe)
        others[name] = np.where(is_own, first.arrays[name], array)
        if name in must_show and is_float(array) and np.isfinite(decode(array[is_own])).all():
            errors[name] = OutputError("wrong", fault="vanished")
    for name, error in first.scorer.score(Outputs(others)).items():
        if error.exceeds(LIMIT**2) and name in m.outputs and not m.outputs[name].exceeds():
            errors[name] = error.but(verdict="wrong", fault="spread")
    return m.with_errors(errors)


def _can_tell(first: FirstCall) -> bool:
    """What is wrong on the first call would only be found again."""
    m, recipe = first.measurement, first.measurement.recipe
    if m.fault or m.outputs[first.main_output].fault:
        return False
    if recipe.follow_up == SAME_CALL:
        return True
    if recipe.follow_up == SMALLER_BATCHES:  # a batch norm in training is meant to depend on its batch
        return not (recipe.training and OPS[recipe.op].spans_batch)
    if recipe.follow_up in NON_FINITE and NON_FINITE[recipe.follow_up][0] not in first.values().tensors():
        return False
    shares_memory = recipe.strides.sharing != Strides()  # so other rows would hold the NaN too
    return m.verdict != "wrong" and not shares_memory


def follow_up(first: FirstCall) -> Measurement:
    """That of the recipe."""
    if not _can_tell(first):
        return first.measurement.but(skipped_follow_up=True)
    others = {SAME_CALL: _same_calls, SMALLER_BATCHES: _smaller_batches, EMPTY_BATCH: _empty_batch}
    return others.get(first.measurement.recipe.follow_up, _non_finite)(first)
