# An intermediate value of dx overflows. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[0.3801, -1.516, 1.144, -0.783, 0.2301, 0.656, -0.5913, -0.3738, 1.677, -2.049, 1.051, 1.746, -0.9214, -0.4568, -0.636, 0.757], [0.0004656, -0.03986, -0.02957, -0.11224, 0.00724, 0.05893, 0.12164, -0.1091, 0.04355, 0.03778, 0.05508, 0.07306, 0.05173, -0.0776, -0.0283, 0.0551]]], dtype=torch.float16)
dy = torch.tensor([[[-21.9375, -1026.0, 633.0, -269.25, 157.375, 767.5, -808.0, 54.4, 805.0, -915.5, 579.5, 453.75, -736.0, -800.5, -613.5, 652.0], [-56.66, -33.75, -163.625, -1602.0, 107.2, 481.0, 803.0, -1334.0, -232.25, 62.03, 623.5, 607.0, 89.75, -530.5, -238.25, 676.5]]], dtype=torch.float16)
weight, bias = torch.ones(2, dtype=torch.float16), torch.zeros(2, dtype=torch.float16)
dy = dy.permute(2, 1, 0).clone(memory_format=torch.contiguous_format).permute(2, 1, 0)
running_mean = running_var = None
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 0.001)
y.backward(dy)
got, expected = x.grad[0, 1, 0].item(), 493.22230235287753
print(f"dx[0, 1, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.16 else 1)  # the most that rounding can explain
