"""Zamba 2's gated RMS norm from transformers, as the reference for a kernel and as a kernel itself.

bnaudit sweep --kernel examples/fused/gated_norm.py:fused --preset quick
bnaudit sweep --kernel examples/fused/gated_norm.py:zamba --preset quick
"""

import torch
import torch.nn.functional as F
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

import bnaudit

WIDTH, GROUP = 256, 64


class RoundsOnce(torch.nn.Module):
    """What a fused kernel computes: every step in fp32, and one cast at the end."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, gate):
        h = x.float() * F.silu(gate.float())
        normalised = F.rms_norm(h.unflatten(-1, (-1, GROUP)), (GROUP,), eps=1e-6).flatten(-2)
        return (normalised * self.weight.float()).to(x.dtype)


def example():
    return tuple(torch.randn(2, 16, WIDTH, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))


theirs, ours = Zamba2RMSNormGated(WIDTH, GROUP).bfloat16(), RoundsOnce().bfloat16()

# This passes, since a kernel may leave out a rounding that its reference has.
fused = bnaudit.kernel(ours, reference=theirs, example=example)
# This fails, since transformers rounds the normalised value to bf16 before it applies the weight.
zamba = bnaudit.kernel(theirs, reference=ours, example=example)
