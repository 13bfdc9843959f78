# A sum or product of the backward pass overflows. This script exits 1 while the defect is there.
import sys, numpy, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["x"], dtype=torch.float16)
dy = torch.tensor([[4.27], [3.096], [4.92], [4.56]], dtype=torch.float16).view(1, 4, 1, 1).repeat(3, 1, 256, 256)
weight, bias = torch.ones(4, dtype=torch.float16), torch.zeros(4, dtype=torch.float16)
running_mean, running_var = torch.zeros(4, dtype=torch.float16), torch.zeros(4, dtype=torch.float16)
z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float32) for t in (x, dy, z, weight, bias, running_mean, running_var))
x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
y.backward(dy)
got, expected = weight.grad[2].item(), 1.879826915766989e-08
print(f"dweight[2]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 1.78e+03 else 1)  # the most that rounding can explain
