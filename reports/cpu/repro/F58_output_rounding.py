# It computes dx in 16-bit arithmetic. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[-0.2367, -0.8027, 1.493, -0.2378, -0.512], [-0.1942, -2.42, 0.1235, -0.4866, -0.7485]]], dtype=torch.float16)
dy = torch.tensor([[[-3.8e-06, 1.8e-06, 1.6e-06, -2.6e-06, -1e-06], [2.4e-07, 1.6e-06, -4.3e-06, -5.4e-07, 1.3e-06]]], dtype=torch.float16)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.permute(0, 2, 1).clone(memory_format=torch.contiguous_format).permute(0, 2, 1)
dy = dy.permute(0, 2, 1).clone(memory_format=torch.contiguous_format).permute(0, 2, 1)
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 4].item(), 2.314301302498322e-07
print(f"dx[0, 0, 4]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.98e-08 else 1)  # the most that rounding can explain
