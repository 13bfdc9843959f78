# It computes dx in 16-bit arithmetic. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.2367, -0.8027, 1.493, -0.2378], [-0.512, 1.164, 0.934, 0.1521], [0.4873, 0.10376, -0.5083, -1.5], [-0.4905, -0.4905, -1.511, -1.148]], [[-0.1942, -2.42, 0.1235, -0.4866], [-0.7485, -0.705, 0.07587, 0.8354], [-0.4539, -1.32, 0.7603, -1.71875], [0.9033, 0.824, 1.748, -1.327]]], [[[-0.5063, -1.097, -0.51, -1.296], [0.885, 0.5854, -0.04083, -0.1434], [0.00931, -0.2004, 0.2277, 0.4011], [0.484375, -1.291, 0.6226, 1.239]], [[-0.2793, -1.123, 2.154, 0.687], [0.828, -0.2435, -0.967, 0.4846], [0.7573, -0.3992, 0.1594, -1.247], [-0.5044, -1.73, -3.021, -0.3472]]]], dtype=torch.float16)
dy = torch.tensor([[[[-3.8e-06, 1.8e-06, 1.6e-06, -2.6e-06], [-1e-06, -8.9e-07, 2.26e-06, 3.5e-06], [2.56e-06, -7.2e-07, 1.5e-06, 6e-08], [8.9e-07, 1.2e-06, 3.6e-07, 2.26e-06]], [[2.4e-07, 1.6e-06, -4.3e-06, -5.4e-07], [1.3e-06, -3.6e-07, -2.4e-07, -5.4e-07], [-8.9e-07, 1.8e-07, -1.3e-06, -1.2e-06], [7.7e-07, -1.2e-06, -1.97e-06, 4.77e-06]]], [[[2.5e-06, -2.3e-06, -3.9e-06, 2.74e-06], [-3e-06, 1.25e-06, -1.2e-07, -8.9e-07], [1.8e-06, 2.15e-06, 1.1e-06, 1.9e-06], [1.2e-07, 1.3e-06, 1.97e-06, 2.26e-06]], [[-1.5e-06, 3e-07, 1.4e-06, 2.4e-07], [-3.6e-07, 7.2e-07, 5.6e-06, 1.8e-07], [-1.97e-06, -1.25e-06, 6e-08, -1.13e-06], [1e-06, -2.74e-06, -1.1e-06, -2.2e-06]]]], dtype=torch.float16)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = dy.permute(3, 2, 1, 0).clone(memory_format=torch.contiguous_format).permute(3, 2, 1, 0)
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 1, 0, 0].item(), 4.078603844074887e-07
print(f"dx[0, 1, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.98e-08 else 1)  # the most that rounding can explain
