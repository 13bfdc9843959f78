# It computes dx in 16-bit arithmetic. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[[-0.236, -0.805, 1.49, -0.237, -0.51], [1.164, 0.934, 0.152, 0.488, 0.1035]], [[-0.194, -2.42, 0.1235, -0.486, -0.75], [-0.707, 0.0757, 0.836, -0.453, -1.32]]], [[[-0.508, -1.5, -0.49, -0.49, -1.51], [-1.15, -0.508, -1.09, -0.508, -1.3]], [[0.76, -1.72, 0.902, 0.824, 1.75], [-1.33, -0.28, -1.125, 2.16, 0.6875]]]], dtype=torch.bfloat16)
dy = torch.tensor([[[[-7.63e-06, 3.58e-06, 3.25e-06, -5.22e-06, -2.07e-06], [-1.79e-06, 4.5e-06, 7.06e-06, 5.16e-06, -1.46e-06]], [[5.36e-07, 3.17e-06, -8.6e-06, -1.04e-06, 2.62e-06], [-6.63e-07, -4.64e-07, -1.125e-06, -1.83e-06, 3.58e-07]]], [[[2.92e-06, 1.37e-07, 1.76e-06, 2.37e-06, 6.6e-07], [4.6e-06, 5.04e-06, -4.7e-06, -7.75e-06, 5.45e-06]], [[-2.62e-06, -2.37e-06, 1.56e-06, -2.38e-06, -3.93e-06], [9.5e-06, -3.01e-06, 6.15e-07, 2.76e-06, 5.03e-07]]]], dtype=torch.bfloat16)
weight, bias = torch.tensor([0.84651005, 0.7719048]), torch.tensor([0.02986454, 0.30343494])
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = dy.new_full((2, 3, 3, 6), 77)[:, 1:, 1:, 1:].copy_(dy)
z = None
if "--workaround" in sys.argv:
    x, dy, z = (t if t is None else t.clone(memory_format=torch.contiguous_format) for t in (x, dy, z))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[1, 1, 1, 0].item(), 5.9377225944385525e-06
print(f"dx[1, 1, 1, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.5e-08 else 1)  # the most that rounding can explain
