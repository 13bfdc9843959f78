"""A language model's predictions beside the float64 model's. A shift of all its logits changes none."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bnaudit.model.data.batches import Batch

_AT_ONCE = 8  # tokens, each with the whole vocabulary in float64


@dataclass
class TokenFigures:
    count: int = 0
    agreed: int = 0  # tokens whose top prediction is the float64 model's
    _divergence: float = 0.0
    _predicted: int = 0  # tokens that another follows
    _loss: float = 0.0
    _exact_loss: float = 0.0
    _copied: int = 0  # tokens that the float64 model gives back, as a masked model does

    def add(self, got: Tensor, exact: Tensor, batch: Batch) -> None:
        ids, mask = batch.tokens, batch.kwargs.get("attention_mask")
        assert ids is not None
        is_real = (
            mask != 0 if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids) > 0
        )
        following = torch.full_like(ids, -1, dtype=torch.long)
        following[:, :-1] = ids[:, 1:].masked_fill(~is_real[:, 1:], -1)
        for places in is_real.nonzero().split(_AT_ONCE):
            at = tuple(places.T)
            ours, right = (scores[at].double().log_softmax(1) for scores in (got, exact))
            top, known = right.argmax(1), following[at] >= 0
            self.count += len(places)
            self.agreed += int(((ours.argmax(1) == top) & ~ours.isnan().any(1)).sum())
            self._copied += int((top == ids[at]).sum())
            self._divergence += float((right.exp() * (right - ours).masked_fill_(right.isinf(), 0)).sum())
            self._predicted += int(known.sum())
            self._loss -= float(ours[known, following[at][known]].sum())
            self._exact_loss -= float(right[known, following[at][known]].sum())

    @property
    def kl_divergence(self) -> float | None:
        if not self.count:
            return None
        return max(self._divergence, 0.0) / self.count if math.isfinite(self._divergence) else math.inf

    def perplexity(self, *, exact: bool = False) -> float | None:
        """None unless the model predicts the next token."""
        if not self._predicted or 2 * self._copied > self.count:
            return None
        loss = torch.tensor(self._exact_loss if exact else self._loss, dtype=torch.float64)
        return float((loss / self._predicted).exp().nan_to_num(math.inf, math.inf))
