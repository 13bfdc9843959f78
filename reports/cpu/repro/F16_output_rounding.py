# It computes dx in 16-bit arithmetic. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.2367, -0.8027, 1.493, -0.2378, -0.512], [1.164, 0.934, 0.1521, 0.4873, 0.10376]], [[-0.1942, -2.42, 0.1235, -0.4866, -0.7485], [-0.705, 0.07587, 0.8354, -0.4539, -1.32]]], [[[-0.5083, -1.5, -0.4905, -0.4905, -1.511], [-1.148, -0.5063, -1.097, -0.51, -1.296]], [[0.7603, -1.71875, 0.9033, 0.824, 1.748], [-1.327, -0.2793, -1.123, 2.154, 0.687]]]], dtype=torch.float16)
dy = torch.tensor([[[[-7.6e-06, 3.6e-06, 3.3e-06, -5.25e-06, -2.1e-06], [-1.8e-06, 4.5e-06, 7.1e-06, 5.1e-06, -1.43e-06]], [[5.4e-07, 3.16e-06, -8.6e-06, -1e-06, 2.6e-06], [-6.6e-07, -4.8e-07, -1.13e-06, -1.85e-06, 3.6e-07]]], [[[2.9e-06, 1.2e-07, 1.7e-06, 2.4e-06, 6.6e-07], [4.6e-06, 5e-06, -4.7e-06, -7.75e-06, 5.4e-06]], [[-2.6e-06, -2.4e-06, 1.55e-06, -2.4e-06, -3.93e-06], [9.5e-06, -3e-06, 6e-07, 2.74e-06, 4.8e-07]]]], dtype=torch.float16)
weight = torch.tensor([0.8467, 0.772], dtype=torch.float16)
bias = torch.tensor([0.02986, 0.3035], dtype=torch.float16)
running_mean, running_var = torch.zeros(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
dy = dy.new_full((2, 3, 3, 6), 77)[:, 1:, 1:, 1:].copy_(dy)
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 1, 0, 0].item(), 5.487724731687849e-07
print(f"dx[0, 1, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.98e-08 else 1)  # the most that rounding can explain
