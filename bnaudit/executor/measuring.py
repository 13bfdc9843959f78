"""Running paths on cases in this process, and judging what they return."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial

import torch

from bnaudit.cases.calls import SAME_CALL
from bnaudit.cases.case import Case, Conventions, NoBackwardError, Outputs, RejectedCallError
from bnaudit.cases.recipe import DENSE_LAYOUTS, Recipe
from bnaudit.executor.base import Call, Job, Observation
from bnaudit.executor.environment import environment_key, this_machine
from bnaudit.executor.exceptions import crash_message, is_decline, mismatch_in, our_limit_in
from bnaudit.executor.follow_ups import FirstCall, follow_up, second_call
from bnaudit.inputs.expansion import digest, expand_distinct, with_residual
from bnaudit.inputs.further_calls import other_calls
from bnaudit.inputs.memory import StridedCase
from bnaudit.measure.repeats import RepeatScorer
from bnaudit.norms.ops import OPS
from bnaudit.paths.base import KernelPath
from bnaudit.paths.builtin.torch_cpu import run_dispatched
from bnaudit.paths.cuda_device import is_device_fault
from bnaudit.paths.user.reference import ReferenceScorer
from bnaudit.paths.workarounds import CHANGES
from bnaudit.results import Measurement
from bnaudit.results.measurement import OF_ANOTHER_CALL, PROMISES
from bnaudit.results.plan import Environment
from bnaudit.system.machine import keeping_subnormals
from bnaudit.wording import joined

REPEATED_UP_TO = 1 << 18  # elements; larger cases are called once
_KEPT_ON_DEVICE = 1 << 24  # elements
_TIMED_CALLS = 3  # at most, of which the quickest counts
_LONG_CALL = 0.05  # seconds: in a call so long, a cold cache hardly shows


class _Values:
    """A case's distinct channels, with what every path would otherwise compute again."""

    def __init__(self, distinct: Case) -> None:
        self.distinct = distinct
        self._scorers: dict[object, RepeatScorer | ReferenceScorer] = {}
        self._laid_out: dict[object, StridedCase] = {}
        self.whole = cache(distinct.whole)  # no method, which a scorer would hold in a cycle with this

    @cached_property
    def digest(self) -> str:
        return digest(self.distinct)

    def strided(self, recipe: Recipe, *, differentiates: bool, one_copy: bool, timed: bool) -> StridedCase:
        """The last one is kept, since neighbouring calls often differ only in their path or threads."""
        key = recipe.but(threads=0), differentiates, one_copy
        if key not in self._laid_out:
            self._laid_out.clear()
            case = self.distinct if one_copy else self.whole()
            self._laid_out[key] = StridedCase(replace(_as_asked(case, differentiates), timed=timed), recipe)
        return self._laid_out[key]

    def scorer(self, path: KernelPath) -> RepeatScorer | ReferenceScorer:
        if (key := path.reference or path.conventions) not in self._scorers:
            self._scorers[key] = (
                path.reference.scorer(self.whole())
                if path.reference
                else RepeatScorer(self.distinct, path.conventions, self.whole)
            )
        return self._scorers[key]


def _as_asked(case: Case, differentiates: bool) -> Case:
    return case if differentiates else replace(case, dy=None, dsum=None)


class _CallError(Exception):
    """The path did not return. The arguments are the verdict and the message."""

    forward: Outputs | None = None  # where only the backward pass declined
    is_harmless = True  # to the process's device
    at_our_limit = False
    signature_mismatch = ""

    def observed(self, blank: Measurement, environment: Environment) -> Observation:
        return Observation(
            blank.but(verdict=self.args[0], message=self.args[1], at_our_limit=self.at_our_limit),
            environment,
            spoils_device=not self.is_harmless,
            signature_mismatch=self.signature_mismatch,
        )


class _DamageError(Exception):
    """A further call wrote where it must not. The argument is the measurement that says so."""


@contextmanager
def _pinned(threads: int) -> Iterator[None]:
    """Give a kernel its thread count, and undo what it does to the process for later calls."""
    before, dtype = torch.get_num_threads(), torch.get_default_dtype()
    if before != threads:
        torch.set_num_threads(threads)
    if torch.get_num_threads() != threads:
        raise RuntimeError(
            f"torch runs on {torch.get_num_threads()} threads, though it was told to use {threads}"
        )
    try:
        yield
    finally:
        torch.set_flush_denormal(False)  # as it was, since measuring runs inside keeping_subnormals
        torch.set_default_dtype(dtype)
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


def _as_called(path: KernelPath, job: Job) -> KernelPath:
    if job.declared and path.redeclared:
        path = path.redeclared(dict(job.declared))
    if job.on_torch:
        path = replace(path, run=partial(run_dispatched, device=path.device), conventions=Conventions())
    return replace(path, run=partial(CHANGES[job.workaround].around, path.run)) if job.workaround else path


def _takes_one_copy(path: KernelPath, recipe: Recipe, job: Job) -> bool:
    """Whether channels that repeat may be left to the path's device."""
    is_dense = recipe.layout in DENSE_LAYOUTS and not recipe.storage.nonzero()
    is_one_call = not (job.keep_outputs or job.workaround or recipe.follow_up)
    return path.accelerated and recipe.grouping.spans_batch and is_dense and is_one_call


class Measurer:
    """Runs jobs on a set of paths. `guard` is entered around each call of a kernel."""

    def __init__(
        self,
        paths: Mapping[str, KernelPath],
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._paths, self._guard = paths, guard
        self._in_op = cache(lambda name, op: paths[name].for_op(op))
        self._modules_told: dict[str, int] = {}
        self._environments: dict[str, tuple[str, Environment]] = {}

    def environment(self, name: str) -> tuple[str, Environment]:
        if name not in self._environments:
            environment = {**this_machine(), **self._paths[name].libraries()}
            self._environments[name] = environment_key(environment), environment
        return self._environments[name]

    def run(self, job: Job) -> Iterator[Observation]:
        for call, observation in zip(job.calls, self._observations(job), strict=True):
            path, m = self._in_op(call.path, call.recipe.op), observation.measurement
            if _is_broken(m) and self._breaks_only_in_other_calls(call, job):
                declined = m.but(verdict="unsupported", outputs={}, fault="", message=OF_ANOTHER_CALL)
                observation = replace(
                    observation, measurement=declined.but(at_our_limit=True), signature_mismatch=""
                )
            is_large = call.recipe.elements > _KEPT_ON_DEVICE
            if is_large and path.device.startswith("cuda") and not observation.spoils_device:
                torch.cuda.empty_cache()  # or each worker would keep its largest layer's memory
            # A kernel may import more of the user's modules on any call.
            if path.code and len(path.code.digests) > self._modules_told.get(call.path, 0):
                self._modules_told[call.path] = len(path.code.digests)
                observation = replace(observation, modules=dict(path.code.digests))
            yield observation

    def _breaks_only_in_other_calls(self, call: Call, job: Job) -> bool:
        """Such a failure must not be put down to this case. A sweep then measures those calls as cases."""

        def breaks(recipe: Recipe) -> bool:
            alone = replace(job, calls=(Call(call.path, recipe),), values=None, twice=False)
            return _is_broken(next(self._observations(alone)).measurement)

        own = call.recipe.but(sequence="", follow_up="")
        return any(map(breaks, other_calls(call.recipe))) and not breaks(own)

    def _observations(self, job: Job) -> Iterator[Observation]:
        expanded_from, shared = None, dict[bool, _Values]()  # by whether they are for a fused path
        for name, recipe in job.calls:
            path, key = _as_called(self._in_op(name, recipe.op), job), recipe.values_only()
            if key != expanded_from:
                shared.clear()  # first, so that two large cases are never held at once
                expanded_from, shared = key, {False: _Values(job.values or expand_distinct(recipe))}
            if path.fused and True not in shared:
                plain = shared[False].distinct
                shared[True] = _Values(
                    plain if plain.relu or plain.z is not None else with_residual(plain, recipe)
                )
            observation = self._observe(path, recipe, shared[path.fused], job)
            if path.signature_mismatch and observation.measurement.exceeds():
                observation = replace(observation, signature_mismatch=path.signature_mismatch)
            yield observation

    def _observe(self, path: KernelPath, recipe: Recipe, values: _Values, job: Job) -> Observation:
        (key, environment), threads = self.environment(path.name), job.threads_for(recipe)
        blank = Measurement(
            path.name,
            recipe,
            "sound",
            digest=values.digest,
            threads=threads,
            stage=job.stage,
            series=job.series,
            environment=key,
        )
        scorer, differentiates = (
            values.scorer(path),
            path.backward and recipe.autograd == "enabled",
        )
        is_timed = job.stage == "timing" and (job.timed or path.accelerated)
        strided = values.strided(
            recipe, differentiates=differentiates, one_copy=_takes_one_copy(path, recipe, job), timed=is_timed
        )
        if path.reference and job.as_source:
            return Observation(blank, environment, source=path.reference.source(strided.copy()[0]))
        try:
            if isinstance(scorer, ReferenceScorer) and scorer.refusal:
                declined = blank.but(verdict="unsupported", message=scorer.refusal, at_our_limit=True)
                return Observation(declined, environment)
            outputs = self._call(path, strided, threads)
        except _CallError as error:
            # Declining the gradients does not excuse what the forward pass returned.
            errors = scorer.score(error.forward) if error.forward else {}
            if any(figure.exceeds() for figure in errors.values()):
                return Observation(blank.with_errors(errors), environment)
            return error.observed(blank, environment)
        m = blank.with_errors(scorer.score(outputs)).but(
            implementation=outputs.implementation, notes=outputs.notes
        )
        expected = {}
        if isinstance(scorer, ReferenceScorer):
            m = m.but(notes=(*m.notes, *scorer.notes))
            expected = scorer.expected(outputs) if job.keep_outputs else {}
        m, changed = _with_damage(m, outputs), outputs.changed
        again = job.twice and recipe.elements <= REPEATED_UP_TO and not recipe.follow_up
        # Copied now, since a kernel may hand out the same buffer again.
        is_kept = again or recipe.follow_up or job.keep_outputs
        kept = {
            name: array.copy("K") for name, array in outputs.arrays.items() if array is not None and is_kept
        }

        def call(case: Case | None) -> Outputs:
            later = self._call(path, StridedCase(case, recipe) if case else strided, threads)
            if later.overrun or later.changed:
                raise _DamageError(_with_damage(m, later))
            return later

        first = FirstCall(m, kept, lambda: _as_asked(values.whole(), differentiates), scorer, call)
        try:
            if is_timed:
                seconds, outputs = outputs.seconds, Outputs({})  # which frees their memory
                m = m.but(seconds=self._time(path, strided, threads, seconds))
            elif recipe.follow_up:
                m = follow_up(first)
            elif again and not m.fault:
                m = second_call(first)
        except _DamageError as damage:
            m = damage.args[0]
        except _CallError as error:
            if recipe.follow_up not in ("", SAME_CALL):
                return error.observed(blank, environment)
            m = m.but(skipped_follow_up=bool(recipe.follow_up))
            if error.args[0] != "unsupported":  # a shared GPU can fill up between the calls
                m = m.with_fault("second_call", f"the second call failed: {error.args[1]}")
                return Observation(m, environment, spoils_device=not error.is_harmless)
        return Observation(
            _held_to(m, path.promises),
            environment,
            kept if job.keep_outputs else {},
            changed=changed,
            expected=expected,
        )

    def _time(
        self, path: KernelPath, strided: StridedCase, threads: int, first: float | None
    ) -> float | None:
        if path.accelerated:  # which makes its further calls itself, without moving the tensors again
            return first
        times = [first]  # which may have had to compile, to tune, or to get memory from the system
        while len(times) < (2 if (times[-1] or 0) >= _LONG_CALL else _TIMED_CALLS):
            times.append(self._call(path, strided, threads).seconds)
        return min(filter(None, times), default=None)

    def _call(self, path: KernelPath, strided: StridedCase, threads: int) -> Outputs:
        case, memories = strided.copy()
        with _pinned(threads), self._guard():
            try:
                outputs = path.run(case)
            except (Exception, SystemExit) as error:
                raise _failure(error, path, case) from None
            finally:
                sys.stdout.flush()
        changed, overrun = strided.damage(memories)
        return replace(
            outputs,
            changed=tuple(
                name for name in (*outputs.changed, *changed) if not path.conventions.overwrites(name)
            ),
            overrun=(*outputs.overrun, *overrun),
        )


def _failure(raised: BaseException, path: KernelPath, case: Case) -> _CallError:
    forward = raised.forward if isinstance(raised, NoBackwardError) else None
    error = raised.__cause__ if forward and raised.__cause__ else raised
    if (ours := our_limit_in(error)) or is_decline(error, path):
        decline = _CallError("unsupported", ours or str(error).partition("\n")[0] or "NotImplementedError")
        decline.forward, decline.at_our_limit = forward, bool(ours)
        return decline
    # With one value there is no variance to estimate, so any refusal is right. A device's fault is none.
    if case.training and case.n == 1 and not is_device_fault(error):
        return _CallError("unsupported", f"it refuses one value per {OPS[case.op].unit}")
    if not case.x.size and not (OPS[case.op].takes_empty_batch or is_device_fault(error)):
        return _CallError("unsupported", "it refuses an empty batch, as PyTorch's instance norm does")
    crash = _CallError("crashed", crash_message(error))
    crash.is_harmless = path.device == "cpu" or isinstance(error, RejectedCallError)
    crash.signature_mismatch = mismatch_in(error)
    return crash


def _is_broken(m: Measurement) -> bool:
    return m.verdict == "crashed" or m.fault == "overrun"


def _with_damage(m: Measurement, outputs: Outputs) -> Measurement:
    if outputs.overrun:
        return m.with_fault("overrun", f"the call wrote to the memory {joined(outputs.overrun)}")
    if outputs.changed:
        return m.with_fault("changed_input", f"the call changed {' and '.join(outputs.changed)}")
    return m


def _held_to(m: Measurement, promises: Sequence[str]) -> Measurement:
    for held, fault in (PROMISES[name] for name in promises):
        if not getattr(m, held) and not m.fault:
            return m.with_fault(fault, m.message)
    return m


@keeping_subnormals()
def measure_values(
    values: Case | None, recipe: Recipe, paths: Sequence[KernelPath], threads: int = 1
) -> list[Measurement]:
    """Measure each path on contiguous `values`, laid out and labelled as the recipe says."""
    job = Job(tuple(Call(path.name, recipe) for path in paths), threads, values=values)
    return [seen.measurement for seen in Measurer({path.name: path for path in paths}).run(job)]


def measure_case(recipe: Recipe, paths: Sequence[KernelPath], threads: int = 1) -> list[Measurement]:
    return measure_values(None, recipe, paths, threads)
