# Long sums lose digits, since they use one accumulator for each channel. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[446387.25]]).view(1, 1).repeat(1024, 1)
x[0, 0] = 447387.59375
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = y[0, 0].item(), 31.98437101963153
print(f"y[0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.121 else 1)  # the most that rounding can explain
