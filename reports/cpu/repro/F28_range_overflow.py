# An intermediate value of dx overflows. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-60.6, -205.5], [382.25, -60.875]], [[-49.72, -619.5], [31.61, -124.5625]]], [[[-131.125, 298.0], [239.125, 38.9375]], [[-191.625, -180.5], [19.42, 213.875]]]], dtype=torch.float16)
dy = torch.tensor([[[[-512.0, 240.25], [218.125, -350.25]], [[35.9375, 212.625], [-574.5, -69.8]]], [[[-139.125, -119.8], [301.0, 474.75]], [[176.375, -44.4], [-31.11, -75.375]]]], dtype=torch.float16)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = dy.new_full((2, 3, 3, 3), 77)[:, 1:, 1:, 1:].copy_(dy)
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 0, 0].item(), -2.3129489493893374
print(f"dx[0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.001 else 1)  # the most that rounding can explain
