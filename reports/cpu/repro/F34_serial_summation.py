# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[218.0, 217.0], [-203.0, -205.0]], dtype=torch.bfloat16).repeat(1, 50176)[:, :100352].reshape(2, 64, 112, 14).transpose(0, 1).clone(memory_format=torch.contiguous_format)
dy = torch.tensor([[2.1, 5.03], [4.25, 4.9375]], dtype=torch.bfloat16).repeat(1, 50176)[:, :100352].reshape(2, 64, 112, 14).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.clone(memory_format=torch.channels_last)
dy = dy.clone(memory_format=torch.channels_last)
z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[0, 0, 0, 1].item(), 0.00011749295035238863
print(f"dx[0, 0, 0, 1]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.0252 else 1)  # the most that rounding can explain
