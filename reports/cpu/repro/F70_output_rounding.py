# It computes dx in 16-bit arithmetic. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[-0.236, -0.805], [-0.194, -2.42]]], dtype=torch.bfloat16)
dy = torch.tensor([[[-2.0, 0.9375], [0.141, 0.832]]], dtype=torch.bfloat16)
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
got, expected = x.grad[0, 0, 0].item(), -0.0006398646558735641
print(f"dx[0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00015 else 1)  # the most that rounding can explain
