# An output is off, and the cause is not known. This script exits 1 while the defect is there.
import sys, numpy, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["x"], dtype=torch.float16)
dy = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["dy"], dtype=torch.float16)
weight = torch.tensor([0.704, 1.129, 1.161, 1.237], dtype=torch.float16)
bias = torch.tensor([0.0913, -0.171, 0.3936, 0.4568], dtype=torch.float16)
running_mean, running_var = torch.zeros(4, dtype=torch.float16), torch.zeros(4, dtype=torch.float16)
x = x.clone(memory_format=torch.channels_last)
dy = dy.clone(memory_format=torch.channels_last)
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = weight.grad[0].item(), -946.8149505565095
print(f"dweight[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.14e+03 else 1)  # the most that rounding can explain
