# It computes dx in 16-bit arithmetic. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.236, -0.805, 1.49, -0.237], [-0.51, 1.164, 0.934, 0.152], [0.488, 0.1035, -0.508, -1.5], [-0.49, -0.49, -1.51, -1.15]], [[-0.194, -2.42, 0.1235, -0.486], [-0.75, -0.707, 0.0757, 0.836], [-0.453, -1.32, 0.76, -1.72], [0.902, 0.824, 1.75, -1.33]]], [[[-0.508, -1.09, -0.508, -1.3], [0.887, 0.586, -0.0408, -0.144], [0.0093, -0.2, 0.228, 0.4], [0.484, -1.29, 0.62, 1.24]], [[-0.28, -1.125, 2.16, 0.6875], [0.83, -0.243, -0.965, 0.484], [0.758, -0.398, 0.159, -1.25], [-0.504, -1.734, -3.02, -0.348]]]], dtype=torch.bfloat16)
dy = torch.tensor([[[[-1.91e-06, 8.94e-07, 8.12e-07, -1.304e-06], [-5.18e-07, -4.47e-07, 1.125e-06, 1.766e-06], [1.29e-06, -3.65e-07, 7.3e-07, 3.42e-08], [4.4e-07, 5.92e-07, 1.65e-07, 1.15e-06]], [[1.34e-07, 7.93e-07, -2.15e-06, -2.6e-07], [6.56e-07, -1.66e-07, -1.16e-07, -2.81e-07], [-4.58e-07, 8.94e-08, -6.56e-07, -5.92e-07], [3.9e-07, -5.96e-07, -9.8e-07, 2.37e-06]]], [[[1.26e-06, -1.18e-06, -1.94e-06, 1.36e-06], [-1.505e-06, 6.15e-07, -5.73e-08, -4.38e-07], [9e-07, 1.08e-06, 5.25e-07, 9.6e-07], [6e-08, 6.5e-07, 9.7e-07, 1.14e-06]], [[-7.53e-07, 1.54e-07, 6.9e-07, 1.26e-07], [-1.71e-07, 3.48e-07, 2.82e-06, 8.1e-08], [-9.76e-07, -6.4e-07, 2.4e-08, -5.6e-07], [4.9e-07, -1.38e-06, -5.44e-07, -1.12e-06]]]], dtype=torch.bfloat16)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = dy.permute(3, 2, 1, 0).clone(memory_format=torch.contiguous_format).permute(3, 2, 1, 0)
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[1, 0, 0, 2].item(), -2.719561685019402e-06
print(f"dx[1, 0, 0, 2]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 7.47e-09 else 1)  # the most that rounding can explain
