# The backward pass reads x or dy with the wrong strides. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[[-0.2367, -0.8027]], [[1.493, -0.2378]]], [[[-0.1942, -2.42]], [[0.1235, -0.4866]]]]], dtype=torch.float16)
dy = torch.tensor([[[[[-2.0, 0.9385]], [[0.852, -1.368]]], [[[0.1404, 0.8306]], [[-2.244, -0.2727]]]]], dtype=torch.float16)
weight, bias = torch.ones(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
running_mean, running_var = torch.zeros(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
dy = dy.permute(2, 3, 4, 0, 1).clone(memory_format=torch.contiguous_format).permute(3, 4, 0, 1, 2)
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 0, 0, 0].item(), -1.7028476948417568
print(f"dx[0, 0, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000508 else 1)  # the most that rounding can explain
