# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[0.855, 1.79, 0.96, 0.902, 0.88, 1.625, 2.22, 0.28, 1.66, 2.0, 2.97, 0.334, 1.61, 0.5625, 2.1875, 0.0447, -1.15, 0.46875, 2.45, -0.8, 0.56, 0.6875, 2.3, 1.34, 1.93, 0.036, -0.0903, 1.17, 0.766, 0.723, 0.863]], dtype=torch.bfloat16).repeat(1, 2115)[:, :65536].reshape(1, 65536, 1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = y[30, 0, 0, 0].item(), -0.18502413252433755
print(f"y[30, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.000493 else 1)  # the most that rounding can explain
