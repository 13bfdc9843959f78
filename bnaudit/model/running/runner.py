"""One step of one copy of the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bnaudit.casting.arithmetic import Arithmetic, Float64Throughout
from bnaudit.casting.isolation import default_dtype, seeded
from bnaudit.errors import InputError
from bnaudit.model.data.batches import Batch
from bnaudit.tracing.nested_tensors import floats_in
from bnaudit.wording import one_line

FP16_LOSS_SCALE = 2.0**16  # where torch.amp.GradScaler starts
_SCALE_STEP = 8
_SMALLEST_SCALE = 2.0**-8


class ModelError(Exception):
    """The model itself raised. Under a casting policy that is a result, and not a mistake."""


@dataclass(frozen=True, eq=False)
class StepResult:
    outputs: list[Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # by parameter, times `loss_scale`
    loss_scale: float = 1.0


def class_scores(outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
    """The first output of shape (samples, classes)."""
    return next((y for y in outputs if y.ndim == 2 and len(y) == batch.size and y.shape[1] > 1), None)


def token_scores(outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
    """A language model's first output of shape (samples, length, vocabulary)."""
    if (ids := batch.tokens) is None:
        return None
    return next((y for y in outputs if y.shape[:-1] == ids.shape and y.shape[-1] in batch.vocabularies), None)


def _loss(outputs: Sequence[Tensor], batch: Batch, seed: int) -> Tensor:
    """Cross-entropy given labels or text; otherwise a random projection, which reaches every output."""
    wide = [y if y.dtype == torch.float64 else y.float() for y in outputs]
    scores = class_scores(wide, batch)
    if scores is not None and batch.labels is not None and (known := batch.labels >= 0).any():
        return nn.functional.cross_entropy(scores[known], batch.labels[known].long())
    if (scores := token_scores(wide, batch)) is not None and batch.tokens is not None and scores.shape[1] > 1:
        return nn.functional.cross_entropy(scores[:, :-1].flatten(0, 1), batch.tokens[:, 1:].flatten().long())
    generator = torch.Generator().manual_seed(seed)
    projections: list[Tensor] = [
        (y.masked_fill(y.isneginf(), 0) * torch.randn(y.shape, generator=generator)).sum()
        / max(y.numel(), 1) ** 0.5
        for y in wide
    ]
    return sum(projections[1:], projections[0])


@dataclass(eq=False)
class Runner:
    """A private copy of the model, and how to run it."""

    model: nn.Module
    input_dtype: torch.dtype = torch.float32
    around_forward: Callable[[], AbstractContextManager[Any]] = nullcontext
    native: bool = False
    loss_scale: float = 1.0
    lowers_scale: bool = False  # when a gradient overflows, as a GradScaler does

    def run(self, batch: Batch, seed: int, *, backward: bool = False) -> StepResult:
        """Run one batch. Runs with one seed drop the same units, and no weight is ever updated."""
        args, kwargs = batch.inputs(self.input_dtype)
        try:
            with seeded(seed), torch.set_grad_enabled(backward), self._arithmetic():
                with self.around_forward():
                    outputs = floats_in(self.model(*args, **kwargs))
                if not outputs:
                    raise InputError(
                        "the model returned no floating-point tensor, so there is nothing to compare"
                    )
                _check_labels(outputs, batch)
                gradients = self._gradients(_loss(outputs, batch, seed)) if backward else {}
        except InputError:
            raise
        except Exception as error:
            raise ModelError(one_line(error)) from error
        return StepResult([y.detach() for y in outputs], gradients, self.loss_scale)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with Arithmetic(self.native):
            if self.input_dtype == torch.float64:
                with default_dtype(torch.float64), Float64Throughout():
                    yield
            else:
                yield

    def _gradients(self, loss: Tensor) -> dict[str, Tensor]:
        while True:
            may_retry = self.lowers_scale and self.loss_scale > _SMALLEST_SCALE and bool(loss.isfinite())
            (loss * self.loss_scale).backward(retain_graph=may_retry)
            named = self.model.named_parameters()
            gradients = {
                name: parameter.grad.to_dense() for name, parameter in named if parameter.grad is not None
            }
            self.model.zero_grad()
            if not may_retry or all(gradient.isfinite().all() for gradient in gradients.values()):
                return gradients
            self.loss_scale /= _SCALE_STEP


def _check_labels(outputs: Sequence[Tensor], batch: Batch) -> None:
    scores = class_scores(outputs, batch)
    if (
        scores is not None
        and batch.labels is not None
        and (top := int(batch.labels.max())) >= scores.shape[1]
    ):
        raise InputError(f"a label is {top}, but the model has only {scores.shape[1]} classes")
