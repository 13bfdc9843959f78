# Long sums lose digits, since they use too few accumulators. This script exits 1 while the defect is there.
import sys, numpy, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor(numpy.load(__file__.removesuffix(".py") + ".npz")["x"], dtype=torch.bfloat16)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = y[0, 1, 19, 6].item(), -0.6738390387920865
print(f"y[0, 1, 19, 6]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00196 else 1)  # the most that rounding can explain
