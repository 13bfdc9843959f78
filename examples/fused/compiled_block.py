"""What torch.compile makes of a transformer's adaptive layer norm, held to the eager code.

python examples/fused/compiled_block.py
"""

import torch
import torch.nn.functional as F

import bnaudit


def block(x, residual, gate, scale, shift):
    """A gated residual, a layer norm and its modulation, as in a diffusion transformer."""
    h = residual.float() + gate.float() * x.float()
    y = F.layer_norm(h, h.shape[-1:], eps=1e-6) * (1 + scale.float()) + shift.float()
    return y.to(x.dtype), h.to(x.dtype)


compiled = torch.compile(block)


def example(dtype=torch.bfloat16, offset=0.0):
    shapes = [(4, 77, 384)] * 2 + [(4, 1, 384)] * 3
    x, residual, *others = (torch.randn(shape) for shape in shapes)
    return tuple(tensor.to(dtype).requires_grad_() for tensor in (x, residual + offset, *others))


if __name__ == "__main__":
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for offset in (0.0, 100.0):
            bnaudit.assert_matches(compiled, block, example(dtype, offset))
            print(f"It matches in {dtype}, with a mean of {offset:g}.")
