"""How much it matters that a layer's running statistics are off, or that its tensors are rounded."""

import torch
from torch import Tensor

STALL_LIMIT = 0.1  # standard deviations
# Rounding x, four vectors and y costs an ordinary layer about one unit roundoff; see docs/model.md.
FRAGILE_ROUNDOFFS = 16


def shifts(got: Tensor, exact: Tensor, eps: float) -> Tensor:
    """How far running statistics move a normalised value of 0 or 1. Each has two rows, mean and variance."""
    spread = (exact[1] + eps).sqrt()
    return torch.stack([got[0] - exact[0], (got[1] + eps).sqrt() - spread]).abs() / spread
