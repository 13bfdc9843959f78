# An intermediate value of dx overflows. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[[-0.2367, -0.8027, 1.493, -0.2378, -0.512, 1.164, 0.934, 0.1521, 0.4873, 0.10376, -0.5083, -1.5, -0.4905, -0.4905, -1.511, -1.148], [-0.1942, -2.42, 0.1235, -0.4866, -0.7485, -0.705, 0.07587, 0.8354, -0.4539, -1.32, 0.7603, -1.71875, 0.9033, 0.824, 1.748, -1.327]]], dtype=torch.float16)
dy = torch.tensor([[[-10136.0, -2734.0, 15720.0, -7552.0, -6420.0, 7620.0, 12472.0, 8840.0, 9520.0, -715.5, -1022.0, -12136.0, -2130.0, -1470.0, -11672.0, -4480.0], [-1015.5, -16432.0, -8184.0, -5104.0, -3310.0, -6488.0, 123.625, 5636.0, -5688.0, -10432.0, 3412.0, -16624.0, 9072.0, 4192.0, 10112.0, -667.0]]], dtype=torch.float16)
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
got, expected = x.grad[0, 0, 0].item(), -10943.15570045794
print(f"dx[0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 4.12 else 1)  # the most that rounding can explain
