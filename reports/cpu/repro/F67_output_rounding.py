# It computes dx in 16-bit arithmetic. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[-0.236, -0.805, 1.49, -0.237, -0.51, 1.164, 0.934, 0.152, 0.488], [-0.194, -2.42, 0.1235, -0.486, -0.75, -0.707, 0.0757, 0.836, -0.453]]], dtype=torch.bfloat16)
dy = torch.tensor([[[-3.81e-06, 1.79e-06, 1.624e-06, -2.61e-06, -1.036e-06, -8.94e-07, 2.25e-06, 3.53e-06, 2.58e-06], [2.68e-07, 1.59e-06, -4.3e-06, -5.2e-07, 1.31e-06, -3.32e-07, -2.32e-07, -5.63e-07, -9.16e-07]]], dtype=torch.bfloat16)
weight, bias = torch.ones(2, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.bfloat16)
running_mean, running_var = torch.zeros(2, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.bfloat16)
dy = dy.permute(0, 2, 1).clone(memory_format=torch.contiguous_format).permute(0, 2, 1)
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 8].item(), 2.6441577373844923e-06
print(f"dx[0, 0, 8]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 7.49e-09 else 1)  # the most that rounding can explain
