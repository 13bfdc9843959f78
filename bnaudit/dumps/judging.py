"""Judging the tensors of one call: `bnaudit.check`, and `bnaudit check FILE`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import hypothesis
import numpy as np

from bnaudit.cases.case import Conventions
from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.diagnose.error_pattern import pattern_of
from bnaudit.diagnose.lab import Trial
from bnaudit.dumps import names, reading
from bnaudit.dumps.foreign_keys import doubtful_settings, without_foreign
from bnaudit.dumps.hints import UNMASKING, hints
from bnaudit.dumps.judgement import Judgement
from bnaudit.dumps.settings import CallSettings
from bnaudit.dumps.to_case import AssembledCall, assemble, is_torch, to_array
from bnaudit.dumps.unused_keys import Unread, absent_outputs, ask_about_dy
from bnaudit.errors import InputError, unknown
from bnaudit.floats.arrays import Array, format_of, same_bits
from bnaudit.floats.formats import parse_format
from bnaudit.measure.row_scorer import scorer_for
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import BACKWARD, GRADIENT_OF, OUTPUTS, RUNNING_STATISTICS
from bnaudit.norms.tensor_names import SETTINGS, recognise
from bnaudit.results import Measurement, OutputError, PathInfo, Plan, worst_verdict
from bnaudit.results.case_errors import CaseErrors, CoarseError
from bnaudit.results.coverage import Coverage
from bnaudit.results.measurement import why_inconclusive
from bnaudit.results.strictness import Strictness
from bnaudit.system.machine import keeping_subnormals, usable_cores
from bnaudit.wording import joined

_KEYS_SHOWN = 12
_MOST_FOR_A_PATTERN = 1 << 18  # elements, since that takes whole tensors in float64


def named_arrays(
    found: Mapping[str, list[str]], values: Mapping[str, Any], settings: CallSettings
) -> dict[str, Array]:
    """One array for each name. Two keys may share a name only if they hold the same."""
    arrays = {}
    for name, keys in found.items():
        first, *others = (to_array(name, values[key], settings) for key in keys)
        if not all(same_bits(first, other) for other in others):
            advice = f"choose with --key {name}={keys[0]}" if settings.from_terminal else "give only one"
            raise InputError(f"{name} is ambiguous: {' and '.join(keys[:_KEYS_SHOWN])} differ; {advice}")
        arrays[name] = first
    for name in arrays.keys() & names.FULL_SIZE_KEYS:
        if "y" in arrays and arrays[name].shape == (1, *arrays["y"].shape):  # np.savez(input=(x,))
            arrays[name] = arrays[name][0]
    return arrays


def _with_stored(
    settings: CallSettings, found: Mapping[str, list[str]], values: Mapping[str, Any]
) -> CallSettings:
    for name in (name for name in SETTINGS if name in found and not settings.has(name)):
        try:
            choices = {settings.with_values({name: values[key]}) for key in found[name]}
        except InputError:
            if name == "op" and "norm" not in str(values[found[name][0]]).lower():  # a note of the user's own
                continue
            raise
        if len(choices) > 1:
            raise InputError(f"{name} is ambiguous: {' and '.join(found[name][:_KEYS_SHOWN])} differ")
        settings = choices.pop()
    return settings


def _in_own_axes(error: OutputError, call: AssembledCall, shape: tuple[int, ...]) -> OutputError:
    if len(error.index) < 2:
        return error
    if not OPS[call.case.op].has_channels:
        flat = np.ravel_multi_index(error.index, call.case.x.shape)
        return error.but(index=tuple(map(int, np.unravel_index(flat, shape))))
    index = [error.index[0], *error.index[2:]]
    index.insert(call.channel_axis, error.index[1])
    return error.but(index=tuple(index))


def _coverage(call: AssembledCall, errors: Mapping[str, OutputError]) -> Coverage:
    case = call.case
    recipe = Recipe(
        shape=case.x.shape,
        op=case.op,
        groups=case.groups,
        training=case.training,
        running="absent" if case.running_mean is None else "matching",
        frozen=tuple(name for name in ("weight", "bias") if getattr(case, name) is None),
        strides=Strides.uniform(
            "contiguous" if 1 in (call.channel_axis, -OPS[case.op].axis) else "channels_last"
        ),
    )
    attempt = CaseErrors(recipe, "", figures=dict.fromkeys(call.outputs, CoarseError()))
    coverage = Coverage.of([attempt], PathInfo("", fused=case.z is not None), Plan(op=case.op))
    given, coarser = case.tensors(), []
    for name in errors:
        source = OUTPUTS[name].input if OUTPUTS[name].input in given else "x"
        own, its = format_of(call.outputs[name]), format_of(given[source])
        if own.unit_roundoff > max(its.unit_roundoff, case.format.unit_roundoff):
            coarser.append(f"{its.name} accuracy of {name} (it is {own.name}, though {source} is {its.name})")
    unjudged = [name for name in call.outputs if name not in errors and case.n > 1]
    return replace(
        coverage,
        outputs=tuple(errors),
        gaps=(*coverage.gaps, *coarser),
        narrowed=(joined(unjudged),) if unjudged else (),
        untried=(),
    )


def _pattern(call: AssembledCall, settings: CallSettings, errors: dict[str, OutputError]) -> str:
    """That of the first output to go wrong."""
    failing = sorted((n for n, e in errors.items() if e.exceeds() and e.index), key=lambda n: OUTPUTS[n].step)
    if not failing or call.case.x.size > _MOST_FOR_A_PATTERN or "y" not in errors:
        return ""
    arrays = {name: call.outputs[name] for name, error in errors.items() if error.index}
    measurement = Measurement("", Recipe(), "wrong", errors)
    return (
        pattern_of(Trial(call.case, settings.conventions, measurement, arrays), failing[0])
        if "y" in arrays
        else ""
    )


@keeping_subnormals()
def _judge(
    found: dict[str, list[str]],
    values: Mapping[str, Any],
    keys: Sequence[str],
    settings: CallSettings,
    strictness: Strictness,
    threads: int | None,
    unread: Unread | None = None,
) -> Judgement:
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise InputError(f"threads must be a whole number, 1 or more, not {threads!r}")
    wanted = strictness.named_outputs
    settings = _with_stored(settings.with_values({}), found, values)
    settings_keys = [key for name in SETTINGS for key in found.get(name, ())]
    found = names.settle_statistics(found, settings.is_training)
    unused = {
        *SETTINGS,
        *(() if settings.is_training else names.SAVED_KEYS),
    }  # in eval, nothing need be saved
    found = {name: group for name, group in found.items() if name not in unused}
    arrays = named_arrays(found, values, settings)
    settings = settings.but(saves_variance=settings.conventions.saves_variance or "save_var" in arrays)
    try:
        call = assemble(arrays, settings)
    except InputError as error:
        renamed = [f"{group[0]} as {name}" for name, group in found.items() if group[0] != name]
        if not (renamed and unread):
            raise
        raise InputError(f"{error}. It read {joined(renamed)}; --key NAME=KEY changes that") from None
    if absent := [name for name in strictness.named_outputs if wanted and name not in call.outputs]:
        raise InputError(f"{absent[0]} was asked for, but is missing")
    sizes = call.case.x.size, call.case.channels
    if unread and not wanted:
        unread.ask_about(absent_outputs(call.case, arrays), *sizes)
        unread.ask_about_rivals(arrays, found)
        unread.ask_about_gradients(call.case, arrays)
        ask_about_dy(arrays, unread.declared)
    scorer = scorer_for(call.case, settings.conventions, threads or usable_cores())
    scored = scorer.score(call.outputs, any_format=True)
    # Running statistics that rightly stayed as they were in eval have no error to give.
    unchanged = {
        name: OutputError("sound")
        for name in call.outputs
        if name in RUNNING_STATISTICS and not call.case.training
    }
    errors = {
        n: e
        for n in strictness.named_outputs or OUTPUTS
        if (e := scored.get(n, unchanged.get(n))) is not None
    }
    if not errors:
        raise InputError(f"{wanted[0]} has no exact value with one value a channel")
    case, used = call.case, {*settings_keys, *(key for group in found.values() for key in group)}
    if unread and any(map(strictness.rejects, errors.values())):
        inputs = (name for name in ("weight", "bias", "z") if name in OPS[case.op].inputs)
        unread.ask_about((name for name in inputs if name not in arrays), *sizes)
    verdict, reason = worst_verdict(error.verdict for error in errors.values()), ""
    passed = not any(map(strictness.rejects, errors.values()))
    hinted = tuple(hints(arrays, settings, call, errors, unread.masks() if unread else ()))
    unclear = [name for name, error in errors.items() if error.is_inconclusive(case.format)]
    if passed and unclear and strictness.max_ulp is None:  # which does not widen with the input
        verdict, passed = "inconclusive", False
        reason = why_inconclusive(unclear, scorer.largest_offset(), case.n)
        errors |= {name: errors[name].but(verdict=verdict) for name in unclear}
    return Judgement(
        verdict=verdict,
        reason=reason,
        worst_ratio=max((e.ratio for e in errors.values() if e.has_finite), default=None),
        passed=passed,
        limit=strictness.limit,
        max_ulp=strictness.max_ulp,
        outputs={name: _in_own_axes(error, call, arrays["x"].shape) for name, error in errors.items()},
        call={
            "dtype": case.format.name,
            "shape": arrays["x"].shape,
            "channel_axis": call.channel_axis,
            **{name: getattr(case, name) for name in ("op", "groups", "training", "relu", "eps", "momentum")},
            "formats": {name: format_of(call.outputs[name]).name for name in errors},
            "keys": {name: group[0] for name, group in found.items()},
        },
        hints=hinted,
        pattern=_pattern(call, settings, errors),
        coverage=_coverage(call, errors),
        ignored=tuple(key for key in (*keys, *(unread.files if unread else ())) if key not in used),
    )


def check_file(
    file: Path,
    settings: CallSettings,
    choices: Mapping[str, str],
    strictness: Strictness | None = None,
    threads: int | None = None,
) -> Judgement:
    """Judge the call in a file.

    `choices` names the key of any tensor that the aliases would miss or mistake.
    """
    with reading.open_dump(file) as entries:
        keys = list(entries)
        found = names.candidates(keys, choices)
        for name in ("x", "y"):
            if name not in found:
                held = ", ".join(keys[:_KEYS_SHOWN]) + (", ..." if len(keys) > _KEYS_SHOWN else "")
                advice = f"it holds {held}; name it with --key {name}=KEY" if keys else "it holds no arrays"
                raise InputError(f"{name} is missing from {file}: {advice}")
        overridden = {name for name in SETTINGS if settings.has(name)}
        needed = (key for name, group in found.items() if name not in overridden for key in group)
        values = reading.load(entries, needed, file)
        unread, found = Unread.of(file, entries, found, choices), names.with_values(found, values)
        for name in {"x", "y"} - found.keys():
            raise InputError(f"{name} in {file} is None")
        found = without_foreign(found, values, choices)

        def judge(left_out: Collection[str]) -> Judgement:
            kept = {name: group for name, group in found.items() if name not in left_out}
            return _judge(kept, values, keys, settings, strictness or Strictness(), threads, unread)

        judgement = judge(())
        doubtful = doubtful_settings(found, {*choices, *overridden}) if judgement.outcome == "fail" else []
        for left_out in (few for count in range(len(doubtful)) for few in combinations(doubtful, count + 1)):
            with suppress(InputError):
                if not judge(left_out).passed:
                    continue
                break
        else:
            return judgement
    read = [found[name][0] for name in left_out]
    raise InputError(
        f"{joined(read)} in {file} may belong to something else, and the check passes only without: "
        f"pass {' '.join(f'--key {name}=' for name in left_out)} if so, "
        f"or else {' '.join(f'--key {name}={key}' for name, key in zip(left_out, read, strict=True))}"
    )


def _refuse_lost_gradients(tensors: Mapping[str, Any]) -> None:
    """Beside dy, a gradient that is given as None went missing, unless its tensor is absent or frozen."""
    given = {recognise(key): value for key, value in tensors.items()}
    lost = [name for name in BACKWARD if name in given and reading.is_nothing(given[name])]
    has_any = any(name in given and name not in lost for name in BACKWARD)
    for name in [] if reading.is_nothing(given.get("dy")) else lost:
        if not has_any or getattr(given.get(GRADIENT_OF[name]), "requires_grad", False):
            raise InputError(f"{name} is None, so no gradient came back; if that is meant, leave {name} out")


def check(
    *,
    eps: float | None = None,
    momentum: float | None = None,
    training: bool | None = None,
    relu: bool | None = None,
    channel_axis: int | None = None,
    dtype: object = None,
    params: str | None = None,
    biased_running_var: bool = False,
    momentum_weights_old: bool = False,
    saves_variance: bool = False,
    limit: float | None = None,
    max_ulp: float | None = None,
    output: str | Sequence[str] | None = None,
    threads: int | None = None,
    op: str | None = None,
    num_groups: int | None = None,
    normalized_shape: int | Sequence[int] | None = None,
    rounds_before_weight: bool = False,
    one_plus_weight: bool = False,
    rounds_sum: bool = False,
    **tensors: Any,
) -> Judgement:
    """Judge one batch-norm call from its tensors, which may be torch, NumPy or JAX arrays.

    Inputs: `x`, and any of `weight`, `bias`, `running_mean`, `running_var` (before the call), `dy` and `z`.
    Outputs: `y`, and any of `new_running_mean`, `new_running_var`, `save_mean`, `save_invstd`, `dx`,
    `dweight`, `dbias` and `dz`. The usual aliases work too, such as `gamma` and `grad_output`.

    eps, momentum, training, relu: of the call. The defaults are 1e-5, 0.1, True and False.
    channel_axis: by default axis 1 or the last, whichever the per-channel tensors fit.
    dtype: the data's true format, where it comes as 16-bit integers or widened.
    params: "cast" if the per-channel outputs were widened from that format too.
    biased_running_var: the running variance divides by n, not by n - 1.
    momentum_weights_old: `momentum` weights the old value, as in ONNX and Keras.
    saves_variance: `save_invstd` holds the variance.
    limit, output: the largest ratio that passes (32), and the outputs to judge (all).
    max_ulp: the largest error of any element that passes, in ULPs. Without `limit`, it is the only one.
    threads: for the scoring; all cores by default.
    op: "layer_norm", "rms_norm", "group_norm" or "instance_norm", in place of batch norm. With these, `z` is
        added first, `x_plus_z` is that sum as an output, and `dsum` its own gradient.
    num_groups, normalized_shape: as in torch. The second is by default the weight's, or the last axis.
    rounds_before_weight, one_plus_weight, rounds_sum: as for `bnaudit.kernel`.

    Inside a Hypothesis test, an inconclusive example is discarded, as by `assume`.
    Raises ValueError if the tensors do not make one call with an exact answer.
    """
    values = {key: value for key, value in tensors.items() if not reading.is_nothing(value)}
    if "mask" in values:
        raise InputError(f"there is no mask in a batch norm as check knows it; {UNMASKING}")
    for key in tensors:
        if recognise(key) is None and key != "num_batches_tracked":  # which a state_dict has
            raise unknown("tensor", key, (name for name in names.NAMES if name not in SETTINGS))
    found = names.candidates(values, {})
    if missing := [name for name in ("x", "y") if name not in found]:
        raise InputError(f"{missing[0]} is missing: check needs at least x and y")
    settings = CallSettings(
        eps=eps,
        momentum=momentum,
        training=training,
        relu=relu,
        channel_axis=channel_axis,
        dtype=None if dtype is None else parse_format(dtype).name,
        params=params,
        conventions=Conventions(
            biased_running_var=biased_running_var,
            momentum_weights_old=momentum_weights_old,
            saves_variance=saves_variance,
            rounds_before_weight=rounds_before_weight,
            one_plus_weight=one_plus_weight,
            rounds_sum=rounds_sum,
        ),
        op=op,
        num_groups=num_groups,
        normalized_shape=normalized_shape,  # type: ignore[arg-type]
        from_torch=is_torch(values[found["x"][0]]),
    )
    _refuse_lost_gradients(tensors)
    strictness = Strictness.of(limit, names.outputs(output), max_ulp=max_ulp)
    judgement = _judge(found, values, list(values), settings, strictness, threads)
    if judgement.reason and hypothesis.currently_in_test_context():
        hypothesis.reject()
    return judgement
