"""Taking the batches through one mode, eval or training, as they stream past."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import nn

from bnaudit.casting.isolation import OriginalGuard, private_copy, set_mode
from bnaudit.casting.search import as_patterns, fewest_modules
from bnaudit.errors import InputError, NothingMeasuredError
from bnaudit.floats.formats import FORMATS
from bnaudit.model.data.batches import Batch
from bnaudit.model.layers.capture import Capture
from bnaudit.model.layers.kernels import KernelJudge
from bnaudit.model.layers.rounding import ExactLayer, worse_of
from bnaudit.model.layers.unaudited import HandWritten, unaudited
from bnaudit.model.policies import advice
from bnaudit.model.policies.bounds import Bounds
from bnaudit.model.policies.builder import Policies
from bnaudit.model.policies.comparison import PolicyRun, ReferenceStep, TrackedStatistics, correct
from bnaudit.model.records import POLICIES, Assessment, Layer, PolicyResult, Unaudited
from bnaudit.model.request import ALWAYS_RUN, AuditRequest
from bnaudit.model.running.module_tracer import ModuleTracer
from bnaudit.model.running.runner import ModelError, Runner, StepResult
from bnaudit.norms.ops import BATCH_NORM, subject_of
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.nested_tensors import tensors_in
from bnaudit.tracing.norm_layers import is_batch_norm
from bnaudit.wording import quoted_names


class ModeAudit:
    """The audit in one mode: a copy of the model for each policy, and totals. It keeps no activation."""

    def __init__(
        self,
        model: nn.Module,
        mode: str,
        request: AuditRequest,
        kernels: KernelJudge,
        say: Callable[[str], None],
        modules: dict[str, advice.Keep],
    ) -> None:
        """`modules` has those that must stay in fp32, by dtype. Eval finds them, and training tries them."""
        self._modules = modules
        self.mode, self._request, self._kernels, self._say = mode, request, kernels, say
        self._pristine = set_mode(private_copy(model), mode)
        self._guard = OriginalGuard(model)
        self._exact = Runner(private_copy(self._pristine, torch.float64), torch.float64)
        self._plain = Runner(private_copy(self._pristine))
        self._fp32 = PolicyRun(PolicyResult("fp32"), self._plain)
        self._policy_runs: dict[str, list[PolicyRun]] = {}
        self._layers: dict[str, dict[str, Layer]] = {dtype: {} for dtype in request.dtypes}
        self._tracked: dict[str, TrackedStatistics] = {}
        self._recognised = [
            name
            for name, module in self._pristine.named_modules()
            if is_batch_norm(module) and BATCH_NORM in request.ops
        ]
        self._labelled = self._correct = 0
        self.steps = self.samples = 0
        self.audited: set[str] = set()  # modules
        self.idle: set[str] = set()  # modules that were not called on the last batch
        self.unaudited: dict[str, Unaudited] = {}

    def take(self, batch: Batch, *, repeated: bool = False) -> None:
        """Run one batch through every copy.

        `repeated` gives it again, only to move the running statistics.
        """
        seed, backward = self._request.seed + self.steps, self.mode == "train" and not repeated
        plain = (
            self._run(self._plain, batch, seed, False)
            if repeated
            else self._judge_layers(batch, seed, backward)
        )
        self._say("the float64 model")
        exact = self._run(self._exact, batch, seed, backward)
        if any(y.isnan().any() for y in exact.outputs) or not any(y.isfinite().any() for y in exact.outputs):
            raise InputError(f"even in float64 the model's output on batch {self.steps + 1} holds NaN or inf")
        step = ReferenceStep(
            batch, seed, exact, self._exact.model, tuple(self._tracked.values()), backward, repeated
        )
        self._fp32.record(step, plain)
        if not repeated:
            labelled, right = correct(exact, batch)
            self._labelled, self._correct = self._labelled + labelled, self._correct + right
            self.samples += batch.size
        if not self.steps:
            self._start_policies(step)
        else:
            for dtype, policy_runs in self._policy_runs.items():
                for policy_run in policy_runs:
                    self._take(policy_run, dtype, step)
        for dtype in self._policy_runs:
            self._try_modules(step, dtype)
        self.steps += 1

    def _run(self, runner: Runner, batch: Batch, seed: int, backward: bool) -> StepResult:
        try:
            return runner.run(batch, seed, backward=backward)
        except ModelError as error:
            shapes = " and ".join(
                str(tuple(tensor.shape)) for tensor in tensors_in((batch.args, batch.kwargs))
            )
            how = "float64, the reference," if runner is self._exact else f"{self.mode} mode"
            raise InputError(
                f"the model fails in {how} on input of shape {shapes}: {error}"
            ) from error.__cause__

    def _take(self, policy_run: PolicyRun, dtype: str, step: ReferenceStep) -> PolicyRun:
        self._say(f"{dtype}, {policy_run.blank.title} {policy_run.blank.detail}")
        policy_run.take(step)
        return policy_run

    def _judge_layers(self, batch: Batch, seed: int, backward: bool) -> StepResult:
        """Capture from the fp32 model, so that a ruined layer does not ruin the figures of the next."""
        tracer = ModuleTracer(self._plain.model)
        capture, hand_written = Capture(tracer, self._judge, self._request.ops), HandWritten(tracer)
        with self._guard, capture.capturing(), hand_written:
            outcome = self._run(replace(self._plain, around_forward=tracer.following), batch, seed, backward)
        self.audited |= capture.modules
        self.idle = {name for name in tracer.modules if not tracer.has_run(name)}
        self.unaudited |= {
            found.name: found
            for found in unaudited(tracer, hand_written, self.audited, capture.unclear, self._request.ops)
        }
        for layers in self._layers.values():  # gradients arrive last layer first
            layers.update({name: layers.pop(name) for name in capture.names if name in layers})
        if not any(self._layers.values()):
            raise NothingMeasuredError(_nothing_to_audit(list(self.unaudited.values()), self._request.ops))
        return outcome

    def _judge(self, call: CapturedCall) -> None:
        if not call.x.numel():
            return
        self._say(call.name)
        tensors = {"input": call.x, "dy": call.dy, **call.vectors}
        for role, tensor in tensors.items():
            if tensor is not None and not tensor.abs().max().isfinite():
                raise InputError(f"the {role} of {call.name} holds NaN or inf, already in fp32")
        exact = ExactLayer(call)
        for dtype, layers in self._layers.items():
            layer = replace(
                exact.in_format(FORMATS[dtype]), kernels=self._kernels.measure(call, FORMATS[dtype])
            )
            layers[call.name] = worse_of(layers[call.name], layer) if call.name in layers else layer
        if call.training and {"running_mean", "running_var"} <= call.sources.keys():
            mean, var = call.sources["running_mean"], call.sources["running_var"]
            self._tracked.setdefault(mean, TrackedStatistics(call.name, mean, var, call.eps))

    def _start_policies(self, first: ReferenceStep) -> None:
        """The first batch decides which sets of layers are worth running on all the data."""
        request, policies = self._request, Policies(self._pristine, self._request, first)
        if self.mode == "eval" and request.max_accuracy_drop is not None and first.batch.labels is None:
            raise InputError("a bound on the accuracy drop needs labels, and the data has none")
        names = [name for name in POLICIES if name in (*ALWAYS_RUN, *request.policies)]
        for dtype in request.dtypes:
            if dtype == "fp32":
                continue
            layers = list(self._layers[dtype].values())
            everything = tuple(dict.fromkeys([*advice.keep_for(layers), *self._recognised]))
            policy_runs = [
                policies.start(name, dtype, everything if name == "bn_fp32" else ())
                for name in names
                if name != "folded" or self.mode == "eval"
            ]
            self._policy_runs[dtype] = [self._take(policy_run, dtype, first) for policy_run in policy_runs]
            for kept in self._candidates(policies, dtype, layers):
                if kept and set(kept) != set(everything):
                    self._policy_runs[dtype].append(
                        self._take(policies.start("chosen", dtype, kept), dtype, first)
                    )

    def _try_modules(self, step: ReferenceStep, dtype: str) -> None:
        """On the first batch by which keeping the norms looks too little, find what else to keep."""
        runs, policies = self._policy_runs[dtype], Policies(self._pristine, self._request, step)
        bounds = Bounds.of(kept := runs[1].result(), dtype, self._request)
        aim = bounds.with_margin()

        def is_enough(names: list[str]) -> bool:
            return not aim.missed(self._take(policies.start("modules", dtype, names), dtype, step).result())

        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in self._pristine.modules())
        is_doubtful = (bounds if kept.kl_divergence is None else aim).missed(kept) and not is_scripted
        if self.mode == "eval" and dtype not in self._modules and is_doubtful:
            found = fewest_modules(self._pristine, is_enough) or ()
            self._modules[dtype] = tuple(as_patterns(found, self._pristine))
        is_new = all(run.blank.policy != "modules" for run in runs)
        if is_new and self._modules.get(dtype) and not step.repeated:
            run = policies.start("modules", dtype, self._modules[dtype])
            run.blank = replace(run.blank, detail=f"from batch {self.steps + 1} on" if self.steps else "")
            runs.append(self._take(run, dtype, step))

    def _candidates(self, policies: Policies, dtype: str, layers: list[Layer]) -> list[advice.Keep]:
        cast, kept = (policy_run.result() for policy_run in self._policy_runs[dtype][:2])
        bounds = Bounds.of(kept, dtype, self._request)
        candidates = [advice.keep_for(layer for layer in layers if layer.fragile)]

        @cache
        def passes(names: advice.Keep) -> bool:
            if not names:
                return not bounds.missed(cast)
            return not bounds.missed(
                self._take(policies.start("chosen", dtype, names), dtype, policies.first).result()
            )

        if self._request.advise and not bounds.missed(kept):
            candidates += advice.search(layers, passes)
        return list(dict.fromkeys(candidates))

    def assessments(self, is_random: bool) -> list[Assessment]:
        """It then frees its copies of the model."""
        found = [self._assess(dtype, is_random) for dtype in self._request.dtypes]
        del self._policy_runs, self._exact, self._plain, self._fp32, self._pristine
        return found

    def _code(self, result: PolicyResult, dtype: str) -> str:
        names = json.dumps(as_patterns(result.kept, self._pristine), ensure_ascii=False)
        if result.policy == "cast":
            return f"model.to(torch.{FORMATS[dtype].long_name})"
        if result.policy == "modules":
            return f'bnaudit.keep_fp32(model, {names}, rest="{dtype}")'
        layers = "" if set(result.kept) == set(self._recognised) else f", layers={names}"
        return f'bnaudit.keep_batchnorm_fp32(model, "{dtype}"{layers})'

    def _assess(self, dtype: str, is_random: bool) -> Assessment:
        layers = tuple(self._layers[dtype].values())
        results = [policy_run.result() for policy_run in (self._fp32, *self._policy_runs.get(dtype, ()))]
        accuracy = self._correct / self._labelled if self._labelled else None
        found = Assessment(
            dtype,
            self.mode,
            layers,
            tuple(results),
            None,
            self.samples,
            self._labelled,
            accuracy,
            self._kernels.not_run(dtype),
            self._fp32.tokens.perplexity(exact=True),
        )
        if dtype == "fp32":
            return found
        advised = advice.advise(found, self._request, is_random, partial(self._code, dtype=dtype))
        # Of the sets that were tried, show the one advised, or else the fragile layers.
        chosen = [result for result in results if result.policy == "chosen"]
        shown = [advised.checked] if advised.checked.policy == "chosen" else chosen[:1]
        others = [result for result in results if result.policy != "chosen"]
        return replace(found, policies=(*others, *shown), advice=advised)


def _nothing_to_audit(found: list[Unaudited], ops: Sequence[str]) -> str:
    kinds = list(dict.fromkeys(f"{each.kind}: {each.reason}" for each in found))
    others = f". Not auditable: {quoted_names([each.name for each in found])} ({'; '.join(kinds[:3])})"
    words = f"the model makes no {subject_of(ops)} call, so there is nothing to audit"
    return words + others if found else words
