# Long sums lose digits, since they use too few accumulators. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[3.0934021], [-1.7550228]]).view(1, 2, 1, 1, 1).repeat(2, 1, 65537, 1, 1)
weight, bias = torch.ones(2), torch.zeros(2)
running_mean, running_var = torch.zeros(2), torch.zeros(2)
x = x.permute(3, 4, 2, 1, 0).clone(memory_format=torch.contiguous_format).permute(4, 3, 2, 0, 1)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = y[0, 1, 0, 0, 0].item(), 0.0
print(f"y[0, 1, 0, 0, 0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.00212 else 1)  # the most that rounding can explain
