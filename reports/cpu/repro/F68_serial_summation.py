# Long sums lose digits, since they use too few accumulators. This script exits 1 while the defect is there.
import sys, torch
from torch.nn.functional import batch_norm

torch.set_num_threads(1)
x = torch.tensor([[892774.75]]).view(1, 1, 1, 1).repeat(8, 1, 43, 4)
weight, bias = torch.ones(1), torch.zeros(1)
running_mean, running_var = torch.zeros(1), torch.zeros(1)
x = x.new_full((8, 2, 44, 5), 77)[:, 1:, 1:, 1:].copy_(x)
dy = z = None
if "--workaround" in sys.argv:
    x, dy, z, weight, bias, running_mean, running_var = (t if t is None else t.to(torch.float64) for t in (x, dy, z, weight, bias, running_mean, running_var))
y = batch_norm(x, running_mean, running_var, weight, bias, True, 0.1, 1e-05)
got, expected = running_var[0].item(), 0.0
print(f"running_var[0]: got {got}, expected {expected}")
sys.exit(0 if abs(got - expected) <= 0.29 else 1)  # the most that rounding can explain
