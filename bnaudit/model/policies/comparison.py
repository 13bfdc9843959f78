"""Holding one policy's runs against the float64 model's, a batch at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bnaudit.model.data.batches import Batch
from bnaudit.model.layers.rounding import relative
from bnaudit.model.policies.language import TokenFigures
from bnaudit.model.records import PolicyResult
from bnaudit.model.running.runner import ModelError, Runner, StepResult, class_scores, token_scores
from bnaudit.tracing.drift import shifts
from bnaudit.tracing.modules import float_tensors

_AT_ONCE = 1 << 18  # elements, since a language model's output is large


@dataclass(frozen=True)
class TrackedStatistics:
    """A layer whose running statistics are buffers of the model."""

    layer: str
    mean: str
    var: str
    eps: float


@dataclass(frozen=True, eq=False)
class ReferenceStep:
    """A batch, and what the float64 model made of it."""

    batch: Batch
    seed: int
    exact: StepResult
    exact_model: nn.Module
    tracked: tuple[TrackedStatistics, ...] = ()
    backward: bool = False
    repeated: bool = False  # the batch has been counted already, and only the drift is new


@dataclass
class _Squares:
    error: float = 0.0
    size: float = 0.0

    def add(self, difference: Tensor, exact: Tensor) -> None:
        self.error += float(difference.square().sum())
        self.size += float(exact.square().sum())

    @property
    def relative(self) -> float:
        return relative(math.sqrt(self.error), math.sqrt(self.size))


def correct(outcome: StepResult, batch: Batch) -> tuple[int, int]:
    """How many samples have a label, and how many of those the model got right."""
    scores = class_scores(outcome.outputs, batch)
    if scores is None or batch.labels is None:
        return 0, 0
    known = batch.labels >= 0
    return int(known.sum()), int((_top_class(scores) == batch.labels)[known].sum())


def _top_class(scores: Tensor) -> Tensor:
    """Each row's best class, or -1 for a row with NaN, whose argmax could be right by luck."""
    return scores.argmax(1).masked_fill(scores.isnan().any(1), -1)


@dataclass(eq=False)
class PolicyRun:
    """A policy's copy of the model, and running totals that do not grow with the data."""

    blank: PolicyResult
    runner: Runner | None  # None once it has failed
    failure: str = ""
    _outputs: dict[int, _Squares] = field(default_factory=dict)
    _gradients: _Squares | None = None
    _max_abs: float = 0.0
    _non_finite: int = 0
    _classified: int = 0
    _agreed: int = 0
    _labelled: int = 0
    _correct: int = 0
    _exact_correct: int = 0
    _drift: list[float] = field(default_factory=list)
    _drift_layer: str = ""
    tokens: TokenFigures = field(default_factory=TokenFigures)

    def take(self, step: ReferenceStep) -> None:
        if self.runner is None:
            return
        try:
            self.record(step, self.runner.run(step.batch, step.seed, backward=step.backward))
        except ModelError as error:
            self.fail(f"the model raised {error}")

    def fail(self, reason: str) -> None:
        self.runner, self.failure = None, reason

    def record(self, step: ReferenceStep, outcome: StepResult) -> None:
        if [y.shape for y in outcome.outputs] != [y.shape for y in step.exact.outputs]:
            return self.fail("its outputs differ in shape from the float64 model's")
        if step.tracked and self.runner:
            drift, self._drift_layer = _drift(self.runner.model, step.exact_model, step.tracked)
            self._drift.append(drift)
        if not step.repeated:
            self._compare_outputs(outcome, step.exact)
            self._compare_classes(outcome, step)
            got, exact = (token_scores(each.outputs, step.batch) for each in (outcome, step.exact))
            if got is not None and exact is not None:
                self.tokens.add(got, exact, step.batch)
        if step.backward:
            self._gradients = self._gradients or _Squares()
            for name, right in step.exact.gradients.items():
                got = outcome.gradients.get(name)
                self._gradients.add(
                    right if got is None else got.double() / outcome.loss_scale - right, right
                )
        return None

    def _compare_outputs(self, outcome: StepResult, reference: StepResult) -> None:
        for index, pair in enumerate(zip(outcome.outputs, reference.outputs, strict=True)):
            for got, exact in zip(*(y.flatten().split(_AT_ONCE) for y in pair), strict=True):
                masked = ~exact.isfinite()  # a model may mask with -inf on purpose
                got, exact = got.double().masked_fill(masked, 0), exact.double().masked_fill(masked, 0)
                difference = (got - exact).abs_().nan_to_num_(math.inf, math.inf)
                self._outputs.setdefault(index, _Squares()).add(difference, exact)
                self._non_finite += int((~got.isfinite()).sum())
                self._max_abs = max(self._max_abs, float(difference.max()) if difference.numel() else 0.0)

    def _compare_classes(self, outcome: StepResult, step: ReferenceStep) -> None:
        scores, exact = (class_scores(each.outputs, step.batch) for each in (outcome, step.exact))
        if scores is None or exact is None:
            return
        self._classified += len(scores)
        self._agreed += int((_top_class(scores) == _top_class(exact)).sum())
        labelled, right = correct(outcome, step.batch)
        self._labelled += labelled
        self._correct += right
        self._exact_correct += correct(step.exact, step.batch)[1]

    def result(self) -> PolicyResult:
        blank, labelled = self.blank, self._labelled
        if self.failure:
            return PolicyResult(blank.policy, blank.detail, self.failure, kept=blank.kept)
        tokens = self.tokens
        classified, agreed = (
            (tokens.count, tokens.agreed) if tokens.count else (self._classified, self._agreed)
        )
        return PolicyResult(
            blank.policy,
            blank.detail,
            error=max(squares.relative for squares in self._outputs.values()),
            max_abs=self._max_abs,
            non_finite=self._non_finite,
            agreement=agreed / classified if classified else None,
            accuracy=self._correct / labelled if labelled else None,
            accuracy_drop=100 * (self._exact_correct - self._correct) / labelled if labelled else None,
            gradient_error=self._gradients.relative if self._gradients else None,
            drift=tuple(self._drift),
            drift_layer=self._drift_layer,
            kept=blank.kept,
            kept_share=blank.kept_share,
            classified=classified,
            kl_divergence=tokens.kl_divergence,
            perplexity=tokens.perplexity(),
        )


def _drift(
    model: nn.Module, exact_model: nn.Module, tracked: Iterable[TrackedStatistics]
) -> tuple[float, str]:
    """How far the running statistics move a normalised value of 0 or 1, at worst, and in which layer."""
    got, exact = float_tensors(model), float_tensors(exact_model)

    def shift(layer: TrackedStatistics) -> float:
        own, right = (
            torch.stack([of[layer.mean].flatten(), of[layer.var].flatten()]).double() for of in (got, exact)
        )
        return float(shifts(own, right, layer.eps).detach().nan_to_num(math.inf, math.inf).max())

    return max(((shift(layer), layer.layer) for layer in tracked), key=lambda pair: pair[0])
