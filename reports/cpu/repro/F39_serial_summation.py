# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, numpy, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["x"], dtype=torch.float16)
dy = torch.tensor([[4.367, 4.45]], dtype=torch.float16).repeat(1, 32771)[:, :65541].reshape(1, 65541, 1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = weight.grad[0].item(), -296.5985191327564
print(f"dweight[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 3.57 else 1)  # the most that rounding can explain
