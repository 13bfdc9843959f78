# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, numpy, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["x"])
dy = torch.tensor([[3.2558854], [5.0318403]]).view(1, 2, 1, 1).repeat(64, 1, 112, 14)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.clone(memory_format=torch.channels_last)
z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = x.grad[32, 0, 0, 0].item(), -3.8110469666420403e-19
print(f"dx[32, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 2.04e-05 else 1)  # the most that rounding can explain
