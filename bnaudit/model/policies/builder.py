"""The ways of putting a model into low precision."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from bnaudit.casting.dispatch import plain_name
from bnaudit.casting.isolation import private_copy
from bnaudit.casting.keeping import keep_batchnorm_fp32, keep_fp32, torch_dtype
from bnaudit.errors import InputError
from bnaudit.floats.formats import FORMATS
from bnaudit.model.policies.comparison import PolicyRun, ReferenceStep
from bnaudit.model.policies.folding import Fold, FoldFinder, SkipFolded, fold_in
from bnaudit.model.policies.operators import LowPrecisionOperators
from bnaudit.model.records import PolicyResult
from bnaudit.model.request import DEFAULT_OPERATORS, AuditRequest
from bnaudit.model.running.module_tracer import ModuleTracer
from bnaudit.model.running.runner import FP16_LOSS_SCALE, Runner
from bnaudit.wording import counted

_FOLDING_SLACK = 1e-9  # folding in float64 moves the output by rounding alone, which is far less


@dataclass(frozen=True, eq=False)
class Policies:
    """Starts each policy from `model`, an fp32 copy that is in the right mode and is itself never run."""

    model: nn.Module
    request: AuditRequest
    first: ReferenceStep

    def start(self, policy: str, dtype: str, kept: Sequence[str] = ()) -> PolicyRun:
        low, model = torch_dtype(FORMATS[dtype]), private_copy(self.model)
        detail, input_dtype = "", low
        around: Callable[[], AbstractContextManager[Any]] = nullcontext
        if policy == "autocast":
            input_dtype, around = torch.float32, lambda: torch.autocast("cpu", low)
        elif policy == "ops":
            operators = self._operators
            if not operators:
                return PolicyRun(PolicyResult(policy), None, "it calls no convolution or linear from Python")
            detail, input_dtype = ", ".join(operators), torch.float32
            around = lambda: LowPrecisionOperators(operators, low)  # noqa: E731
        elif policy == "folded":
            folds, detail, failure = self._folds
            if failure:
                return PolicyRun(PolicyResult(policy, detail), None, failure)
            fold_in(model, folds)
            model.to(low)
            around = lambda: SkipFolded(model, folds)  # noqa: E731
        elif policy == "modules":
            keep_fp32(model, kept, low)
        else:
            detail = counted(len(kept), "layer") if policy == "chosen" else ""
            keep_batchnorm_fp32(model, low, kept)
        scales = dtype == "fp16" and self.first.backward
        runner = Runner(
            model, input_dtype, around, self.request.native, FP16_LOSS_SCALE if scales else 1.0, scales
        )
        sizes = [(parameter.numel(), parameter.dtype != low) for parameter in model.parameters()]
        share = sum(size for size, is_kept in sizes if is_kept) / max(sum(size for size, _ in sizes), 1)
        return PolicyRun(PolicyResult(policy, detail, kept=tuple(kept), kept_share=share), runner)

    @cached_property
    def _operators(self) -> tuple[str, ...]:
        """The operators to cast. One that is never called is refused, or it would look free of cost."""
        watcher = LowPrecisionOperators((), torch.float32)
        Runner(private_copy(self.model), around_forward=lambda: watcher).run(
            self.first.batch, self.first.seed
        )
        named = tuple(map(plain_name, self.request.operators))
        if uncalled := [name for name in named if name not in watcher.called]:
            raise InputError(
                f"the model never calls the operator {uncalled[0]!r}; "
                f"it calls {', '.join(sorted(watcher.called)) or 'none from Python'}"
            )
        return named or tuple(name for name in DEFAULT_OPERATORS if name in watcher.called)

    @cached_property
    def _folds(self) -> tuple[list[Fold], str, str]:
        """The folds, a word on them, and why they cannot be used."""
        tracer = ModuleTracer(model := private_copy(self.model))
        finder = FoldFinder(tracer)
        with finder:
            outcome = Runner(model, around_forward=tracer.following).run(self.first.batch, self.first.seed)
        finder.read(outcome.outputs)
        folds = finder.folds()
        if not folds:
            return [], "", "no batch-norm operator is the only reader of a convolution or linear module"
        wide = private_copy(self.model, torch.float64)
        fold_in(wide, folds)
        proof = PolicyRun(
            PolicyResult("folded"), Runner(wide, torch.float64, lambda: SkipFolded(wide, folds))
        )
        proof.take(self.first)
        error = proof.result().error
        failure = (
            ""
            if error is not None and error <= _FOLDING_SLACK
            else "folding changes what this model computes"
        )
        return folds, f"{len(folds)} of {finder.calls} calls folded", failure
